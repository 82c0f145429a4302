"""Compiled kernels on disk. Any number of processes may share it, and it never raises.

An entry is the SHA-256 of its key and contents, then the contents. It appears by rename, so a
reader sees all of it or none; a damaged entry is a miss, and is then written again.
"""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ngpnet.operating_system import cache_home, openable

_CHECKSUM_BYTES = 32
_UNUSABLE = (OSError, RuntimeError)  # the second where the user has no home directory


def directory() -> Path:
    chosen = os.environ.get("NGPNET_CACHE_DIR")
    return openable(Path(chosen).expanduser() if chosen else cache_home() / "ngpnet")


def make_key(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except _UNUSABLE:
        return None
    checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(key, contents) else None


def store(key: str, contents: bytes) -> None:
    with suppress(*_UNUSABLE):
        directory().mkdir(parents=True, exist_ok=True)
        partial = directory() / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(_checksum(key, contents) + contents)
            partial.replace(partial.with_name(key))
        finally:
            partial.unlink(missing_ok=True)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
