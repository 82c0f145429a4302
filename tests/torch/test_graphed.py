"""A graphed step does what the plain one does. On the CPU, which has no graphs, it is the same."""

import copy
import inspect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import ngpnet.torch as tcnn
from ngpnet.torch import LazyAdam, graphed, graphs, trees
from tests.torch.subjects import GRID, assert_close, make_module, points

on_gpu = pytest.mark.backends("cuda")
ADAMS = [LazyAdam, Adam, AdamW]


class Run:
    """A model with layers of both libraries, and its step. `n_run` counts what was no replay."""

    def __init__(self, device, kind=LazyAdam, is_graphed=True, body=None):
        torch.manual_seed(0)
        self.device, self.field, self.n_run = device, make_module(device), 0
        self.model = torch.nn.Sequential(self.field, torch.nn.Linear(2, 1, device=device))
        self.optimizer = kind(self.model.parameters(), lr=1e-2)

        def step(*arguments, **keywords):
            self.n_run += 1
            return (body or Run.train)(self, *arguments, **keywords)

        self.step = graphed(optimizers=[self.optimizer])(step) if is_graphed else step

    def loss(self, x):
        return (self.model(x) - x[:, :1] + 0.1 * torch.randn_like(x[:, :1])).square().mean()

    def train(self, x, weight=1):
        self.optimizer.zero_grad()
        loss = weight * self.loss(x)
        loss.backward()
        self.optimizer.step()
        return loss

    def steps(self, sizes, *arguments):
        return [self.step(points(self.device, n), *arguments) for n in sizes]

    def gradients(self):
        return [param.grad.clone() for param in self.model.parameters()]


def compare(device, script, *, most_run, kind=LazyAdam, body=None):
    """Follows `script(run)` with a plain step and a graphed one, and returns the second's run."""
    found = []
    for is_graphed in (False, True):
        run = Run(device, kind, is_graphed, body)
        results = trees.leaves(script(run))
        found.append([*results, *run.model.parameters(), torch.rand(3, device=device)])
    assert_close(found[1], found[0], 2e-5)
    assert run.n_run <= most_run or device == "cpu"
    return run


@pytest.mark.parametrize("kind", ADAMS)
def test_each_call_is_one_step_with_fresh_inputs_random_numbers_and_rate(device, kind):
    def script(run):
        schedule = lr_scheduler.ExponentialLR(run.optimizer, 0.8)
        results = []
        for _ in range(12):
            results += run.steps([50]) + run.gradients()
            schedule.step()
        return results

    run = compare(device, script, most_run=4, kind=kind)
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(1e-2 * 0.8**12)
    assert type(run.optimizer.param_groups[0]["lr"]) is float


@pytest.mark.parametrize(("kind", "most_run"), [(LazyAdam, 4), (Adam, 10), (SGD, 10)])
def test_a_setting_that_the_device_cannot_read_is_still_followed(device, kind, most_run):
    def script(run):
        schedule = lr_scheduler.OneCycleLR(run.optimizer, 0.03, total_steps=11)
        return [(run.steps([50]), schedule.step())[0] for _ in range(10)]

    compare(device, script, most_run=most_run, kind=kind)


def test_shapes_arguments_and_active_levels_each_have_their_graph(device):
    def script(run):
        results = []
        for n, weight, levels in [(50, 1, None), (70, 1, None), (50, 3, None), (50, 1, 2)] * 7:
            run.field.active_levels = levels
            results += run.steps([n], weight) + run.gradients()
        return results

    compare(device, script, most_run=13)


@on_gpu
@pytest.mark.parametrize("kind", ADAMS)
def test_a_scaler_skips_and_grows(device, kind):
    def body(run, x, weight):
        run.optimizer.zero_grad()
        with torch.autocast(device):
            loss = run.loss(x)
        run.scaler.scale(weight * loss).backward()
        run.scaler.step(run.optimizer)
        run.scaler.update()
        return loss

    def script(run):
        run.scaler = torch.amp.GradScaler(init_scale=256, growth_interval=3)
        results = []
        for weight in [1.0] * 6 + [np.inf] + [1.0] * 4:
            results += run.steps([50], torch.tensor(weight))
        assert run.scaler.get_scale() == 1024
        return results

    compare(device, script, most_run=4, kind=kind, body=body)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_calls(device, set_to_none):
    def body(run, x, updates):
        run.loss(x).backward()
        if updates:
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none)

    def script(run):
        results = []
        for _ in range(7):
            run.steps([50, 300], False)
            results += run.gradients()
            run.steps([60], True)
        return results

    compare(device, script, most_run=12, body=body)


