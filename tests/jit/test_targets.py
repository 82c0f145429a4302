"""Which target a card gets."""

from dataclasses import replace

import pytest

from ngpnet import CudaError
from ngpnet.jit import Target, nvrtc, remedies
from ngpnet.jit.targets import choose_target
from ngpnet.plan.request import DeviceLimits

H100 = DeviceLimits(90, 132, 232448, 50 * 2**20)


@pytest.fixture(autouse=True)
def nvrtc_12_8(monkeypatch):
    monkeypatch.delenv("NGPNET_ARCHITECTURE", raising=False)
    monkeypatch.setattr(remedies, "torch_cuda", lambda: None)
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 8))
    monkeypatch.setattr(nvrtc, "architectures", lambda: [70, 75, 80, 86, 89, 90, 100, 120])


@pytest.mark.parametrize("driver", [(12, 2), (13, 0)])
def test_a_known_card_gets_a_cubin(driver):
    assert choose_target(H100, driver) == (H100, Target(90))


def test_a_card_newer_than_nvrtc_gets_ptx():
    card = replace(H100, architecture=121)
    assert choose_target(card, (13, 0)) == (card, Target(120, ptx=True))


@pytest.mark.parametrize(("architecture", "shared"), [(75, 65536), (80, 166912), (86, 101376)])
def test_imitating_an_older_card(monkeypatch, architecture, shared):
    monkeypatch.setenv("NGPNET_ARCHITECTURE", str(architecture))
    limits = replace(H100, architecture=architecture, shared_bytes=shared)
    assert choose_target(H100, (13, 0)) == (limits, Target(architecture, ptx=True))


@pytest.mark.parametrize(
    ("compiler", "driver", "ending"),
    [
        ((13, 5), (13, 0), 'run: pip install "ngpnet[cu13]" "nvidia-cuda-nvrtc==13.0.*"'),
        ((13, 0), (12, 8), '-nvrtc && pip install "ngpnet[cu12]" "nvidia-cuda-nvrtc-cu12==12.8.*"'),
        ((12, 9), (12, 4), 'run: pip install "ngpnet[cu12]" "nvidia-cuda-nvrtc-cu12==12.4.*"'),
        ((12, 9), (12, 0), "update the driver"),
    ],
)
def test_ptx_needs_an_nvrtc_as_old_as_the_driver(monkeypatch, compiler, driver, ending):
    monkeypatch.setenv("NGPNET_ARCHITECTURE", "80")
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    with pytest.raises(CudaError) as refusal:
        choose_target(H100, driver)
    assert str(refusal.value).endswith(ending)


def test_ptx_never_asks_to_replace_pytorchs_nvrtc(monkeypatch):
    monkeypatch.setenv("NGPNET_ARCHITECTURE", "80")
    monkeypatch.setattr(remedies, "torch_cuda", lambda: 12)
    with pytest.raises(CudaError, match=r"install a PyTorch for CUDA 12\.4$"):
        choose_target(H100, (12, 4))


def test_the_oldest_nvrtc_is_accepted(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))
    assert choose_target(H100, (12, 0)) == (H100, Target(90))


@pytest.mark.parametrize("setting", ["sm_75", "86"])
def test_imitating_an_unknown_or_newer_card(monkeypatch, setting):
    monkeypatch.setenv("NGPNET_ARCHITECTURE", setting)
    with pytest.raises(ValueError, match="NGPNET_ARCHITECTURE"):
        choose_target(replace(H100, architecture=80), (13, 0))
