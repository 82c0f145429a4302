"""As much of CuPy as cupy_nerf.py uses, on NumPy and the host's compiler. Threads run in turn."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PRELUDE = """
#include <math.h>
#define __device__ static
#define __global__
static struct { int x; } blockIdx, blockDim, threadIdx;
template <class T> T atomicAdd(T* to, T term) { const T old = *to; *to += term; return old; }
template <class... A> void launch(void (*kernel)(A...), int blocks, int threads, long long* words) {
  struct Call { Call(void (*kernel)(A...), A... arguments) { kernel(arguments...); } };
  blockDim.x = threads;
  for (blockIdx.x = blocks - 1; blockIdx.x >= 0; --blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      long long* word = words;
      Call{kernel, (A)*word++...};
    }
  }
}
"""
LAUNCHER = 'extern "C" void launch_{0}(int b, int t, long long* w) {{ launch({0}, b, t, w); }}\n'


class Array(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


class RawModule:
    def __init__(self, code, options):
        launchers = map(LAUNCHER.format, re.findall(r"__global__ void (\w+)", code))
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            command = [*shlex.split(os.environ.get("CXX", "c++")), *options, "-O2", "-shared"]
            command += ["-fPIC", "-fvisibility=protected", "-xc++", "-", "-o", library]
            subprocess.run(
                command, input="".join([PRELUDE, code, *launchers]), text=True, check=True
            )
            self.library = ctypes.CDLL(str(library))

    def get_function(self, name):
        def launch(blocks, threads, arguments):
            words = np.int64([each.data.ptr if each.ndim else each for each in arguments])
            self.library[f"launch_{name}"](*blocks, *threads, ctypes.c_void_p(words.ctypes.data))

        return launch


def asarray(values):
    return np.array(values).view(Array)


def full(shape, value, dtype):
    return np.full(shape, value, dtype).view(Array)


def zeros(shape, dtype):
    return full(shape, 0, dtype)


asnumpy = np.array
_STREAM = SimpleNamespace(ptr=None, synchronize=lambda: None)
cuda = SimpleNamespace(Stream=lambda **_: nullcontext(_STREAM))
