from pathlib import Path

import numpy as np
import pytest

trimesh = pytest.importorskip("trimesh")

CORNERS = "v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 3\n"
FACES = "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
RELATIVE_FACES = "f -4 -2 -3\nf -4 -3 -1\nf -4 -1 -2\nf -3 -2 -1\n"
OBJ = CORNERS + FACES  # a tetrahedron of volume 1


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from meshes import read_mesh

    def write_and_read(data, name="mesh.obj"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_mesh(tmp_path / name)

    return write_and_read


FORMS = {
    "latin_1": f"# Modèle créé à Genève\no pièce\n{OBJ}".encode("latin-1"),
    "byte_order_mark": OBJ.encode("utf-8-sig"),
    "utf_16": OBJ.encode("utf-16"),
    "tabs": OBJ.replace(" ", "\t"),
    "one_tab": OBJ.replace("v 1", "v\t1"),
    "indented": OBJ.replace("\n", " \n  "),
    "carriage_returns": OBJ.replace("\n", "\r"),
    "comments": OBJ.replace("\n", " # 1 - 0\r\n"),
    "continued": OBJ.replace("f 1 2 4", "f 1 2 \\\n4"),
    "relative": CORNERS + RELATIVE_FACES,
    "missing_materials": f"mtllib gone.mtl\n{CORNERS}usemtl red\n{FACES}",
    "double_sided": f"{CORNERS}f 1 2 3\nf 4 2 1\n{FACES}f 3 4 1\nf 4 3 2",
    "collapsed_face": f"{OBJ}f 1 1 2",
}


@pytest.mark.parametrize("form", FORMS)
def test_an_obj_as_people_save_it(read, form):
    mesh = read(FORMS[form])
    assert mesh.is_volume and mesh.volume == pytest.approx(1)
    np.testing.assert_array_equal(mesh.bounds, [[0, 0, 0], [1, 2, 3]])


def test_a_text_stl_with_a_latin_1_name(read):
    text = trimesh.exchange.stl.export_stl_ascii(read(OBJ)).replace("solid", "solid pièce")
    assert read(text.encode("latin-1"), "mesh.stl").volume == pytest.approx(1)


MOEBIUS_STRIP = "f 1 2 3\nf 2 3 4\nf 3 4 5\nf 4 5 1\nf 5 1 2\n"
REFUSALS = {
    "no triangles": CORNERS,
    '"v 0 2,5 0" has a comma': OBJ.replace("0 2 0", "0 2,5 0"),
    "counts from 1": f"{CORNERS}f 0 2 1\nf 0 1 3\nf 0 3 2\nf 1 2 3",
    "negative indices": 2 * (CORNERS + RELATIVE_FACES),
    "no inside and outside": f"{CORNERS}v 1 1 1\n{MOEBIUS_STRIP}",
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_bad_obj_is_refused_with_the_cause(read, cause):
    with pytest.raises(ValueError, match=rf"mesh\.obj.*{cause}"):
        read(REFUSALS[cause])


def test_a_truncated_stl_is_refused(read):
    with pytest.raises(ValueError, match="cut short"):
        read(read(OBJ).export(file_type="stl")[:-9], "mesh.stl")


def box(side, x=0):
    return trimesh.creation.box([side] * 3).apply_translation([x, 0, 0])


def turned(mesh, faces=slice(None)):
    corners = mesh.faces.copy()
    corners[faces] = corners[faces, ::-1]
    return trimesh.Trimesh(mesh.vertices, corners)


HOLLOW = box(3) + turned(box(2))
RING = trimesh.creation.annulus(2, 3, height=2)
OPEN = trimesh.Trimesh(box(1, x=50).vertices, box(1).faces[1:])
WINDINGS = {
    "every_other_face": (box(1), slice(None, None, 2)),
    "most_faces": (box(1), slice(1, None)),
    "nothing_of_a_hollow_body": (HOLLOW, []),
    "a_hollow_body": (HOLLOW, slice(None)),
    "one_face_of_a_cavity": (HOLLOW, [12]),
    "a_small_body": (box(1, x=5) + HOLLOW, slice(12)),
    "a_hollow_body_beside_a_larger_one": (HOLLOW + box(5, x=9), slice(24)),
    "a_body_in_a_rings_hole": (box(1) + RING, slice(12)),
    "a_body_with_a_hole": (OPEN, slice(None)),
    "one_face_of_a_patch": (OPEN + box(1), [0]),
}


@pytest.mark.parametrize("name", WINDINGS)
def test_faces_that_point_inwards_are_turned(read, name):
    right, wrong_faces = WINDINGS[name]
    mesh = read(turned(right, wrong_faces).export(file_type="stl"), "mesh.stl")
    np.testing.assert_allclose(mesh.face_normals, right.face_normals, atol=1e-5)
