"""Conversions, counts of bits, and arithmetic on pairs of 16-bit numbers."""

import numpy as np
import pytest

from tests.tile.formats import FORMATS, from_bits, pairs, to_bits
from tests.tile.snippets import run

pytestmark = pytest.mark.backends("emulator", "cuda")

EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


def assert_same_numbers(actual, expected):
    """Equal down to the sign of zero. Any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def rounding_cases(name):
    """Every number of the format, every tie between two, and the floats on both sides of those."""
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = from_bits(EVERY_PATTERN, name)
        exact = numbers.astype(np.float64)
        ties = np.concatenate([exact[:-1] + np.diff(exact) / 2, exact[1:] + np.diff(exact) / 2])
        centres = np.concatenate([numbers, ties.astype(np.float32), np.float32([1e10, -3e38])])
        return np.concatenate([centres, *(np.nextafter(centres, to) for to in (-np.inf, np.inf))])


@pytest.mark.parametrize("name", FORMATS)
def test_packing_rounds_to_nearest_even(device, name):
    x = rounding_cases(name)
    body = f"""
      for (int i = t; i < {x.size // 2}; i += 32) {{
        plain[i] = pack_pair<{name}>(x[2 * i], x[2 * i + 1]);
        rectified[i] = pack_pair<{name}, true>(x[2 * i], x[2 * i + 1]);
      }}
    """
    zeros = np.zeros(x.size // 2, np.uint32)
    after = run(device, body, x=x, plain=zeros, rectified=zeros)
    expected = from_bits(to_bits(x, name), name)
    assert_same_numbers(from_bits(after.plain.view(np.uint16), name), expected)
    # PTX leaves open which zero a rectified -0 is.
    rectified = from_bits(after.rectified.view(np.uint16), name)
    np.testing.assert_array_equal(rectified, np.where(np.isnan(x) | (x > 0), expected, 0))


@pytest.mark.parametrize("name", FORMATS)
def test_unpacking_is_exact(device, name):
    body = f"""
      for (int i = t; i < 32768; i += 32) {{
        reinterpret_cast<Vector<float, 2>*>(out)[i] = unpack_pair<{name}>(x[i]);
      }}
    """
    out = run(device, body, x=pairs(EVERY_PATTERN), out=np.zeros(2**16, np.float32)).out
    assert_same_numbers(out, from_bits(EVERY_PATTERN, name))


def test_arithmetic_on_halves(device):
    body = """
      for (int i = t; i < 32768; i += 32) {
        product[i] = multiply_halves(a[i], b[i]);
        positive[i] = halves_are_positive(a[i]);
      }
    """
    a = EVERY_PATTERN.view(np.float16)
    b = np.random.default_rng(0).permutation(a)
    zeros = np.zeros(2**15, np.uint32)
    after = run(device, body, a=pairs(a), b=pairs(b), product=zeros, positive=zeros)
    with np.errstate(all="ignore"):
        assert_same_numbers(after.product.view(np.float16), a * b)
        assert_same_numbers(after.positive.view(np.float16), (a > 0).astype(np.float16))


def test_each_half_is_filled_with_its_highest_bit(device):
    words = np.random.default_rng(0).integers(0, 2**32, 256, np.uint32)
    after = run(device, "bits[t] = spread_high_bits(bits[t]);", threads=256, bits=words)
    np.testing.assert_array_equal(after.bits.view(np.int16), words.view(np.int16) >> 15)


def test_counting_bits(device):
    body = "zeros[t] = leading_zeros(x[t]), bits[t] = bits_to_count(greatest(x[t], 1u));"
    x = [2**power + step for power in range(32) for step in (-1, 0, 1)]
    results = {"zeros": np.zeros(96, np.int32), "bits": np.zeros(96, np.int32)}
    after = run(device, body, threads=96, x=np.uint32(x), **results)
    np.testing.assert_array_equal(after.zeros, [32 - value.bit_length() for value in x])
    np.testing.assert_array_equal(after.bits, np.ceil(np.log2(np.maximum(x, 1))))


def test_rounding_to_64_bits_goes_to_nearest_even(device):
    sizes = [0, 0.49, 0.5, 0.51, 1.5, 2.5, 2**22 + 0.5, 2**22 + 1.5, 2**23 + 1]
    x = np.float32(np.outer([1, -1], [*sizes, 2e9, 3e9, 2**32, 7e9, 1e12, 1e15, 2**54 - 2**30]))
    out = run(device, "out[t] = round_to_long(x[t]);", x=x, out=np.zeros(x.shape, np.uint64)).out
    np.testing.assert_array_equal(out.view(np.int64), np.rint(x).astype(np.int64))


def test_a_product_is_a_float_before_it_is_rounded_to_64_bits(device):
    """Fused only here and there, it would make a sum depend on which lane takes which term."""
    a, b = np.random.default_rng(0).uniform(2**20, 2**26, (2, 32)).astype(np.float32)
    out = run(device, "out[t] = round_to_long(a[t] * b[t]);", a=a, b=b, out=np.zeros(32, np.uint64))
    np.testing.assert_array_equal(out.out, (a * b).astype(np.uint64))


def test_64_bit_numbers_become_floats_though_their_words_cancel(device):
    sizes = [0, 1, 3, 2**24 - 1, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1]
    x = np.outer([1, -1], [*sizes, 3**21, 3**25, 3**30, 3**35, 3**39, 2**62 + 2**31])
    body = "out[t] = long_to_float(i64(x[t]));"
    out = run(device, body, x=x.view(np.uint64), out=np.zeros(x.shape, np.float32)).out
    np.testing.assert_array_equal(out[abs(x) < 2**24], x[abs(x) < 2**24])
    np.testing.assert_allclose(out, x, rtol=2.0**-22)  # a word at a time takes three roundings
