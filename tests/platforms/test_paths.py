"""Files work under names that are not ASCII, and past Windows' limit of 259 characters."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ngpnet
from ngpnet.config import read_config
from ngpnet.jit import disk_cache
from ngpnet.operating_system import openable
from tests.training.setups import FIELD


@pytest.fixture(params=[1, 30], ids=["short", "long"])
def folder(request, tmp_path):
    folder = tmp_path.joinpath(*["größe 神経場 🙂"] * request.param)
    openable(folder).mkdir(parents=True)
    return folder


def test_a_checkpoint(folder):
    model = ngpnet.Model(**FIELD, seed=5, device="cpu")
    for _ in range(2):
        model.save(str(folder / "模型.safetensors"))
    loaded = ngpnet.load(str(folder / "模型.safetensors"), "cpu")
    np.testing.assert_array_equal(loaded.get_params(), model.get_params())
    assert [path.name for path in openable(folder).iterdir()] == ["模型.safetensors"]


def test_a_config(folder):
    openable(folder / "設定.json").write_text(json.dumps(FIELD))
    assert read_config(folder / "設定.json") == FIELD


def test_the_kernel_cache(folder, monkeypatch):
    monkeypatch.setenv("NGPNET_CACHE_DIR", str(folder / "cache"))
    key = disk_cache.make_key(["source"])
    for contents in (b"first\r\n", b"second\n\x1a"):
        disk_cache.store(key, contents)
        assert disk_cache.load(key) == contents
    assert [path.name for path in openable(folder / "cache").iterdir()] == [key]


def test_the_cache_is_where_the_system_keeps_such_things(monkeypatch, tmp_path):
    monkeypatch.delenv("NGPNET_CACHE_DIR", raising=False)
    monkeypatch.setenv(
        "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", str(tmp_path)
    )
    assert disk_cache.directory() == tmp_path / "ngpnet"


@pytest.mark.skipif(sys.platform != "win32", reason="Windows' own forms")
@pytest.mark.parametrize(
    ("given", "extended"),
    [
        ("C:/runs/old/../", "\\\\?\\C:\\runs\\"),
        ("\\\\server\\share\\", "\\\\?\\UNC\\server\\share\\"),
        ("\\\\?\\C:\\", "\\\\?\\C:\\"),
    ],
)
def test_only_a_long_path_gets_the_extended_form(given, extended):
    """Wine, and a Windows with long paths enabled, would pass the other tests without it."""
    assert openable(given + "x") == Path(given + "x")
    assert str(openable(given + "x" * 250)) == extended + "x" * 250
