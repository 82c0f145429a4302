"""The warning for gradients that float16 has flushed, and the gradients that must not get it."""

import pytest
import torch
from torch.autograd import functional, grad

import ngpnet.torch as tcnn
from ngpnet.torch import flushing
from tests.torch.subjects import GRID, make_module, points

pytestmark = pytest.mark.filterwarnings("error:.*mostly zero in float16")


@pytest.fixture
def module(device):
    return make_module(device, "float16")


@pytest.fixture
def looks(monkeypatch):
    """A list that receives each gradient whose values are read."""
    seen, judge = [], flushing._is_mostly_flushed
    monkeypatch.setattr(flushing, "_is_mostly_flushed", lambda *a: seen.append(a[0]) or judge(*a))
    return seen


def warns_of(subject):
    return pytest.warns(UserWarning, match=f"{subject}.*output_dtype.*GradScaler")


def with_decoder(device):
    encoding = tcnn.Encoding(3, GRID, device=device)
    layers = torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
    decoder = torch.nn.Sequential(*layers).to(device)
    return lambda x: decoder(encoding(x).float())


def normals(f, x, scale=1.0):
    return grad(f(x).float().sum() * scale, x, create_graph=True)[0]


def eikonal(f, x):
    return (normals(f, x).norm(dim=-1) - 1).square().mean()


@pytest.mark.parametrize("leading", [(70,), (7, 10)], ids=str)
def test_a_tiny_loss_warns_once(module, device, leading):
    x = points(device, *leading)
    with warns_of("module's output") as caught:
        for _ in range(3):
            (module(x).float().sum() * 1e-9).backward()
    assert len(caught) == 1 and not module.params.grad.any()


def test_a_mean_over_millions_of_rows_warns_although_some_are_left(device, looks):
    module, x = tcnn.Encoding(3, {"otype": "Identity"}, device=device), points(device, 2**21)
    target = x + 0.05 * torch.randn_like(x)
    with warns_of("module's output"):
        (module(x.requires_grad_()).float() - target).square().mean().backward()
    assert 0.01 < looks[0].count_nonzero() / x.numel() < 0.5


def test_flushed_normals_warn_before_their_loss_turns_to_nan(module, device):
    with warns_of("module's output"):
        normal = normals(module, points(device, 70, grad=True), 1e-9)
    assert (normal / normal.norm(dim=-1, keepdim=True)).isnan().all()


def test_a_loss_on_normals_that_is_flushed_on_its_way_to_the_decoder_warns(device):
    loss = eikonal(with_decoder(device), points(device, 70, grad=True))
    with warns_of("module's derivatives"):
        (loss * 1e-4).backward()


def test_a_flushed_loss_on_values_warns_beside_a_healthy_one_on_normals(module, device):
    x = points(device, 70, grad=True)
    y = module(x).float()
    (normal,) = grad(y.sum(), x, create_graph=True)
    with warns_of("module's output"):
        (normal.square().sum() + y.sum() * 1e-9).backward()


@pytest.mark.parametrize("kind", ["small", "masked", "one", "fading", "infinite", "nan"])
def test_healthy_gradients_and_overflows_pass_in_silence(module, device, looks, kind):
    dy = torch.zeros(300, 2, device=device)
    if kind == "small":
        dy.normal_(0, 3e-7)
    elif kind == "masked":
        dy[::50] = 1e-5
    elif kind == "fading":  # as along a ray behind a surface
        dy[:, 0] = 1e-2 * 0.8 ** torch.arange(300, device=device)
    else:
        dy[3, 1] = {"one": 1.0, "infinite": 1e9, "nan": torch.nan}[kind]
    module(points(device, 300)).float().backward(dy)
    assert len(looks) == 1


def test_exact_zeros_from_autograd_pass_in_silence(module, device, looks):
    x = points(device, 70, grad=True)
    eikonal(with_decoder(device), x).backward()
    assert [bool(each.any()) for each in looks] == [True, True, False]
    functional.jvp(module, x, x)
    module(x).sgn().sum().backward()
    module(x[:0]).sum().backward()
    assert len(looks) == 7


def test_both_remedies_work_in_silence(module, device):
    x, wide = points(device, 70), make_module(device, "float16", output_dtype="float32")
    torch.amp.GradScaler(device).scale(module(x).float().sum() * 1e-9).backward()
    (wide(x).sum() * 1e-9).backward()
    assert module.params.grad.any() and wide.params.grad.any()


def test_a_scaler_that_starts_too_high_passes_in_silence(module, device, looks):
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**19)
    for _ in range(6):
        optimizer.zero_grad()
        scaler.scale(module(points(device, 70)).float()[3, 1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [bool(each.isfinite().all()) for each in looks] == [False] * 4 + [True] * 2


def test_only_the_first_backward_calls_are_watched(module, device, looks, monkeypatch):
    x = points(device, 70)
    for y in [module(x) for _ in range(2 * flushing.WATCHED_CALLS)]:
        y.sum().backward()
    assert len(looks) == flushing.WATCHED_CALLS
    monkeypatch.delattr(flushing.FlushWatch, "attach")
    (module(x).float().sum() * 1e-9).backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_types_with_a_wide_range_are_not_watched(looks, dtype):
    make_module("cpu", output_dtype=dtype)(points("cpu", 70)).sum().backward()
    assert not looks


def test_gradients_without_plain_values_are_not_read(module, device, looks):
    x = points(device, 5, grad=True)
    y = module(x)
    batch = torch.ones(3, *y.shape, dtype=y.dtype, device=device)
    grad(y, x, batch, retain_graph=True, is_grads_batched=True)
    torch.func.vmap(lambda dy: grad(y, x, dy, retain_graph=True))(batch)
    torch.func.jacrev(module)(x)
    grad(y, x, batch[0].to_sparse())
    assert not looks


@pytest.mark.backends("cuda")
def test_nothing_is_read_during_a_capture(module, device, looks):
    x, side, graph = points(device, 70), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        (wanted,) = grad(module(x).sum(), module.params)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        (replayed,) = grad(module(x).sum(), module.params)
    graph.replay()
    assert len(looks) == 1 and torch.equal(replayed, wanted)


@pytest.mark.backends("cuda")
def test_nothing_is_read_where_waiting_is_an_error(module, device, looks):
    total = module(points(device, 70)).sum()
    torch.cuda.set_sync_debug_mode("error")
    try:
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not looks and module.params.grad.any()
