"""The kernel of `LazyAdam`, on pointers, against float64."""

import numpy as np

from ngpnet import DeviceArray
from ngpnet._runtime.lazy_adam import LazyUpdate
from ngpnet.optimizers.lazy_adam import CHUNK, TENSORS_PER_LAUNCH

RATE, BETAS, EPSILON, DECAY, NETWORK = 1e-2, (0.8, 0.99), 1e-3, 0.3, (0.5, 2.0)
GUARD = 4  # elements after each array, which must stay as they are


def expected_step(weights, gradients, m, v, counts, n_network):
    in_network = np.arange(len(weights)) < n_network
    rate = np.where(in_network, NETWORK[0] * RATE, RATE)
    decayed = weights * (1 - rate * np.where(in_network, NETWORK[1], DECAY))
    new_m = BETAS[0] * m + (1 - BETAS[0]) * gradients
    new_v = BETAS[1] * v + (1 - BETAS[1]) * gradients**2
    m_hat, v_hat = new_m / (1 - BETAS[0] ** (counts + 1)), new_v / (1 - BETAS[1] ** (counts + 1))
    new = [decayed - rate * m_hat / (np.sqrt(v_hat) + EPSILON), gradients, new_m, new_v, counts + 1]
    return np.where(gradients != 0, new, [weights, gradients, m, v, counts])


class Case:
    """Five arrays, of which the gradients start `shift` floats beyond an aligned address."""

    def __init__(self, device, size, n_network=0, shift=0, counts="int32"):
        random = np.random.default_rng(size)
        self.size, self.n_network, self.shifts = size, n_network, (0, shift, 0, 0, 0)
        self.most_steps, dtypes = np.iinfo(counts).max, ["float32"] * 4 + [counts]
        self.start = random.standard_normal((5, size + GUARD)).astype(np.float32)
        self.start[1] *= (random.random(size + GUARD) < 0.4) | (np.arange(size + GUARD) >= size - 1)
        self.start[3] **= 2
        self.start[4] = random.choice([0, 1, 7, 300, min(self.most_steps, 10**6)], size + GUARD)
        self.arrays = [
            DeviceArray.from_numpy(np.pad(row, (shift, 0)).astype(dtype), device)[shift:]
            for row, shift, dtype in zip(self.start, self.shifts, dtypes, strict=True)
        ]

    def values(self):
        return np.stack([array.numpy() for array in self.arrays])

    def check(self, scale=1):
        start = self.start[:, : self.size] / np.array([[1], [scale], [1], [1], [1]], np.float64)
        values, is_idle = self.values(), np.pad(start[1] == 0, (0, GUARD), constant_values=True)
        wanted = expected_step(*start, self.n_network)
        wanted[4] = np.minimum(wanted[4], self.most_steps)
        assert np.array_equal(values[4, : self.size], wanted[4])
        np.testing.assert_allclose(values[:, : self.size], wanted, rtol=3e-6, atol=3e-7)
        assert np.array_equal(values[:, is_idle], self.start[:, is_idle])


def listed(device, cases, *settings):
    update = LazyUpdate(device)
    update.configure(*settings)
    for case in cases:
        is_short = case.most_steps < 2**15
        update.add(*(array.ptr for array in case.arrays), case.size, case.n_network, is_short)
    return update


def test_tensors_of_any_size_and_alignment_follow_adamw_where_they_have_a_gradient(device):
    sizes = [0, 1, 0, 3, 4, 5, CHUNK - 1, CHUNK, 2 * CHUNK + 2, *range(10, 10 + TENSORS_PER_LAUNCH)]
    cases = [Case(device, size) for size in sizes]
    cases += [Case(device, 2 * CHUNK + 7, CHUNK + 3, shift) for shift in (0, 1, 2)]
    cases += [Case(device, 70001, 70001), Case(device, 11, 9)]
    cases += [Case(device, CHUNK + 7, 5, shift, "int16") for shift in (0, 1)]
    listed(device, cases, RATE, *BETAS, EPSILON, DECAY, *NETWORK).run(None)
    for case in cases:
        case.check()


def test_the_rate_the_first_beta_and_a_scalers_numbers_are_read_on_the_device(device):
    numbers = DeviceArray.from_numpy(np.float32([RATE, BETAS[0], 64, 0, 1]), device)
    rate, beta1, scale, no, yes = (numbers.ptr + 4 * index for index in range(5))
    settings = 9, 0, BETAS[1], EPSILON, DECAY, *NETWORK, rate, beta1
    case = Case(device, 103, 50)
    listed(device, [case], *settings).run(None, scale, yes)
    assert np.array_equal(case.values(), case.start)
    listed(device, [case], *settings).run(None, scale, no)
    case.check(scale=64)
