"""Every public call that takes buffers, each with a set of good ones.

The configs are those of other tests, so that no kernel is compiled for these alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

import ngpnet
from ngpnet import DeviceArray
from ngpnet.operators import FeConv, HashSample, feconv_tables
from tests.extensions.table import Table
from tests.field.cases import IMAGE_FIELD
from tests.field.vocabulary import FINE
from tests.training.problems import SURFACE

N = 5

# The inputs and the results of each pass, as a field names them.
PASSES = {
    "forward": (("x", "params"), ("y",)),
    "backward": (("x", "params", "dy"), ("dx", "dparams")),
    "double_backward": (("x", "params", "dy", "ddx", "ddparams"), ("dx", "dparams", "ddy")),
}
FIELD_PASSES = PASSES | {
    "triple_backward": (("x", "params", "dy", "u", "v"), ("dx", "dparams", "ddy"))
}


@dataclass
class EntryPoint:
    function: Callable
    inputs: dict
    results: dict
    required: tuple  # of the inputs
    close: Callable | None = None
    weights: dict = field(default_factory=dict)  # that it uses without being given them
    writes_weights: bool = False
    takes_arrays: bool = True
    arrays_only: tuple = ()

    @property
    def buffers(self):
        return self.inputs | self.results

    @property
    def pointers(self):
        return {k: array.ptr for k, array in self.buffers.items() if k not in self.arrays_only}

    def __call__(self, **changes):
        return self.function(**(self.buffers if self.takes_arrays else self.pointers) | changes)

    def contents(self):
        return {name: array.numpy() for name, array in (self.buffers | self.weights).items()}


def random_arrays(device, shapes):
    rng = np.random.default_rng(0)
    return {
        name: DeviceArray.from_numpy(rng.uniform(0.1, 0.4, shape), device, dtype="float32")
        for name, shape in shapes.items()
    }


def pass_buffers(device, name, shapes, params="params"):
    """Inputs, results and required inputs. `shapes` are those of x, the parameters and y."""
    x, flat, y = shapes
    by_letter = {"x": x, "u": x, "v": x, "y": y}
    inputs, results = (
        random_arrays(
            device, {k.replace("params", params): by_letter.get(k[-1], flat) for k in keys}
        )
        for keys in FIELD_PASSES[name]
    )
    return inputs, results, tuple(key for key in inputs if not key.startswith("dd"))


def field_and_buffers(name, device):
    case = FINE if name == "triple_backward" else IMAGE_FIELD
    made = ngpnet.Field(*case.config, device=device)
    shapes = (N, made.n_input_dims), (made.n_params,), (N, made.n_output_dims)
    return made, pass_buffers(device, name, shapes)


def field_pass(name, device):
    made, buffers = field_and_buffers(name, device)
    return EntryPoint(partial(getattr(made, name), N), *buffers, made.close)


def table_pass(name, device):
    made, buffers = field_and_buffers(name, device)
    optional = set(chain(*FIELD_PASSES[name])) - {"x", "params", "y", "dy", "u", "v"}
    made.prepare(ngpnet.Pass(name, **dict.fromkeys(optional, True)))

    def call(**pointers):
        getattr(Table(made), name)(N, **pointers)

    return EntryPoint(call, *buffers, takes_arrays=False)


def model_call(name, device):
    model = ngpnet.Model(*SURFACE.config, device=device)
    inputs = random_arrays(device, {"x": (N, 3)})
    results = random_arrays(device, {"out": (N, 1)} if name == "__call__" else {})
    function, weights = getattr(model, name), {"params": model.params}
    return EntryPoint(function, inputs, results, (), model.field.close, weights, arrays_only=("x",))


def trainer_call(name, device):
    model = ngpnet.Model(*SURFACE.config, device=device)
    trainer = ngpnet.Trainer(model)
    shapes = {"x": (N, 3), "target": (N, 1), "pdf": (N, 1), "target_gradient": (N, 1, 3)}
    shapes |= {f"{term}_weights": (N,) for term in ("value", "gradient", "eikonal")}
    weights = {"params": model.params, "dparams": trainer.dparams}
    function, inputs = partial(getattr(trainer, name), n=N), random_arrays(device, shapes)
    return EntryPoint(function, inputs, {}, ("x",), model.field.close, weights, writes_weights=True)


def hash_sample(device):
    offsets = np.cumsum([0, 125, 728, 1000, 30011, 90001])
    return HashSample(3, 2, offsets, 2, 4, device=device)


def hash_sample_pass(name, device):
    operator = hash_sample(device)
    shapes = (2, N, 3), (2, operator.offsets[-1], 2), (2, N, operator.n_output_dims)
    buffers = pass_buffers(device, name, shapes, "h")
    return EntryPoint(partial(getattr(operator, name), 2, N), *buffers, operator.close)


def feconv_pass(name, device):
    operator, shape = FeConv((3, 3, 3), device=device), (1, 18, 3, 3, 3)
    names = {"forward": ("U", "V"), "backward": ("dV", "dU"), "double_backward": ("ddU", "ddV")}
    inputs, results = (random_arrays(device, {key: shape}) for key in names[name])
    tables = zip(("H8types", "nodIdx", "filters"), feconv_tables(np.ones((2, 2, 2))), strict=True)
    inputs |= {key: DeviceArray.from_numpy(table, device) for key, table in tables}
    function = partial(getattr(operator, name), 1)
    return EntryPoint(function, inputs, results, tuple(inputs), operator.close)


# Each takes a device.
ENTRY_POINTS = {
    f"{owner}.{name}": partial(make, name)
    for owner, make, names in [
        ("Field", field_pass, FIELD_PASSES),
        ("NgpnetApi", table_pass, FIELD_PASSES),
        ("Model", model_call, ("__call__", "jacobian")),
        ("Trainer", trainer_call, ("step", "gradient")),
        ("HashSample", hash_sample_pass, PASSES),
        ("FeConv", feconv_pass, PASSES),
    ]
    for name in names
}
