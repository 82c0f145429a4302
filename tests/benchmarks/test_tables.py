import json

import numpy as np
import pytest

from benchmarks.buffers import Buffers
from benchmarks.points import POINTS
from benchmarks.tables import main
from tests.torch.conftest import backend  # noqa: F401  (skips a GPU that PyTorch cannot use)

SMALL = ["--grids", "16x2-2^19", "--batch", "256"]


@pytest.mark.parametrize("name", POINTS)
def test_points_come_in_any_number(name):
    x = POINTS[name](np.random.default_rng(0), 1001)
    assert x.shape == (1001, 3)
    assert len(np.unique(x, axis=0)) > 500


@pytest.mark.backends("cpu", "cuda")
def test_the_command(device, tmp_path):
    path = tmp_path / "results.json"
    assert (
        main([*SMALL, "--points", "uniform", "cell", f"--device={device}", f"--json={path}"]) == 0
    )
    rows = json.loads(path.read_text())
    assert [row["kind"] for row in rows if row["microseconds"] > 0] == ["uniform", "cell"]


def test_a_wrong_gradient_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(Buffers, "forward_and_backward", Buffers.forward)
    assert main([*SMALL, "--points", "rays", "--device=cpu"]) == 1
    assert "FAILED" in capsys.readouterr().out
