import importlib

import pytest
import torch

import ngpnet.torch


@pytest.mark.parametrize("version", ["1.13.1+cu117", "2.1.2", "2.3.1+cpu"])
def test_an_old_pytorch_is_told_the_version_needed(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.4 or later") as refusal:
        importlib.reload(ngpnet.torch)
    assert str(refusal.value).endswith(version)


@pytest.mark.parametrize("version", ["2.4.0a0+07cecf4168.nv24.05", "2.10.0", "3.0.0"])
def test_later_versions_and_their_previews_import(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert importlib.reload(ngpnet.torch).Network
