"""What the programs gave with 0c5f594, on the CPU."""

import json
from pathlib import Path

import numpy as np

from tests.field.subject import TOLERANCES
from tests.reference import relative_error

SAVED = Path(__file__).with_name("saved")


def assert_as_released(part, results, tolerance=TOLERANCES["float32"]):
    with np.load(SAVED / "results.npz") as archive:
        paths = [path for path in archive if path.startswith(f"{part}/")]
        released = {path.partition("/")[2]: archive[path] for path in paths}
    assert results.keys() == released.keys()
    for name, old in released.items():
        new = np.asarray(results[name])
        if name.endswith(("config", "hyperparams")):
            assert holds(json.loads(str(new)), json.loads(str(old))), name
        elif old.dtype.kind == "f":
            assert (new.dtype, new.shape) == (old.dtype, old.shape), name
            assert relative_error(new, old) <= tolerance, name
        else:
            assert new.tolist() == old.tolist(), name


def holds(new, old):
    """A config may gain keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    return new == old
