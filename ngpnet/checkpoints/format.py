"""A checkpoint as a file: safetensors, with a format version and JSON in its metadata.

The file is the header's length in 8 bytes, the header in JSON, and the tensors. The library checks
a file for us, but its writer needs all tensors on the host at once and its reader maps them all.
So the values pass through here, a piece at a time.
"""

import importlib.metadata
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ngpnet.checkpoints.files import naming, replacing
from ngpnet.config.limits import MAX_CHECKPOINT_HEADER_BYTES, MAX_CONFIG_BYTES, MAX_RECORD_DEPTH
from ngpnet.dtypes import ITEM_BYTES
from ngpnet.operating_system import FilePath, openable
from ngpnet.optimizers.memory import Tensor

FORMAT = "ngpnet"
VERSION = 1

_DTYPE_CODES = {"float32": "F32", "uint16": "U16", "uint32": "U32", "uint64": "U64"}


def write_checkpoint(
    path: FilePath, records: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    metadata = {"format": FORMAT, "format_version": str(VERSION)}
    metadata |= {key: json.dumps(record) for key, record in records.items()}
    with suppress(importlib.metadata.PackageNotFoundError):  # a checkout that is not installed
        metadata["written_by"] = json.dumps(importlib.metadata.version("ngpnet"))
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-ITEM_BYTES[tensors[name].at.dtype], name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        shape, dtype = tensors[name].at.shape, tensors[name].at.dtype
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(piece.data for piece in tensors[name].read())


class Checkpoint:
    """An open file of a version that we can read."""

    def __init__(self, file: BinaryIO, header_bytes: int) -> None:
        self._file = file
        self._tensors: dict[str, Any] = json.loads(file.read(header_bytes).decode())
        self._metadata: dict[str, str] = self._tensors.pop("__metadata__", None) or {}
        self._data_start = file.tell()
        if self._metadata.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but not an ngpnet checkpoint")
        version = self.record("format_version", int)
        if version > VERSION:
            raise ValueError(
                f"it has format version {version}, which is newer than version {VERSION}; "
                "upgrade ngpnet to read it"
            )
        if version < 1:
            raise ValueError(f"it has format version {version}, but versions start at 1")

    def has_record(self, key: str) -> bool:
        return key in self._metadata

    def record(self, key: str, kind: type, most_characters: int = MAX_CONFIG_BYTES) -> Any:
        if len(self._metadata.get(key, "")) > most_characters:
            raise ValueError(f'its metadata "{key}" has more than {most_characters} characters')
        with suppress(KeyError, ValueError, RecursionError):
            text = self._metadata[key]
            if _is_shallow(text) and isinstance(value := json.loads(text), kind):
                return value
        raise ValueError(f'its metadata "{key}" is missing or damaged')

    def read_into(self, name: str, tensor: Tensor) -> None:
        def next_values(count: int) -> NDArray[Any]:
            size = count * ITEM_BYTES[tensor.at.dtype]
            if len(data := self._file.read(size)) < size:
                raise ValueError("it was truncated while it was being read")
            return np.frombuffer(data, tensor.at.dtype)

        self.check_tensor(name, tensor.at.shape, tensor.at.dtype)
        self._file.seek(self._data_start + self._tensors[name]["data_offsets"][0])
        tensor.write(next_values)

    def check_tensor(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        if not isinstance(entry := self._tensors.get(name), dict):
            raise ValueError(f'it has no tensor "{name}"')
        found = f"{entry['dtype']} {entry['shape']}"
        needed = f"{_DTYPE_CODES[dtype]} {list(shape)}"
        if found != needed:
            raise ValueError(f'its tensor "{name}" is {found}, but its config needs {needed}')


@contextmanager
def open_checkpoint(path: FilePath) -> Iterator[Checkpoint]:
    """A ValueError in the `with` block gets the file's name put before it."""
    with openable(path).open("rb") as file, naming(path):
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_CHECKPOINT_HEADER_BYTES:
            raise _foreign(f"its header would have more than {MAX_CHECKPOINT_HEADER_BYTES} bytes")
        try:
            safe_open(os.fspath(openable(path)), framework="numpy")
        except SafetensorError as error:
            raise _foreign(str(error)) from None
        # All comes through one handle, so a save that replaces the file cannot mix two of them.
        yield Checkpoint(file, header_bytes)


def _is_shallow(text: str) -> bool:
    """From Python 3.14 on, `json` nests for as long as the stack lasts, at a dict a level."""
    depth, is_quoted = 0, False
    for token in re.finditer(r'\\.|["\[\]{}]', text):
        if token[0] == '"':
            is_quoted = not is_quoted
        elif not is_quoted:
            depth += 1 if token[0] in "[{" else -1
            if depth > MAX_RECORD_DEPTH:
                return False
    return True


def _foreign(cause: str) -> ValueError:
    return ValueError(
        f"it is truncated, or is not an ngpnet checkpoint ({cause}); "
        "for a tiny-cuda-nn snapshot, use Model.load_snapshot"
    )
