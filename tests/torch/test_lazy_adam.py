import copy
import io
import weakref

import pytest
import torch
from torch.nn import Parameter
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ngpnet.torch import LazyAdam
from tests.torch.subjects import make_module, points

SETTINGS = {"lr": 1e-2, "betas": (0.85, 0.99), "eps": 1e-4, "weight_decay": 0.1}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def awkward_parameters(device):
    torch.manual_seed(1)
    flat = torch.randn(400, device=device)
    image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    tensors = [flat[0], flat[1:8], flat[10:100:3], flat[100:160].view(6, 10).T, flat[:0], image]
    tensors += [torch.randn(size, device=device) for size in (9001, *range(1, 40))]
    return [Parameter(tensor) for tensor in tensors]


def take_steps(optimizer, seeds, after_each=lambda: None):
    for seed in seeds:
        torch.manual_seed(seed)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn(param.shape, device=param.device)
        optimizer.step()
        after_each()


def test_dense_gradients_give_adamws_results_with_groups_and_a_scheduler(device):
    results = []
    for kind in (LazyAdam, AdamW):
        params = awkward_parameters(device)
        other = {"params": params[5:], "betas": (0.5, 0.9), "weight_decay": 0, "eps": 0.1}
        optimizer = kind([{"params": params[:5]}, other], **SETTINGS)
        take_steps(optimizer, range(8), OneCycleLR(optimizer, [0.02, 0.05], total_steps=9).step)
        results.append(params)
    assert_close(*results)


def test_each_element_follows_an_adamw_that_sees_only_its_own_gradients(device):
    param = Parameter(torch.randn(24, device=device))
    singles = [Parameter(each.clone()) for each in param.detach()]
    ours, theirs = LazyAdam([param], **SETTINGS), AdamW(singles, **SETTINGS)
    start = param.detach().clone()
    for _ in range(10):
        param.grad = torch.randn_like(param) * (torch.rand_like(param) < 0.4)
        param.grad[:5] = -0.0
        for single, gradient in zip(singles, param.grad, strict=True):
            single.grad = gradient.clone() if gradient else None
        ours.step()
        theirs.step()
    assert_close(param, torch.stack(singles))
    assert torch.equal(param[:5], start[:5])
    counts = [float(theirs.state[single].get("step", 0)) for single in singles]
    assert ours.state[param]["step"].tolist() == counts


def test_sparse_gradients_and_absent_ones(device):
    tables = [torch.nn.Embedding(9, 3, sparse=sparse, device=device) for sparse in (True, False)]
    tables[1].load_state_dict(tables[0].state_dict())
    idle, start = Parameter(torch.ones(2, device=device)), tables[0].weight.detach().clone()
    for table in tables:
        optimizer = LazyAdam([table.weight, idle], **SETTINGS)
        table(torch.tensor([1, 1, 4], device=device)).square().sum().backward()
        optimizer.step()
        assert idle not in optimizer.state
    assert torch.equal(tables[0].weight, tables[1].weight)
    assert (tables[0].weight != start).any(dim=1).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize("decay", [0.5, 0, None])
def test_a_group_treats_a_modules_layers_apart_from_its_tables(device, decay):
    module, plain = copy.deepcopy(make_module(device)), Parameter(torch.ones(5, device=device))
    views = {name: Parameter(view.clone()) for name, view in module.named_views().items()}
    layers, tables = ([v for k, v in views.items() if k.startswith(s)] for s in ("layer", "grid"))
    twin = copy.deepcopy(plain)
    group = {"network_lr_factor": 0.1, "network_weight_decay": decay}
    ours = LazyAdam([{"params": [module.params, plain], **group}], **SETTINGS)
    network = {"params": layers, "lr": 1e-3, "weight_decay": 0.1 if decay is None else decay}
    theirs = AdamW([network, {"params": [*tables, twin]}], **SETTINGS)
    for _ in range(3):
        module.params.grad, plain.grad = torch.randn_like(module.params), torch.randn_like(plain)
        twin.grad = plain.grad
        for name, gradient in module.named_views(module.params.grad).items():
            views[name].grad = gradient
        ours.step()
        theirs.step()
    assert_close([module.named_views(), plain], [views, twin])


