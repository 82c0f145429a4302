#!/bin/sh
# Builds a copy of the checkout with AddressSanitizer and UBSan, and runs the CPU's tests in it.
# Run it in the checkout, with GCC: asan.sh PYTHON [arguments for pytest]
set -eu
python=$1
shift

# Only the copy's build products stay from one run to the next.
mkdir -p build/asan
find build/asan -mindepth 1 -maxdepth 1 ! -name build -exec rm -r {} +
tar c --exclude='*.so' benchmarks cuda_src docs examples ngpnet pyx tests LICENSE README.md \
  pyproject.toml setup.py | tar x -C build/asan
cd build/asan
NGPNET_SANITIZE=address,undefined,float-cast-overflow "$python" setup.py --quiet build_ext --inplace

# Python has no sanitizer of its own, so the runtime is preloaded, with the C++ library whose `throw`
# it wraps. Python never frees all its memory, and some tests ask for more than there is.
LD_PRELOAD="$(${CXX:-c++} -print-file-name=libasan.so) $(${CXX:-c++} -print-file-name=libstdc++.so)"
export LD_PRELOAD PYTHONMALLOC=malloc PYTHONPATH="$PWD" CUDA_VISIBLE_DEVICES=
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16
export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1

if "$python" -m tests.sanitizers.planted cpu 2> planted.log || ! grep -q heap-buffer-overflow planted.log; then
  cat planted.log
  echo "AddressSanitizer missed a planted overrun" >&2
  exit 1
fi

# A report ends the process, so pytest must leave the real stderr alone. Tests of NVIDIA's compilers
# are left out, since those do not work under the preload.
exec "$python" -m pytest --capture=sys -k "not emulator and not cuda" \
  --ignore=tests/docs --ignore=tests/jit --ignore=tests/plan --ignore=tests/tile \
  --ignore=tests/extensions/test_device_source.py \
  --deselect=tests/examples/test_cupy_nerf.py::test_nvrtc_compiles_its_kernels "$@"
