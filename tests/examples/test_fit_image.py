import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ngpnet

SCRIPT = Path(__file__).parents[2] / "examples" / "fit_image.py"


def fit_image(directory, *arguments):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    # The script gets the package under test, even if that is not installed.
    paths = [str(Path(ngpnet.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )


def printed_psnr(result):
    assert result.returncode == 0, result.stderr
    return float(re.fullmatch(r"PSNR (\S+) dB", result.stdout.splitlines()[-1])[1])


@pytest.mark.emulate(None)
def test_it_fits_the_default_photograph_and_prints_its_psnr(device, tmp_path):
    photograph = pytest.importorskip("skimage.data").astronaut()
    result = fit_image(tmp_path, "--steps", 80, "--device", device)
    psnr = printed_psnr(result)
    with Image.open(tmp_path / "fitted.png") as written:
        error = np.asarray(written) / 255 - photograph / 255
    assert psnr > 25
    assert psnr == pytest.approx(-10 * np.log10((error**2).mean()), abs=0.2)
    assert "80/80" in result.stdout


@pytest.mark.emulate(None)
def test_a_given_image_keeps_its_shape_and_the_seed_fixes_the_result(device, tmp_path):
    Image.linear_gradient("L").resize((31, 17)).save(tmp_path / "grey.png")
    for name, seed in [("a.png", 1), ("b.png", 1), ("c.png", 2)]:
        options = ["--steps", 5, "--seed", seed, "--out", name, "--device", device]
        printed_psnr(fit_image(tmp_path, "grey.png", *options))
    a, b, c = ((tmp_path / f"{name}.png").read_bytes() for name in "abc")
    assert a == b != c
    with Image.open(tmp_path / "a.png") as written:
        assert written.size == (31, 17)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "missing.png"),
        ([SCRIPT], "cannot identify image file"),
        (["huge.pgm"], "huge.pgm has more than 178,956,970 pixels"),
        (["--steps", -1], "--steps must not be negative"),
        (["--out", "fitted.txt"], "extension"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(tmp_path, arguments, message):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    result = fit_image(tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_running_out_of_memory_gets_a_message(tmp_path, monkeypatch, capsys):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr("fit_image.pixel_centres", lambda *_: np.empty(2**60, np.uint8))
    monkeypatch.setattr("sys.argv", ["fit_image.py", str(tmp_path / "a.png"), "--device", "cpu"])
    with pytest.raises(SystemExit):
        sys.modules["fit_image"].main()
    assert "too little memory for this picture" in capsys.readouterr().err
