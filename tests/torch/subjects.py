"""The few small modules that these tests share, so that a GPU compiles few kernels."""

import numpy as np
import torch

import ngpnet.torch as tcnn
from ngpnet.torch.tensors import TensorPasses
from tests.reference import ReferenceField, relative_error

GRID = {
    "otype": "HashGrid",
    "n_levels": 3,
    "log2_hashmap_size": 6,
    "base_resolution": 3,
    "per_level_scale": 1.5,
    "interpolation": "Smoothstep",
}
MLP = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1, "activation": "Tanh"}
REFERENCE = ReferenceField(3, 2, GRID, MLP)


def make_module(device, precision="float32", **options):
    """Its weights are large enough for every term of a derivative to matter."""
    module = tcnn.NetworkWithInputEncoding(
        3, 2, GRID, MLP, device=device, precision=precision, **options
    )
    weights = np.random.default_rng(0).uniform(-0.5, 0.5, len(module.params))
    module.params.data.copy_(torch.from_numpy(weights))
    return module


def points(device, *leading, grad=False):
    return torch.rand(*leading, 3, device=device, requires_grad=grad)


def as_function(module):
    return lambda x, params: torch.func.functional_call(module, {"params": params}, (x,))


def to_numpy(tensor):
    return None if tensor is None else tensor.detach().double().cpu().numpy()


def expected(name, *tensors, active_levels=None, **tangents):
    """The float64 reference's pass of that name, for `make_module`'s field."""
    tangents = {key: to_numpy(tensor) for key, tensor in tangents.items()}
    method = getattr(REFERENCE, name)
    return method(*map(to_numpy, tensors), active_levels=active_levels, **tangents)


def assert_close(ours, theirs, tolerance=2e-5):
    """Compares tensors or arrays, or tuples of them, none of which may be all zeros."""
    if not isinstance(ours, tuple | list):
        ours, theirs = [ours], [theirs]
    for mine, other in zip(ours, theirs, strict=True):
        other = to_numpy(other) if isinstance(other, torch.Tensor) else other
        assert mine.shape == other.shape and np.any(other)
        assert (error := relative_error(to_numpy(mine), other)) <= tolerance, error


def record_passes(monkeypatch):
    """A list that receives, for each pass run, its name and its optional buffers."""
    calls = []

    def spy_on(name, inputs, results):
        original = getattr(TensorPasses, name)

        def spy(self, x, params, *arguments, **into):
            given = [n for n, t in zip(inputs, arguments[:-1], strict=True) if t is not None]
            flags = arguments[-1]
            if name == "forward" and len(flags) == 3:  # the last is for slopes, within `saved`
                flags = flags[:2]
            wanted = [n for n, flag in zip(results, flags, strict=True) if flag]
            given += [n for n, t in into.items() if t is not None]
            calls.append(f"{name}({' '.join(given)}) -> {' '.join(wanted)}")
            return original(self, x, params, *arguments, **into)

        monkeypatch.setattr(TensorPasses, name, spy)

    spy_on("forward", [], ["y", "saved"])
    spy_on("backward", ["dy", "saved"], ["dx", "dparams"])
    spy_on("double_backward", ["dy", "ddx", "ddparams", "saved"], ["dx", "dparams", "ddy"])
    spy_on("triple_backward", ["dy", "u", "v"], ["dx", "dparams", "ddy"])
    return calls
