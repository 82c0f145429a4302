from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from ngpnet.operators import feconv_tables
from ngpnet.torch import feconv, hash_sample
from tests.operators.arrays import assert_close
from tests.operators.test_hash_sample import SMALL, TOLERANCE
from tests.reference import feconv as matrices
from tests.reference.hash_sample import HashSampleReference

REFERENCE = HashSampleReference(*SMALL.settings)
BUFFERS = SMALL.buffers(2, 70)
NAMES = ("x", "h", "dy", "ddx", "ddh")


def tensors(device):
    return [torch.tensor(BUFFERS[name], device=device, requires_grad=True) for name in NAMES]


def sample(x, h, **options):
    offsets = torch.tensor(SMALL.settings[0], dtype=torch.int32, device=x.device)
    return hash_sample(x, h, offsets, SMALL.beta, SMALL.base_res, **options)


def assert_all_close(ours, expected):
    for tensor, array in zip(ours, expected, strict=True):
        assert_close(tensor.detach().cpu().numpy(), array, TOLERANCE)


def test_hash_sample_to_second_order(device):
    x, h, dy, ddx, ddh = tensors(device)
    arrays = [BUFFERS[name] for name in NAMES]
    y = sample(x, h)
    first = grad(y, (x, h), dy, create_graph=True)
    second = grad(first, (x, h, dy), (ddx, ddh))
    assert_all_close([y], [REFERENCE.forward(*arrays[:2])])
    assert_all_close(first, REFERENCE.backward(*arrays[:3]))
    assert_all_close(second, REFERENCE.double_backward(*arrays))


def test_a_third_derivative_raises_but_those_of_second_order_are_given(device):
    x, h, dy, ddx, ddh = tensors(device)
    first = grad(sample(x, h), (x, h), dy, create_graph=True)
    *curvature, ddy = grad(first, (x, h, dy), (ddx, ddh), create_graph=True)
    expected = REFERENCE.double_backward(*(BUFFERS[name] for name in NAMES))[:2]
    # The Hessian is symmetric, and <dy, ddy> is the function that was differentiated.
    assert_all_close(grad(curvature, (ddx, ddh), (ddx, ddh), retain_graph=True), expected)
    assert_all_close(grad(ddy, (x, h), dy, retain_graph=True), expected)
    assert_all_close(
        grad(ddy, (ddx, ddh), dy, retain_graph=True),
        [each.detach().cpu().numpy() for each in first],
    )
    with pytest.raises(RuntimeError, match="no third derivative"):
        grad(curvature[0].sum(), h)


def test_without_calc_grad_only_a_shared_table_gets_a_gradient(device):
    x, h, *_ = tensors(device)
    sample(x, h[:1].expand(2, -1, -1), calc_grad=False).sum().backward()
    dh = REFERENCE.backward(BUFFERS["x"], BUFFERS["h"], np.ones_like(BUFFERS["dy"]))[1]
    assert x.grad is None
    assert_all_close([h.grad[0]], [dh.sum(0)])


def test_hash_sample_in_forward_mode_and_under_vmap(device):
    x, h, _, ddx, ddh = (tensor.detach() for tensor in tensors(device))
    y, slope = torch.func.jvp(sample, (x, h), (ddx, ddh))
    assert_all_close([slope], REFERENCE.double_backward(*(BUFFERS[name] for name in NAMES))[2:])
    mapped = torch.func.vmap(sample, (0, None))(torch.stack([x, x.flip(1)]), h)
    assert torch.equal(mapped, torch.stack([y, y.flip(1)]))
    mapped = torch.func.vmap(sample, (None, 0))(x, torch.stack([h, 2 * h]))
    assert torch.equal(mapped, torch.stack([y, 2 * y]))


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_tensor_of_offsets_is_read_under_a_transform(device, made_inside):
    x, h, dy, *_ = (tensor.detach() for tensor in tensors(device))
    offsets = torch.tensor(SMALL.settings[0], device=device)

    def loss(x):
        rows = offsets + 0 if made_inside else offsets
        return (hash_sample(x, h, rows, SMALL.beta, SMALL.base_res) * dy).sum()

    expected = REFERENCE.backward(*(BUFFERS[name] for name in NAMES[:3]))[0]
    assert_all_close([torch.func.grad(loss)(x)], [expected])


