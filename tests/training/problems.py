"""Training problems with every term of the loss, beside the float64 reference."""

import numpy as np
import pytest

import ngpnet
from tests.field.cases import Case, mlp
from tests.field.subject import Subject
from tests.field.vocabulary import SMOOTH_GRID
from tests.reference.objective import objective

SURFACE = Case("surface", 3, SMOOTH_GRID, mlp(32, 1, "Softplus", bias=True), 1, "sm_90")
WEIGHTS = ("value_weights", "gradient_weights", "eikonal_weights")


class Problem:
    """A model with lively weights, and rows that each lack some of the targets."""

    def __init__(self, case, device, backend, n=200, loss="L2", optimizer=None, **drawing):
        self.subject, self.loss = Subject(case, device, backend), loss
        batch = self.subject.batch(n, **drawing)
        self.x, self.params = batch.x, batch.params
        self.model = ngpnet.Model(*case.config, precision=case.precision, device=device)
        self.model.set_params(self.params)
        if self.model.field.n_params:
            self.trainer = ngpnet.Trainer(self.model, {"otype": loss}, optimizer)

        rng, shape = np.random.default_rng(1), batch.dy.shape
        weights = rng.uniform(0.5, 2, (3, len(self.x))) * (rng.random((3, len(self.x))) < 0.7)
        weights[1:] *= 0.02  # so that no term drowns the others
        target = rng.uniform(1.5, 2.5, shape)
        target_gradient = rng.normal(size=(*shape, case.n_input_dims))
        target[weights[0] == 0], target_gradient[weights[1] == 0] = np.nan, np.nan
        data = {"x": self.x, "target": target, "target_gradient": target_gradient}
        data |= dict(zip(WEIGHTS, weights, strict=True))
        self.data = {name: array.astype(np.float32) for name, array in data.items()}

    def gradient(self, **arguments):
        loss = self.trainer.gradient(**arguments)
        assert float(loss) == pytest.approx(sum(loss.terms))
        return loss.terms, self.trainer.dparams.numpy()

    def expected(self, data, **options):
        arrays = data["x"], data["target"], data["target_gradient"], [data[w] for w in WEIGHTS]
        reference = self.subject.reference
        return objective(reference, self.params, self.loss, *arrays, data.get("pdf"), **options)

    def check(self, arguments, meaning=None, **options):
        """The trainer's result for `arguments` is the reference's for `meaning`."""
        terms, dparams = self.gradient(**arguments)
        expected_terms, expected = self.expected(self.data | arguments | (meaning or {}), **options)
        assert terms == pytest.approx(expected_terms, rel=self.subject.tolerance)
        self.subject.assert_close({"dparams": dparams}, {"dparams": expected})
