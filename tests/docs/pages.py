"""Reads the manual's code, and runs it as a reader would."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import ngpnet

ROOT = Path(__file__).parents[2]


def samples_of(page, language="py(?:thon)?"):
    fences = re.finditer(rf"^( *)```{language}\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return [textwrap.dedent(fence[2]) for fence in fences]


def run_samples(samples, folder, device="cpu"):
    """Runs them as one program, whose default device is `device`. Returns what it printed."""
    (folder / "samples.py").write_text("\n".join(samples), "utf-8")
    paths = [str(Path(ngpnet.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    # PyTorch's spinning threads crawl when other tests share the cores.
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        [sys.executable, "samples.py"],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "ConfigWarning" not in result.stderr
    return result.stdout
