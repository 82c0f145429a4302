"""Other libraries' arrays, streams and graphs."""

import contextlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ngpnet import DeviceArray, Field, Stream
from ngpnet._runtime.program import GpuProgram
from ngpnet.plan.program import Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule
from tests.runtime.graphs import Graph

on_gpu = pytest.mark.backends("cuda")

N = 1000
X = np.random.default_rng(0).random((N, 3), np.float32)
GRID = {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 12}
NETWORK = {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 1}
STALL = """
extern "C" __global__ void stall(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.fixture
def field(device):
    return Field(3, 2, GRID, NETWORK, device=device)


@pytest.fixture
def params(field):
    values = np.random.default_rng(1).uniform(-0.5, 0.5, field.n_params)
    return DeviceArray.from_numpy(values, field.device, dtype="float32")


@pytest.fixture
def expected(field, params):
    """The values at X. It also compiles `forward`, which must not happen during a stall."""
    y = DeviceArray((N, 2), device=field.device)
    field.forward(N, DeviceArray.from_numpy(X, field.device), params, y)
    assert y.numpy().any()
    return y.numpy()


@pytest.fixture
def stall(device):
    """Keeps a stream busy for a fifth of a second or so, so that a missing wait shows."""
    launch = Launch(Kernel("stall", STALL, 1), Blocks(1), (Argument(Binding.ZERO, 400_000_000),))
    program = GpuProgram(Plan(Schedule((launch,), 64)), device)
    return lambda stream: program.run({}, stream)


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.mark.backends("cpu", "cuda")
def test_torch_tensors_and_exports(torch, device, field, params, expected):
    x, y = torch.from_numpy(X).to(device), torch.zeros(N, 2, device=device)
    field.forward(N, x, torch.from_dlpack(params), y)
    np.testing.assert_array_equal(y.cpu(), expected)
    assert torch.from_dlpack(params[3:]).data_ptr() == params.ptr + 12
    with pytest.raises(ValueError, match="x must be contiguous"):
        field.forward(N, x.T.contiguous().T, params, y)
    with pytest.raises(ValueError, match="x cannot be shared"):
        field.forward(N, x.requires_grad_(), params, y)


@on_gpu
def test_torch_side_stream_is_waited_for_and_waits(torch, field, params, expected, stall):
    source = torch.from_numpy(X).cuda()
    x, y = torch.zeros_like(source), torch.zeros(N, 2, device="cuda")
    theirs, ours = torch.cuda.Stream(), Stream(blocking=False)
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs):
        stall(theirs.cuda_stream)
        x.copy_(source)
        field.forward(N, x, params, y, stream=ours)
        np.testing.assert_array_equal(y.cpu(), expected)

        y.zero_()
        theirs.synchronize()
        stall(ours)
        field.forward(N, x, params, y, stream=ours)
        np.testing.assert_array_equal(y.cpu(), expected)


@on_gpu
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_torch_overwrites_an_input_only_after_the_call(
    torch, field, params, expected, stall, on_a_side_stream
):
    x, y = torch.from_numpy(X).cuda(), DeviceArray((N, 2))
    theirs = torch.cuda.Stream() if on_a_side_stream else torch.cuda.default_stream()
    ours = Stream(blocking=False)
    torch.empty_like(x).zero_()  # loading its kernel later would wait for the stall
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs):
        stall(ours)
        field.forward(N, x, params.ptr, y.ptr, stream=ours)
        x.zero_()
    torch.cuda.synchronize()
    np.testing.assert_array_equal(y.numpy(), expected)


@on_gpu
def test_cupy_overwrites_an_input_only_after_the_call(field, params, expected, stall):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.asarray(X), DeviceArray((N, 2))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        stall(field.stream)
        field.forward(N, x, params, y)
        x.data.memset_async(0, x.nbytes, theirs)
    np.testing.assert_array_equal(y.numpy(), expected)


@on_gpu
@pytest.mark.parametrize("capture", [None, "non-blocking", "blocking"])
def test_freeing_an_exported_pooled_array_waits_for_its_consumer(device, stall, capture):
    graph, consumer = Graph(device, blocking=capture == "blocking"), Stream(blocking=False)
    # Their fences share a page, so that the driver has nothing to unmap when the first goes.
    capsules = [DeviceArray(N, pooled=True).__dlpack__(stream=consumer.handle) for _ in range(2)]
    stall(consumer)
    with graph.capture() if capture else contextlib.nullcontext():
        capsules.pop()
    (status,) = graph.driver.cuStreamQuery(graph.driver.CUstream(consumer.handle))
    assert status == graph.driver.CUresult.CUDA_SUCCESS


@on_gpu
def test_a_call_returns_at_once_and_keeps_its_arrays(torch, field, params, expected, stall):
    x, y = torch.from_numpy(X).cuda(), DeviceArray((N, 2))
    alive, side = weakref.ref(x), torch.cuda.Stream()
    field.forward(N, x, params, DeviceArray((N, 2)))  # warms the pool
    stall(side.cuda_stream)
    field.forward(N, x, params, y, stream=side.cuda_stream)
    del x
    assert not side.query()
    assert alive() is not None
    np.testing.assert_array_equal(y.numpy(), expected)
    field.synchronize()
    assert alive() is None


@on_gpu
def test_an_export_orders_its_consumer(torch, field, params, expected, stall):
    x, y = DeviceArray.from_numpy(X), DeviceArray.zeros((N, 2))
    side = torch.cuda.Stream()
    stall(field.stream)
    field.forward(N, x, params, y)
    with torch.cuda.stream(side):
        np.testing.assert_array_equal(torch.from_dlpack(y).cpu(), expected)


@on_gpu
@pytest.mark.parametrize("with_workspace", [False, True])
def test_graph_capture(torch, field, params, expected, with_workspace):
    x, y = torch.zeros(N, 3, device="cuda"), torch.zeros(N, 2, device="cuda")
    dparams = torch.zeros(field.n_params, device="cuda")
    size = field.workspace_bytes(N, ["forward", "backward"])
    workspace = DeviceArray(size, "uint8") if with_workspace else None

    def step():
        options = {"workspace": workspace, "stream": torch.cuda.current_stream().cuda_stream}
        field.forward(N, x, params, y, **options)
        field.backward(N, x.data_ptr(), params.ptr, y, dparams=dparams, **options)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    x.copy_(torch.from_numpy(X))
    for _ in range(2):
        graph.replay()
    np.testing.assert_array_equal(y.cpu(), expected)
    replayed = dparams.cpu()
    step()
    np.testing.assert_array_equal(replayed, dparams.cpu())


@on_gpu
def test_cupy(field, params, expected, stall):
    cupy = pytest.importorskip("cupy")
    source = cupy.asarray(X)
    x, y = cupy.zeros_like(source), cupy.zeros((N, 2), "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        stall(theirs.ptr)
        x.data.copy_from_device_async(source.data, source.nbytes, theirs)
        field.forward(N, x, params, y)
        np.testing.assert_array_equal(y.get(), expected)
    assert cupy.asarray(params).data.ptr == cupy.from_dlpack(params).data.ptr == params.ptr


@on_gpu
def test_jax(field, params, expected):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    x, y = jax.numpy.asarray(X), DeviceArray((N, 2))
    field.forward(N, x, params, y)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(y), expected)
    with pytest.raises(ValueError, match="y is read-only"):
        field.forward(N, x, params, jax.numpy.zeros((N, 2), "float32"))


@pytest.mark.backends("cpu", "cuda")
def test_one_field_from_several_threads(device, field, params, expected):
    def work(shift):
        x = DeviceArray.from_numpy(np.roll(X, shift, axis=0), device)
        y = DeviceArray((N, 2), device=device)
        with Stream(device, blocking=False) as stream:
            for _ in range(20):
                field.forward(N, x, params, y, stream=stream)
        return y.numpy()

    with ThreadPoolExecutor(4) as threads:
        for shift, y in enumerate(threads.map(work, range(8))):
            np.testing.assert_array_equal(y, np.roll(expected, shift, axis=0))
