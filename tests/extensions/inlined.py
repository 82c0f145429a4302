"""A user's kernel around `device_source`, dressed as a `Field` so that a `Subject` can check it."""

import re

from ngpnet._runtime.device import get_device
from ngpnet._runtime.program import GpuProgram
from ngpnet.plan.program import TILE_ROWS, Argument, Binding, Blocks, Kernel, Launch, Plan, Schedule

WARPS, BLOCKS = 2, 2
WORDS = "method n x params dy ddx ddparams y dx dparams active active_levels seed".split()  # noqa: SIM905

# Blocks keep their staged weights for several rounds. Inactive lanes bring NaN.
BODY = """
  using Field = Tested<WARPS, 0, HAS_DDPARAMS>;
  constexpr int I = Field::n_input_dims, O = Field::n_output_dims;
  const auto floats = [](u64 word) { return reinterpret_cast<float*>(word); };
#if HAS_DDPARAMS
  Field field(reinterpret_cast<PARAM*>(params), floats(ddparams ? ddparams : zeros));
#else
  Field field(reinterpret_cast<PARAM*>(params));
#endif
  field.active_levels = int(active_levels), field.seed = seed;
  for (u64 first = block_index() * 32 * WARPS; first < n; first += block_count() * 32 * WARPS) {
    const u64 row = field.row = first + thread_index();
    const bool on = row < n && (!active || floats(active)[row] != 0.f);
    float own_x[I], own_ddx[I], own_dx[I], own_dy[O], own_y[O];
    const auto read = [&](u64 from, int width, float* to) {
      for (int i = 0; i < width; ++i) {
        to[i] = on && from ? floats(from)[row * width + i] : not_a_number();
      }
    };
    read(x, I, own_x), read(ddx, I, own_ddx), read(0, I, own_dx);
    read(dy, O, own_dy), read(0, O, own_y);
    if (method == 0) field.forward(own_x, own_y, on);
    if (method == 1) field.backward(own_x, own_dy, dx ? own_dx : nullptr, floats(dparams), on);
    if (method == 2) {
      field.double_backward(own_x, dy ? own_dy : nullptr, ddx ? own_ddx : nullptr,
                            dx ? own_dx : nullptr, floats(dparams), y ? own_y : nullptr, on);
    }
    for (int i = 0; row < n && y && i < O; ++i) floats(y)[row * O + i] = own_y[i];
    for (int i = 0; row < n && dx && i < I; ++i) floats(dx)[row * I + i] = own_dx[i];
  }
"""


def for_backend(header, backend):
    """The emulator has its own instructions, so the library comes from its include path."""
    if backend != "emulator":
        return header
    guard = re.search(r"#define NGPNET_DEVICE_LIBRARY \w+", header)[0]
    return f'#include "device/field.cuh"\n{guard}\n{header}'


def user_kernel(header, body, words, shared_bytes):
    names = ", ".join(f"{name} = words.at[{i}]" for i, name in enumerate(words))
    source = (
        f"{header}\nusing namespace ngpnet;\nstruct Arguments {{ u64 at[{len(words)}]; }};\n"
        f"NGPNET_KERNEL(user, {32 * WARPS}, 1)(const Arguments words) {{\n"
        f"  constexpr int WARPS = {WARPS};\n  const u64 {names};\n{body}}}\n"
    )
    return Kernel("user", source, 32 * WARPS, shared_bytes)


def launch(device, kernel, values):
    bindings = {Binding(Binding.X + i): int(value or 0) for i, value in enumerate(values)}
    one = Launch(kernel, Blocks(fixed=BLOCKS), tuple(map(Argument, bindings)))
    GpuProgram(Plan(Schedule((one,), TILE_ROWS)), device).run(bindings)


def kernel_of(field, backend, ddparams):
    param = "float" if field.param_dtype == "float32" else "u16"
    header = for_backend(field.device_source("Tested"), backend)
    header += f"#define HAS_DDPARAMS {int(ddparams)}\n#define PARAM {param}\n"
    size = field.device_shared_bytes(WARPS, ddparams=ddparams)
    return user_kernel(header, BODY, [*WORDS, "zeros"], size)


class InlinedField:
    """Unlike `Field`'s, its passes always add to `dparams`."""

    def __init__(self, field, device, backend, zeros):
        """`zeros` stands in for an absent `ddparams`; without it, the kernel takes none."""
        self.device, self.zeros = get_device(device), zeros
        self.kernel = kernel_of(field, backend, zeros is not None)
        self.n_output_dims, self.n_params = field.n_output_dims, field.n_params
        self.synchronize = field.synchronize

    def forward(self, n, x, params, y, **more):
        self._run(method=0, n=n, x=x, params=params, y=y, **more)

    def backward(self, n, x, params, dy, **more):
        self._run(method=1, n=n, x=x, params=params, dy=dy, **more)

    def double_backward(self, n, x, params, dy, ddy=None, **more):
        self._run(method=2, n=n, x=x, params=params, dy=dy, y=ddy, **more)

    def _run(self, active_levels=1000, **words):
        words["active_levels"] = active_levels
        launch(self.device, self.kernel, [*map(words.get, WORDS), self.zeros and self.zeros.ptr])
