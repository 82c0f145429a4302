"""Writes `saved/`. It is for a checkout of 0c5f594 only: see README.md."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch

import ngpnet
from ngpnet.torch import Network
from tests.released import program, torch_program

SAVED = Path(__file__).with_name("saved")


def record(scratch):
    trainer = program.trained("cpu")
    trainer.save(SAVED / "trainer.safetensors")
    trainer.model.save(SAVED / "model.safetensors")
    model_output = trainer.model(program.uniform(program.N, 3))
    continued = program.continued(trainer)

    values = {
        "pass": ngpnet.Pass("double_backward", ddx=True, dparams=True),
        "layout": trainer.model.field.layout,
        "terms": trainer.step(program.uniform(1, 3), eikonal_weights=1).terms,
        "error": ngpnet.CudaError("out of memory", 2),
        "warning": ngpnet.config.ConfigWarning("a misspelt key"),
    }
    (SAVED / "values.pickle").write_bytes(pickle.dumps(values))

    modules, with_defaults = torch_program.made_modules("cpu"), Network(3, 2, program.MLP)
    x = torch_program.tensor("cpu", program.N, 3)
    default_output = with_defaults(x)  # a module that has run may hold more than a fresh one
    torch.save(
        {
            "modules": modules,
            "with_defaults": with_defaults,
            "state_dict": modules["field"].state_dict(),
            "extension": torch_program.made_extension(),
        },
        SAVED / "modules.pt",
    )

    parts = {
        "passes": program.passes("cpu"),
        "descriptions": program.descriptions("cpu", scratch),
        "training": program.training("cpu", scratch),
        "operators": program.operators("cpu"),
        "model": {"y": model_output},
        "continued": continued,
        "values": values["terms"]._asdict(),
        "modules": torch_program.use(modules, "cpu"),
        "with_defaults": torch_program.as_numpy({"y": default_output}),
        "extension": torch_program.extension(torch_program.made_extension(), "cpu"),
        "torch_operators": torch_program.operators("cpu"),
    }
    flat = {f"{part}/{name}": value for part in parts for name, value in parts[part].items()}
    np.savez_compressed(SAVED / "results.npz", **flat)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
