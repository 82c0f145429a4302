"""A program without a framework, written against 0c5f594. Each part returns its results by name."""

import json
import warnings
from pathlib import Path

import numpy as np

import ngpnet
from ngpnet import CudaError, DeviceArray, Field, Model, Pass, Stream, Trainer
from ngpnet.config import ConfigWarning
from ngpnet.layout import trainer_seed
from ngpnet.operators import (
    FeConv,
    HashSample,
    element_stiffness,
    feconv_tables,
    neighbour_table,
    node_types,
    stencil_filters,
)

N = 33
GRID = {
    "otype": "HashGrid",
    "n_levels": 3,
    "log2_hashmap_size": 5,
    "base_resolution": 2,
    "max_resolution": 7,
    "interpolation": "Smoothstep",
}
MLP = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1, "activation": "Tanh"}
# With this epsilon a step is smooth in its gradient, so that devices agree to rounding.
ADAM = {"otype": "Adam", "learning_rate": 1e-2, "epsilon": 1e-3}
OFFSETS = [0, 25, 41]
OCCUPANCY = np.array([[[1, 0]]])


def uniform(*shape, low=0):
    """The same for each shape, in every version of NumPy."""
    return np.random.RandomState(shape).uniform(low, 1, shape).astype(np.float32)


def passes(device):
    field = Field(
        n_input_dims=3,
        n_output_dims=2,
        encoding=GRID,
        network=MLP,
        precision="float32",
        output_dtype="float32",
        param_dtype="float32",
        device=device,
        stream=None,
    )
    x, dy, params = (
        DeviceArray.from_numpy(array, device=device, dtype="float32")
        for array in (uniform(N, 3), uniform(N, 2), uniform(field.n_params, low=-1) / 2)
    )
    likes = {"y": dy, "dx": x, "dparams": params, "dx2": x, "dparams2": params, "ddy": dy}
    out = {
        name: DeviceArray.zeros(shape=like.shape, dtype=like.dtype, device=device)
        for name, like in likes.items()
    }
    variants = [Pass("forward", saved=True), Pass("backward", saved=True, dx=True, dparams=True)]
    field.prepare(passes=variants)
    saved = DeviceArray(field.saved_bytes(n=N), "uint8", device)
    workspace = DeviceArray(field.workspace_bytes(n=N, passes=variants), "uint8", device)

    with field, Stream(device=device, blocking=False) as stream:
        options = {"saved": saved, "workspace": workspace, "stream": stream}
        field.forward(n=N, x=x, params=params, y=out["y"], seed=1, **options)
        for accumulate in (False, True):
            gradients = {"dx": out["dx"], "dparams": out["dparams"], "accumulate": accumulate}
            field.backward(N, x, params, dy=dy, **gradients, **options)
        stream.synchronize()
        field.double_backward(
            *(N, x.ptr, params.ptr, dy.ptr),
            ddx=x.ptr,
            ddparams=params.ptr,
            dx=out["dx2"].ptr,
            dparams=out["dparams2"].ptr,
            ddy=out["ddy"].ptr,
            active_levels=2,
        )
        field.synchronize()
    ngpnet.free_temporary_memory(device=device)
    return {name: array.numpy() for name, array in out.items()}


