"""Compiles many kernels at once, now or ahead of need. NVRTC releases the GIL, so threads do."""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Lock, RLock, Timer, main_thread

from ngpnet.operating_system import call_in_forked_children
from ngpnet.plan.program import Kernel

Compiler = Callable[[Kernel], bytes]
_Job = tuple[Compiler, Kernel]

BACKGROUND_THREAD_NAME = "ngpnet-compile-ahead"
_WAIT_SECONDS = 0.1  # on Windows, Ctrl-C takes effect only between waits
_SECONDS_BETWEEN_THREADS = 0.02


class _Background:
    """Kernels that nobody waits for yet, compiled by up to a thread a core.

    The slowest kernels go first. Threads start one by one, lest a first module's quick kernels take
    them all, and keep the next module's slow ones waiting. Spare kernels, which may never be
    needed, wait until the others have ended, since busy cores slow each other. They get only half
    the cores, since nothing can interrupt them.

    They never touch a GPU, so they cannot disturb a capture. Unlike an executor's threads, they
    leave what has not begun when the main thread ends.
    """

    def __init__(self) -> None:
        self._waiting: dict[_Job, bool] = {}  # whether each is spare
        self._begun: dict[_Job, Future[bytes]] = {}
        self._n_threads, self._is_one_starting = 0, False
        self._n_likely_under_way = 0
        self._lock = Lock()

    def add(self, jobs: Iterable[_Job], are_spare: bool) -> None:
        with self._lock:
            for job in jobs:
                if job not in self._begun:
                    self._waiting[job] = are_spare and self._waiting.get(job, True)
            self._start_thread()

    def claim(self, job: _Job) -> Future[bytes] | None:
        """Its compilation, if that has begun. Otherwise it is now the caller's."""
        with self._lock:
            self._waiting.pop(job, None)
            return self._begun.pop(job, None)

    def _most_threads(self) -> int:
        if not (self._waiting and main_thread().is_alive()):
            return 0
        cores = os.cpu_count() or 1
        if not all(self._waiting.values()):
            return cores
        return 0 if self._n_likely_under_way else max(cores // 2, 1)

    def _start_thread(self) -> None:
        if self._n_threads < self._most_threads() and not self._is_one_starting:
            delay = _SECONDS_BETWEEN_THREADS if self._n_threads else 0
            thread = Timer(delay, self._work)
            thread.name, thread.daemon = BACKGROUND_THREAD_NAME, False
            with suppress(RuntimeError):  # no thread can be started
                thread.start()
                self._n_threads, self._is_one_starting = self._n_threads + 1, True

    def _work(self) -> None:
        with self._lock:
            self._is_one_starting = False
        is_likely = False
        while True:
            with self._lock:
                self._n_likely_under_way -= is_likely
                if self._n_threads > self._most_threads():
                    self._n_threads -= 1
                    return
                compile_one, kernel = job = max(self._waiting, key=self._urgency)
                is_likely = not self._waiting.pop(job)
                self._n_likely_under_way += is_likely
                image = self._begun[job] = Future()
                self._start_thread()
            try:
                image.set_result(compile_one(kernel))
            except BaseException as error:  # for whoever claims it
                image.set_exception(error)

    def _urgency(self, job: _Job) -> tuple[bool, int]:
        return not self._waiting[job], job[1].shared_bytes  # a fair measure of slowness


_background = _Background()

# NVRTC crashes if the process exits under it. Python waits for the threads that we start, and this
# lock, which the exiting thread keeps, makes it wait for a daemon thread that compiles by itself.
_compiling_unaided = RLock()
atexit.register(lambda: _compiling_unaided.acquire())


def _forget_other_threads() -> None:
    global _background, _compiling_unaided
    _background, _compiling_unaided = _Background(), RLock()


call_in_forked_children(_forget_other_threads)


def compile_ahead(compile_one: Compiler, kernels: Sequence[Kernel], *, spare: bool = False) -> None:
    """Returns at once. A later `compile_all` gets the images, or the errors."""
    _background.add([(compile_one, kernel) for kernel in kernels], spare)


def compile_all(compile_one: Compiler, kernels: Sequence[Kernel]) -> list[bytes]:
    """The caller only waits, so Ctrl-C reaches it at once. Kernels that have begun still end."""
    threads = ThreadPoolExecutor(os.cpu_count(), "ngpnet-compile")
    try:
        try:
            compilations = [
                _background.claim((compile_one, kernel)) or threads.submit(compile_one, kernel)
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
