"""Writes the header that puts a field inside someone else's kernel; see cuda_src/device."""

import operator
import re
import zlib
from dataclasses import replace
from functools import cache

from ngpnet.config.graphs import ENCODING
from ngpnet.jit.headers import inline_headers
from ngpnet.plan.builder import Builder, Job
from ngpnet.plan.encoding import describe_encoding
from ngpnet.plan.layers import describe_outputs, padded
from ngpnet.plan.nodes import Nodes
from ngpnet.plan.request import DeviceLimits, FieldSpec
from ngpnet.plan.source import struct
from ngpnet.plan.wiring import Run, outputs_of
from ngpnet.rounding import round_up

WARP_ROWS = 16
MOST_WIDTH = 256  # a layer's sums, of which a lane holds half as many, must stay in registers
MOST_CORNERS = 2048  # every table read of a sample is compiled in
# A field on the CPU knows no card, and is held to the roomiest.
ANY_CARD = DeviceLimits(architecture=90, multiprocessors=1, shared_bytes=227 * 1024, l2_bytes=0)

# Names that cannot be declared in a CUDA file, and those of the template's own parameters.
_TAKEN = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename union unsigned using virtual void volatile wchar_t while
    xor xor_eq blockDim blockIdx gridDim main ngpnet std threadIdx warpSize
    NULL dim3 half size_t typeof Warps Offset HasDdparams
"""
_TAKEN_FORMS = r"NGPNET_.*|.*__.*|(u?(char|short|int|long|longlong)|float|double|half)[1-4]"


class DeviceFunctions:
    """A field's generated config, and its use of shared memory in bytes."""

    def __init__(self, spec: FieldSpec, limits: DeviceLimits | None) -> None:
        spec = replace(spec, input_dtype="float32")  # a lane brings its own floats
        self._builder = Builder(spec, limits or ANY_CARD, Job(), is_small=False)
        layout, item = spec.layout, self._builder.type_bytes

        self._places: list[dict[str, int]] = []
        self._weight_bytes = 0
        for layer in layout.layers:
            n_in, n_out = padded(layer)
            at, bias_at = self._weight_bytes, self._weight_bytes + n_in * n_out * item
            self._places.append({"weights_at": at, "bias_at": bias_at})
            self._weight_bytes = bias_at + (0 if layer.bias_offset is None else 4 * n_out)

        # A warp has its `PackedRows`, and room for two parts of `FloatColumns`. The reverse sweep
        # needs as much, or else its matrices, and overwrites the columns unless there are products.
        self._columns_at = WARP_ROWS * (8 + 12 * layout.n_input_dims + 8 * layout.n_output_dims)
        columns = round_up(2 * layout.encoding.n_columns * (WARP_ROWS + 1) * 4, 16)
        matrices = [2 * WARP_ROWS * (16 + padded(layer)[0]) * item for layer in layout.layers]
        self._reverse_at = self._columns_at + (columns if layout.encoding.has_products else 0)
        self._warp_bytes = self._reverse_at + max([columns, *matrices])
        self._check_size()

    def shared_bytes(self, warps: int, ddparams: bool) -> int:
        if isinstance(warps, bool) or not hasattr(warps, "__index__"):
            raise TypeError(f"warps must be an integer, not {type(warps).__name__}")
        if not 1 <= (warps := operator.index(warps)) <= 32:
            raise ValueError(f"warps is {warps}, but a block has 1 to 32")
        weights = self._weight_bytes * (2 if ddparams else 1)
        size, most = weights + warps * self._warp_bytes, self._builder.limits.shared_bytes
        if size > most:
            raise _too_large(
                f"it needs {size} bytes of shared memory ({weights} for weights and "
                f"{self._warp_bytes} for each of {warps} warps), but a block has at most {most}"
            )
        return size

    def source(self, name: str) -> str:
        name = _checked_name(name)
        space = f"ngpnet::fields::of_{name}"
        field = (
            f"namespace {space} {{\n{self._config()}\n}}\n\n"
            "template <int Warps, int Offset = 0, bool HasDdparams = false>\n"
            f"using {name} = ngpnet::DeviceField<{space}::Config, Warps, Offset, HasDdparams>;\n"
        )
        library = _guarded(
            "NGPNET_DEVICE_LIBRARY", _library(), "headers from two versions of ngpnet"
        )
        field = _guarded(f"NGPNET_FIELD_{name}", field, f"two different fields are named {name}")
        return (
            f"// Made by ngpnet. Defines {name}<Warps>: see `class DeviceField` for its contract.\n"
            "#if __cplusplus < 201703L\n"
            '#error "ngpnet needs C++17: compile with --std=c++17"\n'
            "#endif\n" + _as_system_header(library + field)
        )

    def _config(self) -> str:
        builder, layout = self._builder, self._builder.layout
        network, lists = self._network() if layout.layers else ([], {"Layers": "NoLayers"})
        config = struct(
            "Config : EncodingConfig",
            {"Engine": builder.engine(whole_warpgroups=False)} | lists,
            n_outputs=layout.n_output_dims,
            n_params=layout.n_params,
            weight_bytes=self._weight_bytes,
            columns_at=self._columns_at,
            reverse_at=self._reverse_at,
            warp_bytes=self._warp_bytes,
        )
        encoding = describe_encoding(builder, layout.encoding.steps, gathers=True)
        return "\n".join([encoding, *network, config])

    def _network(self) -> tuple[list[str], dict[str, str]]:
        """The definitions of its nodes, and the members of the config that list them."""
        layout = self._builder.layout
        heads = {output.source.layer for output in layout.outputs}
        run = Run(layout, tuple(range(len(layout.layers))))
        nodes = Nodes(run, (), heads, lambda _: True, run.readers)
        outputs, types = describe_outputs("Encoding", outputs_of(layout, ENCODING))
        definitions = [outputs + nodes.describe_input(ENCODING, types)]
        for index, place in enumerate(self._places):
            outputs, types = describe_outputs(f"Layer{index}", outputs_of(layout, index))
            definitions.append(outputs + nodes.describe_layer(index, types, True, **place))
        return definitions, nodes.lists

    def _check_size(self) -> None:
        layout = self._builder.layout
        if not (layout.n_input_dims and layout.n_output_dims):
            raise ValueError("device functions need a field with inputs and outputs")
        width = max(
            (max(*padded(each), layout.encoding.width) for each in layout.layers), default=0
        )
        if width > MOST_WIDTH:
            raise _too_large(f"a layer is {width} wide, but at most {MOST_WIDTH} fit in registers")
        corners = sum(len(grid.levels) << grid.n_inputs for grid in layout.encoding.grids)
        if corners > MOST_CORNERS:
            raise _too_large(f"a sample has {corners} grid corners, but may have {MOST_CORNERS}")
        self.shared_bytes(1, ddparams=False)


