"""Calls a field's C table, by way of caller.c."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import ngpnet

INVALID_ARGUMENT, NOT_PREPARED, OUT_OF_MEMORY, CUDA_ERROR = 1, 2, 3, 4
STRICT_C = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
LIBRARY = ("-shared", "-fPIC", "-pthread")
# Windows would not look for MinGW's own libraries on the PATH.
LINKING = "-static" if os.name == "nt" else "-Wl,-Bsymbolic"
PREBUILT = "PREBUILT_CALLERS"  # names a folder, for a Python that cannot run a compiler


def library_of(source, folder):
    return Path(folder, f"{source.parent.name}.so").absolute()


def build_c_library(source, folder, compiler):
    flags = [*STRICT_C, *LIBRARY, f"-I{ngpnet.get_include()}"]
    subprocess.run([*compiler, *flags, source, "-o", library_of(source, folder)], check=True)


def load_c_library(source):
    if prebuilt := os.environ.get(PREBUILT):
        return ctypes.CDLL(str(library_of(source, prebuilt)))
    # Windows cannot remove a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        build_c_library(source, folder, [*shlex.split(os.environ.get("CC", "cc")), LINKING])
        return ctypes.CDLL(str(library_of(source, folder)))


@functools.cache
def caller():
    loaded = load_c_library(Path(__file__).with_name("caller.c"))
    loaded.new_arguments.restype, loaded.last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    return loaded


class TableError(Exception):
    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Table:
    """Has `Field`'s passes, on pointers. It does not keep the field alive."""

    def __init__(self, field):
        self.address, self.stream = ctypes.c_void_p(field.c_api), field.stream
        self.n_output_dims, self.n_params = field.n_output_dims, field.n_params

    def forward(self, n, x, params, y, **members):
        self.call("forward", n=n, x=x, params=params, y=y, **members)

    def backward(self, n, x, params, dy, **members):
        self.call("backward", n=n, x=x, params=params, dy=dy, **members)

    def double_backward(self, n, x, params, dy, **members):
        self.call("double_backward", n=n, x=x, params=params, dy=dy, **members)

    def triple_backward(self, n, x, params, dy, **members):
        self.call("triple_backward", n=n, x=x, params=params, dy=dy, **members)

    def synchronize(self):
        self.stream.synchronize()

    def call(self, function, **members):
        members.setdefault("stream", self.stream.__cuda_stream__()[1])
        arguments = ctypes.c_void_p(caller().new_arguments())
        for name, value in members.items():
            assert caller().set(arguments, name.encode(), ctypes.c_ssize_t(value or 0)), name
        try:
            self.checked(function, arguments)
        finally:
            caller().free_arguments(arguments)

    def size(self, function, *counts):
        size = ctypes.c_size_t()
        self.checked(function, *map(ctypes.c_int64, counts), ctypes.byref(size))
        return size.value

    def checked(self, function, *arguments):
        if code := getattr(caller(), function)(self.address, *arguments):
            raise TableError(code, self.last_error())

    def last_error(self):
        return caller().last_error(self.address).decode()
