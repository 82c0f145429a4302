"""Goes wrong on purpose, so that a sanitizer's silence on the tests means something.

Run it in the checkout, as `python -m tests.sanitizers.planted cpu` or `cuda`.
"""

import sys

import numpy as np

import ngpnet
from tests.tile.snippets import run

FAULTY_KERNEL = """
  volatile int* shared = reinterpret_cast<int*>(shared_memory());
  shared[t] = t;
  const int raced = shared[t ^ 32];
  const int unwritten = reinterpret_cast<const int*>(address[0])[t];
  out[t + 1] = raced + unwritten;  // the last thread overruns `out`
"""

if sys.argv[1] == "cpu":
    field = ngpnet.Field(2, 4, network={"n_neurons": 16, "n_hidden_layers": 1}, device="cpu")
    x, one_row_short = np.zeros((1000, 2), np.float32), np.zeros((999, 4), np.float32)
    field.forward(len(x), x, field.initial_params(), one_row_short.ctypes.data)
else:
    unwritten = ngpnet.DeviceArray(64, "int32", "cuda")
    arrays = {"address": np.array([unwritten.ptr], np.uint64), "out": np.zeros(64, np.int32)}
    run("cuda", FAULTY_KERNEL, threads=64, shared_bytes=256, **arrays)
