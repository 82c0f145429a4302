"""NVRTC's calls. As a script, it is a helper process, which compiles from its input to its output.

It imports nothing of ngpnet, which would take a helper longer than many kernels do.
"""

import pickle
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any


class Nvrtc:
    """The functions of `library`, whose failures raise `error`."""

    def __init__(self, library: Any, error: type[Exception]) -> None:
        self._library, self._error = library, error

    def call(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        status, *results = getattr(self._library, function)(*arguments)
        if status:
            raise self._error(f"{function} failed with {status.name}")
        return tuple(results)

    def compile(
        self, name: str, source: str, headers: Mapping[str, str], flags: list[str], product: str
    ) -> bytes:
        """`product` is "CUBIN", "PTX" or "ProgramLog"."""
        texts = len(headers), _encoded(headers.values()), _encoded(headers)
        (program,) = self.call("nvrtcCreateProgram", *_encoded([source, f"{name}.cu"]), *texts)
        try:
            self.call("nvrtcCompileProgram", program, len(flags), _encoded(flags))
            return self._fetch(program, product)
        except self._error as error:
            log = as_text(self._fetch(program, "ProgramLog"))
            raise self._error(f"{name} did not compile: {error}\n{log}") from None
        finally:
            self.call("nvrtcDestroyProgram", program)

    def _fetch(self, program: Any, product: str) -> bytes:
        contents = bytearray(*self.call(f"nvrtcGet{product}Size", program))
        self.call(f"nvrtcGet{product}", program, contents)
        return bytes(contents)


def as_text(log: bytes) -> str:
    return log.rstrip(b"\0").decode(errors="replace")


def _encoded(texts: Iterable[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def _serve() -> None:
    """Ends at any error, and if its NVRTC is not the one that was asked for."""
    while True:
        sys.path[:], version, job = pickle.load(sys.stdin.buffer)
        nvrtc = Nvrtc(import_module("cuda.bindings.nvrtc"), RuntimeError)
        if nvrtc.call("nvrtcVersion") != version:
            return
        pickle.dump(nvrtc.compile(*job), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
