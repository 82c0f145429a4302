import json

from benchmarks import fields

TINY = ["--fields=2", "--rows=8", "--device=cpu"]


def test_both_rows_are_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.timing.N_CALLS", 1)
    assert fields.main([*TINY, f"--json={tmp_path / 'rows.json'}"]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert list(rows) == ["forward", "step"]
    assert all(row["allowed"] > 3 * row["one"] > 0 for row in rows.values())


def test_fields_that_differ_from_their_own_calls_fail(monkeypatch, capsys):
    right = fields.Fields.forward
    monkeypatch.setattr(
        fields.Fields, "forward", lambda it, saved: it.count > 1 or right(it, saved)
    )
    assert fields.main(TINY) == 1
    assert "FAILED: a field's y differs" in capsys.readouterr().out
