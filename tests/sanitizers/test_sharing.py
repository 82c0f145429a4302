import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

@pytest.mark.parametrize("number", range(9))
def test(number):
    with open("ran", "a") as ran:
        print(number, file=ran)
    assert number != 7
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "claims").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "sharing", "--claims=claims", "--shard"]
    return lambda *arguments: subprocess.Popen([*command, *arguments], cwd=tmp_path)


def test_each_test_runs_once_and_a_failure_shows(start, tmp_path):
    processes = [start(f"{index}/3") for index in (1, 2, 3)]
    assert sorted(process.wait() for process in processes) == [0, 0, 1]
    assert sorted((tmp_path / "ran").read_text().split()) == list("012345678")


def test_a_process_goes_on_to_the_shares_of_absent_ones(start, tmp_path):
    start("2/3").wait()
    assert (tmp_path / "ran").read_text().split() == list("345678012")


def test_each_process_can_take_one_test(start, tmp_path):
    for _ in range(2):
        start("1/1", "--only-one").wait()
    assert (tmp_path / "ran").read_text().split() == ["0", "1"]


def test_a_file_that_cannot_be_collected_fails_the_run(start, tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent")
    assert start("1/1").wait() == pytest.ExitCode.INTERRUPTED
