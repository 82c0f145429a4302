"""What MSVC or Windows would refuse, or take differently, stays in the files made for it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOST_CODE = ("pyx/**/*.h", "pyx/*.p[yx][xd]", "cuda_src/math/*.cuh", "ngpnet/include/*.h")
COMMENT = re.compile(r'//.*|#\s.*|(?s:/\*.*?\*/|""".*?""")')


@pytest.mark.parametrize(
    ("folders", "pattern", "homes"),
    [
        (HOST_CODE, r"__attribute__|__builtin_|pragma GCC", {"compiler.h", "scalar.cuh"}),
        (HOST_CODE, r"pthread|unistd|sched\b|posix|windows\.h|_WIN32", {"operating_system.h"}),
        (HOST_CODE, r"(?<!long )\blong\b(?! long)", set()),  # it has 32 bits on Windows
        (
            ("ngpnet/**/*.py", "pyx/*.pyx"),
            r"fcntl|msvcrt|register_at_fork|sys\.platform|os\.name",
            {"operating_system.py"},
        ),
    ],
    ids=["GNU extensions", "system calls", "long", "Python"],
)
def test_only_its_home_has_it(folders, pattern, homes):
    texts = {path: path.read_text("utf-8") for each in folders for path in ROOT.glob(each)}
    found = {path.name for path, text in texts.items() if re.search(pattern, COMMENT.sub("", text))}
    assert found == homes
