"""A save removes the temporary files of dead saves to its path, and no others."""

import errno
import multiprocessing
import os
import pkgutil
import time
from contextlib import contextmanager

import pytest

import ngpnet
from tests.training.setups import FIELD

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run [1].safetensors"


def save(path, seed=0):
    ngpnet.Model(**FIELD, seed=seed, device="cpu").save(path)


def others(path):
    return set(path.parent.iterdir()) - {path}


def stall(path, has_written):
    os.fsync = lambda _: (has_written.set(), time.sleep(600))
    save(path)


@contextmanager
def stalled_save(path):
    """A process that has written all but not yet renamed it, and is killed after the block."""
    context = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
    has_written = context.Event()
    child = context.Process(target=stall, args=(path, has_written))
    child.start()
    try:
        assert has_written.wait(60)
        yield
    finally:
        child.kill()
        child.join()


def test_a_live_saves_file_stays_and_a_dead_ones_goes(path):
    with stalled_save(path), stalled_save(path):
        save(path, seed=1)
        assert len(others(path)) == 2
    assert len(others(path)) == 2 and ngpnet.load(path, "cpu").seed == 1
    save(path)
    assert not others(path)


def test_killed_saves_do_not_pile_up(path):
    for _ in range(3):
        with stalled_save(path):
            assert len(others(path)) == 1


def test_another_paths_files_are_left_alone(path):
    with stalled_save(path.with_name("other")):
        path.with_name(".download.partial").touch()
    save(path)
    assert len(others(path)) == 2


@pytest.mark.parametrize(
    "moment", [pytest.param("fcntl.flock", marks=pytest.mark.posix), "os.fsync"]
)
def test_a_save_outlasts_another_in_the_same_process(path, monkeypatch, moment):
    def after_another_save(*arguments):
        monkeypatch.undo()
        save(path, seed=2)
        pkgutil.resolve_name(moment)(*arguments)

    monkeypatch.setattr(moment, after_another_save)
    save(path, seed=1)
    assert ngpnet.load(path, "cpu").seed == 1 and not others(path)


@pytest.mark.posix
def test_without_locks_saving_works_and_removes_nothing(path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with stalled_save(path):
        save(path, seed=1)
        assert ngpnet.load(path, "cpu").seed == 1 and len(others(path)) == 1


@pytest.mark.posix
def test_the_longest_name_can_be_saved_to(tmp_path):
    save(path := tmp_path / ("x" * os.pathconf(tmp_path, "PC_NAME_MAX")), seed=1)
    assert ngpnet.load(path, "cpu").seed == 1
