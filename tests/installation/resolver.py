"""Asks pip, offline, what it would install from wheels that hold nothing but requirements."""

import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

from setuptools.config.pyprojecttoml import load_file


def metadata(name, version, requirements=(), extras=None):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {each}" for each in requirements]
    for extra, added in (extras or {}).items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {each}; extra == "{extra}"' for each in added]
    return "\n".join(lines) + "\n"


def read_project(folder):
    """Name, version, requirements and extras, as `Index.add` takes them."""
    project = load_file(folder / "pyproject.toml")["project"]
    keys = ("name", "version", "dependencies", "optional-dependencies")
    return tuple(project.get(key) for key in keys)


class Index:
    def __init__(self, folder: Path):
        self.folder, self._metadata = folder, {}

    def add(self, name, version, requirements=(), extras=None):
        text = self._metadata[name, version] = metadata(name, version, requirements, extras)
        stem = _stem(name, version)
        with zipfile.ZipFile(self.folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", text)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")

    def would_install(self, arguments, environment: Path, installed=None):
        """Versions by name, in a new `environment` that holds those of `installed`."""
        venv.create(environment, symlinks=True)
        (site,) = environment.glob("lib/*/site-packages")
        for release in (installed or {}).items():
            record = site / f"{_stem(*release)}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(self._metadata[release])

        command = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
        command += ["install", "--quiet", "--dry-run", "--report=-", "--no-index"]
        command += ["--disable-pip-version-check", "--find-links", self.folder, *arguments]
        done = subprocess.run(
            command, env={"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        chosen = (each["metadata"] for each in json.loads(done.stdout)["install"])
        return {each["name"]: each["version"] for each in chosen}


def _stem(name, version):
    return f"{name.replace('-', '_')}-{version}"
