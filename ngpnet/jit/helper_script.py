"""What a helper process runs: compilations, from its standard input to its standard output.

It imports nothing of ngpnet, which would take longer than many kernels do. It ends at any error.
"""

import pickle
import sys
from importlib import import_module
from typing import Any


def call(function: str, *arguments: Any) -> tuple[Any, ...]:
    status, *results = getattr(import_module("cuda.bindings.nvrtc"), function)(*arguments)
    if status:
        sys.exit(1)
    return tuple(results)


def main() -> None:
    while True:
        sys.path[:], version, program_arguments, flags, product = pickle.load(sys.stdin.buffer)
        if call("nvrtcVersion") != version:
            sys.exit(1)
        (program,) = call("nvrtcCreateProgram", *program_arguments)
        call("nvrtcCompileProgram", program, len(flags), flags)
        image = bytearray(*call(f"nvrtcGet{product}Size", program))
        call(f"nvrtcGet{product}", program, image)
        call("nvrtcDestroyProgram", program)
        pickle.dump(bytes(image), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
