"""Kernels with bugs, which the emulator must not let pass."""

import numpy as np
import pytest

import ngpnet
from tests.tile.snippets import run

pytestmark = pytest.mark.backends("emulator")

PRELUDE = """
  int* shared = reinterpret_cast<int*>(shared_memory());
  float s[8] = {};
  u32 a[4] = {0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00};
  const u64 b = matrix_descriptor(shared, 128, 256);
  const auto fill = [&] { shared[t] = 0x3c003c00; };
  const auto begin = [&] { fill(), fence_shared_for_products(), sync_block(), warpgroup_begin(); };
  const auto product = [&](u64 right) { warpgroup_mma<Half, 16, false, true>(s, a, right); };
  const auto end = [&] { warpgroup_commit(), warpgroup_wait<0>(); };
"""

# With 128 threads, 520 bytes of shared memory and 130 ints at `out`.
BUGS = {
    "sync_group(1 + t / 64, 128);": "deadlock; warps 0x3 wait at barrier 1",
    "if (t >= 64) return; sync_group(1, 128);": "deadlock",
    "sync_group(1, t < 32 ? 64 : 128);": "barrier 1 is asked to join both",
    "pass_group(1, 256), pass_group(1, 256);": "comes to barrier 1 twice before it opens",
    "auto* at = (u64*)shared; prepare_arrivals<128>(at), wait_for_copy(at, 0);": "not started",
    "sync_group(16, 128);": "needs a barrier from 1 to 15",
    "if (t % 2) shuffle(t, 0);": "divergent shuffle .* lanes 0x55555555 have returned",
    "if (t % 2) ballot(true); else sync_block();": "divergent .* wait at",
    "if (t % 2) sync_block();\n else sync_block();": "divergent sync_block .* wait at sync_block",
    "shared[130] = 0;": "write to byte 520 of shared memory of 520 bytes",
    "shared[-1] = 0;": "write to byte -4 of shared memory",
    "out[t] = shared[160];": "access to byte 640 of shared memory of 520 bytes",
    "out[130] = 0;": "write to byte 520 of a device allocation of 520 bytes",
    "out[t] = out[5000];": "access to byte 20000 of a device allocation of 520 bytes",
    "*reinterpret_cast<int*>(u64(out[0])) = 1;": "access to address 0x0, in no allocation",
    "*reinterpret_cast<Vector<int, 4>*>(out + 2) = {t};": "misaligned 16-byte access .* byte 8 of",
    "struct Two { int a, b; }; load_streaming(reinterpret_cast<Two*>(out + 1));": "misaligned 8-",
    "s[t] = 1.f;": r"index \d+ is outside its array",
    "load_matrices<false>(a, shared + 2);": "must be 16 aligned bytes of shared memory",
    "load_matrices<false>(a, out);": "must be 16 aligned bytes of shared memory",
    "product(b), end();": "comes before warpgroup_begin",
    "begin(), product(b), warpgroup_wait<0>();": "returned with products in flight",
    "begin(), product(b + t % 2), end();": "give different descriptors",
    "begin(), product(b + 1), end();": "out-of-bounds operand",
    "begin(); if (t < 96) product(b); end();": "divergent warpgroup: warps 0 and 3",
    "fill(), sync_block(), warpgroup_begin(), product(b), end();": "after the last fence",
    "begin(), product(b), shared[t] = 0, end();": "after the last fence",
}


@pytest.mark.parametrize(("case", "message"), list(enumerate(BUGS.values())))
def test_a_bug_is_a_launch_error_that_names_the_kernel(device, case, message):
    cases = "".join(f"case {i}: {{ {bug} }} break;\n" for i, bug in enumerate(BUGS))
    body = f"{PRELUDE} switch (*chosen) {{ {cases} }}"
    arrays = {"chosen": np.int32([case]), "out": np.zeros(130, np.int32)}
    with pytest.raises(ngpnet.CudaError, match=f"ngpnet_snippet: .*{message}"):
        run(device, body, threads=128, shared_bytes=520, **arrays)

    arrays["chosen"][0] = -1
    assert not run(device, body, threads=128, shared_bytes=520, **arrays).out.any()


def test_sums_arrive_only_at_the_wait_that_covers_them(device):
    body = f"""{PRELUDE}
      begin();
      product(b), warpgroup_commit(), product(b), warpgroup_commit(), product(b);
      for (u32& operand : a) operand = 0;  // the products already have their values
      out[t] = s[0];
      warpgroup_wait<1>(), out[128 + t] = s[0];
      warpgroup_wait<0>(), out[256 + t] = s[0];
      end(), out[384 + t] = s[0];
    """
    out = run(device, body, threads=128, shared_bytes=512, out=np.ones((4, 128), np.float32)).out
    np.testing.assert_array_equal(out.T, np.tile([0, 16, 32, 48], (128, 1)))


def test_memory_starts_as_nan(device):
    body = """
      float* shared = reinterpret_cast<float*>(shared_memory());
      out[block_index() * 32 + t] = shared[t];
      shared[t] = 1.f;
    """
    out = run(device, body, blocks=2, shared_bytes=128, out=np.zeros(64, np.float32)).out
    assert np.isnan(out).all()
    assert np.isnan(ngpnet.DeviceArray((5,), "float16", device).numpy()).all()


@pytest.mark.parametrize(("writer", "reader"), [(0, 127), (127, 0), (32, 64), (0, 1), (1, 0)])
def test_a_missing_barrier_spoils_some_block(device, writer, reader):
    body = """
      int* shared = reinterpret_cast<int*>(shared_memory());
      if (t == roles[0]) *shared = 1;
      if (t == roles[1]) out[block_index()] = *shared;
    """
    arrays = {"roles": np.int32([writer, reader]), "out": np.zeros(8, np.int32)}
    out = run(device, body, threads=128, blocks=8, shared_bytes=4, **arrays).out
    assert set(out) == {1, -1}
