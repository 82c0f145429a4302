"""Every function of the PTX header assembles for every card that has its instruction."""

import re

import pytest

from ngpnet.jit import SOURCE_DIRECTORY, Target, compile_kernel
from tests.tile.snippets import make_kernel

EVERYWHERE = """
  char* row = shared_memory() + 16 * t;
  u32 m[4] = {shared_address(row), ngpnet::ballot(t), count_ones(block_index()), field_index()};
  m[0] += warp_max(m[1]) + warp_or(m[2]) + warp_sum(m[3]);
  m[1] += leading_zeros(t) + u32(round_to_long(x[3]));
  atomic_or(bits, m[0]), x[4] = long_to_float(i64(m[0]) << t);
  float s[64] = {shuffle(x[0], t), shuffle_xor(x[1], 1), shuffle_up(x[2], block_count())};
  require_launch(128, 0), assume_launch(128);
  sync_warp(), sync_block(), sync_group(1, 128), pass_group(2, 256), let_next_kernel_start();
  prefetch_to_l2(x), atomic_add(x, 1.f), atomic_max(bits, m[0] + m[1] + m[2] + m[3]);
  store_streaming(x + t, load_streaming(x));
  load_matrices<false>(m, row), atomic_add(bits, m[0]), load_matrices<true>(m, row);
  m[0] ^= pack_pair<Half>(x[0], x[1]) ^ pack_pair<Half, true>(x[0], x[1]);
  m[1] ^= pack_pair<BFloat>(x[0], x[1]) ^ pack_pair<BFloat, true>(x[0], x[1]);
  m[2] = multiply_halves(m[2], spread_high_bits(t) + halves_are_positive(m[3]));
  s[3] = unpack_pair<Half>(m[0])[1] + unpack_pair<BFloat>(m[0])[0];
  warp_mma<Half>(s, m, m[0], m[1]);
  copy_out_of_shared<128>(x, shared_memory(), 16 * bits[0]);
"""
FROM_AMPERE = """
  warp_mma<BFloat>(s, m, m[0], m[1]), warp_mma_tf32(s, m, m[0], m[1]);
  u64* arrivals = reinterpret_cast<u64*>(shared_memory());
  prepare_arrivals<128>(arrivals);
  start_copy<128, 4112>(row, reinterpret_cast<char*>(x), arrivals), wait_for_copy(arrivals, t);
"""
FROM_HOPPER = "store_matrices(row, m);"
ONLY_HOPPER = """
  const u64 operand = matrix_descriptor(shared_memory(), 128, 256);
  fence_shared_for_products(), pin_register(s[0]), pin_register(m[0]), warpgroup_begin();
""" + "".join(
    f"warpgroup_mma<{name}, {n}, true, true>(s, m, operand);"
    f"warpgroup_mma_transposed<{name}, {n}>(s, operand, operand);"
    "warpgroup_commit(), warpgroup_wait<0>(), warpgroup_begin();\n"
    for name in ("Half", "BFloat")
    for n in (16, 32, 64, 128)
)


def kernel_for(architecture):
    body = (
        EVERYWHERE
        + FROM_AMPERE * (architecture >= 80)
        + FROM_HOPPER * (architecture >= 90)
        + ONLY_HOPPER * (architecture == 90)
        + "NGPNET_UNROLL for (int i = 0; i < 64; ++i) x[64 * t + i] = s[i];"
    )
    return make_kernel(body, {"x": "float", "bits": "u32"}, threads=128)


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_the_header_assembles(architecture):
    assert compile_kernel(kernel_for(architecture), Target(architecture)).startswith(b"\x7fELF")


def test_the_kernel_calls_every_function():
    header = (SOURCE_DIRECTORY / "tile/ptx.cuh").read_text()
    functions = set(re.findall(r"NGPNET_FN [^(]*?(\w+)\(", header))
    assert not functions - set(re.findall(r"\w+", kernel_for(90).source))
