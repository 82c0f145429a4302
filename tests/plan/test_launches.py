"""Plans leave out the kernels that a field does not need."""

import pytest

from tests.field.cases import Case, composite, formula, mlp, reading
from tests.plan.test_compiles import CARDS, kernels_of

IDENTITY = formula("Identity", scale=3, offset=1)


@pytest.mark.parametrize("name", ["backward", "double_backward"])
@pytest.mark.parametrize(
    ("encoding", "network", "pulls_back"),
    [
        (None, mlp(64, 2), False),
        (IDENTITY, mlp(512, 2), False),
        (IDENTITY, None, True),
        (composite(reading(2, IDENTITY), reading(3, formula("Frequency"))), mlp(), True),
        (composite(reading(3, IDENTITY, begin=2)), mlp(), True),
    ],
)
def test_a_network_writes_the_gradient_of_its_own_inputs(name, encoding, network, pulls_back):
    case = Case("five_inputs", 5, encoding, network, 3 if network else None)
    names = {kernel.name for kernel in kernels_of(case, name, CARDS[90])}
    assert ("ngpnet_pullback" in names) == pulls_back
