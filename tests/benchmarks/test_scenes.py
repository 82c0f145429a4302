import json
from dataclasses import replace

import pytest

from benchmarks import scenes
from benchmarks.workloads import hash_grid

TINY = ["--batch=64", "--base=2", "--device=cpu"]


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.N_CALLS", 1)
    monkeypatch.setattr("benchmarks.timing.N_REPEATS", 1)
    small = replace(scenes.read_workloads()["nerf"], encoding=hash_grid(4, 2, 10, 4, 32))
    monkeypatch.setattr(scenes, "read_workloads", lambda: {"nerf": small})


def test_each_kind_of_row_agrees_with_its_rival(tmp_path):
    assert scenes.main([*TINY, f"--json={tmp_path / 'rows.json'}"]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["workload"] for row in rows if row["peer"]].count("planes") == 3
    assert len(rows) == 10


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    right = scenes.Planes.plain
    monkeypatch.setattr(scenes.Planes, "plain", lambda self, x: right(self, x.flip(1)))
    assert scenes.main([*TINY, "--names", "planes"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 3
