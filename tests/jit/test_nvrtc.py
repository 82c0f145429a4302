"""NVRTC and the disk cache. No driver is needed."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from ngpnet import CudaError
from ngpnet.jit import Target, compile_all, compile_kernel, disk_cache, headers, nvrtc
from ngpnet.plan.program import Kernel

SOURCE = """
#include "kernels/entry.cuh"
NGPNET_KERNEL(store, 32, 1)(const ngpnet::Words<1> words) {
  *reinterpret_cast<int*>(words.at[0]) = 7;
}
"""
KERNEL = Kernel("store", SOURCE, 32)
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NGPNET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_cubin_and_ptx():
    assert compile_kernel(KERNEL, Target(120)).startswith(ELF)
    ptx = compile_kernel(KERNEL, Target(75, ptx=True))
    assert b".target sm_75" in ptx
    assert ptx.endswith(b"\0")


def test_resource_report():
    report = nvrtc.resource_report(KERNEL, Target(90))
    assert "'store' for 'sm_90a'" in report
    assert "0 bytes spill stores" in report


@pytest.mark.parametrize("line", ["int broken = nonsense;", '#include "nonsense.cuh"'])
def test_an_error_carries_the_log(cache, line):
    with pytest.raises(CudaError, match=r"(?s)store did not compile.*nonsense"):
        compile_kernel(replace(KERNEL, source=line), Target(80))
    assert not cache.exists()


def test_a_warm_cache_compiles_nothing(monkeypatch):
    image = compile_kernel(KERNEL, Target(80))
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", None)
    assert compile_kernel(KERNEL, Target(80)) == image


def test_the_key_covers_all_that_the_compiler_sees(cache, tmp_path, monkeypatch):
    def use_headers(folder, value):
        folder.mkdir()
        (folder / "outer.cuh").write_text('#include "inner.cuh"')
        (folder / "inner.cuh").write_text(f"__global__ void store(int* p) {{ *p = {value}; }}")
        monkeypatch.setattr(headers, "SOURCE_DIRECTORY", folder)

    def entries_after(source='#include "outer.cuh"', architecture=80):
        compile_kernel(replace(KERNEL, source=source), Target(architecture))
        return len(list(cache.iterdir()))

    use_headers(tmp_path / "first", 1)
    assert entries_after() == 1
    use_headers(tmp_path / "moved", 1)
    assert entries_after() == 1
    use_headers(tmp_path / "edited", 2)
    assert entries_after() == 2
    assert entries_after(architecture=86) == 3
    assert entries_after(source='#include "inner.cuh"') == 4
    monkeypatch.setenv("NGPNET_LINE_INFO", "1")
    assert entries_after() == 5
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert entries_after() == 6


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-1], lambda b: b[:-1] + b"\xa5"])
def test_a_damaged_entry_is_replaced(cache, damage):
    image = compile_kernel(KERNEL, Target(80))
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.load(entry.name) is None
    assert compile_kernel(KERNEL, Target(80)) == image == disk_cache.load(entry.name)


def test_an_unwritable_cache_is_no_error(cache):
    cache.write_text("a file, where a directory should be")
    assert compile_kernel(KERNEL, Target(80)).startswith(ELF)


def test_a_read_only_cache_serves_what_it_has(cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only file system")

    image = compile_kernel(KERNEL, Target(80))
    (entry,) = cache.iterdir()
    for change in ("mkdir", "write_bytes", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(Path, change, refuse)
    assert compile_kernel(KERNEL, Target(86)).startswith(ELF)
    assert list(cache.iterdir()) == [entry]
    assert disk_cache.load(entry.name) == image


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def fill_up(path, _contents):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "no space")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert compile_kernel(KERNEL, Target(80)).startswith(ELF)
    assert not list(cache.iterdir())


def test_racing_writers_never_hide_an_entry(cache):
    contents = bytes(2**20)

    def write_and_read(_):
        disk_cache.store("key", contents)
        return disk_cache.load("key") == contents

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(write_and_read, range(64)))
    assert [entry.name for entry in cache.iterdir()] == ["key"]


def test_kernels_compile_at_the_same_time(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    both = threading.Barrier(2, timeout=30)

    def compile_one(kernel):
        both.wait()
        return kernel.name.encode()

    assert compile_all(compile_one, [KERNEL, replace(KERNEL, name="b")]) == [b"store", b"b"]
