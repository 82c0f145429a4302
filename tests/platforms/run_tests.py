"""Runs the tests that suit any platform on the installed ngpnet, not on the checkout's.

It needs pytest, SciPy and, as `CC`, a GCC: python run_tests.py {short,full} [pytest arguments]
"""

import os
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BOTH = "extensions/test_c_api.py layout platforms released/test_without_torch.py"
SELECTIONS = {
    "short": f"""{BOTH}
        checkpoints/test_checkpoints.py config/test_files.py cpu/test_numerics.py
        field/test_recorded.py""",
    "full": f"""{BOTH}
        checkpoints config cpu faults/test_arguments.py faults/test_installations.py
        faults/test_interrupts.py faults/test_threads.py field/test_buffers.py
        field/test_first_order.py field/test_recorded.py field/test_second_order.py
        jit/test_helpers.py jit/test_nvrtc.py operators optimizers training/test_model.py
        training/test_trainer.py""",
}
MINUTES_UNDER_QEMU = "tests/extensions/test_c_api.py::test_rows_from_the_limit_on_take_no_part"


def main(selection: str, *arguments: str) -> int:
    os.environ["WITHOUT_EMULATOR"] = "1"
    sys.path.append(str(CHECKOUT))  # last, so that only `tests` comes from there
    paths = [str(CHECKOUT / "tests" / path) for path in SELECTIONS[selection].split()]
    options = ["-o", "pythonpath=", "-p", "no:cacheprovider", "-k", "not emulator", "-q"]
    if selection == "short":
        options += ["--deselect", MINUTES_UNDER_QEMU]
    return pytest.main([*paths, *options, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
