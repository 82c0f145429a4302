import json

import pytest
import torch

from benchmarks.cases import WrongResultError
from benchmarks.networks.__main__ import main
from benchmarks.networks.shapes import Mlp, sampled
from benchmarks.networks.subject import Subject
from benchmarks.networks.work import KINDS
from tests.torch.conftest import backend  # noqa: F401  (skips a GPU that PyTorch cannot use)

SURFACE, HEAD = Mlp(5, 24, 2, 3, 300), Mlp(7, 16, 1, 3, 300, "ReLU")


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.N_CALLS", 1)
    monkeypatch.setattr("benchmarks.networks.__main__.KNOWN", (SURFACE, HEAD))


@pytest.mark.backends("cpu", "cuda")
def test_every_row_is_checked_and_timed_beside_its_rivals(device, tmp_path):
    graphs = ["--graphs"] if device == "cuda" else []
    assert main([f"--device={device}", f"--json={tmp_path / 'rows.json'}", *graphs]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["workload"] for row in rows] == ["5-24x2-3"] * 6 + ["7-16x1-3"] * 4
    for row in rows:
        has_autocast = device == "cuda" and row["kind"].endswith("/16")
        assert list(row["peer"]) == ["torch.nn", "autocast"][: 1 + has_autocast]
        assert min(row["microseconds"], *row["peer"].values()) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_other_weights_fail_the_check(kind):
    subject = Subject(SURFACE, [kind], "cpu")
    subject.plain[2].weight.detach().mul_(2)
    with pytest.raises(WrongResultError, match="y differs"):
        subject.check(kind, *subject.draw(50))


@pytest.mark.parametrize("kind", ["backward", "eikonal"])
def test_one_wrong_gradient_fails_the_check(kind):
    subject = Subject(SURFACE, [kind], "cpu")
    subject.plain[2].bias.register_hook(lambda gradient: 1.1 * gradient)
    with pytest.raises(WrongResultError, match=r"the gradient of layer1\.bias"):
        subject.check(kind, *subject.draw(50))


def test_only_the_rival_of_float16_may_use_tf32():
    for precision, expected in [("float16", True), ("float32", False)]:
        subject, seen = Subject(Mlp(3, 16, 1, 1, 4, precision=precision), [], "cpu"), []
        subject.plain.register_forward_hook(
            lambda *_, seen=seen: seen.append(torch.backends.cuda.matmul.allow_tf32)
        )
        x, dy = subject.draw(4)
        dict(subject.rivals(dy, None))["torch.nn"]("inference", x)
        assert seen == [expected]


def test_the_sample_is_repeatable_and_spans_the_sizes():
    shapes = list(map(sampled, range(400)))
    assert shapes[:9] == list(map(sampled, range(9)))
    spans = {"n_inputs": (3, 300), "width": (16, 512), "depth": (1, 8), "n_outputs": (1, 257)}
    for name, (least, most) in spans.items():
        sizes = [getattr(shape, name) for shape in shapes]
        assert min(sizes) == least
        assert 0.9 * most <= max(sizes) <= most
    assert min(shape.batch for shape in shapes) == 2**16