def test_a_scaler_unscales_and_skips_without_waiting(device):
    scaled, plain, x = make_module(device), make_module(device), points(device, 50)
    ours, theirs = (LazyAdam(module.parameters(), **SETTINGS) for module in (scaled, plain))
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for index, weight in enumerate([1, float("inf"), 1, 1]):
        ours.zero_grad()
        scaler.scale(weight * scaled(x).square().mean()).backward()
        if index == 2:
            scaler.unscale_(ours)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            scaler.step(ours)
            scaler.update()
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        if weight == 1:
            theirs.zero_grad()
            plain(x).square().mean().backward()
            theirs.step()
    assert scaler.get_scale() == 512
    assert_close([scaled.params, scaled.params.grad], [plain.params, plain.params.grad])


@pytest.mark.parametrize("earlier", [LazyAdam, AdamW])
def test_training_resumes_from_its_own_checkpoint_or_adamws(device, earlier):
    params, resumed = awkward_parameters(device), awkward_parameters(device)
    first, second = earlier(params, **SETTINGS), LazyAdam(resumed)
    take_steps(first, range(3))
    take_steps(second, [9])  # a state for the checkpoint to replace
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    for old, new in zip(params, resumed, strict=True):
        new.detach().copy_(old)
    third = copy.deepcopy(second)
    for optimizer in (first, second, third):
        take_steps(optimizer, range(3, 6))
    assert_close([resumed, third.param_groups[0]["params"]], [params, params])


def test_it_follows_a_parameter_and_a_state_that_were_replaced(device):
    param = Parameter(torch.zeros(4))
    optimizer = LazyAdam([param], lr=1)
    take_steps(optimizer, [0])
    param.grad, param.data = None, torch.zeros(6, device=device)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(4,\), but its parameter has \(6,\)"):
        take_steps(optimizer, [0])
    optimizer.state.clear()
    take_steps(optimizer, [0])
    assert_close(param.detach(), -param.grad.sign())


def test_it_lets_go_of_a_parameter_that_was_taken_out():
    optimizer = LazyAdam([Parameter(torch.zeros(4)), Parameter(torch.zeros(2))])
    take_steps(optimizer, [0])
    removed = weakref.ref(optimizer.param_groups[0]["params"].pop())
    del optimizer.state[removed()]
    take_steps(optimizer, [0])
    assert removed() is None


def test_a_step_is_a_write_in_place_and_returns_its_closures_loss(device):
    param = Parameter(torch.ones(3, device=device))
    pending = param.square().sum()

    def closure():
        param.sum().backward()
        return "loss"

    with torch.no_grad():
        assert LazyAdam([param]).step(closure) == "loss"
        assert LazyAdam([param]).step(closure=closure) == "loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


class Overriding(LazyAdam):
    def step(self):
        return super().step()


@pytest.mark.parametrize("kind", [LazyAdam, Overriding])
@pytest.mark.parametrize(
    "register, value_seen",
    [
        (LazyAdam.register_step_pre_hook, 0),
        (LazyAdam.register_step_post_hook, -1),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 0),
        (lambda _, hook: register_optimizer_step_post_hook(hook), -1),
    ],
    ids=["before", "after", "before-any", "after-any"],
)
def test_each_kind_of_hook_runs_once_a_step(kind, register, value_seen):
    param, seen = Parameter(torch.zeros(1)), []
    optimizer, param.grad = kind([param], lr=1), torch.ones(1)
    with register(optimizer, lambda *_: seen.append(param.item())):
        optimizer.step()
    assert seen == [pytest.approx(value_seen)]


def test_the_profiler_sees_a_step_and_the_clearing_of_gradients():
    optimizer = LazyAdam([Parameter(torch.zeros(1))])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.zero_grad()
        optimizer.step()
    names = [event.name for event in profile.events() if event.name.startswith("Optimizer")]
    assert names == ["Optimizer.zero_grad#LazyAdam.zero_grad", "Optimizer.step#LazyAdam.step"]


def test_gradients_are_cleared_to_none_or_to_zeros():
    params = [Parameter(torch.zeros(1)) for _ in range(3)]
    optimizer = LazyAdam([{"params": params[:2]}, {"params": params[2:]}])
    take_steps(optimizer, [0])
    optimizer.zero_grad(set_to_none=False)
    assert [param.grad.item() for param in params] == [0, 0, 0]
    optimizer.zero_grad()
    assert [param.grad for param in params] == [None] * 3


