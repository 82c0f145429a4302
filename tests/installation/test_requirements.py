"""What pip makes of our requirements beside PyTorch, whose pins here are those of its wheels."""

import os
import re
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ngpnet.jit import remedies
from tests.installation.resolver import Index, read_project

ROOT = Path(__file__).parents[2]
NVRTC_11, NVRTC_12, NVRTC_13 = (f"nvidia-cuda-nvrtc{end}" for end in ("-cu11", "-cu12", ""))
BINDINGS = "cuda-bindings"

RELEASES = {
    BINDINGS: ["12.8.0", "12.9.4", "12.9.11", "13.0.3", "13.5.1"],
    NVRTC_11: ["11.8.89"],
    NVRTC_12: ["12.1.105", "12.4.127", "12.6.77", "12.8.93", "12.9.86"],
    NVRTC_13: ["13.0.88", "13.5.79"],
}
# By version: what it requires, and the oldest releases that satisfy that.
TORCHES = {
    "2.4.0+cu118": ([f"{NVRTC_11} (==11.8.89)"], {NVRTC_11: "11.8.89"}),
    "2.4.0": ([f"{NVRTC_12} (==12.1.105)"], {NVRTC_12: "12.1.105"}),
    "2.6.0": ([f"{NVRTC_12}==12.4.127"], {NVRTC_12: "12.4.127"}),
    "2.7.1": ([f"{NVRTC_12}==12.6.77"], {NVRTC_12: "12.6.77"}),
    "2.9.1": ([f"{NVRTC_12}==12.8.93"], {NVRTC_12: "12.8.93"}),
    "2.10.0": (
        [f"{BINDINGS}==12.9.4", f"{NVRTC_12}==12.8.93"],
        {BINDINGS: "12.9.4", NVRTC_12: "12.8.93"},
    ),
    "2.13.0": (
        ["cuda-toolkit[nvrtc]==13.0.3", f"{BINDINGS}<14,>=13.0.3"],
        {BINDINGS: "13.0.3", "cuda-toolkit": "13.0.3", NVRTC_13: "13.0.88"},
    ),
}
PROJECTS = {path: read_project(ROOT / path) for path in (".", "examples/tinycudann_shim")}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    index = Index(tmp_path_factory.mktemp("wheels"))
    for name, versions in RELEASES.items():
        for version in versions:
            index.add(name, version)
    for version in RELEASES[BINDINGS]:
        index.add("cuda-python", version, [f"{BINDINGS}~={version}"])
    index.add("cuda-toolkit", "13.0.3", extras={"nvrtc": [f"{NVRTC_13}==13.0.88.*"]})
    for version, (requirements, _) in TORCHES.items():
        index.add("torch", version, requirements)

    for name, version, requirements, extras in PROJECTS.values():
        index.add(name, version, requirements, extras)
        for other in map(Requirement, sum((extras or {}).values(), requirements)):
            if not re.match("cuda|nvidia|torch|ngpnet", other.name):  # no concern of PyTorch's
                floors = (each.version for each in other.specifier if each.operator == ">=")
                index.add(other.name, next(floors, "1"))
    return index


def by_name(argument):
    """The index has our projects' wheels, so that pip builds nothing."""
    path, bracket, extras = argument.partition("[")
    return PROJECTS[path][0] + bracket + extras if path in PROJECTS else argument


def documented_arguments():
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = re.findall(r"^pip install (.*)", pages, re.MULTILINE)
    return {by_name(word) for each in commands for word in shlex.split(each, comments=True)}


@pytest.mark.parametrize("torch", TORCHES)
def test_no_extra_or_documented_command_touches_pytorch(index, tmp_path, torch):
    """What satisfies all of them at once satisfies each, and pip keeps what satisfies."""
    installed = {"torch": torch, **TORCHES[torch][1]}
    every_extra = f"ngpnet[{','.join(PROJECTS['.'][3])}]"
    added = index.would_install([every_extra, *documented_arguments()], tmp_path, installed)
    assert {"ngpnet", "tinycudann"} <= added.keys()
    assert not added.keys() & installed.keys()


@pytest.mark.parametrize(("driver", "nvrtc"), [("12.4", NVRTC_12), ("13.0", NVRTC_13)])
def test_make_installs_for_the_drivers_cuda_alone(index, tmp_path, driver, nvrtc):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\necho '| Driver Version: 550.54   CUDA Version: {driver}   |'\n")
    smi.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    recipe = subprocess.check_output(
        ["make", "-n", "install"], cwd=ROOT, env=environment, text=True
    )
    arguments = shlex.split(re.search("--editable (.*)", recipe)[1])

    added = index.would_install(map(by_name, arguments), tmp_path / "environment")
    assert "torch" in added
    majors = {name: added[name].split(".")[0] for name in added.keys() & RELEASES.keys()}
    assert majors == dict.fromkeys([BINDINGS, nvrtc], driver[:2])


@pytest.mark.parametrize("torch", TORCHES)
def test_remedies_know_which_nvrtc_pytorch_pins(monkeypatch, torch):
    requirements, releases = TORCHES[torch]
    monkeypatch.setattr(metadata, "requires", {"torch": ["sympy==1.13.1", *requirements]}.get)
    (version,) = (version for name, version in releases.items() if "nvrtc" in name)
    assert remedies.torch_cuda() == int(version[:2])
