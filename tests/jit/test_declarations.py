"""What Python reads from the headers is what a compiler makes of them."""

import subprocess

import pytest

from ngpnet.jit.declarations import enumerators, offset_of, pack, static_member, struct_type
from ngpnet.jit.headers import SOURCE_DIRECTORY

ENUMS = ("Activation", "FormulaKind", "Hash", "Interpolation", "Loss")
CONSTANTS = (("Novograd", "n_phases"), ("Novograd", "most_shares"), ("Shampoo", "n_phases"))
STRUCTS = (
    *("TrainingState", "Slice", "Blockwise", "ParameterBlock", "AdamClass", "WeightDecay"),
    *(f"{name}Settings" for name in ("Adam", "SGD", "Novograd", "Shampoo")),
    *(f"{name}Settings" for name in ("Ema", "ExponentialDecay", "Lookahead")),
)


def test_the_compiler_agrees():
    facts = [f"{struct}::{name} == {static_member(struct, name)}" for struct, name in CONSTANTS]
    for enum in ENUMS:
        facts += [f"int({enum}::{name}) == {i}" for i, name in enumerate(enumerators(enum))]
    for struct in STRUCTS:
        facts.append(f"sizeof({struct}) == {struct_type(struct).itemsize}")
        for member in struct_type(struct).names:
            facts.append(f"__builtin_offsetof({struct}, {member}) == {offset_of(struct, member)}")
    source = "".join(f'#include "{header}"\n' for header in SOURCE_DIRECTORY.glob("math/*.cuh"))
    source += "using namespace ngpnet;\n" + "".join(f"static_assert({fact});\n" for fact in facts)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCE_DIRECTORY}", "-xc++", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize("members", [{"relative": 1}, {"relative": 1, "absolute": 2, "other": 3}])
def test_a_struct_takes_exactly_its_members(members):
    with pytest.raises(TypeError, match="WeightDecay has the members"):
        pack("WeightDecay", **members)
