"""`torch.compile`, and the operators that it meets."""

import pytest
import torch

from tests.torch.subjects import assert_close, expected, make_module, points


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch.compiler.reset()


def test_first_order_in_one_graph_for_any_batch(device):
    module = make_module(device)
    # Inductor takes half a minute to build C++ for the CPU; the graph that it gets is the same.
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, backend=compiler)
    for n, levels in ((70, None), (33, None), (200, None), (200, 1)):
        module.active_levels = levels
        x, dy = points(device, n), torch.randn(n, 2, device=device)
        y = compiled(x)
        assert_close(y, expected("forward", x, module.params, active_levels=levels))
        wanted = expected("backward", x, module.params, dy, active_levels=levels)
        assert_close(torch.autograd.grad(y, module.params, dy), wanted[1:])


def test_input_gradients_leading_axes_and_inference(device):
    module, x = make_module(device), points(device, 4, 5).double().requires_grad_()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    ours, wanted = (torch.autograd.grad(f(x).sum(), (x, module.params)) for f in (compiled, module))
    assert_close(ours, wanted)
    with torch.no_grad():
        assert torch.equal(compiled(x), module(x))


def test_float64_parameters_warn_while_compiling():
    module, x = make_module("cpu"), points("cpu", 9)
    wanted = module(x)
    with pytest.warns(UserWarning, match="params is float64"):
        y = torch.compile(module.double(), fullgraph=True, backend="aot_eager")(x)
    assert_close(y, wanted, 0)


def test_a_compiled_function_can_set_off_a_watched_backward():
    total = make_module("cpu", "float16")(points("cpu", 9)).float().sum()
    with pytest.warns(UserWarning, match="mostly zero in float16"):
        torch.compile(lambda total: (total * 1e-9).backward(), backend="eager")(total)


def test_a_compiled_function_traces_nothing_of_an_eager_calls_backward():
    module, x = make_module("cpu"), points("cpu", 9, grad=True)
    y, dy, graphs = module(x), torch.randn(9, 2), []
    wanted = expected("backward", x, module.params, dy)
    module.params.data = torch.stack([module.params.data] * 2, 1)[:, 0]  # Python makes it dense

    def note(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    torch.compile(lambda y: y.backward(dy), backend=note)(y)
    assert not graphs
    assert_close((x.grad, module.params.grad), wanted)


def test_a_second_derivative_is_right_or_raises(device):
    module, x = make_module(device), points(device, 9, grad=True)

    def eikonal_gradient(f):
        y = f(x)
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum() + y.sum(), module.params)

    wanted = eikonal_gradient(module)
    assert_close(eikonal_gradient(torch.compile(module, fullgraph=True, backend="eager")), wanted)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffer"):
        eikonal_gradient(torch.compile(module, fullgraph=True, backend="aot_eager"))


def test_a_transform_inside_the_graph(device):
    module, x, v = make_module(device).requires_grad_(False), points(device, 9), points(device, 9)

    def derivatives(x):
        return torch.func.grad(lambda x: module(x).sum())(x), torch.func.jvp(module, (x,), (v,))[1]

    compiled = torch.compile(derivatives, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), derivatives(x))


def test_a_compiled_step_that_calls_backward_twice(device):
    module, x = make_module(device), points(device, 9, grad=True)

    def step(x):
        (dx,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        dx.sum().backward()

    torch.compile(step, backend="eager")(x)
    wanted = expected("double_backward", x, module.params, torch.ones(9, 2), ddx=torch.ones(9, 3))
    assert_close((x.grad, module.params.grad), wanted[:2])


def test_the_operators_describe_their_results(device):
    module, x = make_module(device), points(device, 9)
    params, dy = module.params.detach(), torch.randn(9, 2, device=device)
    settings = module.native_tcnn_module.config, None
    for name, arguments in {
        "forward": (x, params, *settings, [True, False]),
        "backward": (x, params, dy, None, *settings, [False, True]),
        "double_backward": (x, params, dy, x, None, *settings, [True, False, True]),
    }.items():
        operator = getattr(torch.ops.ngpnet, name).default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_infers(device, strict):
    module, x = make_module(device), points(device, 9)
    exported = torch.export.export(module, (points(device, 9),), strict=strict)
    assert_close(exported.module()(x), module(x), 0)
