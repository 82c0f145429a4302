"""Plain tensors stay below Python, and every other kind still gets there."""

import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import ngpnet
from ngpnet.torch.internals import exchange_api, inspector, tensor_traits, watches_frames
from tests.torch.subjects import assert_close, expected, make_module, points


@pytest.fixture(autouse=True, params=["exported", "by-attributes"])
def _either_inspection(request):
    """The second is that of a PyTorch without DLPack's C table."""
    inspector.__init__(exchange_api if request.param == "exported" else None, tensor_traits)
    yield
    inspector.__init__(exchange_api, tensor_traits)


class Subclass(torch.Tensor):
    pass


ODD_FORMS = {
    "subclass": lambda t: t.as_subclass(Subclass),
    "negated": lambda t: (-t)._neg_view(),
    "offset": lambda t: torch.cat([t[:1], t])[1:],
    "strided": lambda t: torch.stack([t, -t], -1)[..., 0],
}


def results(module, x, params, dy):
    x, params = x.detach().requires_grad_(), params.detach().requires_grad_()
    y = module(x, params=params)
    return y, *torch.autograd.grad(y, (x, params), dy)


@pytest.mark.parametrize("form", ODD_FORMS)
@pytest.mark.parametrize("name", ["x", "params", "dy"])
def test_an_odd_tensor_gives_the_bits_of_a_plain_one(device, name, form):
    module, dy = make_module(device), torch.randn(9, 2, device=device)
    plain = {"x": points(device, 9), "params": module.params.detach(), "dy": dy}
    odd = plain | {name: ODD_FORMS[form](plain[name])}
    for ours, wanted in zip(results(module, **odd), results(module, **plain), strict=True):
        assert wanted.any() and torch.equal(ours, wanted)


def test_the_backward_of_an_eager_call_can_be_traced_or_given_a_tangent(device):
    module, x = make_module(device), points(device, 9)
    y, (first, second) = module(x), torch.randn(2, 9, 2, device=device)
    wanted = expected("backward", x, module.params, second)[1]

    def gradient(dy):
        return torch.autograd.grad(y, module.params, dy, retain_graph=True)[0]

    assert_close(make_fx(gradient)(first)(second), wanted)
    with forward_ad.dual_level():
        dual = gradient(forward_ad.make_dual(first, second.clone()))
        assert_close(forward_ad.unpack_dual(dual).tangent, wanted)


def test_a_backward_checks_parameters_that_were_swapped_after_its_forward(device):
    module = make_module(device)
    y = module(points(device, 9))
    module.params.data = module.params.data[:-1]
    with pytest.raises(ValueError, match="params has shape"):
        y.backward(torch.ones_like(y))


def test_memory_that_is_not_aligned_is_refused():
    x = torch.frombuffer(bytearray(32), dtype=torch.float32, count=6, offset=2).view(2, 3)
    with pytest.raises(ValueError, match="not aligned"):
        make_module("cpu")(x)


def test_a_warning_about_a_conversion_points_at_the_modules_caller():
    with pytest.warns(UserWarning, match="float64") as caught:
        make_module("cpu").double()(points("cpu", 9))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.skipif(watches_frames(), reason="this PyTorch cannot tell whether it is compiling")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_plain_call_and_its_backward_enter_few_of_our_python_functions(device, dtype):
    module, x, dy = (
        make_module(device),
        points(device, 9).to(dtype),
        torch.ones(9, 2, device=device),
    )
    package, entered = Path(ngpnet.__file__).parent, []

    def note(frame, event, _):
        if event == "call" and package in Path(frame.f_code.co_filename).parents:
            entered.append(frame.f_code.co_name)

    module(x).backward(dy)
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            module(x).backward(dy)
        finally:
            sys.setprofile(None)
    # A CPU's stream comes from a lambda.
    assert set(entered) - {"<lambda>"} == {"forward", "params_of"}