def descriptions(device, folder):
    (folder / "config.json").write_text(json.dumps({"encoding": GRID}) + " // a comment")
    encoding = ngpnet.read_config(path=folder / "config.json")["encoding"]
    field = Field(**Field(3, 2, encoding, MLP | {"bias": True}, device="cpu").config, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Field(3, encoding=GRID | {"n_level": 4}, device=device).close()
    assert [warning.category for warning in caught] == [ConfigWarning]
    assert issubclass(CudaError, RuntimeError)
    assert (Path(ngpnet.get_include()) / "ngpnet.h").is_file()
    assert "Sdf" in field.device_source(name="Sdf")
    assert field.device_shared_bytes(warps=4, ddparams=True) > field.device_shared_bytes(4)
    assert isinstance(field.stream, Stream) and isinstance(field.c_api, int)
    assert field.device == field.stream.device

    with DeviceArray(shape=(4, 3), dtype="float16", device=device, pooled=True) as array:
        array.copy_from(uniform(4, 3), stream=None)
        rows, sizes = array[1:3].numpy(), [array.nbytes, *array.shape]
    return {
        "config": json.dumps(field.config, sort_keys=True),
        "layout": [f"{block.name} {block.offset} {block.shape}" for block in field.layout],
        "sizes": [field.n_input_dims, field.n_output_dims, field.n_params, *sizes],
        "initial_params": field.initial_params(seed=trainer_seed(7))[::9],
        "rows": rows,
    }


def trained(device):
    """A trainer some way into a run, with no setting at its default."""
    nested = [GRID | {"n_dims_to_encode": 2}, {"otype": "Frequency", "n_frequencies": 2}]
    model = Model(
        n_input_dims=3,
        n_output_dims=2,
        encoding={"otype": "Composite", "nested": nested},
        network=MLP | {"bias": True},
        seed=5,
        precision="float32",
        device=device,
    )
    model.set_params(model.get_params() + uniform(model.field.n_params, low=-1) / 4)
    model.active_levels = 2
    optimizer = {"otype": "Ema", "decay": 0.5, "nested": ADAM}
    trainer = Trainer(model=model, loss={"otype": "L2"}, optimizer=optimizer, seed=9)
    trainer.learning_rate /= 2
    for target in (uniform(N, 2), np.full((N, 2), np.nan), uniform(N, 2)):
        trainer.step(uniform(N, 3), target, batch_size=20)
    return trainer


def continued(trainer):
    """One more step, which depends on everything that a checkpoint holds."""
    loss = trainer.step(x=uniform(N, 3), target=uniform(N, 2), batch_size=20, stream=None)
    assert isinstance(loss, ngpnet.Loss)
    return {
        "loss": float(loss),
        "counts": [trainer.steps, trainer.skipped_steps],
        "params": trainer.model.params.numpy(),
        "y": trainer.model(uniform(N, 3)),
    }


def training(device, folder):
    trained(device).save(path=folder / "run.safetensors")
    trainer = Trainer.load(path=folder / "run.safetensors", device=device)
    x, target = (DeviceArray.from_numpy(uniform(N, width), device) for width in (3, 2))
    loss = trainer.gradient(
        x.ptr,
        target.ptr,
        n=N,
        pdf=1 + uniform(N, 2),
        target_gradient=uniform(N, 2, 3),
        value_weights=0.5,
        gradient_weights=uniform(N) < 0.5,
        eikonal_weights=0.1,
    )
    terms = loss.terms
    results = {"terms": [terms.value, terms.gradient, terms.eikonal]}
    results["dparams"] = trainer.dparams.numpy()
    trainer.apply(stream=None)
    trainer.model.synchronize()

    trainer.model.save(path=folder / "model.safetensors")
    model = ngpnet.load(path=folder / "model.safetensors", device=device)
    results["y"] = model(x, out=DeviceArray((N, 2), device=device), stream=None).numpy()
    _, results["dy_dx"] = model.jacobian(uniform(N, 3), stream=None)

    snapshot = {"params_binary": {"bytes": list(uniform(model.field.n_params).tobytes())}}
    (folder / "snapshot.json").write_text(json.dumps(snapshot | {"params_type": "float"}))
    model.load_snapshot(path=folder / "snapshot.json")
    return results | {"snapshot": model.inference_params.numpy()[::9]}


def operators(device):
    def on_device(*arrays):
        return [DeviceArray.from_numpy(array, device) for array in arrays]

    out = {}

    def result(name, like):
        return out.setdefault(name, DeviceArray.zeros(like.shape, device=device))

    x, h, dy = on_device(uniform(2, 9, 2), uniform(2, OFFSETS[-1], 2), uniform(2, 9, 4))
    with HashSample(2, 2, OFFSETS, beta=2, base_res=4, mode="fast_hash", device=device) as grid:
        workspace = DeviceArray(grid.workspace_bytes(9), "uint8", device)
        grid.forward(2, 9, x, h, result("y", dy), workspace=workspace, stream=None)
        grid.backward(2, 9, x, h, dy, dx=result("dx", x), dh=result("dh", h), accumulate=True)
        grid.double_backward(2, 9, x, h, dy, ddx=x, ddh=h, dx=None, dh=None, ddy=result("ddy", dy))
        grid.synchronize()

    U, *tables = on_device(
        uniform(1, 18, 2, 2, 3),
        *feconv_tables(OCCUPANCY, youngs_modulus=2, poisson_ratio=0.2, voxel_size=1, dtype="f4"),
    )
    stencil = FeConv((2, 2, 3), dtype="float32", device=device, stream=None)
    stencil.prepare()
    workspace = DeviceArray(stencil.workspace_bytes(), "uint8", device)
    stencil.forward(1, U, *tables, result("V", U))
    stencil.backward(1, U, *tables, result("dU", U), workspace=workspace)
    stencil.double_backward(1, U, *tables, result("ddV", U))
    stencil.close()

    stiffness = element_stiffness(voxel_size=0.5, youngs_modulus=2, poisson_ratio=0.2)
    return {name: array.numpy() for name, array in out.items()} | {
        "H8types": node_types(occupancy=OCCUPANCY),
        "nodIdx": neighbour_table((1, 1, 2)),
        "filter": stencil_filters(stiffness=stiffness)[37, 0],
    }
