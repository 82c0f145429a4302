import json

import pytest

from benchmarks import curvature
from tests.torch.conftest import backend  # noqa: F401  (skips a GPU that PyTorch cannot use)


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.N_CALLS", 1)
    monkeypatch.setattr("benchmarks.timing.N_REPEATS", 1)
    monkeypatch.setitem(curvature.SURFACE.encoding, "log2_hashmap_size", 10)


def test_every_row_is_checked_and_timed_beside_a_rival(device, tmp_path):
    path = tmp_path / "rows.json"
    assert curvature.main([f"--device={device}", "--batch=128", f"--json={path}"]) == 0
    rows = json.loads(path.read_text())
    assert [list(row["peer"]) for row in rows] == [["torch.nn"], ["torch.nn"], ["eikonal"]]
    assert all(row["microseconds"] > 0 for row in rows)


def test_a_dropped_third_derivative_fails_the_check(monkeypatch, capsys):
    def zeros(passes, x, params, *arguments):
        return None, 0 * params, None

    monkeypatch.setattr("ngpnet.torch.tensors.TensorPasses.triple_backward", zeros)
    assert curvature.main(["--device=cpu", "--batch=64"]) == 1
    assert "autograd failed: " in capsys.readouterr().err
