import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

trimesh = pytest.importorskip("trimesh")
pytest.importorskip("skimage")


@pytest.fixture
def fit_sdf(monkeypatch, tmp_path):
    """Runs the script with these arguments, at a size that takes seconds."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    import fit_sdf

    for name in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(fit_sdf, name, fit_sdf.Sizes(200, 2048, 2**15, 48))

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["fit_sdf.py", *arguments])
        fit_sdf.main()

    return run


def numbers_after(label, printed):
    return [float(n) for n in re.findall(r"\d[\d.]*", printed.split(label)[1].splitlines()[0])]


@pytest.mark.emulate(None)
def test_it_fits_the_default_rings_without_blobs(fit_sdf, device, capsys):
    fit_sdf("--device", device)
    printed = capsys.readouterr().out
    assert "not closed" not in printed
    assert numbers_after("Connected components:", printed) == [2, 2]
    chamfer, floor = numbers_after("Chamfer distance:", printed)
    assert chamfer < 1.2 * floor
    assert max(numbers_after("| - 1|:", printed)) < 0.15
    with Image.open("fitted.png") as picture:
        assert 0.1 < (np.asarray(picture) < 250).any(2).mean() < 0.5


@pytest.mark.emulate(None)
def test_an_inside_out_box_comes_back_in_place_and_outside_out(fit_sdf, device):
    box = trimesh.creation.box([20, 30, 10]).apply_translation([100, 0, -50])
    box.invert()
    box.export("box.stl")
    fit_sdf("box.stl", "--out", "back.obj", "--device", device)
    fitted = trimesh.load("back.obj")
    assert fitted.bounds == pytest.approx(box.bounds, abs=0.5)
    assert fitted.volume == pytest.approx(6000, rel=0.05)


def test_a_mesh_with_a_hole_is_fitted_with_a_note(fit_sdf, capsys):
    box = trimesh.creation.box()
    trimesh.Trimesh(box.vertices, box.faces[1:]).export("open.stl")
    fit_sdf("open.stl", "--steps", "50", "--device", "cpu")
    assert "The mesh is not closed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.obj"], "there is no file missing.obj"),
        ([__file__], "cannot read"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--out", "fitted.txt"], "must end in .obj"),
        (["--picture", "fitted.txt"], "extension"),
    ],
)
def test_a_mistake_gets_a_message(fit_sdf, capsys, arguments, message):
    with pytest.raises(SystemExit):
        fit_sdf(*arguments)
    assert message in capsys.readouterr().err