@pytest.mark.parametrize("n_items", [0, 2])
def test_rows_before_the_first_level_get_no_gradient(device, n_items, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    x = torch.rand(n_items, 5, 2, device=device)
    h = torch.randn(n_items, 19, 2, device=device, requires_grad=True)
    sum(hash_sample(x, h, [3, 19], base_res=3).sum() for _ in range(2)).backward()
    assert not h.grad[:, :3].any()
    assert h.grad.sum().item() == pytest.approx(2 * n_items * 5 * 2)  # corners' weights sum to 1


def test_autocast_computes_in_float32(device):
    x, h, *_ = tensors(device)
    with torch.autocast(device, torch.bfloat16):
        y = sample(x, h.bfloat16())
    assert torch.equal(y, sample(x, h.bfloat16().float()))


@pytest.mark.backends("cpu")
def test_a_compiled_caller_keeps_the_second_order(device):
    x, h, dy, ddx, ddh = tensors(device)
    y = torch.compile(lambda x, h: sample(x, h) * 1, backend="eager")(x, h)
    second = grad(grad(y, (x, h), dy, create_graph=True), (x, h, dy), (ddx, ddh))
    assert_all_close(second, REFERENCE.double_backward(*(BUFFERS[name] for name in NAMES)))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.zeros(5, 3)}, ValueError, "x has shape"),
        ({"x": torch.zeros(2, 5, 4)}, ValueError, "x has shape"),
        ({"x": np.zeros((2, 5, 3))}, TypeError, "x must be a tensor"),
        ({"h": torch.zeros(2, 8, 2).half()}, TypeError, "h has dtype"),
        ({"h": torch.zeros(1, 8, 2)}, ValueError, "h has shape"),
        ({"h": torch.zeros(2, 9, 2)}, ValueError, "h has 9 rows"),
        ({"h": torch.zeros(2, 8, 3)}, ValueError, "h has 3 features"),
        ({"h": torch.zeros(2, 8, 2, device="meta")}, ValueError, "h is on meta"),
        ({"offsets": torch.tensor([0.0, 8.0])}, TypeError, "offsets"),
        ({"mode": "other"}, NotImplementedError, "mode is"),
    ],
)
def test_bad_arguments_of_hash_sample(change, error, words):
    good = {"x": torch.zeros(2, 5, 3), "h": torch.zeros(2, 8, 2), "offsets": [0, 8]}
    with pytest.raises(error, match=words):
        hash_sample(**good | change)


def lopsided_tables(device, dtype=torch.float64):
    """Their matrix is not symmetric."""
    types = torch.randint(256, (1, 1, 2, 1, 2), dtype=torch.int32)
    neighbours = torch.randint(-1, 2, (2, 1, 2, 27, 3), dtype=torch.int32)
    return [each.to(device) for each in (types, neighbours, torch.randn(256, 9, 27, dtype=dtype))]


