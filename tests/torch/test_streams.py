"""Streams, memory and CUDA graphs."""

import copy

import pytest
import torch

import ngpnet.torch as tcnn
from ngpnet import Pass
from ngpnet._runtime.allocator import MOST_SMALL_BYTES
from tests.torch.subjects import GRID, MLP, assert_close, make_module, points

pytestmark = pytest.mark.backends("cuda")


def eikonal_loss(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.square().mean() + (dx.norm(dim=1) - 1).square().mean()


def value_loss(module, x):
    return module(x).square().mean()


def test_all_passes_run_on_the_current_stream(device):
    module, late = make_module(device), points(device, 500)
    wanted = torch.autograd.grad(eikonal_loss(module, late), module.params)
    module, x = copy.deepcopy(module), torch.zeros_like(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # work on any other stream would read the zeros
        ours = torch.autograd.grad(eikonal_loss(module, x.copy_(late)), module.params)
    torch.cuda.synchronize()
    assert_close(ours, wanted, 0)


def test_scratch_comes_from_torchs_allocator_and_goes_back(device):
    module, x = make_module(device), points(device, 2**20)
    workspace = module.field.workspace_bytes(len(x), Pass("backward", saved=True, dparams=True))
    y = module(x)
    dy = torch.ones_like(y)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y.backward(dy)
    assert torch.cuda.max_memory_allocated() - before >= workspace > 0
    assert torch.cuda.memory_allocated() < before  # `saved` has gone too
    reserved = torch.cuda.memory_reserved()
    del x, y, dy
    tcnn.free_temporary_memory()
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.parametrize(("loss", "n"), [(value_loss, 2**15), (eikonal_loss, 500)])
def test_a_whole_training_step_can_be_captured(device, loss, n):
    x = points(device, n)

    def make_step(module):
        optimizer = torch.optim.Adam(module.parameters(), lr=1e-2, capturable=True)

        def step():
            optimizer.zero_grad()
            loss(module, x).backward()
            optimizer.step()

        return step

    eager, captured = make_module(device), make_module(device)
    eager_step, captured_step = make_step(eager), make_step(captured)
    eager_step()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        captured_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        captured_step()
    for _ in range(3):
        x.uniform_()
        graph.replay()
        eager_step()
    assert_close(captured.params, eager.params, 1e-6)


def test_a_capture_may_be_the_first_call_of_its_size(device):
    unshared = GRID | {"n_levels": 7}  # so that no other test has loaded its kernels
    module = tcnn.NetworkWithInputEncoding(3, 2, unshared, MLP, device=device, precision="float32")
    x, graph = points(device, 2**16), torch.cuda.CUDAGraph()

    def gradient(rows):
        return torch.autograd.grad(value_loss(module, x[:rows]), module.params)

    gradient(100)
    with torch.cuda.graph(graph):
        ours = gradient(len(x))
    graph.replay()
    assert_close(ours, gradient(len(x)), 0)


def test_streams_do_not_share_large_scratch(device):
    module, batches = make_module(device), [points(device, 2**20) for _ in range(2)]
    assert module.field.workspace_bytes(2**20, Pass("backward", dparams=True)) > MOST_SMALL_BYTES
    wanted = [torch.autograd.grad(value_loss(module, x), module.params)[0] for x in batches]
    twins, streams = (
        [copy.deepcopy(module) for _ in batches],
        [torch.cuda.Stream() for _ in batches],
    )
    torch.cuda.synchronize()
    for _ in range(3):
        ours = []
        for twin, stream, x in zip(twins, streams, batches, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7)  # so that both are enqueued before either runs
                ours += torch.autograd.grad(value_loss(twin, x), twin.params)
        torch.cuda.synchronize()
        assert_close(ours, wanted, 0)


def test_a_graph_keeps_its_scratch_when_the_cache_is_emptied(device):
    module, x, graph = make_module(device), points(device, 2**20), torch.cuda.CUDAGraph()

    def gradient():
        return torch.autograd.grad(value_loss(module, x) + eikonal_loss(module, x), module.params)

    wanted = gradient()
    with torch.cuda.graph(graph):
        ours = gradient()
    tcnn.free_temporary_memory()
    others = torch.zeros(2**27, device=device)
    graph.replay()
    assert_close(ours, wanted, 0)
    assert not others.any()


def test_a_table_that_is_made_in_pieces_has_the_same_values(device):
    module = tcnn.Encoding(3, {"otype": "HashGrid"}, seed=3, device=device)
    assert len(module.params) > 3 * 2**22
    assert torch.equal(module.params.cpu(), torch.from_numpy(module.field.initial_params(3)))