def test_the_update_may_follow_outside(device):
    def script(run):
        for _ in range(8):
            run.optimizer.zero_grad()
            run.steps([50])
            run.optimizer.step()
        return []

    compare(device, script, most_run=4, body=lambda run, x: run.loss(x).backward())


@pytest.mark.parametrize("kind", [LazyAdam, Adam])
def test_it_follows_a_loaded_checkpoint_and_a_frozen_parameter(device, kind):
    def script(run):
        run.train(points(device, 50))  # a state from before `graphed`
        saved = copy.deepcopy(run.optimizer.state_dict())
        results = run.steps([50] * 6)
        run.optimizer.load_state_dict(saved)
        results += run.steps([50] * 6)
        run.field.requires_grad_(False)
        return results + run.steps([50] * 6)

    compare(device, script, most_run=10, kind=kind)


class Rays(NamedTuple):
    x: torch.Tensor
    name: str


@dataclass(frozen=True)
class Outcome:
    loss: torch.Tensor
    more: dict


def test_arguments_and_results_may_be_nested_and_an_argument_written(device):
    def body(run, batch, *, total):
        x = batch["rays"][0].x.requires_grad_()
        (normals,) = torch.autograd.grad(run.field(x).sum(), x, create_graph=True)
        loss = run.train(x.detach(), normals.square().mean())
        total += loss.detach()
        return Outcome(loss, {"normals": [normals]})

    def script(run):
        total = torch.zeros((), device=device)
        batches = [{"rays": [Rays(points(device, 100)[::2], "a")]} for _ in range(7)]
        return [run.step(batch, total=total) for batch in batches], total

    compare(device, script, most_run=4, body=body)


def test_tensors_of_any_type_and_layout_pass_in_and_out(device):
    step = tcnn.graphed(lambda *tensors: [each.clone() for each in tensors], warmup=1)

    def batch(start):
        numbers = torch.arange(start, start + 12.0, device=device).view(3, 4)
        others = numbers.long(), numbers.half(), numbers.to(torch.uint16), numbers > 5
        return numbers, numbers.T, numbers[:, ::2], numbers[0, 0], numbers[:0], *others

    batches = [batch(start) for start in range(5)]
    results = [step(*each) for each in batches]
    for ours, given in zip(results, batches, strict=True):
        assert [(t.dtype, t.tolist()) for t in ours] == [(t.dtype, t.tolist()) for t in given]


def test_stochastic_interpolation_draws_afresh(device):
    def gradients(decorate):
        module = tcnn.Encoding(3, GRID | {"stochastic_interpolation": True}, device=device)
        step = decorate(lambda x: torch.autograd.grad(module(x).sum(), module.params)[0])
        torch.manual_seed(0)
        x = points(device, 70)
        return torch.stack([step(x) for _ in range(6)])

    found = gradients(graphed)
    assert len(found.unique(dim=0)) == 6
    assert torch.equal(found, gradients(lambda step: step))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@on_gpu
@pytest.mark.parametrize(
    "fault", ["item()", "cpu()", "synchronize()", "x[x > 0.5]", "torch.tensor(", "other.step()"]
)
def test_a_step_that_cannot_be_captured_names_its_line_and_changes_nothing(device, fault):
    def body(run, x, fails):
        loss = run.train(x)
        choices = [
            lambda: loss.item(),
            lambda: loss.cpu(),
            lambda: torch.cuda.synchronize(),
            lambda: x[x > 0.5],
            lambda: torch.tensor([1.0, 2.0], device=device),
            lambda: other.step(),
        ]
        if fails:
            choices[line_of(body, fault) - line_of(body, "item()")]()
        return loss

    def script(run):
        results = run.steps([50] * 5, False) + run.steps([50] * 2, True)
        x = points(device, 50)
        for _ in range(2 * hasattr(run.step, "__wrapped__")):
            with pytest.raises(RuntimeError, match=f"{__file__}, line {line_of(body, fault)}: "):
                run.step(x, True)
        return results + run.gradients() + [run.train(x).detach()] + run.steps([50] * 5, False)

    other = SGD([torch.ones(1)])
    compare(device, script, most_run=11, body=body)


