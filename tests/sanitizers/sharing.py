"""A pytest plugin for independent processes that share the tests, each under its own sanitizer.

Under a sanitizer some tests take a thousand times as long as others, so fixed shares end far apart.
Instead a process claims each test by making a file in a common directory, and skips those claimed.
"""

import hashlib
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="a directory, empty before the first process")
    parser.addoption("--shard", metavar="I/N", default="1/1", help="begin at the Ith Nth")
    parser.addoption("--only-one", action="store_true", help="end after the first claimed test")


def pytest_runtestloop(session):
    if session.testsfailed:
        raise session.Interrupted("some tests could not be collected")
    index, count = map(int, session.config.getoption("--shard").split("/"))
    # Neighbours load the same kernels and libraries, so processes begin as far apart as they can.
    first = len(session.items) * ((index - 1) % count) // count
    items = session.items[first:] + session.items[:first]
    items.sort(key=lambda item: not item.get_closest_marker("repetitive"))  # the longest
    for item in items:
        if _claim(session.config.getoption("--claims"), item):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            if session.config.getoption("--only-one"):
                break
    return True


def _claim(directory: Path, item: pytest.Item) -> bool:
    try:
        (directory / hashlib.sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
