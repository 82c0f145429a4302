"""`saved`, and compiling ahead, which only a GPU needs: the emulator runs on CPU tensors."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import ngpnet
from ngpnet import Pass
from ngpnet.jit import parallel
from ngpnet.operators import HashSample
from ngpnet.torch import hash_sample, operators, tensors
from tests.emulator import emulated_card, emulated_device
from tests.torch.subjects import assert_close, expected, make_module, points, record_passes
from tests.torch.test_pairs import Losses


@pytest.fixture
def emulated_module(monkeypatch):
    card = emulated_device(emulated_card().limits)  # which has loaded nothing yet

    def emulated_field(config, device, input_dtype):
        return ngpnet.Field(**json.loads(config), input_dtype=input_dtype, device=card)

    module = make_module("cpu")
    monkeypatch.setattr(tensors, "field_for", emulated_field)
    monkeypatch.setattr(tensors, "FEW_ROWS", 20)
    tensors.passes_for.cache_clear()
    yield module
    tensors.passes_for.cache_clear()


@pytest.fixture
def requested(monkeypatch):
    """The kernels that have been given to the compiler, for now or for later."""
    kernels = set()

    def spy(function, compile_one, given, **options):
        kernels.update(given)
        return function(compile_one, given, **options)

    for function in parallel.compile_all, parallel.compile_ahead:
        monkeypatch.setattr(f"ngpnet._runtime.device.{function.__name__}", partial(spy, function))
    return kernels


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_reads_what_its_forward_saved(emulated_module, is_compiled, monkeypatch):
    module, x, dy = emulated_module, points("cpu", 37), torch.randn(37, 2)
    calls = record_passes(monkeypatch)
    torch.compiler.reset()
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module
    gradients = torch.autograd.grad(call(x), module.params, dy)
    assert calls == ["forward() -> y saved", "backward(dy saved) -> dparams"]
    assert_close(gradients, expected("backward", x, module.params, dy)[1:])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_by_x_reads_no_table(emulated_module, is_compiled):
    module, x, dy = emulated_module, points("cpu", 37, grad=True), torch.randn(37, 2)
    wanted = expected("backward", x, module.params, dy)
    torch.compiler.reset()
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module
    y = call(x)
    module.params.data[module.field.spec.layout.n_network_params :] = torch.nan
    assert_close(torch.autograd.grad(y, (x, module.params), dy), wanted)


def test_saved_slopes_need_no_further_kernel(emulated_module, requested):
    module, x = emulated_module, points("cpu", 21, grad=True)

    def gradients(rows):
        (dx,) = torch.autograd.grad(module(x[:rows]).sum(), x, create_graph=True)
        module(x[:rows]).sum().backward()
        return torch.autograd.grad(dx[:20].square().sum(), module.params)

    unsaved = gradients(20)
    at_first = set(requested)
    assert_close(gradients(21), unsaved)
    assert requested == at_first != set()


def test_a_few_rows_save_nothing_and_more_need_no_further_kernel(
    emulated_module, requested, monkeypatch
):
    module, x, dy = emulated_module, points("cpu", 21), torch.randn(21, 2)
    calls = record_passes(monkeypatch)
    gradients = torch.autograd.grad(module(x[:20]), module.params, dy[:20])
    assert calls == ["forward() -> y", "backward(dy) -> dparams"]
    assert_close(gradients, expected("backward", x[:20], module.params, dy[:20])[1:])
    at_first = set(requested)
    module(x).backward(dy)
    assert requested == at_first != set()
    assert calls[2:] == ["forward() -> y saved", "backward(dy saved) -> dparams"]


def test_hash_sample_runs_the_gpus_kernels_for_each_item(monkeypatch):
    x, h = points("cpu", 2, 37, grad=True), torch.randn(2, 96, 2, requires_grad=True)
    sample = partial(hash_sample, offsets=[0, 32, 96], base_res=2)

    def results():
        y = sample(x, h)
        dx, dh = torch.autograd.grad(y.square().sum(), (x, h), create_graph=True)
        return y, dx, dh, *torch.autograd.grad(dx.square().sum() + dh.square().sum(), (x, h))

    def emulated_grid(*arguments, device):
        grid = HashSample(*arguments, device=emulated_card())
        assert grid.workspace_bytes(37) > 0
        return grid

    wanted = results()
    monkeypatch.setattr(operators, "_hash_sample_for", emulated_grid)
    assert_close(results(), wanted)


def test_each_pass_is_announced_before_the_call_that_needs_it(monkeypatch):
    module, x, heard = make_module("cpu"), points("cpu", 9, grad=True), []
    tensors.passes_for.cache_clear()
    passes = tensors.passes_for(module._config, x.device, None, "raise", x.dtype)
    field = SimpleNamespace(spec=passes.field.spec, prepare=lambda each, wait: heard.append(each))
    monkeypatch.setattr(passes, "field", field)
    for _ in range(2):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)
    assert heard == [
        [Pass("forward"), Pass("backward", dx=True, dparams=True)],
        Pass("double_backward", ddx=True, dx=True, dparams=True),
    ]


def test_the_kernels_carry_a_loss_on_values_through_the_second_order_pass(emulated_module):
    losses = Losses("cpu", module=emulated_module)
    assert_close(torch.autograd.grad(losses.total(), losses.inputs), losses.of_both)
