"""`Field` agrees with tiny-cuda-nn's recorded results."""

import numpy as np
import pytest

from tests import recorded
from tests.field.batches import Batch
from tests.field.cases import Case, over
from tests.recorded import Recording, recorded_params

CARDS = {"field_grid": "sm_90", "grid_smoothstep": "sm_75"}


def recorded_cases(names, precision):
    return [
        Case(name, **Recording(name).field_arguments, card=CARDS.get(name), precision=precision)
        for name in names
    ]


@pytest.fixture
def recording(case):
    return Recording(case.name)


@pytest.fixture
def batch(recording):
    params = recorded_params(recording["n_params"])
    return Batch(recording["x"], params, recording["dy"], recording.arrays.get("v"), None, None)


@over(*recorded_cases(recorded.ENCODINGS, "float32"), *recorded_cases(recorded.NETWORKS, "float16"))
def test_first_order(subject, recording, batch):
    if subject.field.n_params:
        initial = subject.field.initial_params()[recording["init_index"]]
        np.testing.assert_array_equal(initial, recording["init_value"])
    recording.check(**subject.first_order(batch))


@over(*recorded_cases(recorded.SECOND_ORDER, "float32"))
def test_second_order(subject, recording, batch):
    results = subject.double_backward(batch, ("ddx",))
    recording.check(**{f"second_{name}": values for name, values in results.items()})
