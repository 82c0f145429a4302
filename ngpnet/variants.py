"""Declares a field's buffers and passes, for `Field`, the C table and the operators alike.

A variant is a pass with one set of its optional buffers, and has a program of its own. Its number
is the pass's position in `PASSES`, followed by a bit for each of `OPTIONAL`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import product
from typing import NamedTuple

from ngpnet.plan.program import Binding
from ngpnet.plan.request import FieldSpec, Pass

Passes = str | Pass | Iterable[str | Pass] | None

_INPUTS = (Binding.X, Binding.PARAMS, Binding.SAVED)
_GRADIENTS = (Binding.DY, Binding.DX, Binding.DPARAMS)
_RESULTS = (Binding.Y, Binding.DX, Binding.DPARAMS, Binding.DDY)
TANGENTS = (Binding.DDX, Binding.DDPARAMS)  # a pass that takes these has no work without one
PASSES = {
    "forward": (*_INPUTS, Binding.Y),
    "backward": (*_INPUTS, *_GRADIENTS),
    "double_backward": (*_INPUTS, *_GRADIENTS, *TANGENTS, Binding.DDY),
    "triple_backward": (Binding.X, Binding.PARAMS, *_GRADIENTS, Binding.U, Binding.V, Binding.DDY),
}
PASS_NAMES = tuple(PASSES)
_USUAL_PASSES = PASS_NAMES[:3]  # few need the third order, so it is prepared only by name
OPTIONAL = {flag.name: Binding[flag.name.upper()] for flag in fields(Pass)[1:]}


class Buffer(NamedTuple):
    """For each field `[n, width]`, or `[width]` unless it is `per_row`."""

    width: int
    dtype: str = "float32"
    per_row: bool = True
    is_result: bool = False


def field_buffers(spec: FieldSpec) -> dict[Binding, Buffer]:
    """All but SAVED and SLOPES, whose contents are the planner's."""
    layout = spec.layout
    inputs = Buffer(layout.n_input_dims, spec.input_dtype)
    outputs = Buffer(layout.n_output_dims, spec.output_dtype)
    weights = Buffer(layout.n_params, per_row=False)
    buffers = dict.fromkeys((Binding.X, Binding.DX, Binding.DDX, Binding.U, Binding.V), inputs)
    buffers |= dict.fromkeys((Binding.Y, Binding.DY, Binding.DDY, Binding.DY_TANGENT), outputs)
    buffers |= dict.fromkeys((Binding.DPARAMS, Binding.DDPARAMS), weights)
    buffers[Binding.PARAMS] = weights._replace(dtype=spec.param_dtype)
    buffers[Binding.ROW_LIMIT] = Buffer(1, "int32", per_row=False)
    return buffers | {result: buffers[result]._replace(is_result=True) for result in _RESULTS}


def number_of(request: Pass) -> int:
    bits = sum(bool(getattr(request, flag)) << i for i, flag in enumerate(OPTIONAL))
    return PASS_NAMES.index(request.name) << len(OPTIONAL) | bits


def pass_of(variant: int) -> Pass:
    present = {flag: bool(variant >> i & 1) for i, flag in enumerate(OPTIONAL)}
    return Pass(PASS_NAMES[variant >> len(OPTIONAL)], **present)


def select_variants(passes: Passes, can_save: bool, has_params: bool) -> list[int]:
    """Those that `passes` names (None: up to second order), less those with no work."""
    if passes is None:
        passes = _USUAL_PASSES
    elif isinstance(passes, str | Pass):
        passes = [passes]
    requests = (
        replace(
            request,
            saved=request.saved and can_save and Binding.SAVED in PASSES[request.name],
            slopes=request.slopes and can_save and _uses_slopes(request),
            dparams=request.dparams and has_params,
            ddparams=request.ddparams and has_params,
        )
        for selection in passes
        for request in _expanded(selection)
    )
    return [number_of(request) for request in dict.fromkeys(requests) if _has_work(request)]


def _expanded(selection: str | Pass) -> Iterator[Pass]:
    name = selection.name if isinstance(selection, Pass) else selection
    if name not in PASS_NAMES:
        raise ValueError(f"passes names {name!r}, but may name only {', '.join(PASS_NAMES)}")
    if isinstance(selection, Pass):
        yield selection
        return
    flags = [flag for flag, binding in OPTIONAL.items() if binding in PASSES[name]]
    for present in product((False, True), repeat=len(flags)):
        yield Pass(name, **dict(zip(flags, present, strict=True)))


def _uses_slopes(request: Pass) -> bool:
    is_first_order = request.name == "forward" or (request.name == "backward" and request.dx)
    return request.saved and is_first_order


def _has_work(request: Pass) -> bool:
    if request.name == "double_backward" and not (request.ddx or request.ddparams):
        return False
    return request.name == "forward" or request.dx or request.dparams or request.ddy
