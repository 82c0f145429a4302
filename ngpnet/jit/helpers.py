"""Shares compilations with helper processes, since one NVRTC parses only one source at a time.

A helper only saves time. Whatever it fails at is done in this process, which gives any error.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Lock
from typing import Any

from ngpnet.operating_system import WITHOUT_CONSOLE, call_in_forked_children, hold_during_forks

SCRIPT = Path(__file__).with_name("compilation.py")
MOST_HERE = 4  # at once. Parsing is a sixth of a compilation, so more would wait for each other.
MOST_HELPERS = 16  # each takes about 130 MB

# A fork would inherit a starting helper's ends of the pipes, and so hide that helper's failure.
_starting = Lock()
hold_during_forks(_starting)


class _Helper:
    """Its process starts at the first request."""

    _process: Any = None

    def ask(self, request: tuple[Any, ...]) -> bytes | None:
        try:
            if not self._process:
                with _starting:
                    pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL}
                    command = [sys.executable, str(SCRIPT)]
                    self._process = Popen(command, creationflags=WITHOUT_CONSOLE, **pipes)
            pickle.dump((sys.path, *request), self._process.stdin)
            self._process.stdin.flush()
            if self._process.stdout.peek(1)[:1] == pickle.PROTO:  # unless start-up code printed
                return bytes(pickle.load(self._process.stdout))
        except (OSError, EOFError, pickle.PickleError):
            pass
        self.stop()
        return None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # which closes the pipes, and waits
                process.kill()


class _Compilers:
    """Helpers last until no compilation is under way. One that fails on a sound kernel retires."""

    def __init__(self) -> None:
        self._idle = [_Helper() for _ in range(MOST_HELPERS if _can_start_python() else 0)]
        self._n_here, self._n_under_way = 0, 0
        self._lock = Lock()

    def compile(self, compile_here: Callable[[], bytes], request: tuple[Any, ...]) -> bytes:
        with self._lock:
            helper = self._idle.pop() if self._idle and self._n_here >= MOST_HERE else None
            self._n_here += helper is None
            self._n_under_way += 1
        helper_is_at_fault = False
        try:
            image = helper and helper.ask(request)
            if not image:
                image, helper_is_at_fault = compile_here(), helper is not None
            return image
        finally:
            with self._lock:
                self._n_here -= helper is None
                self._n_under_way -= 1
                self._idle += [helper] if helper and not helper_is_at_fault else []
                for each in () if self._n_under_way else self._idle:
                    each.stop()


def _can_start_python() -> bool:
    """Where Python is frozen or embedded, its "executable" is the user's own program."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


_compilers = _Compilers()


def _forget_helpers() -> None:
    global _compilers
    _compilers = _Compilers()


call_in_forked_children(_forget_helpers)


def compile_anywhere(compile_here: Callable[[], bytes], request: tuple[Any, ...]) -> bytes:
    """`request` is the same work, as the script takes it."""
    return _compilers.compile(compile_here, request)
