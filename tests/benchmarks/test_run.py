import json
from dataclasses import replace

import pytest

from benchmarks.__main__ import main
from benchmarks.cases import KINDS, Inference, Step, WrongResultError
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.workloads import read_workloads

TINY = replace(read_workloads()["small"], batch=100, n_output_dims=1)


@pytest.mark.backends("cpu", "cuda")
def test_the_command(device, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert (
        main(["small", "--recorded", "--kind=inference", f"--device={device}", f"--json={path}"])
        == 0
    )
    results, printed = json.loads(path.read_text()), capsys.readouterr().out
    (row,) = results["rows"]
    assert row["ratios"] == {"recorded": pytest.approx(19.5 / row["microseconds"])}
    assert f"{row['microseconds']:.1f}" in printed
    assert ("not the recorded card" in printed) == (results["card"] != results["recorded"]["card"])


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("kind", KINDS)
def test_another_batch_size_is_timed_but_has_no_recorded_ratio(device, kind):
    (row,) = Run(device, live_peer=False).measure([TINY], [kind], kernels=False)
    assert (row.errors, row.peer) == ([], {})
    assert row.microseconds > 0


def test_a_wrong_result_fails_the_run_and_hides_no_other_row(monkeypatch, capsys):
    monkeypatch.setattr(Inference, "call", lambda self, index: None)
    assert main(["small", "--batch=10", "--device=cpu"]) == 1
    printed = capsys.readouterr()
    inference, step = (line for line in printed.out.splitlines() if line.startswith("small"))
    assert "FAILED" in inference
    assert float(step.split()[2]) > 0
    assert "small inference failed: y is nan" in printed.err


def test_a_workload_that_cannot_be_built_hides_no_other():
    broken = replace(TINY, network={"n_neurons": 0})
    first, second = Run("cpu", live_peer=False).measure(
        [broken, TINY], ["inference"], kernels=False
    )
    assert "n_neurons" in first.errors[0]
    assert second.microseconds > 0


def test_rows_lost_with_the_context_are_measured_again(monkeypatch):
    monkeypatch.setattr(Inference, "call", lambda self, index: None)
    monkeypatch.setattr("benchmarks.run.card_answers", lambda clock: False)
    rows = Run("cpu", live_peer=False).measure([TINY], list(KINDS), kernels=False)
    assert all(row.microseconds and not row.errors for row in rows)


def test_one_wrong_level_fails_the_check():
    case = Step(TINY, "cpu")
    case.expected_dparams[case.model.field.layout[-1].offset :] *= 1.2
    with pytest.raises(WrongResultError, match=r"grid0\.level7"):
        case.check()


def test_the_precision_reaches_the_timed_field(monkeypatch):
    seen = []
    monkeypatch.setattr(Step, "check", lambda self: seen.append(self.model.field.precision))
    monkeypatch.setattr(Inference, "check", lambda self: seen.append(self.field.precision))
    assert main(["small", "--batch=10", "--device=cpu", "--precision=float32"]) == 0
    assert seen == ["float32", "float32"]


def test_a_workload_at_another_batch_size_counts_in_no_mean(monkeypatch, tmp_path):
    rows = [
        Row(name, "step", 1, 1.0, {"recorded": time})
        for name, time in [("volume", 2.0), ("volume-16k", 100.0), ("small", 8.0)]
    ]
    monkeypatch.setattr(Run, "measure", lambda *_: rows)
    assert main(["--device=cpu", f"--json={tmp_path / 'results.json'}"]) == 0
    means = json.loads((tmp_path / "results.json").read_text())["geometric_means"]
    assert means == {"step": {"recorded": pytest.approx(4)}}
