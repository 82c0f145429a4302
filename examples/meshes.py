"""Meshes as training data for a signed distance field, and the distance between two meshes."""

import io
import re
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray
from scipy.spatial import KDTree
from winding import turn_outwards

Floats = NDArray[np.float32]

EXTENT = 0.8  # of a mesh's longest side, within the unit cube
VOTERS = 8  # surface samples that must agree on a point's side


def read_mesh(path: Path | None) -> trimesh.Trimesh:
    """The mesh at `path` with its faces turned outwards; by default two linked rings."""
    if path is None:
        ring = trimesh.creation.torus(1, 0.35, 128, 64)
        turn = trimesh.transformations.rotation_matrix(np.pi / 2, [1, 0, 0])
        return ring + ring.copy().apply_transform(turn).apply_translation([1, 0, 0])
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        if path.suffix.lower() == ".obj":
            mesh = trimesh.load(io.StringIO(_plain_obj(path)), "obj", force="mesh")
        else:
            mesh = trimesh.load(path, force="mesh")
        if not len(mesh.faces) or not mesh.area > 0:
            raise ValueError("it has no triangles, or is cut short")
        mesh = trimesh.Trimesh(mesh.vertices, mesh.faces)  # without the seams of its textures
        turn_outwards(mesh)
    except Exception as error:  # each of trimesh's readers fails in its own way
        raise ValueError(f"cannot read {path} as a mesh: {error}") from error
    return mesh


def _plain_obj(path: Path) -> str:
    """trimesh sees a statement only at the start of a line and before a space, and skips others."""
    lines = io.StringIO(trimesh.util.decode_text(path.read_bytes(), "utf-8-sig"), newline=None)
    text = "\n".join(" ".join(line.partition("#")[0].split()) for line in lines)
    if comma := re.search(r"^v[nt]? .*,.*", text, re.MULTILINE):
        raise ValueError(f'"{comma[0]:.60}" has a comma; OBJ takes decimal points and spaces')
    # trimesh would take these for other vertices, without a word.
    if re.search(r"^f( .*)? 0\b", text, re.MULTILINE):
        raise ValueError("a face uses vertex 0, but OBJ counts from 1")
    relative = re.search(r"^f .*-", text, re.MULTILINE)
    if relative and "\nv " in text[relative.end() :]:
        raise ValueError("it has vertices after a face with negative indices; use positive ones")
    return text


def into_unit_cube(mesh: trimesh.Trimesh) -> NDArray[np.float64]:
    """The transform that centres `mesh` in the unit cube."""
    scale = EXTENT / mesh.extents.max()
    return trimesh.transformations.scale_and_translate(scale, 0.5 - scale * mesh.bounds.mean(0))


def surface_points(mesh: trimesh.Trimesh, count: int, seed: int) -> tuple[Floats, Floats]:
    """Uniform random points, and their normals."""
    points, faces = trimesh.sample.sample_surface(mesh, count, seed=seed)[:2]
    return np.asarray(points, np.float32), np.asarray(mesh.face_normals[faces], np.float32)


def estimate_distances(x: Floats, points: Floats, normals: Floats) -> Floats:
    """Signed distances from the nearest surface points; NaN where those disagree on the sign."""
    # Without these options the tree is many times slower for queries far from its points.
    tree = KDTree(points, leafsize=32, compact_nodes=False, balanced_tree=False)
    distances, nearest = tree.query(x, VOTERS, workers=-1)
    heights = np.einsum("nkd,nkd->nk", x[:, None] - points[nearest], normals[nearest])
    agree = (heights > 0).all(1) | (heights < 0).all(1)
    # Closer than the points' spacing, their tangent planes are the better guide.
    is_close = distances[:, 0] < 0.9 * distances[:, -1]
    estimates = np.where(is_close, heights[:, 0], np.sign(heights[:, 0]) * distances[:, 0])
    return np.where(agree, estimates, np.nan).astype(np.float32)


def chamfer_distance(a: trimesh.Trimesh, b: trimesh.Trimesh, count: int) -> float:
    """The mean distance from `count` points on each mesh to the nearest of those on the other."""
    ours, theirs = surface_points(a, count, 1)[0], surface_points(b, count, 2)[0]
    pairs = (ours, theirs), (theirs, ours)
    return float(np.mean([KDTree(to).query(start, workers=-1)[0] for start, to in pairs]))


def check_mesh_writable(path: Path) -> None:
    if path.suffix.lower() not in (".obj", ".ply", ".stl", ".off", ".glb"):
        raise ValueError(f"{path} must end in .obj, .ply, .stl, .off or .glb")
    if not path.parent.is_dir():
        raise ValueError(f"there is no directory {path.parent}")
