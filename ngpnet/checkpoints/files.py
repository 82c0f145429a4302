"""Writes a file atomically, and names one that cannot be read."""

import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]

_MOST_CHARACTERS = 600  # of a message, which may quote any amount of a damaged file


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Gives a file to write in place of `path`, which it replaces after the `with` block.

    Whenever the process or the machine stops, `path` is the old file or all of the new one.
    """
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"cannot save to {os.fspath(path)}: that would replace a device or a pipe")
    # A digest, since the name itself may be as long as a name can be.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    try:
        _remove_abandoned(target.parent, prefix)
        with _locked_new_file(target.parent, prefix) as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                Path(file.name).chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(target)
    except OSError as error:  # which would name the temporary file
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextmanager
def _locked_new_file(folder: Path, prefix: str) -> Iterator[BinaryIO]:
    """The lock shows that the writer is alive, since the system drops it however a process ends."""
    while True:
        partial = folder / f"{prefix}{uuid.uuid4().hex}.partial"
        try:
            with partial.open("xb") as file:
                with suppress(OSError):  # without locks, nobody can take it for abandoned either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # else another save came by before the lock
                    yield file
                    return
        finally:
            with suppress(OSError):
                partial.unlink()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for partial in folder.glob(f"{prefix}*.partial"):
        with suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # NFS allows a reader no other kind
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
