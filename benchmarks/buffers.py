"""A 3D field's buffers on PyTorch tensors, and checks that cost little at any size."""

import itertools
import math

import torch

import ngpnet
from benchmarks.cases import WrongResultError
from benchmarks.pytorch.subject import expect_close

PASSES = [
    ngpnet.Pass("forward"),
    ngpnet.Pass("forward", saved=True),
    ngpnet.Pass("backward", saved=True, dparams=True),
]


class Buffers:
    """Data for the largest batch, of which smaller ones take slices in turn.

    PyTorch fills them on the default stream, which is ordered with the field's.
    """

    def __init__(self, handle: ngpnet.Field, x: torch.Tensor) -> None:
        n, device = len(x), handle.device
        self.field, self.x, self.n = handle, x, n
        random = torch.Generator(device).manual_seed(1)
        self.params = torch.empty(handle.n_params, device=device)
        self.params.uniform_(-0.25, 0.25, generator=random)
        self.dparams = torch.empty_like(self.params)
        self.y = torch.empty(n, handle.n_output_dims, device=device)
        self.saved = torch.empty(handle.saved_bytes(n), dtype=torch.uint8, device=device)
        self.forward(n, 0)
        self.dy = self.y.clone()

    def check_forward(self) -> None:
        """Holds a thousand of the rows to the CPU's results."""
        rows = slice(None, None, max(self.n // 1024 - 1, 1))
        x = self.x[rows].cpu().contiguous()
        expected = torch.empty(len(x), self.field.n_output_dims)
        with ngpnet.Field(**self.field.config, device="cpu") as twin:
            twin.forward(len(x), x.numpy(), self.params.cpu().numpy(), expected.numpy())
        expect_close("y", self.dy[rows].cpu(), expected, 5e-3)

    def forward(self, n: int, index: int, saved: int | None = None) -> int:
        """Returns the first row of that batch."""
        first = index * n % self.n
        x, params = self.x.data_ptr() + 12 * first, self.params.data_ptr()
        self.field.forward(n, x, params, self.y.data_ptr(), saved=saved)
        return first

    def forward_and_backward(self, n: int, index: int) -> None:
        saved = self.saved.data_ptr()
        first = self.forward(n, index, saved)
        x, dy = self.x.data_ptr() + 12 * first, self.dy.data_ptr() + 4 * self.dy.shape[1] * first
        dparams = self.dparams.data_ptr()
        self.field.backward(n, x, self.params.data_ptr(), dy, dparams=dparams, saved=saved)

    def check(self, n: int) -> None:
        """With ReLU and no bias, y is proportional to each matrix and to the tables as a whole.

        So <dparams, params> over any one of them is <dy, y>, which needs no CPU at any size.
        """
        for call in (self.forward, self.forward_and_backward):
            self.y[:n] = self.dparams[:] = math.nan
            call(n, 0)
            expect_close(f"y for {n} rows", self.y[:n], self.dy[:n], 5e-3)
        tables = min(offset for name, offset, _ in self.field.layout if name.startswith("grid"))
        starts = sorted(offset for _, offset, _ in self.field.layout if offset <= tables)
        expected = float(self.dy[:n].square().sum())
        for start, end in itertools.pairwise([*starts, len(self.params)]):
            product = float((self.dparams[start:end] * self.params[start:end]).sum())
            if not abs(product - expected) <= 0.02 * expected:
                raise WrongResultError(
                    f"for {n} rows, <dparams, params> over [{start}, {end}) is {product:.4g}, "
                    f"but <dy, y> is {expected:.4g}"
                )
