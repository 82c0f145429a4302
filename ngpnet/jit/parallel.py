"""Compiles many kernels at once, now or ahead of need. NVRTC releases the GIL, so threads do."""

import atexit
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Lock, RLock, Timer, main_thread

from ngpnet.operating_system import call_in_forked_children
from ngpnet.plan.program import Kernel

Compiler = Callable[[Kernel], bytes]

_WAIT_SECONDS = 0.1  # on Windows, Ctrl-C takes effect only between waits
_SECONDS_BETWEEN_THREADS = 0.02


class _Background:
    """Kernels that nobody waits for yet, compiled by up to a thread a core.

    The slowest kernels go first. Threads start one by one, lest a first module's quick kernels take
    them all, and keep the next module's slow ones waiting.

    They never touch a GPU, so they cannot disturb a capture. Unlike an executor's threads, they
    leave what has not begun when the main thread ends.
    """

    def __init__(self) -> None:
        self._images: dict[tuple[Compiler, Kernel], Future[bytes]] = {}
        self._queue: list[tuple[Compiler, Kernel, Future[bytes]]] = []  # the next is last
        self._n_threads, self._is_one_starting = 0, False
        self._lock = Lock()

    def add(self, compile_one: Compiler, kernels: Sequence[Kernel]) -> None:
        with self._lock:
            for kernel in kernels:
                if (compile_one, kernel) not in self._images:
                    image = self._images[compile_one, kernel] = Future()
                    self._queue.insert(0, (compile_one, kernel, image))
            self._queue.sort(key=lambda job: job[1].shared_bytes)  # a fair measure of slowness
            self._start_thread()

    def claim(self, compile_one: Compiler, kernel: Kernel) -> Future[bytes] | None:
        """Its compilation, if that has begun. Otherwise it is now the caller's."""
        image = self._images.pop((compile_one, kernel), None)
        return None if image is None or image.cancel() else image

    def _start_thread(self) -> None:
        if self._queue and not self._is_one_starting and self._n_threads < (os.cpu_count() or 1):
            delay = _SECONDS_BETWEEN_THREADS if self._n_threads else 0
            thread = Timer(delay, self._work)
            thread.name, thread.daemon = "ngpnet-compile-ahead", False
            with suppress(RuntimeError):  # no thread can be started
                thread.start()
                self._n_threads, self._is_one_starting = self._n_threads + 1, True

    def _work(self) -> None:
        with self._lock:
            self._is_one_starting = False
        while True:
            with self._lock:
                if not (self._queue and main_thread().is_alive()):
                    self._n_threads -= 1
                    return
                compile_one, kernel, image = self._queue.pop()
                self._start_thread()
            if image.set_running_or_notify_cancel():
                try:
                    image.set_result(compile_one(kernel))
                except BaseException as error:  # for whoever claims it
                    image.set_exception(error)


_background = _Background()

# NVRTC crashes if the process exits under it. Python waits for the threads that we start, and this
# lock, which the exiting thread keeps, makes it wait for a daemon thread that compiles by itself.
_compiling_unaided = RLock()
atexit.register(lambda: _compiling_unaided.acquire())


def _forget_other_threads() -> None:
    global _background, _compiling_unaided
    _background, _compiling_unaided = _Background(), RLock()


call_in_forked_children(_forget_other_threads)


def compile_ahead(compile_one: Compiler, kernels: Sequence[Kernel]) -> None:
    """Returns at once. A later `compile_all` gets the images, or the errors."""
    _background.add(compile_one, kernels)


def compile_all(compile_one: Compiler, kernels: Sequence[Kernel]) -> list[bytes]:
    """The caller only waits, so Ctrl-C reaches it at once. Kernels that have begun still end."""
    threads = ThreadPoolExecutor(os.cpu_count(), "ngpnet-compile")
    try:
        try:
            compilations = [
                _background.claim(compile_one, kernel) or threads.submit(compile_one, kernel)
                for kernel in kernels
            ]
        except RuntimeError:  # the main thread has ended, or no thread can be started
            return [_compile_unaided(compile_one, kernel) for kernel in kernels]
        return list(map(_await_image, compilations))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _await_image(compilation: Future[bytes]) -> bytes:
    while not compilation.done():
        wait([compilation], _WAIT_SECONDS)
    return compilation.result()


def _compile_unaided(compile_one: Compiler, kernel: Kernel) -> bytes:
    with _compiling_unaided:
        return compile_one(kernel)
