"""What a config becomes: a tree of stages, each with its settings and the arrays that it keeps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ngpnet.config.keys import Keys

# e^-18 is below 2^-25, so from there on 1 - e^-t is exactly 1 in float32.
SETTLED = 18.0

AVERAGING = ("Ema", "Average", "Lookahead")
# These need sums over whole matrices or levels, and so have kernels of their own.
BLOCKWISE = ("Novograd", "Shampoo")


@dataclass(frozen=True)
class Array:
    """`rows` values for each parameter, which start as zeros."""

    name: str
    dtype: str = "float32"
    rows: int = 1
    outlives_step: bool = True
    members: tuple[str, ...] = ()  # if each value is a struct of `dtype`s, which are saved apart


@dataclass(frozen=True)
class Stage:
    """An optimizer, or a wrapper around the stages in `nested`."""

    kind: str
    config: dict[str, Any]  # with every default filled in
    learning_rate: float
    settings: bytes = b""  # its struct in cuda_src/math
    arrays: tuple[Array, ...] = ()
    nested: tuple["Stage", ...] = ()
    types: tuple[str, ...] = ()  # leading arguments of its template in cuda_src/kernels
    slice_lengths: tuple[int, ...] = ()  # of a Composite's children

    @property
    def averages(self) -> bool:
        """Whether its inference weights are other than the training weights."""
        return self.kind in AVERAGING or any(stage.averages for stage in self.nested)


class Reader:
    """Reads one stage's keys, and keeps what it found as the canonical config."""

    def __init__(self, keys: Keys, otype: str) -> None:
        self.keys = keys
        self.config: dict[str, Any] = {"otype": otype}

    def number(self, key: str, default: float, high: float = math.inf) -> float:
        self.config[key] = value = self.keys.number(key, default, 0, high)
        return value

    def integer(self, key: str, default: int, low: int, high: int = 2**32 - 1) -> int:
        self.config[key] = value = self.keys.integer(key, default, low, high)
        return value

    def flag(self, key: str, default: bool) -> bool:
        self.config[key] = value = self.keys.flag(key, default)
        return value

    def beta(self, key: str, default: float) -> float:
        """The share of a running average that outlasts a step, rounded to float32."""
        self.config[key] = value = self.keys.number(key, default, 0, below=1)
        if np.float32(value) == 1:
            raise self.keys.error(key, "below 1 when rounded to float32")
        return float(np.float32(value))

    def stage(self, learning_rate: float, settings: bytes, *arrays: Array, **more: Any) -> Stage:
        return Stage(self.config["otype"], self.config, learning_rate, settings, arrays, **more)


def decay_of(beta: float) -> float:
    """-ln(beta), from which kernels get 1 - beta^t without cancellation."""
    return -math.log(max(beta, math.exp(-SETTLED)))


def capacity(n_params: int) -> int:
    """The padded length of every per-parameter array, so that kernels need no ragged ends."""
    return -(-n_params // 8) * 8
