"""With the grids' slopes saved, a backward gives the same bits, and reads no table."""

import pytest
import torch

from ngpnet.torch.tensors import TensorPasses
from tests.field.cases import WITH_GRIDS, Case, grid, mlp, over
from tests.field.graphs import RANDOM_GRAPHS
from tests.field.scenes import MAPPED
from tests.field.vocabulary import COMPOSITES, PRECISIONS, SHAPES

ODD_SLOPES = Case("odd_slopes", 3, grid(3, 1), mlp(), 2, "sm_90")


@pytest.mark.backends("emulator", "cuda")
@over(*WITH_GRIDS, *COMPOSITES, *PRECISIONS, *SHAPES, *MAPPED, *RANDOM_GRAPHS[:6], ODD_SLOPES)
def test_saved_slopes_stand_for_the_tables(subject, size, backend):
    field, batch = subject.field, subject.batch(size)
    place = torch.device("cuda:0" if backend == "cuda" else "cpu")
    passes = TensorPasses(field, place, "params", (field.n_params,))
    x, params, dy = (
        torch.tensor(each, device=place).to(getattr(torch, dtype))
        for each, dtype in [
            (batch.x, field.input_dtype),
            (batch.params, field.param_dtype),
            (batch.dy, field.output_dtype),
        ]
    )
    y, _ = passes.forward(x, params, (True, False))
    wanted = y, *passes.backward(x, params, dy, None, (True, True))

    y, saved = passes.forward(x, params, (True, True, True))
    without_tables = params.clone()
    without_tables[field.spec.layout.n_network_params :] = torch.nan
    results = y, *passes.backward(x, without_tables, dy, saved, (True, True))
    assert wanted[1].any() and all(map(torch.equal, results, wanted))
