"""Writes a file atomically, and names one that cannot be read."""

import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ngpnet.operating_system import (
    FilePath,
    create_claimed,
    openable,
    remove_unclaimed,
    replace_file,
)

_MOST_CHARACTERS = 600  # of a message, which may quote any amount of a damaged file


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Gives a file to write in place of `path`, which it replaces after the `with` block.

    Whenever the process or the machine stops, `path` is the old file or all of the new one.
    """
    target = openable(path).absolute()
    if target.is_symlink():  # only then, as some of Windows' file systems cannot resolve a path
        target = openable(target.resolve())
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {os.fspath(path)}: that would replace a device or a pipe")
    # A digest, since the name itself may be as long as a name can be.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    try:
        for abandoned in target.parent.glob(f"{prefix}*.partial"):
            with suppress(OSError):
                remove_unclaimed(abandoned)
        with _partial_file(target, prefix) as (partial, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            replace_file(partial, target)
    except OSError as error:  # which would name the temporary file
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextmanager
def _partial_file(target: Path, prefix: str) -> Iterator[tuple[Path, BinaryIO]]:
    """The claim shows that the writer is alive: the system drops it however a process ends."""
    while True:
        partial = target.with_name(f"{prefix}{uuid.uuid4().hex}.partial")
        try:
            with create_claimed(partial, like=target) as file:
                if partial.exists():  # else another save came by before the claim
                    yield partial, file
                    return
        finally:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """A ValueError in the `with` block gets the file's name put before it."""
    try:
        yield
    except ValueError as error:
        reason, half = str(error), _MOST_CHARACTERS // 2
        if len(reason) > _MOST_CHARACTERS:
            reason = f"{reason[:half]} ... {reason[-half:]}"
        raise ValueError(f"cannot load {os.fspath(path)}: {reason}") from None
