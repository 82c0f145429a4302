import json

import pytest

from benchmarks.buffers import Buffers
from benchmarks.sweep import cliffs, main
from tests.torch.conftest import backend  # noqa: F401  (skips a GPU that PyTorch cannot use)

SIZES = ["--batches", "4", "6", "--tables", "8"]


def test_a_cliff_is_growth_beyond_the_batch():
    assert cliffs({8: 10, 9: 10, 10: 21, 11: 50, 13: 200, 14: 500}) == [11, 14]


@pytest.mark.backends("cpu", "cuda")
def test_the_command(device, tmp_path):
    path = tmp_path / "results.json"
    assert main([*SIZES, "--features", "2", f"--device={device}", f"--json={path}"]) == 0
    (series,) = json.loads(path.read_text())
    assert list(series["forward"]) == list(series["backward"]) == ["4", "6"]


def test_a_wrong_gradient_is_not_timed_and_hides_no_other_size(monkeypatch, capsys):
    right = Buffers.forward_and_backward

    def wrong_at_16_rows(self, n, index):
        right(self, n, index)
        self.dparams[self.field.layout[-1].offset :] *= 3 if n == 16 else 1

    monkeypatch.setattr(Buffers, "forward_and_backward", wrong_at_16_rows)
    assert main([*SIZES, "--features", "2", "--device=cpu"]) == 1
    printed = capsys.readouterr()
    first, second = next(line for line in printed.out.splitlines() if "f+b" in line).split()[-2:]
    assert first == "FAILED"
    assert float(second) > 0
    assert "for 16 rows, <dparams, params>" in printed.err