@pytest.mark.backends("cuda")
def test_a_graph_made_by_hand_reads_a_tensor_rate(device):
    param, rate = Parameter(torch.zeros(5, device=device)), torch.tensor(1.0, device=device)
    optimizer, graph = LazyAdam([param], rate), torch.cuda.CUDAGraph()
    param.grad = torch.ones_like(param)
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for value in (2, 4):
        rate.fill_(value)
        graph.replay()
    assert_close(param.detach(), torch.full_like(param, -7))


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr is -1"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\] is 1"),
        ({"betas": (0.9,)}, ValueError, "two numbers"),
        ({"network_weight_decay": -1}, ValueError, "network_weight_decay is -1"),
        ({"network_lr_factor": 0.1}, ValueError, "`params` of an ngpnet module"),
        ({"amsgrad": True}, ValueError, "amsgrad"),
        ({"params": [torch.ones(2, dtype=torch.float16)]}, TypeError, "torch.float16"),
        ({"params": [torch.ones(2, device="meta")]}, ValueError, '"meta"'),
    ],
)
def test_a_bad_group_is_refused(group, error, message):
    optimizer = LazyAdam([torch.ones(1)])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [torch.ones(2)]} | group)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("name", ["gradient", "exp_avg", "exp_avg_sq", "step"])
@pytest.mark.parametrize(
    "change",
    [lambda t: (-t)._neg_view(), lambda t: t.T.contiguous().T, lambda t: t.repeat(1, 2)[:, :3]],
    ids=["negated", "transposed", "strided"],
)
def test_an_odd_gradient_or_state_gives_the_bits_of_a_plain_one(device, name, change):
    results = []
    for form in (change, torch.clone):
        param = Parameter(torch.ones(3, 3, device=device))
        optimizer = LazyAdam([param], **SETTINGS)
        take_steps(optimizer, [0])
        state = optimizer.state[param]
        state["step"][0] = 5
        if name == "gradient":
            param.grad = form(param.grad)
        else:
            state[name] = form(state[name])
        optimizer.step()
        results.append(torch.stack([each.float() for each in (param, *state.values())]))
    assert torch.equal(*results)


def test_a_step_that_raises_has_changed_no_parameter(device):
    params = [Parameter(torch.zeros(2, device=device)) for _ in range(2)]
    optimizer = LazyAdam(params)
    optimizer.state[params[1]]["exp_avg"] = torch.zeros(2, 1, device=device)
    with pytest.raises(ValueError, match="exp_avg has shape"):
        take_steps(optimizer, [0])
    assert not any(param.any() for param in params)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.float64, torch.int32, torch.int64]
)
def test_a_state_of_another_type_is_converted(device, dtype):
    param = Parameter(torch.zeros(2, device=device))
    optimizer = LazyAdam([param])
    take_steps(optimizer, [0])
    optimizer.state[param]["step"] = torch.tensor([3, 7], dtype=dtype, device=device)
    optimizer.step()
    assert optimizer.state[param]["step"].tolist() == [4, 8]


@pytest.mark.parametrize("steps", [2**15 - 2, 70000])
@pytest.mark.parametrize(
    ("betas", "count_bytes"), [((0.9, 0.999), 2), ((0.9, 0.9999), 4), ((1 - 2**-13, 0.99), 4)]
)
def test_short_counts_serve_where_a_long_run_still_gives_adamws_results(
    device, betas, count_bytes, steps
):
    results = []
    for kind in (AdamW, LazyAdam):
        param = Parameter(torch.zeros(9, device=device))
        optimizer = kind([param], lr=1, betas=betas, weight_decay=0)
        moments = {name: torch.ones_like(param) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = moments | {"step": torch.tensor(float(steps))}
        take_steps(optimizer, range(4))
        results.append(param)
    assert_close(*results)
    assert optimizer.state[param]["step"].element_size() == count_bytes


def test_counts_grow_long_when_a_beta_is_raised(device):
    param = Parameter(torch.zeros(2, device=device))
    optimizer = LazyAdam([param])
    take_steps(optimizer, [0])
    optimizer.state[param]["step"].fill_(2**15 - 2)
    optimizer.param_groups[0]["betas"] = 0.9, 0.9999
    take_steps(optimizer, range(3))
    assert optimizer.state[param]["step"].tolist() == [2**15 + 1] * 2
