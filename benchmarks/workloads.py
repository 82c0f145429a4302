"""The fields that are timed, and their data."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.points import rays

N_BATCHES = 8  # calls rotate through these, so that inputs do not stay in the cache
ADAM = {"learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6}

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Workload:
    name: str
    n_input_dims: int
    n_output_dims: int
    encoding: dict[str, Any]
    network: dict[str, Any]
    batch: int
    inputs: str  # uniform, rays
    repeats: bool = False  # another workload at another batch size, and so counts in no mean

    @property
    def field_arguments(self) -> tuple[int, int, dict[str, Any], dict[str, Any]]:
        return self.n_input_dims, self.n_output_dims, self.encoding, self.network

    def x(self, index: int) -> Floats:
        """The inputs of batch number `index`; the same in every run."""
        random = np.random.default_rng([0, index])
        if self.inputs == "uniform":
            return random.random((self.batch, self.n_input_dims), np.float32)
        return rays(random, self.batch).astype(np.float32)

    def target(self, index: int) -> Floats:
        random = np.random.default_rng([1, index])
        return random.random((self.batch, self.n_output_dims), np.float32)


def hash_grid(levels: int, features: int, log2_size: int, base: int, finest: int) -> dict[str, Any]:
    return {
        "otype": "HashGrid",
        "n_levels": levels,
        "n_features_per_level": features,
        "log2_hashmap_size": log2_size,
        "base_resolution": base,
        "per_level_scale": (finest / base) ** (1 / (levels - 1)),
    }


def read_workloads() -> dict[str, Workload]:
    table = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return {name: Workload(name, **keys) for name, keys in table.items()}
