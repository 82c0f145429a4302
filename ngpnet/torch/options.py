"""The options that tiny-cuda-nn's constructors lack, and where their defaults come from."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ngpnet.config.keys import Keys
from ngpnet.dtypes import FLOAT_TYPES, dtype_name

VARIABLE = "NGPNET_TORCH_DEFAULTS"
_BUILT_IN = {
    "device": None,
    "precision": "float16",
    "output_dtype": None,
    "third_order": "raise",
    "legacy_indexing": False,
}
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}

_defaults: dict[str, Any] = {}
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


@dataclass(frozen=True)
class Options:
    device: torch.device | None  # None is the current GPU if there is one, else the CPU
    precision: str
    output_dtype: str
    third_order: str
    legacy_indexing: bool


def set_defaults(**options: Any) -> None:
    """Sets options for the modules that are made from now on. None takes a setting back.

    The options are `device`, `precision`, `output_dtype`, `third_order` and `legacy_indexing`. A
    constructor's own arguments come first, then these, then `NGPNET_TORCH_DEFAULTS`.
    """
    _defaults.update(_checked(options))


def lists_options(constructor: _Constructor) -> _Constructor:
    """Has `help` and `inspect.signature` show each option, in place of `**options`."""
    signature = inspect.signature(constructor)
    *own, rest = signature.parameters.values()
    options = [inspect.Parameter(name, rest.KEYWORD_ONLY, default=None) for name in _BUILT_IN]
    vars(constructor)["__signature__"] = signature.replace(parameters=own + options)
    return constructor


def resolve(given: Mapping[str, Any]) -> Options:
    """Fills in what `given` leaves out or leaves at None."""
    values = dict(_BUILT_IN)
    for source in (_from_environment(), _defaults, _checked(given)):
        values |= {name: value for name, value in source.items() if value is not None}
    values["output_dtype"] = values["output_dtype"] or values["precision"]
    return Options(**values)  # type: ignore[arg-type]


def check_third_order(value: object) -> str:
    if value not in ("raise", "detach"):
        raise ValueError(f'third_order is {value!r}, but must be "raise" or "detach"')
    return str(value)


def check_active_levels(count: Any) -> int | None:
    if count is None:
        return None
    return Keys({"active_levels": count}, "module").integer("active_levels", None)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in _BUILT_IN:
            raise TypeError(f"there is no option {name!r}, only {', '.join(_BUILT_IN)}")
    return {name: v if v is None else _value(name, v) for name, v in options.items()}


def _value(name: str, value: Any) -> Any:
    if name == "device":
        try:
            return torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device is {value!r}, which PyTorch does not know") from error
    if name == "third_order":
        return check_third_order(value)
    if name == "legacy_indexing":
        if not isinstance(value, bool):
            raise ValueError(f"legacy_indexing is {value!r}, but must be true or false")
        return value
    return dtype_name(value, name, FLOAT_TYPES)


def _from_environment() -> dict[str, Any]:
    """Reads a list such as `precision=float32,legacy_indexing=true`."""
    options: dict[str, Any] = {}
    for setting in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
        name, _, text = map(str.strip, setting.partition("="))
        options[name] = _SWITCHES.get(text.lower(), text) if name == "legacy_indexing" else text
    try:
        return _checked(options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{VARIABLE}: {error}") from None
