import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.emulate(None)
def test_it_finds_the_known_solution_and_draws_it(device, monkeypatch, capsys, tmp_path):
    out = tmp_path / "solution.png"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", ["", "--steps=800", f"--device={device}", f"--out={out}"])
    runpy.run_path(str(EXAMPLES / "solve_poisson.py"), run_name="__main__")
    assert float(re.search(r"Relative error (\S+),", capsys.readouterr().out)[1]) < 0.03
    with Image.open(out) as picture:
        found, exact, _ = np.hsplit(np.asarray(picture, float), 3)
    assert abs(found - exact).mean() < 4 < exact.std()