@on_gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_an_autograd_graph_that_is_held_outside_is_named_as_the_cause(device):
    run = Run(device)
    held = run.loss(points(device, 50))
    with pytest.raises(RuntimeError, match=r"loss.backward\(\).*outside the function"):
        run.steps([50] * 4)
    del held
    run.steps([50] * 3)
    assert run.optimizer.state[run.model[1].bias]["step"] == 6


def swallow_a_wait(run, x):
    try:
        x.sum().item()
    except RuntimeError:
        return


@on_gpu
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda run, x: run.schedule.step(), r"scheduler.step\(\) outside"),
        (lambda run, x: torch.rand(1), "random numbers on the CPU"),
        (swallow_a_wait, "caught the error"),
    ],
)
def test_what_a_replay_would_silently_leave_out_is_refused(device, extra, message):
    run = Run(device, body=lambda run, x: (run.train(x), extra(run, x)))
    run.schedule = lr_scheduler.StepLR(run.optimizer, 100)
    with pytest.raises(RuntimeError, match=message):
        run.steps([50] * 4)
    assert run.optimizer.param_groups[0]["lr"] == 1e-2
    assert run.optimizer.state[run.model[1].bias]["step"] == 3


@on_gpu
def test_graphs_share_their_memory_gradients_included(device):
    table = torch.nn.Parameter(torch.zeros(2**24, device=device))
    optimizer = LazyAdam([table])

    @graphed(optimizers=[optimizer])
    def step(x):
        optimizer.zero_grad()
        (table * x.sum()).sum().backward()
        optimizer.step()

    reserved = []
    for n in range(1, 9):
        for _ in range(5):
            step(torch.ones(n, device=device))
        assert torch.all(table.grad == n)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[1] < table.nbytes
    gradient = table.grad
    del step
    torch.cuda.empty_cache()
    assert torch.all(gradient == 8)


@on_gpu
def test_their_number_is_bounded_and_a_new_kind_of_call_gets_its_turn(device, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "CALLS_TO_DISPLACE", 6)
    sizes = [50] * 9 + [60] * 9 + [70] * 20 + [50] * 9
    run = compare(device, lambda run: run.steps(sizes), most_run=19)
    assert run.n_run == 4 + 3 + (6 + 3) + 3


@on_gpu
def test_it_warns_if_no_call_is_like_another(device, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_COUNTED", 4)
    step, x = graphed(lambda x, number: x * number), points(device, 1)
    with pytest.warns(UserWarning, match="pass a number that varies as a tensor"):
        assert all(torch.equal(step(x, number), x * number) for number in range(5))


@on_gpu
def test_bad_arguments_and_results_are_refused(device):
    step, x = graphed(lambda x, result=None: result), points(device, 1, grad=True)
    with pytest.raises(ValueError, match="has a grad_fn"):
        step(2 * x)
    with pytest.raises(TypeError, match="one is a ndarray"):
        step(x, np.ones(2))
    with pytest.raises(TypeError, match="not a range"):
        step(x, range(2))
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        graphed(print, optimizers=[SGD([x, torch.ones(1)])])()


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="not a Tensor"):
        graphed(optimizers=[torch.ones(1)])
    with pytest.raises(TypeError, match="optimizers="):
        graphed([])
    with pytest.raises(ValueError, match="warmup is 0"):
        graphed(warmup=0)


def test_trees_keep_their_form():
    tree = [Outcome(1, {"a": Rays(2, 3)}), (4,)]
    assert trees.map_leaves(tree, str) == [Outcome("1", {"a": Rays("2", "3")}), ("4",)]
    assert trees.leaves(tree) == [1, 2, 3, 4]
    assert trees.outline(tree, type) != trees.outline([tree[0], [4]], type)