def _too_large(cause: str) -> ValueError:
    return ValueError(
        f"this field is too large for device functions: {cause}. "
        "Make it smaller, or call it from host code through field.c_api"
    )


def _checked_name(name: str) -> str:
    """A plain copy, since a subclass of str, such as an Enum, can format as any other text."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    match = re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
    if not match or match[0] in _TAKEN.split() or re.fullmatch(_TAKEN_FORMS, name):
        raise ValueError(f"name is {name!r}, but must be a C++ identifier that is not reserved")
    return match[0]


@cache
def _library() -> str:
    """No one field uses every constant in it, which is no cause for warning 177."""
    return inline_headers(
        "#pragma nv_diagnostic push\n#pragma nv_diag_suppress 177\n"
        '#include "device/field.cuh"\n#pragma nv_diagnostic pop\n'
    )


def _as_system_header(text: str) -> str:
    """Without -default-device, NVRTC 13.0 and earlier refuse a generic lambda anywhere else.

    Only a line marker makes one, and only another ends it. That one cannot know the user's file.
    """
    start, end = '# 1 "ngpnet" 3', '# 1 "after ngpnet"'
    return f"#ifdef __CUDACC_RTC__\n{start}\n#endif\n{text}#ifdef __CUDACC_RTC__\n{end}\n#endif\n"


def _guarded(macro: str, text: str, conflict: str) -> str:
    """`text`, which may be included again, but not beside a different text for the same macro."""
    checksum = f"{zlib.crc32(text.encode()):#010x}"
    return (
        f"\n#ifndef {macro}\n#define {macro} {checksum}\n{text}"
        f'#elif {macro} != {checksum}\n#error "{conflict}"\n#endif\n'
    )
