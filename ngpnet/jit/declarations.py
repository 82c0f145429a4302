"""Reads the structs and enums of cuda_src/math, so that Python need not repeat their layouts."""

import re
from functools import cache
from typing import Any

import numpy as np

from ngpnet.jit.headers import SOURCE_DIRECTORY

_SCALARS = {"float": "float32", "u32": "uint32", "u64": "uint64"}


@cache
def enumerators(name: str) -> tuple[str, ...]:
    """Those of an `enum class` that gives none a value, in their order."""
    return tuple(re.findall(r"\w+", _body(f"enum class {name}")))


@cache
def static_member(struct: str, name: str) -> int:
    """A static member of `struct` whose value is a literal."""
    (value,) = re.findall(rf"\b{name} = (\d+)[,;]", _body(f"struct {struct}"))
    return int(value)


@cache
def struct_type(name: str) -> np.dtype[np.void]:
    """A struct of scalars, arrays and other such structs, padded as the compiler pads it."""
    members = []
    for statement in _body(f"struct {name}").split(";"):
        if statement.strip() and "(" not in statement:
            kind, declarators = statement.split(maxsplit=1)
            dtype = _SCALARS.get(kind) or struct_type(kind)
            for member, length in re.findall(r"(\w+)(?:\[(\d+)\])?", declarators):
                members.append((member, dtype, (int(length),) if length else ()))
    return np.dtype(members, align=True)


@cache
def offset_of(struct: str, member: str) -> int:
    return int(dict(struct_type(struct).fields or ())[member][1])


def pack(struct: str, **members: Any) -> bytes:
    """The bytes of a struct. Every member must be given, and one that is a struct as its bytes."""
    record = np.zeros((), struct_type(struct))
    if set(members) != set(record.dtype.names or ()):
        raise TypeError(f"{struct} has the members {record.dtype.names}, not {tuple(members)}")
    for name, value in members.items():
        is_struct = isinstance(value, bytes)
        record[name] = np.frombuffer(value, record.dtype[name])[0] if is_struct else value
    return record.tobytes()


def _body(heading: str) -> str:
    """The text between a definition's braces, in which each inner block has become a `;`."""
    (start,) = re.finditer(rf"^{heading}\b[^;{{]*{{", _source(), re.MULTILINE)
    body, depth = "", 1
    for piece in re.split(r"([{}])", _source()[start.end() :]):
        depth += (piece == "{") - (piece == "}")
        if depth == 0:
            break
        if depth == 1:
            body += ";" if piece == "}" else piece
    return body


@cache
def _source() -> str:
    headers = (SOURCE_DIRECTORY / "math").glob("*.cuh")
    return re.sub(r"//.*", "", "".join(header.read_text("utf-8") for header in headers))
