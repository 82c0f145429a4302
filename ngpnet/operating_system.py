"""All that differs between Windows and other systems: paths, shared files and processes."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

FilePath = str | os.PathLike[str]

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import subprocess
    from ctypes import wintypes

    WITHOUT_CONSOLE = subprocess.CREATE_NO_WINDOW  # the `creationflags` of a process
    _PLAIN_CHARACTERS = 180  # with a name of ours after them, they stay within Windows' 259
    _RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
    _GENERIC_WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 0x40000000, 7, 1, 3

    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE

    def call_in_forked_children(handler: Callable[[], None]) -> None:
        """Windows has no fork."""

    def hold_during_forks(lock: Lock) -> None:
        """Windows has no fork."""

    def cache_home() -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")

    def openable(path: FilePath) -> Path:
        """Unless the registry says otherwise, Windows opens a long path only in this form."""
        full = os.path.abspath(path)  # noqa: PTH100, as it must lose its ".." but not its links
        if len(full) <= _PLAIN_CHARACTERS or full.startswith(("\\\\?\\", "\\\\.\\")):
            return Path(path)
        return Path(rf"\\?\UNC\{full[2:]}" if full.startswith("\\\\") else rf"\\?\{full}")

    def create_claimed(path: Path, like: Path) -> BinaryIO:
        """The open handle is the claim. Unlike `open`'s, it lets the file be renamed.

        Permissions come from the folder, so `like` has none to give.
        """
        return os.fdopen(_open_to_write(path, _SHARE_ALL, _CREATE_NEW), "wb")

    def remove_unclaimed(path: Path) -> None:
        os.close(_open_to_write(path, 0, _OPEN_EXISTING))  # fails beside any other handle
        path.unlink()

    def replace_file(source: Path, target: Path) -> None:
        """Windows refuses while a reader or a virus scanner has `target` open, which is brief."""
        for seconds in _RETRY_SECONDS:
            with suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(seconds)
        source.replace(target)

    def _open_to_write(path: Path, sharing: int, disposition: int) -> int:
        handle = _create_file(str(path), _GENERIC_WRITE, sharing, None, disposition, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

else:
    import fcntl

    WITHOUT_CONSOLE = 0

    def call_in_forked_children(handler: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=handler)

    def hold_during_forks(lock: Lock) -> None:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def cache_home() -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")

    def openable(path: FilePath) -> Path:
        """`path` in a form that works at any length that the file system allows."""
        return Path(path)

    def create_claimed(path: Path, like: Path) -> BinaryIO:
        """A new file with the permissions of `like`, claimed until it closes or we end."""
        file = path.open("xb")
        with suppress(OSError):  # without locks, nobody can take it for unclaimed either
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(OSError):  # there may be no such file, or no modes on this file system
            path.chmod(like.stat().st_mode)
        return file

    def remove_unclaimed(path: Path) -> None:
        """Raises OSError if the file is claimed."""
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # NFS allows a reader no other kind
            path.unlink()

    def replace_file(source: Path, target: Path) -> None:
        source.replace(target)
