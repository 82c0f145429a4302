"""`device_source` as text: what compiles it, and what it refuses. No GPU is needed."""

import enum
import shutil
import subprocess
from pathlib import Path

import pytest
from cuda.bindings import nvrtc

import ngpnet
from tests.field.cases import formula, grid, mlp, planes

KERNEL = """
extern "C" __global__ void user(const float* params, const float* ddparams, float* rows,
                                float* dparams) {
  const Colour<2> colour(params);
  const Shape<2, Colour<2>::shared_end, true> shape(params, ddparams);
  const Bare<2, decltype(shape)::shared_end> bare(params);
  float* row = rows + 16 * threadIdx.x;
  float x[4] = {row[0], row[1], row[2], row[3]}, y[Bare<2>::n_output_dims], dx[4];
  colour.forward(x, y, x[0] > 0.f);
  shape.double_backward(x, y, x, dx, dparams, nullptr);
  bare.backward(dx, row, x, dparams);
  row[0] = x[0];
}
"""


def field(*config, **options):
    return ngpnet.Field(*config, device="cpu", **options)


def three_fields(precision):
    colour = field(3, 1, formula("Frequency", n_frequencies=2), mlp(16, 1), precision="float32")
    shape = field(3, 1, grid(2), mlp(16, 1, "Softplus", bias=True), precision=precision)
    bare = field(4, None, planes("Product"))
    named = {"Colour": colour, "Shape": shape, "Bare": bare}
    return "".join(each.device_source(name) for name, each in named.items())


def nvrtc_errors(source, *flags):
    """With no headers, and only the flag that the header asks for."""
    flags = ("--std=c++17", *flags)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"user.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().rstrip("\0") or (status.name if status else "")


@pytest.mark.parametrize(
    ("precision", "architecture"), [("float16", 75), ("float32", 75), ("bfloat16", 90)]
)
def test_nvrtc_compiles_it_without_a_warning(precision, architecture):
    source = three_fields(precision) + KERNEL
    assert nvrtc_errors(source, f"-arch=sm_{architecture}") == ""


def test_nvrtc_may_take_every_function_for_the_devices():
    assert nvrtc_errors(three_fields("float16") + KERNEL, "-default-device") == ""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_compiles_it_onto_tensor_cores_without_a_warning(tmp_path):
    source = "#include <cuda_fp16.h>\n" + three_fields("bfloat16") + KERNEL
    (tmp_path / "user.cu").write_text(source)
    command = ["nvcc", "-std=c++17", "-arch=compute_80", "-Werror=all-warnings", "--keep", "-c"]
    subprocess.run([*command, "user.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "user.ptx").read_text()
    assert "mma.sync" in ptx and ".bf16.bf16" in ptx and ".tf32.tf32" in ptx


def test_the_sphere_tracers_kernels_compile():
    kernels = (Path(__file__).parents[2] / "examples" / "sphere_trace.cu").read_text()
    header = field(3, 1, grid(2), mlp(16, 1)).device_source("Sdf")
    assert nvrtc_errors(f"{header}constexpr int WARPS = 4, SIZE = 64;\n{kernels}") == ""


def test_two_fields_cannot_share_a_name():
    source = "".join(field(3, 1, None, mlp(width)).device_source("Same") for width in (16, 32))
    assert "two different fields are named Same" in nvrtc_errors(source)


MALFORMED = ("", "2d", "a b", "a::b", "a\n", "é", "a\0", 'a"', "a;int b", "a//", "a\\", "a<1>")
RESERVED = ("int", "xor", "ngpnet", "NGPNET_FN", "_A", "a__b", "threadIdx", "float3", "Warps")


@pytest.mark.parametrize("name", MALFORMED + RESERVED)
def test_the_name_must_be_a_free_identifier(name):
    with pytest.raises(ValueError, match="must be a C\\+\\+ identifier"):
        field(3, 1, None, mlp()).device_source(name)


def test_names_that_the_header_uses_itself_are_free():
    names = (
        "Config",
        "Layer0",
        "DeviceField",
        "Half",
        "fields",
        "params",
        "final",
        "a_",
        "x" * 999,
    )
    source = "".join(map(field(3, 1, grid(2), mlp(16, 1)).device_source, names))
    source += "".join(f"static_assert({name}<1>::n_input_dims == 3);\n" for name in names)
    assert nvrtc_errors(source) == ""


def test_only_the_checked_text_of_a_name_is_used():
    small, names = field(3, 1, None, mlp()), enum.Enum("Names", {"FIRST": "Sdf"}, type=str)
    assert small.device_source(names.FIRST) == small.device_source("Sdf")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ((3, 1, None, mlp(512, 1)), "512 wide"),
        ((3, 1, None, mlp(256, 4)), "bytes of shared memory"),
        ((7, None, grid(20, growth=1.1)), "2560 grid corners"),
    ],
)
def test_a_field_that_is_too_large_says_why(config, cause):
    with pytest.raises(ValueError, match=f"too large for device functions: .*{cause}.*c_api"):
        field(*config).device_source("Large")


def test_the_number_of_warps_is_checked():
    wide = field(3, 1, None, mlp(128, 4))
    assert wide.device_shared_bytes(1) < wide.device_shared_bytes(1, ddparams=True)
    for warps, error, message in [
        (0, ValueError, "1 to 32"),
        (2.0, TypeError, "must be an integer"),
        (32, ValueError, "each of 32 warps"),
    ]:
        with pytest.raises(error, match=message):
            wide.device_shared_bytes(warps)
