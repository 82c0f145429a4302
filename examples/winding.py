"""Turns a mesh's faces to point out of the solid, since their normals give the field its sign."""

import numpy as np
import trimesh
from numpy.typing import NDArray

Triangles = NDArray[np.float64]  # [faces, corners, axes]


def turn_outwards(mesh: trimesh.Trimesh) -> None:
    """Raises ValueError if the surface has only one side."""
    mesh.update_faces(mesh.unique_faces())  # a double-sided mesh has each face both ways
    mesh.update_faces((mesh.faces != np.roll(mesh.faces, 1, axis=1)).all(1))
    labels = trimesh.graph.connected_component_labels(mesh.face_adjacency, len(mesh.faces))

    given = mesh.faces.copy()
    trimesh.repair.fix_winding(mesh)
    if not mesh.is_winding_consistent:
        raise ValueError("its faces cannot all be wound one way, so it has no inside and outside")
    # That follows an arbitrary face of each shell. Most of the shell's area is a better guide.
    votes = np.where((mesh.faces == given).all(1), mesh.area_faces, -mesh.area_faces)
    _reverse(mesh, (np.bincount(labels, votes) < 0)[labels])

    shells = trimesh.grouping.group(labels)
    # A lone shell has an inside despite its holes. Among several, an open one may be a mere patch.
    if len(shells) > 1:
        edges = mesh.edges.reshape(-1, 3, 2)
        shells = [s for s in shells if trimesh.graph.is_watertight(edges[s].reshape(-1, 2))[0]]
    turned = np.zeros(len(mesh.faces), bool)
    for i in _inside_out([mesh.triangles[shell] for shell in shells]):
        turned[shells[i]] = True
    _reverse(mesh, turned)


def _inside_out(shells: list[Triangles]) -> list[int]:
    """A cavity rightly faces inwards, so a shell within a solid turns only if that solid does."""
    is_inward = [np.linalg.det(shell - shell.mean((0, 1))).sum() < 0 for shell in shells]
    if not any(is_inward):
        return []
    low, high = (np.array([end(shell, (0, 1)) for shell in shells]) for end in (np.min, np.max))
    found = []
    for i, shell in enumerate(shells):
        around = np.flatnonzero((low < low[i]).all(1) & (high > high[i]).all(1))
        depth = round(sum(_winding_number(shells[j], shell[0].mean(0)) for j in around))
        if depth < 0 or (depth == 0 and is_inward[i]):
            found.append(i)
    return found


def _winding_number(shell: Triangles, point: NDArray[np.float64]) -> float:
    """0 outside a shell; inside it 1, or -1 if it faces inwards."""
    rays = trimesh.unitize((shell - point).reshape(-1, 3)).reshape(shell.shape)
    # Unit vectors span the solid angle 2 atan(det(a, b, c) / (1 + a.b + b.c + c.a)).
    dots = (rays * np.roll(rays, 1, axis=1)).sum((1, 2))
    return float(np.arctan2(np.linalg.det(rays), 1 + dots).sum() / (2 * np.pi))


def _reverse(mesh: trimesh.Trimesh, chosen: NDArray[np.bool_]) -> None:
    mesh.faces = np.where(chosen[:, None], mesh.faces[:, ::-1], mesh.faces)
