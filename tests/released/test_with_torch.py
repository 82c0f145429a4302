"""The PyTorch program and the pickles of 0c5f594 give what they gave then."""

import pytest
import torch

from tests.field.subject import TOLERANCES
from tests.released import torch_program
from tests.released.program import N
from tests.released.results import SAVED, assert_as_released

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture(autouse=True)
def _built_in_defaults(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.delenv("NGPNET_TORCH_DEFAULTS", raising=False)


@pytest.fixture
def saved(device):
    return torch.load(SAVED / "modules.pt", map_location=device, weights_only=False)


def test_modules(device):
    assert_as_released("modules", torch_program.use(torch_program.made_modules(device), device))


def test_the_extension(device):
    assert_as_released("extension", torch_program.extension(torch_program.made_extension(), device))


def test_operators(device):
    assert_as_released("torch_operators", torch_program.operators(device))


def test_pickled_modules(saved, device):
    assert_as_released("modules", torch_program.use(saved["modules"], device))


def test_a_pickled_module_in_float16(saved, device):
    y = saved["with_defaults"](torch_program.tensor(device, N, 3))
    assert_as_released("with_defaults", torch_program.as_numpy({"y": y}), TOLERANCES["float16"])


def test_a_pickled_extension(saved, device):
    assert_as_released("extension", torch_program.extension(saved["extension"], device))


def test_a_state_dict(saved, device):
    modules = torch_program.made_modules(device)
    modules["field"].params.detach().zero_()
    modules["field"].load_state_dict(saved["state_dict"])
    assert_as_released("modules", torch_program.use(modules, device))