def test_feconv_passes_gradcheck_twice(device):
    tables = lopsided_tables(device)
    U = torch.randn(1, 18, 2, 1, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(lambda U: feconv(U, *tables), U)
    assert gradgradcheck(lambda U: feconv(U, *tables) ** 2, U)


def test_both_take_a_batch_of_gradients(device):
    x, h, *_ = tensors(device)
    U, tables = torch.randn(1, 18, 2, 1, 2, device=device), lopsided_tables(device, torch.float32)
    for y, inputs in ((sample(x, h), (x, h)), (feconv(U.requires_grad_(), *tables), (U,))):
        batch = torch.randn(3, *y.shape, device=device)
        ours = grad(y, inputs, batch, retain_graph=True, is_grads_batched=True)
        for i, dy in enumerate(batch):
            wanted = [each.cpu().numpy() for each in grad(y, inputs, dy, retain_graph=True)]
            assert_all_close([each[i] for each in ours], wanted)


def test_feconv_under_vmap(device):
    U, tables = (
        torch.randn(3, 1, 18, 2, 1, 2, device=device),
        lopsided_tables(device, torch.float32),
    )
    mapped = torch.func.vmap(lambda U: feconv(U, *tables))(U)
    assert torch.equal(mapped, torch.stack([feconv(each, *tables) for each in U]))


def test_the_gradient_of_the_energy_is_the_force(device):
    solid = np.random.default_rng(0).random((3, 4, 5)) < 0.6
    tables = [torch.from_numpy(table).to(device) for table in feconv_tables(solid)]
    U = torch.randn(1, 18, 4, 5, 6, device=device, requires_grad=True)
    (U * feconv(U, *tables) / 2).sum().backward()
    stiffness = matrices.assembled_matrix(solid, matrices.element_matrix(1 / 5, 1e6, 0.3))
    assert_all_close([U.grad], [matrices.multiply([stiffness], U.detach().cpu().numpy())])


def test_a_gradient_by_the_filters_raises_only_when_it_is_asked_for(device):
    types, neighbours, filters = lopsided_tables(device, torch.float32)
    U = torch.randn(1, 18, 2, 1, 2, device=device, requires_grad=True)
    expected = grad(feconv(U, types, neighbours, filters).sum(), U)[0]
    total = feconv(U, types, neighbours, filters.requires_grad_()).sum()
    assert torch.equal(grad(total, U, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="no gradient by filters"):
        total.backward()


@pytest.fixture(params=["hash_sample", "feconv"])
def linear_map(request, device):
    """An operator as a function of `h` or `U`, and a value of that."""
    if request.param == "hash_sample":
        x, h = (tensor.detach() for tensor in tensors(device)[:2])
        return (lambda h: hash_sample(x, h, *SMALL.settings[:3])), h
    tables = lopsided_tables(device, torch.float32)
    return (lambda U: feconv(U, *tables)), torch.randn(1, 18, 2, 1, 2, device=device)


def test_tensors_whose_memory_does_not_hold_their_values(linear_map):
    f, z = linear_map
    assert torch.equal(f(torch._neg_view(z)), f(-z))
    assert not grad(f(z.requires_grad_()).sgn().sum(), z)[0].any()


def test_a_tensor_that_shrinks_before_backward_is_refused(device):
    x, h, *_ = tensors(device)
    types, neighbours, filters = lopsided_tables(device, torch.float32)
    U = torch.randn(1, 18, 2, 1, 2, device=device, requires_grad=True)
    results = {"h": sample(x, h), "nodIdx": feconv(U, types, neighbours, filters)}
    h.data, neighbours.data = h.data[:1].clone(), neighbours[:1].clone()
    for name, result in results.items():
        with pytest.raises(ValueError, match=f"{name} has shape"):
            result.sum().backward()


@pytest.mark.backends("cpu")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_recording_that_would_miss_the_call_is_refused(linear_map):
    f, z = linear_map

    class Caller(torch.nn.Module):
        def forward(self, z):
            return f(z)

    export = partial(torch.export.export, strict=False)  # older PyTorch defaults to strict
    for record in (lambda f, inputs: make_fx(f)(*inputs), torch.jit.trace, export):
        with pytest.raises(RuntimeError, match="cannot be traced or exported"):
            record(Caller(), (z,))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="disable"):
        export(Caller(), (z,), strict=True)


def test_bad_arguments_of_feconv(device):
    tables = [torch.from_numpy(table).to(device) for table in feconv_tables(np.ones((2, 2, 2)))]
    U = torch.ones(1, 18, 3, 3, 3, device=device)
    good = dict(zip(("U", "H8types", "nodIdx", "filters"), (U, *tables), strict=True))
    for name, tensor in good.items():
        elsewhere = "cpu" if device == "cuda" and name != "U" else "meta"
        for bad, error, words in [
            (tensor[0], ValueError, "has shape"),
            (tensor.long(), TypeError, "has dtype"),
            (tensor.mT.contiguous().mT, ValueError, "must be contiguous"),
            (tensor.to(elsewhere), ValueError, "is on"),
        ]:
            with pytest.raises(error, match=f"^{name} {words}"):
                feconv(**good | {name: bad})


@pytest.mark.backends("cuda")
def test_both_follow_the_current_stream_into_a_graph(device):
    x, h, *_ = (tensor.detach() for tensor in tensors(device))
    U, tables = torch.randn(1, 18, 2, 1, 2, device=device), lopsided_tables(device, torch.float32)

    def both():
        return hash_sample(x, h, *SMALL.settings[:3]), feconv(U, *tables)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both()
    h.normal_()
    U.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, both()))
