"""Compiling in helper processes."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ngpnet import CudaError
from ngpnet.jit import Target, compile_kernel, disk_cache, helpers, nvrtc
from tests.jit.test_nvrtc import ELF, KERNEL

PATIENCE = 60  # seconds


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The processes of helpers, which are asked for every kernel."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(helpers, "Popen", start)
    monkeypatch.setattr(helpers, "MOST_HERE", 0)
    monkeypatch.setattr(helpers, "_compilers", helpers._Compilers())
    monkeypatch.setattr(disk_cache, "load", lambda _: None)
    monkeypatch.setattr(disk_cache, "store", lambda *_: None)
    yield processes
    assert all(process.returncode is not None for process in processes)


@pytest.fixture
def one_is_under_way(monkeypatch):
    """A compilation in this process, which lasts as long as the test."""
    has_begun, may_end = threading.Event(), threading.Event()

    def last():
        has_begun.set()
        return may_end.wait(PATIENCE)

    monkeypatch.setattr(helpers, "MOST_HERE", 1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(helpers.compile_anywhere, last, ())
        assert has_begun.wait(PATIENCE)
        yield
        may_end.set()


@pytest.mark.parametrize("target", [Target(90), Target(75, ptx=True)])
def test_a_helper_gives_the_image_that_this_process_would(monkeypatch, started, target):
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc.Nvrtc, "compile", None)
        image = compile_kernel(KERNEL, target)
    monkeypatch.setattr(helpers, "MOST_HERE", 1)
    assert compile_kernel(KERNEL, target) == image
    assert len(started) == 1


@pytest.mark.usefixtures("one_is_under_way")
def test_a_helper_serves_until_nothing_is_under_way(monkeypatch, started):
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", None)
    assert len({compile_kernel(KERNEL, Target(each)) for each in (80, 86, 90)}) == 3
    assert [process.poll() for process in started] == [None]


@pytest.mark.usefixtures("one_is_under_way")
def test_a_killed_helper_loses_no_kernel(started):
    image = compile_kernel(KERNEL, Target(80))
    started[0].kill()
    assert [compile_kernel(KERNEL, Target(80)) for _ in range(2)] == [image, image]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("one_is_under_way")
def test_a_forked_child_leaves_its_parents_helpers_alone(monkeypatch, started):
    image = compile_kernel(KERNEL, Target(80))
    if (child := os.fork()) == 0:
        os._exit(helpers.compile_anywhere(lambda: 7, ()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", None)
    assert compile_kernel(KERNEL, Target(80)) == image
    assert len(started) == 1


def test_an_error_carries_the_log(started):
    with pytest.raises(CudaError, match=r"(?s)store did not compile.*nonsense"):
        compile_kernel(replace(KERNEL, source="int broken = nonsense;"), Target(80))
    assert started


def test_a_helper_with_another_nvrtc_is_not_used(monkeypatch, started):
    monkeypatch.setattr(helpers, "MOST_HELPERS", 2)
    monkeypatch.setattr(helpers, "_compilers", helpers._Compilers())
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *_: b"made here")
    assert [compile_kernel(KERNEL, Target(80)) for _ in range(4)] == [b"made here"] * 4
    assert len(started) == 2


@pytest.mark.parametrize("start_up", ["print('Xyz' * 9, flush=True)", "import os; os._exit(3)"])
def test_a_spoilt_helper_loses_no_kernel(monkeypatch, tmp_path, started, start_up):
    (tmp_path / "sitecustomize.py").write_text(start_up)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert compile_kernel(KERNEL, Target(80)).startswith(ELF)
    assert started


@pytest.mark.parametrize(
    "attributes",
    [{"frozen": True}, {"executable": "blender"}, {"executable": None}],
    ids=["frozen", "embedded", "unknown"],
)
def test_the_users_own_program_is_never_started(monkeypatch, attributes):
    for name, value in attributes.items():
        monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(helpers, "Popen", None)
    monkeypatch.setattr(helpers, "_compilers", helpers._Compilers())
    assert compile_kernel(KERNEL, Target(80)).startswith(ELF)
