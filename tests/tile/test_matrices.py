"""The warp and warpgroup matrix instructions. Operands are small integers, so sums are exact."""

import numpy as np
import pytest

from tests.tile.formats import FORMATS, pairs, to_bits
from tests.tile.snippets import require_architecture, run

pytestmark = pytest.mark.backends("emulator", "cuda")


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def split(matrix):
    """[block row, block column, 8, 8]"""
    return matrix.reshape(len(matrix) // 8, 8, -1, 8).swapaxes(1, 2)


def fragments(matrix):
    """[warp, lane, element]: 16 rows a warp, as 8x8 blocks that go down and then across."""
    blocks = split(matrix).reshape(len(matrix) // 16, 2, -1, 32, 2)
    return blocks.transpose(0, 3, 2, 1, 4).reshape(len(blocks), 32, -1)


def fill_shared(words):
    return f"""
      u32* shared = reinterpret_cast<u32*>(shared_memory());
      for (int i = t; i < {words.size}; i += 128) shared[i] = image[i];
      fence_shared_for_products();
      sync_block();
    """


@pytest.mark.parametrize("transpose", [False, True])
def test_load_matrices(device, transpose):
    body = f"""
      using Row = Vector<u32, 4>;
      Row* shared = reinterpret_cast<Row*>(shared_memory());
      shared[t] = reinterpret_cast<const Row*>(rows)[t];
      sync_warp();
      Row loaded;
      load_matrices<{int(transpose)}>(loaded.at, shared + 5 * t % 32);
      reinterpret_cast<Row*>(out)[t] = loaded;
    """
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    out = run(
        device, body, shared_bytes=512, rows=pairs(rows), out=np.zeros((32, 4), np.uint32)
    ).out
    matrices = rows[5 * np.arange(32) % 32].reshape(4, 8, 8)
    expected = matrices.swapaxes(1, 2) if transpose else matrices
    np.testing.assert_array_equal(out.T, pairs(expected).reshape(4, 32))


def test_store_matrices(device):
    require_architecture(device, lambda architecture: architecture >= 90)
    body = """
      using Row = Vector<u32, 4>;
      Row* shared = reinterpret_cast<Row*>(shared_memory());
      const Row mine = reinterpret_cast<const Row*>(held)[t];
      store_matrices(shared + 5 * t % 32, mine.at);
      sync_warp();
      reinterpret_cast<Row*>(out)[t] = shared[t];
    """
    rows = pairs(np.arange(256, dtype=np.uint16).reshape(32, 8))
    out = run(device, body, shared_bytes=512, held=rows.reshape(4, 32).T, out=0 * rows).out
    np.testing.assert_array_equal(out[5 * np.arange(32) % 32], rows)


@pytest.mark.parametrize("name", FORMATS)
def test_warp_mma(device, name):
    require_architecture(device, lambda architecture: architecture >= 80 or name == "Half")
    body = f"""
      const u32 mine[4] = {{a[4 * t], a[4 * t + 1], a[4 * t + 2], a[4 * t + 3]}};
      warp_mma<{name}>(sums + 4 * t, mine, b[t], b[32 + t]);
    """
    a, b, c = integers(0, 16, 16), integers(1, 16, 8), integers(2, 16, 8)
    a_registers, b_registers = pairs(fragments(to_bits(a, name))), pairs(split(to_bits(b, name).T))
    sums = run(device, body, a=a_registers, b=b_registers, sums=fragments(c)).sums
    np.testing.assert_array_equal(sums, fragments(a @ b + c))


def test_warp_mma_tf32(device):
    """Each operand's last 13 bits are set, which would show in the sums if they counted."""
    require_architecture(device, lambda architecture: architecture >= 80)
    body = """
      const int g = t / 4, k = t % 4;
      const u32 mine[4] = {a[8 * g + k], a[8 * g + k + 64], a[8 * g + k + 4], a[8 * g + k + 68]};
      warp_mma_tf32(sums + 4 * t, mine, b[8 * k + g], b[8 * k + g + 32]);
    """
    a, b, c = integers(0, 16, 8), integers(1, 8, 8), integers(2, 16, 8)
    a_bits, b_bits = (operand.view(np.uint32) | 0x1FFF for operand in (a, b))
    sums = run(device, body, a=a_bits, b=b_bits, sums=fragments(c)).sums
    np.testing.assert_array_equal(sums, fragments(a @ b + c))


def warpgroup_body(n, products):
    pin = f"NGPNET_UNROLL for (int i = 0; i < {n // 2}; ++i) pin_register(s[i]);"
    return f"""
      using Sums = Vector<float, {n // 2}>;
      Sums s = reinterpret_cast<Sums*>(sums)[t];
      {pin}
      warpgroup_begin();
      {products}
      warpgroup_commit();
      warpgroup_wait<0>();
      {pin}
      reinterpret_cast<Sums*>(sums)[t] = s;
    """


@pytest.mark.parametrize(
    ("name", "n", "transpose", "add"),
    [
        ("Half", 16, False, True),
        ("Half", 32, True, False),
        ("Half", 64, False, False),
        ("Half", 128, True, True),
        ("BFloat", 16, True, True),
        ("BFloat", 128, False, False),
    ],
)
def test_warpgroup_mma(device, name, n, transpose, add):
    """Two chained products over K = 32, with b stored as rows of blocks along K or along N."""
    require_architecture(device, lambda architecture: architecture == 90)
    a, b, c = integers(0, 64, 32), integers(1, 32, n), integers(2, 64, n)
    image = pairs(split(to_bits(b if transpose else b.T, name)))
    k_stride, n_stride = (16 * n, 128) if transpose else (128, 512)
    operands = f"""
      auto left = reinterpret_cast<const Vector<u32, 4>*>(a)[2 * t];
      auto right = reinterpret_cast<const Vector<u32, 4>*>(a)[2 * t + 1];
      NGPNET_UNROLL for (int i = 0; i < 4; ++i) pin_register(left[i]), pin_register(right[i]);
      const u64 b = matrix_descriptor(shared_memory(), {k_stride}, {n_stride});
    """
    products = f"""
      warpgroup_mma<{name}, {n}, {int(transpose)}, {int(add)}>(s.at, left.at, b);
      warpgroup_mma<{name}, {n}, {int(transpose)}, true>(s.at, right.at, b + {2 * k_stride // 16});
    """
    after = run(
        device,
        fill_shared(image) + operands + warpgroup_body(n, products),
        threads=128,
        shared_bytes=image.nbytes,
        image=image,
        a=pairs(fragments(to_bits(a, name))),
        sums=fragments(c if add else c * np.nan),
    )
    np.testing.assert_array_equal(after.sums, fragments(a @ b + add * c))


@pytest.mark.parametrize(("name", "n"), [("Half", 16), ("BFloat", 32), ("Half", 64), ("Half", 128)])
def test_warpgroup_mma_transposed(device, name, n):
    """a's blocks follow each other along M, and b's along K."""
    require_architecture(device, lambda architecture: architecture == 90)
    a, b, c = integers(0, 16, 64), integers(1, 16, n), integers(2, 64, n)
    blocks = [split(to_bits(a, name)), split(to_bits(b, name)).swapaxes(0, 1)]
    image = pairs(np.concatenate([operand.ravel() for operand in blocks]))
    products = f"""
      warpgroup_mma_transposed<{name}, {n}>(s.at, matrix_descriptor(shared_memory(), 1024, 128),
                                            matrix_descriptor(shared_memory() + 2048, 128, 256));
    """
    body = fill_shared(image) + warpgroup_body(n, products)
    after = run(
        device, body, threads=128, shared_bytes=image.nbytes, image=image, sums=fragments(c)
    )
    np.testing.assert_array_equal(after.sums, fragments(a.T @ b + c))
