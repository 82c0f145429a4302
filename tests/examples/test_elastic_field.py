import re
import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "elastic_field.py"


@pytest.mark.emulate(None)
def test_the_trained_field_matches_the_direct_solve(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--voxels=6", "--steps=300", f"--device={device}"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    printed = capsys.readouterr().out
    first, *_, last, exact = map(float, re.findall(r"energy (\S+)", printed))
    assert first > last == pytest.approx(exact, rel=1e-3)
    assert float(re.search(r"largest error (\S+)%", printed)[1]) < 1
