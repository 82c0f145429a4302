"""What gpu.sh concludes from logs, with stand-ins for compute-sanitizer and for pytest."""

import itertools
import os
import subprocess
from pathlib import Path

import pytest

SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do
  [ "$1" = --log-file ] && log=$2
  shift 2
done
case "$*" in *planted*) echo "$PLANTED_LOG" ;; *) echo "$LOG" ;; esac > "$log"
"$@"
exit "$SANITIZER_STATUS"
"""
PYTHON = """#!/bin/sh
for argument; do
  case $argument in
    --collect-only) echo "$COLLECTED"; exit ;;
    --claims=*) : > "${argument#*=}/test" ;;
  esac
  [ "$previous" = -m ] && [ "$argument" != pytest ] && echo "$argument" >> selections
  previous=$argument
done
exit "$PYTEST_STATUS"
"""
CLEAN = {
    "LOG": "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    "PLANTED_LOG": "========= Error: Race reported between Write access at ngpnet_snippet+0x90",
    "COLLECTED": "tests/test_one.py::test",
    "SANITIZER_STATUS": "0",
    "PYTEST_STATUS": "0",
}
HAZARD = "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"
IDLE = "========= Target application terminated before first instrumented API call"


def run_script(folder, changes):
    for name, script in {"compute-sanitizer": SANITIZER, "python": PYTHON}.items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    settings = {"PATH": f"{folder}:{os.environ['PATH']}", "SANITIZE_TOOLS": "racecheck"}
    return subprocess.run(
        ["sh", Path(__file__).with_name("gpu.sh"), folder / "python"],
        cwd=folder,
        env=settings | CLEAN | changes,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({}, None),
        ({"LOG": IDLE}, None),
        ({"SANITIZER_STATUS": "1"}, None),
        ({"LOG": HAZARD}, "is not clean"),
        ({"LOG": f"{CLEAN['LOG']}\n{HAZARD}"}, "is not clean"),
        ({"LOG": "========= COMPUTE-SANITIZER"}, "is not clean"),
        ({"PYTEST_STATUS": "1"}, "the tests did not pass"),
        ({"PLANTED_LOG": CLEAN["LOG"]}, "it missed a planted fault"),
        ({"COLLECTED": ""}, "no test ran"),
    ],
)
def test_the_verdict(tmp_path, changes, complaint):
    done = run_script(tmp_path, changes)
    assert (done.returncode != 0) == bool(complaint), done.stderr
    assert (complaint or "") in done.stderr


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_no_markers_leave_a_test_out(tmp_path, tool):
    run_script(tmp_path, {"SANITIZE_TOOLS": tool})
    selections = (tmp_path / "selections").read_text().splitlines()
    selections.remove("tests.sanitizers.planted")
    markers = "alone", "huge", "repetitive", "threaded"
    for present in itertools.product([False, True], repeat=len(markers)):
        marks = dict(zip(markers, present, strict=True))
        assert any(eval(selection, {}, marks) for selection in selections), marks
