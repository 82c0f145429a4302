"""Compiles many kernels at once. NVRTC releases the GIL, so threads are enough."""

import atexit
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import RLock

from ngpnet.operating_system import call_in_forked_children
from ngpnet.plan.program import Kernel

_WAIT_SECONDS = 0.1  # on Windows, Ctrl-C takes effect only between waits

# NVRTC crashes if the process exits under it. Python waits for an executor's threads, and this
# lock, which the exiting thread keeps, makes it wait for a daemon thread that compiles by itself.
_compiling_unaided = RLock()
atexit.register(lambda: _compiling_unaided.acquire())


def _forget_other_threads() -> None:
    global _compiling_unaided
    _compiling_unaided = RLock()


call_in_forked_children(_forget_other_threads)


def compile_all(compile_one: Callable[[Kernel], bytes], kernels: Sequence[Kernel]) -> list[bytes]:
    """The caller only waits, so Ctrl-C reaches it at once. Kernels that have begun still end."""
    threads = ThreadPoolExecutor(os.cpu_count(), "ngpnet-compile")
    try:
        try:
            compilations = [threads.submit(compile_one, kernel) for kernel in kernels]
        except RuntimeError:  # the main thread has ended, or no thread can be started
            return [_compile_unaided(compile_one, kernel) for kernel in kernels]
        return list(map(_await_image, compilations))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _await_image(compilation: Future[bytes]) -> bytes:
    while not compilation.done():
        wait([compilation], _WAIT_SECONDS)
    return compilation.result()


def _compile_unaided(compile_one: Callable[[Kernel], bytes], kernel: Kernel) -> bytes:
    with _compiling_unaided:
        return compile_one(kernel)
