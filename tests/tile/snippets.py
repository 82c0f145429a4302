"""Runs a few lines of C++ as a kernel, on NumPy arrays."""

from types import SimpleNamespace

import pytest

from ngpnet import DeviceArray
from ngpnet._runtime.device import get_device
from ngpnet._runtime.program import GpuProgram
from ngpnet.plan.program import TILE_ROWS, Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule

ELEMENT_TYPES = {"float32": "float", "int32": "int", "uint32": "u32", "uint64": "u64"}


def make_kernel(body, element_types, threads=32, shared_bytes=0, header="tile/numbers.cuh"):
    """`body` sees its thread's index as `t`, and a pointer for each name in `element_types`."""
    pointers = "".join(
        f"  auto* {name} = reinterpret_cast<{element}*>(words.at[{i}]);\n"
        for i, (name, element) in enumerate(element_types.items())
    )
    source = (
        '#include "kernels/entry.cuh"\n'
        f'#include "{header}"\n'
        "using namespace ngpnet;\n"
        f"NGPNET_KERNEL(ngpnet_snippet, {threads}, 1)(const Words<{len(element_types)}> words) {{\n"
        f"{pointers}"
        "  const int t = thread_index();\n"
        "  wait_for_previous_kernel();\n"
        f"{body}\n"
        "}\n"
    )
    return Kernel("ngpnet_snippet", source, threads, shared_bytes)


def run(device, body, *, threads=32, blocks=1, shared_bytes=0, header="tile/numbers.cuh", **arrays):
    """Copies `arrays` to the device, runs `body`, and returns what they then hold, by name."""
    element_types = {name: ELEMENT_TYPES[array.dtype.name] for name, array in arrays.items()}
    kernel = make_kernel(body, element_types, threads, shared_bytes, header)
    copies = {name: DeviceArray.from_numpy(array, device) for name, array in arrays.items()}
    bindings = {Binding(Binding.X + i): copy.ptr for i, copy in enumerate(copies.values())}
    launch = Launch(kernel, Blocks(fixed=blocks), tuple(map(Argument, bindings)))
    GpuProgram(Plan(Schedule((launch,), TILE_ROWS)), device).run(bindings)
    return SimpleNamespace(**{name: copy.numpy() for name, copy in copies.items()})


def require_architecture(device, has_instruction):
    architecture = get_device(device).limits.architecture
    if not has_instruction(architecture):
        pytest.skip(f"sm_{architecture} lacks this instruction")
