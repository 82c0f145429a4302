"""Reports the driver, NVRTC, the kernel cache and the devices, and trains a small field on each."""

import argparse
import io
import platform
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ngpnet import CudaError, Model, Trainer
from ngpnet.jit import disk_cache, gpu, nvrtc
from ngpnet.jit.remedies import OLDEST_NVRTC, dotted

Check = Callable[[], str]  # returns what it found, or raises an error that gives the remedy

ENCODING = {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 12, "per_level_scale": 1.5}
NETWORK = {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 1}
STEPS = 100
LEAST_IMPROVEMENT = 10


def main() -> int:
    """Prints a line for each check, and returns the exit status."""
    print(f"ngpnet {_version()} in {Path(__file__).parent}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}\n")
    failed = []
    for name, check in _checks():
        try:
            finding = check()
        except Exception as error:  # one fault must not hide the rest of the report
            finding = f"FAILED: {error}"
            failed.append(name)
        print(f"{name:<8}{finding}", flush=True)
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nThe self-check passed.")
    return 1 if failed else 0


def _checks() -> Iterator[tuple[str, Check]]:
    cards = _cards()
    yield "driver", _driver
    yield "NVRTC", partial(_compiler, is_needed=bool(cards))
    if find_spec("torch"):
        yield "torch", _with_torch
    yield "cache", _cache
    yield "cpu", partial(_train, "cpu")
    for ordinal, card in enumerate(cards):
        yield f"cuda:{ordinal}", partial(_card, card, f"cuda:{ordinal}")


def _cards() -> list[str]:
    try:
        return gpu.card_names()
    except CudaError:  # the driver's line says why
        return []


def _version() -> str:
    try:
        return metadata.version("ngpnet")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _driver() -> str:
    if not gpu.is_present():
        return (
            "no GPU is visible, so fields run on the CPU. If there is one, check nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and, in a container, --gpus"
        )
    return f"CUDA {dotted(gpu.driver_version())}, GPUs: {len(gpu.card_names())}"


def _compiler(is_needed: bool) -> str:
    try:
        version = nvrtc.version()
    except CudaError:
        if is_needed:
            raise
        return f"not found, and only a GPU needs it. For one, {nvrtc.INSTALL_ADVICE}"
    if version < OLDEST_NVRTC:  # a card's own line has the remedy
        return f"{dotted(version)}, but a GPU needs {dotted(OLDEST_NVRTC)} or later"
    return f"{dotted(version)}, for cards up to sm_{max(nvrtc.architectures())}"


def _with_torch() -> str:
    """In another process, as each keeps the NVRTC that it loads first, and PyTorch has its own."""
    script = "import torch, ngpnet.__main__ as check; print(check._after_torch(torch.__version__))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise RuntimeError(f"in a script that imports it first: {lines[-1]}")
    return done.stdout.splitlines()[-1]


def _after_torch(version: str) -> str:
    for ordinal in range(len(_cards())):
        gpu.describe(ordinal)  # raises if this NVRTC does not suit the card and its driver
    return f"{version}; a script that imports it first gets NVRTC: {_compiler(is_needed=False)}"


def _cache() -> str:
    """Everything works without a cache, so its faults are not failures."""
    try:
        directory = disk_cache.directory()
        directory.mkdir(parents=True, exist_ok=True)
        # On Windows, `tempfile` takes a refusal for a name in use, and tries billions of others.
        probe = directory / f"{uuid.uuid4().hex}.partial"
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)
        sizes = [entry.stat().st_size for entry in directory.iterdir() if not entry.suffix]
    except (OSError, RuntimeError) as error:
        return (
            f"unusable ({error}), so every process compiles its kernels again. "
            "Set NGPNET_CACHE_DIR to a writable directory"
        )
    return f"{directory}, kernels: {len(sizes)}, {sum(sizes) / 2**20:.1f} MiB"


def _card(card: str, device: str) -> str:
    try:
        return f"{card}: {_train(device)}"
    except (CudaError, ArithmeticError) as error:
        raise RuntimeError(f"{card}: {error}") from error


def _train(device: str) -> str:
    """Fits a wave, and measures the error here, so that a wrong loss cannot vouch for itself."""
    x = np.random.default_rng(0).random((1024, 2), dtype=np.float32)
    target = np.sin(10 * x[:, :1] * x[:, 1:])
    model = Model(2, 1, ENCODING, NETWORK, device=device)
    trainer = Trainer(model, {"otype": "L2"}, {"otype": "Adam", "learning_rate": 1e-2})

    before = np.mean((model(x) - target) ** 2)
    for _ in range(STEPS):
        trainer.step(x, target)
    after = np.mean((model(x) - target) ** 2)

    finding = f"{STEPS} steps took the error from {before:.1e} to {after:.1e}"
    if not after * LEAST_IMPROVEMENT < before:  # NaN fails too
        raise ArithmeticError(f"{finding}. Reinstall ngpnet; if that fails, report this output")
    return finding


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m ngpnet", description=__doc__).parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a code page may lack the letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
