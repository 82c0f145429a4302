"""What the checkpoints of a model and of a trainer hold. docs/checkpoints.md has the format."""

from __future__ import annotations

import json
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.device import get_device
from ngpnet.checkpoints.files import FilePath
from ngpnet.checkpoints.format import Checkpoint, open_checkpoint, write_checkpoint
from ngpnet.config import parse_field
from ngpnet.config.keys import Keys
from ngpnet.config.limits import MAX_CONFIG_BYTES
from ngpnet.dtypes import FLOAT_TYPES
from ngpnet.layout import Layout, build_layout
from ngpnet.optimizers import parse_optimizer
from ngpnet.optimizers.memory import Tensor
from ngpnet.optimizers.placement import Placement, Stored

if TYPE_CHECKING:
    from ngpnet.model import Model
    from ngpnet.trainer import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")

_FIELD_KEYS = ("n_input_dims", "n_output_dims", "encoding", "network")


def save_model(model: Model, path: FilePath) -> None:
    model.synchronize()
    write_checkpoint(path, _model_records(model), {"params": _weights(model._inference_params)})


def save_trainer(trainer: Trainer, path: FilePath) -> None:
    """The file is also a model's, so `params` is the inference weights here too."""
    model = trainer.model
    model.synchronize()
    tensors = _training_tensors(trainer) | {"params": _weights(model._inference_params)}
    record = {
        "loss": {"otype": trainer._loss_name},
        "optimizer": trainer._memory.placement.root.stage.config,
        "learning_rate": trainer.learning_rate,
    }
    write_checkpoint(path, _model_records(model) | {"trainer": record}, tensors)


def load_model(model_type: type[Model], path: FilePath, device: Any) -> Model:
    device = get_device(device)  # first, because a bad one is no fault of the file's
    with open_checkpoint(path) as checkpoint:
        return _read_model(model_type, checkpoint, device)


def load_trainer(
    trainer_type: type[AnyTrainer], model_type: type[Model], path: FilePath, device: Any
) -> AnyTrainer:
    device = get_device(device)
    with open_checkpoint(path) as checkpoint:
        if not checkpoint.has_record("trainer"):
            raise ValueError("it holds a model but no trainer; use ngpnet.load")
        record = _record_with(checkpoint, "trainer", "loss", "optimizer", "learning_rate")
        _check_understood(record["loss"], {"otype": None}, "loss")
        model = _read_model(model_type, checkpoint, device)
        _check_optimizer(checkpoint, record["optimizer"], model.field.spec.layout)
        trainer = trainer_type(model, record["loss"], record["optimizer"])
        trainer.learning_rate = record["learning_rate"]
        for name, tensor in _training_tensors(trainer).items():
            checkpoint.read_into(name, tensor)
    return trainer


def _weights(array: DeviceArray) -> Tensor:
    return Tensor(array, Stored(0, "float32", array.size))


def _training_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """What a trainer's file holds beyond a model's."""
    tensors = trainer._memory.tensors()
    if trainer._memory.placement.root.stage.averages:
        tensors["trainer.params"] = _weights(trainer.model._params)
    return tensors


def _model_records(model: Model) -> dict[str, Any]:
    field = model.field
    config = {key: field.config[key] for key in (*_FIELD_KEYS, "precision")}
    return {
        "config": config,
        "model": {"seed": model.seed, "active_levels": model.active_levels},
        "levels": _level_table(field.spec.layout),
    }


def _read_model(model_type: type[Model], checkpoint: Checkpoint, device: Any) -> Model:
    """Checks the config against the weights before it allocates what the config asks for."""
    config = _record_with(checkpoint, "config", *_FIELD_KEYS, "precision")
    record = _record_with(checkpoint, "model", "seed", "active_levels")
    arguments = [config[key] for key in _FIELD_KEYS]
    parsed = parse_field(*arguments)
    for part in ("encoding", "network"):
        _check_understood(config[part], parsed.to_dict()[part], part)
    layout = build_layout(parsed)
    _check_levels(checkpoint, _level_table(layout))
    checkpoint.check_tensor("params", (layout.n_params,), "float32")

    keys = Keys(record, "model")
    seed = keys.integer("seed", None, 0, 2**64 - 1)
    precision = Keys(config, "config").choice("precision", None, FLOAT_TYPES)
    model = model_type(*arguments, seed=seed, precision=precision, device=device)
    if record["active_levels"] is not None:
        model.active_levels = keys.integer("active_levels", None)
    checkpoint.read_into("params", _weights(model._params))
    return model


def _check_optimizer(checkpoint: Checkpoint, config: object, layout: Layout) -> None:
    """One damaged number can ask for terabytes of state, so the file must be seen to hold it."""
    root = parse_optimizer(config)
    _check_understood(config, root.config, "optimizer")
    for name, at in Placement(root, layout).stored.items():
        checkpoint.check_tensor(name, at.shape, at.dtype)


def _check_understood(saved: object, canonical: Any, where: str) -> None:
    """A config's parser ignores unknown keys, but here one is a feature of a later version."""
    if isinstance(saved, dict) and isinstance(canonical, dict):
        for key, value in saved.items():
            if key not in canonical:
                raise ValueError(
                    f'its {where} has the unknown key "{key}"; upgrade ngpnet to read it'
                )
            _check_understood(value, canonical[key], f"{where}.{key}")
    elif isinstance(saved, list) and isinstance(canonical, list):
        for i, children in enumerate(zip(saved, canonical, strict=False)):
            _check_understood(*children, f"{where}[{i}]")


def _record_with(checkpoint: Checkpoint, name: str, *keys: str) -> dict[str, Any]:
    """A record that has these keys and no others."""
    record: dict[str, Any] = checkpoint.record(name, dict)
    for key in keys:
        if key not in record:
            raise ValueError(f'its metadata "{name}" has no "{key}"')
    _check_understood(record, dict.fromkeys(keys), name)
    return record


def _level_table(layout: Layout) -> list[dict[str, Any]]:
    return [
        {
            "grid": grid_index,
            "level": level_index,
            "scale": level.scale,
            "resolution": level.resolution,
            "size": level.size,
            "offset": level.offset,
            "hashed": level.hashed,
            "strides": list(level.strides),
        }
        for grid_index, grid in enumerate(layout.encoding.grids)
        for level_index, level in enumerate(grid.levels)
    ]


def _check_levels(checkpoint: Checkpoint, computed: list[dict[str, Any]]) -> None:
    """Weights mean nothing under another table, so the smallest difference is refused."""
    saved = checkpoint.record("levels", list, MAX_CONFIG_BYTES + len(json.dumps(computed)))
    for theirs, ours in zip_longest(saved, computed, fillvalue="no level"):
        if theirs != ours:
            raise ValueError(f"its level table has {theirs} where its config gives {ours}")
