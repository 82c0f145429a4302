"""Reads the weights in tiny-cuda-nn's and instant-ngp's snapshots."""

import io
import json
import reprlib
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from ngpnet.checkpoints.compression import TooLarge, read_expanded
from ngpnet.checkpoints.files import naming
from ngpnet.config.limits import MAX_SNAPSHOT_BYTES_PER_PARAM, MAX_SNAPSHOT_OTHER_BYTES
from ngpnet.operating_system import FilePath, openable

_TYPES = {"__half": "<f2", "float": "<f4"}
_USED_KEYS = ("snapshot", "n_params", "params_type", "params_binary")
_MESSAGEPACK_MAPS = {bytes([first]) for first in (*range(0x80, 0x90), 0xDE, 0xDF)}
_MESSAGEPACK_LISTS = {bytes([first]) for first in (*range(0x90, 0xA0), 0xDC, 0xDD)}

# A parsed value takes up to a hundred times its bytes in the file, so their number is bounded too.
_MOST_KEYS = 256  # in a MessagePack map that is read
_MOST_JSON_CONTAINERS = 2**16
_MOST_JSON_VALUES_PER_PARAM, _MOST_OTHER_JSON_VALUES = 32, 2**19


def read_snapshot(path: FilePath, n_params: int) -> NDArray[np.float32]:
    """Raises ValueError unless the file holds exactly `n_params` weights."""
    most_bytes = MAX_SNAPSHOT_OTHER_BYTES + MAX_SNAPSHOT_BYTES_PER_PARAM * n_params
    with naming(path):
        try:
            snapshot = _decode(read_expanded(openable(path), most_bytes), n_params)
        except TooLarge:
            raise ValueError(
                f"it holds too much for a model of {n_params} parameters; build the model from the "
                "config that it was trained with, or save it without the optimizer's state"
            ) from None
        if isinstance(snapshot, dict) and "params_binary" not in snapshot:
            snapshot = snapshot.get("snapshot")  # instant-ngp keeps its config around it
        if not isinstance(snapshot, dict) or "params_binary" not in snapshot:
            raise ValueError('it has no "params_binary", so it is not a tiny-cuda-nn snapshot')
        return _weights(snapshot, n_params)


def _decode(data: bytes, n_params: int) -> Any:
    try:
        return _unpack(data) if data[:1] in _MESSAGEPACK_MAPS else _parse_json(data, n_params)
    except TooLarge:
        raise
    except (ValueError, RecursionError, msgpack.UnpackException):
        raise ValueError(
            "it is truncated or damaged, or is neither MessagePack nor JSON; "
            "for an ngpnet checkpoint, use ngpnet.load"
        ) from None


def _parse_json(data: bytes, n_params: int) -> Any:
    if not data[:4096].lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n").startswith((b"{", b"[")):
        raise ValueError  # another kind of file, which must not be called too large
    if (
        data.count(b"[") + data.count(b"{") > _MOST_JSON_CONTAINERS
        or data.count(b",") > _MOST_OTHER_JSON_VALUES + _MOST_JSON_VALUES_PER_PARAM * n_params
    ):
        raise TooLarge
    return json.loads(data)


def _unpack(data: bytes) -> Any:
    """Builds only the values under `_USED_KEYS`. A list, or a map below the second, is None."""
    unpacker = msgpack.Unpacker(
        io.BytesIO(data), max_buffer_size=len(data), unicode_errors="replace"
    )

    def value(depth: int) -> Any:
        first = data[unpacker.tell() : unpacker.tell() + 1]
        if first not in _MESSAGEPACK_MAPS | _MESSAGEPACK_LISTS:
            return unpacker.unpack()
        if first in _MESSAGEPACK_LISTS or depth == 0:
            return unpacker.skip()
        if (n_keys := unpacker.read_map_header()) > _MOST_KEYS:
            raise TooLarge
        used = {}
        for _ in range(n_keys):
            if (key := value(0)) in _USED_KEYS:
                used[key] = value(depth - 1)
            else:
                unpacker.skip()
        return used

    return value(depth=2)


def _weights(snapshot: dict[Any, Any], n_params: int) -> NDArray[np.float32]:
    binary = _binary(snapshot["params_binary"])
    # Old snapshots name no type, and have the one that their build used.
    is_float = len(binary) == 4 * n_params and snapshot.get("n_params", n_params) == n_params
    name = snapshot.get("params_type", "float" if is_float else "__half")
    if not isinstance(name, str) or name not in _TYPES:
        shown = reprlib.repr(name)  # repr itself can run out of stack
        raise ValueError(f'its "params_type" is {shown}, but must be "__half" or "float"')
    dtype = np.dtype(_TYPES[name])
    if len(binary) != n_params * dtype.itemsize:
        raise ValueError(
            f"it holds {len(binary) / dtype.itemsize:.12g} parameters of type {name}, but the "
            f"model has {n_params}; build the model from the config that it was trained with"
        )
    return np.frombuffer(binary, dtype).astype(np.float32)


def _binary(field: Any) -> bytes:
    """JSON has no binary type, and holds an object with a list of bytes instead."""
    if isinstance(field, bytes):
        return field
    values = field.get("bytes") if isinstance(field, dict) else None
    if isinstance(values, list):
        try:
            return bytes(values)
        except (TypeError, ValueError):
            pass
    raise ValueError('its "params_binary" is neither binary nor JSON\'s {"bytes": [0 to 255, ...]}')
