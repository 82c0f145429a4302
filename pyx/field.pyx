"""The network handle: checks a call's arguments, and hands it to a program or to the CPU."""

cimport cython
from libc.stdint cimport INT32_MAX, UINT64_MAX, int64_t, uint64_t
from libc.string cimport memset

from ngpnet._runtime.c_api cimport (
    BACKWARD, DOUBLE_BACKWARD, FORWARD, VARIANTS, CApi, PassKind, run_on_cpu, variant_of,
)
from ngpnet._runtime.call cimport FLAT, ROW_BITS, Call, begin_call, integer_in, require
from ngpnet._runtime.cpu cimport CpuField
from ngpnet._runtime.device cimport Device, get_device
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.program cimport Program, aligned, execute, scratch_bytes, tiles_in, with_room_to_align
from ngpnet._runtime.device cimport Stream, as_stream

import ngpnet.plan
from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.program import load_kernels, workspace_bytes
from ngpnet.config import parse_field
from ngpnet.device_functions import DeviceFunctions
from ngpnet.dtypes import FLOAT_TYPES, ITEM_BYTES, dtype_name
from ngpnet.layout import build_layout, initial_params, named_blocks
from ngpnet.passes import PASS_NAMES, numbered_pass, numbers_of, select_passes
from ngpnet.plan.request import FieldSpec


@cython.no_gc_clear  # `__dealloc__` needs `api`
cdef class Field:
    """An encoding, an MLP, or one followed by the other. It holds no weights and no changing state.

    Each buffer of a pass is an integer pointer or an array, dense and row-major:

    ===================  ====================  ============
    x, dx, ddx           [n, n_input_dims]     float32
    y, dy, ddy           [n, n_output_dims]    output_dtype
    params               [n_params]            param_dtype
    dparams, ddparams    [n_params]            float32
    ===================  ====================  ============

    Results are overwritten; one that is None or 0 is not computed. Every pass also takes `saved`
    and `workspace` (see `saved_bytes` and `workspace_bytes`), `active_levels` (how many of each
    grid's coarsest levels count), `seed` (for stochastic interpolation) and `stream`.

    Parameters
    ----------
    n_input_dims, n_output_dims : int
        An encoding alone derives `n_output_dims`.
    encoding, network : mapping, optional
        tiny-cuda-nn configs.
    precision : {"float16", "bfloat16", "float32"}
        The type of the MLP's operands. Sums are float32.
    output_dtype, param_dtype : {"float16", "bfloat16", "float32"}
    device : str, optional
        "cpu", "cuda" or "cuda:N". By default the current GPU if there is one, else the CPU.
    stream : Stream, int or object with `__cuda_stream__`, optional
        For calls that name none. By default the device's shared stream.
    """

    cdef readonly int64_t n_input_dims, n_output_dims, n_params
    cdef readonly str precision, output_dtype, param_dtype
    cdef readonly Stream stream
    cdef readonly object spec
    cdef readonly CpuField cpu  # None on a GPU
    cdef object parsed
    cdef Device place
    cdef size_t saved_per_tile
    cdef dict plans  # by Pass
    cdef dict programs  # by kind and variant
    cdef CApi api
    cdef bint is_open
    cdef object __weakref__

    def __init__(
        self, n_input_dims, n_output_dims=None, encoding=None, network=None, *, precision="float16",
        output_dtype="float32", param_dtype="float32", device=None, stream=None,
    ):
        self.precision = dtype_name(precision, "precision", FLOAT_TYPES)
        self.output_dtype = dtype_name(output_dtype, "output_dtype", FLOAT_TYPES)
        self.param_dtype = dtype_name(param_dtype, "param_dtype", FLOAT_TYPES)
        self.parsed = parse_field(n_input_dims, n_output_dims, encoding, network)
        layout = build_layout(self.parsed)
        self.n_input_dims, self.n_output_dims = layout.n_input_dims, layout.n_output_dims
        self.n_params = layout.n_params
        self.spec = FieldSpec(layout, self.precision, self.output_dtype, self.param_dtype)
        self.place = get_device(device)
        self.stream = as_stream(self.place, stream)
        self.plans, self.programs = {}, {}
        if self.place.is_gpu:
            self.saved_per_tile = ngpnet.plan.saved_bytes_per_tile(self.spec)
        else:
            self.cpu = CpuField(self.spec)
        self.api = CApi(self.spec, self.place, self.cpu, self.saved_per_tile)
        self.is_open = True

    def __dealloc__(self):
        if self.api is not None:
            self.api.abandon()

    # ---- Passes

    def forward(
        self, n, x, params, y, *,
        saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Writes the field's values at `x` to `y`, and fills `saved`."""
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(bindings, FORWARD, n, x, params, saved, active_levels, seed, stream)
        bindings[BIND_Y] = self.outputs(call, bindings[BIND_N], "y", y, True)
        if bindings[BIND_SAVED] and not bindings[BIND_Y]:  # no plan fills `saved` alone
            y = DeviceArray((n, self.n_output_dims), self.output_dtype, self.place, pooled=True)
            bindings[BIND_Y] = self.outputs(call, bindings[BIND_N], "y", y, True)
        if bindings[BIND_Y]:
            self.run(call, bindings, FORWARD, workspace)
        call.finish()

    def backward(
        self, n, x, params, dy, *, dx=None, dparams=None, accumulate=False,
        saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Writes the gradients of `<dy, y>` to `dx` and `dparams`, or adds to `dparams`."""
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(bindings, BACKWARD, n, x, params, saved, active_levels, seed, stream)
        self.gradients(call, bindings, dy, dx, dparams, accumulate)
        if not bindings[BIND_DY]:
            self.write_zeros(call, bindings)
        elif bindings[BIND_DX] or bindings[BIND_DPARAMS]:
            self.run(call, bindings, BACKWARD, workspace)
        call.finish()

    def double_backward(
        self, n, x, params, dy, *, ddx=None, ddparams=None, dx=None, dparams=None, ddy=None,
        accumulate=False, saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Differentiates `S = <ddx, backward's dx> + <ddparams, backward's dparams>`.

        Writes dS/dx to `dx`, dS/dparams to `dparams` and dS/d(dy) to `ddy`. `ddy` alone is the
        forward-mode derivative, and needs no `dy`.
        """
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(bindings, DOUBLE_BACKWARD, n, x, params, saved, active_levels, seed,
                          stream)
        bindings[BIND_DDX] = self.inputs(call, bindings[BIND_N], "ddx", ddx, False)
        bindings[BIND_DDPARAMS] = self.weights(call, "ddparams", ddparams, "float32", False)
        bindings[BIND_DDY] = self.outputs(call, bindings[BIND_N], "ddy", ddy, True)
        self.gradients(call, bindings, dy, dx, dparams, accumulate)
        if not (bindings[BIND_DDX] or bindings[BIND_DDPARAMS]) or not self.has_outputs(bindings):
            self.write_zeros(call, bindings)
        elif bindings[BIND_DX] or bindings[BIND_DPARAMS] or bindings[BIND_DDY]:
            self.run(call, bindings, DOUBLE_BACKWARD, workspace)
        call.finish()

    cdef Call begin(
        self, uint64_t* bindings, PassKind kind, n, x, params, saved, active_levels, seed, stream
    ):
        """Reads the arguments that all passes share."""
        self._check_open()
        cdef Call call = begin_call(self.place, self.stream if stream is None else stream)
        memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
        bindings[BIND_N] = row_count(n)
        bindings[BIND_SEED] = integer_in("seed", seed, 0, UINT64_MAX)
        bindings[BIND_ACTIVE_LEVELS] = level_count(active_levels)
        bindings[BIND_X] = self.inputs(call, bindings[BIND_N], "x", x, False)
        bindings[BIND_PARAMS] = self.weights(call, "params", params, self.param_dtype, False)
        require("x", bindings[BIND_X], bindings[BIND_N] != 0 and self.n_input_dims != 0)
        require("params", bindings[BIND_PARAMS], bindings[BIND_N] != 0 and self.n_params != 0)
        size = self.saved_size(bindings[BIND_N])
        bindings[BIND_SAVED] = aligned(call.bytes("saved", saved, size, kind == FORWARD))
        return call

    cdef int gradients(self, Call call, uint64_t* bindings, dy, dx, dparams, accumulate) except -1:
        bindings[BIND_DY] = self.outputs(call, bindings[BIND_N], "dy", dy, False)
        bindings[BIND_DX] = self.inputs(call, bindings[BIND_N], "dx", dx, True)
        bindings[BIND_DPARAMS] = self.weights(call, "dparams", dparams, "float32", True)
        bindings[BIND_ACCUMULATE] = bool(accumulate)
        wanted = bindings[BIND_DX] != 0 or bindings[BIND_DPARAMS] != 0
        return require("dy", bindings[BIND_DY], wanted and self.has_outputs(bindings))

    cdef Address inputs(self, Call call, int64_t n, str name, buffer, bint written) except? 1:
        return call.matrix(name, buffer, n, self.n_input_dims, "float32", written)

    cdef Address outputs(self, Call call, int64_t n, str name, buffer, bint written) except? 1:
        return call.matrix(name, buffer, n, self.n_output_dims, self.output_dtype, written)

    cdef Address weights(self, Call call, str name, buffer, str dtype, bint written) except? 1:
        return call.matrix(name, buffer, FLAT, self.n_params, dtype, written)

    cdef bint has_outputs(self, uint64_t* bindings) noexcept:
        return bindings[BIND_N] != 0 and self.n_output_dims != 0

    cdef int write_zeros(self, Call call, uint64_t* bindings) except -1:
        cdef int64_t n = bindings[BIND_N]
        if bindings[BIND_DX]:
            self.place.zero(bindings[BIND_DX], 4 * n * self.n_input_dims, call.raw_stream)
        if bindings[BIND_DPARAMS] and not bindings[BIND_ACCUMULATE]:
            self.place.zero(bindings[BIND_DPARAMS], 4 * self.n_params, call.raw_stream)
        if bindings[BIND_DDY]:
            size = ITEM_BYTES[self.output_dtype] * n * self.n_output_dims
            self.place.zero(bindings[BIND_DDY], size, call.raw_stream)
        return 0

    cdef int run(self, Call call, uint64_t* bindings, PassKind kind, workspace) except -1:
        if self.cpu is not None:
            call.bytes("workspace", workspace, 0, True)
            with nogil:
                status = run_on_cpu(self.cpu, kind, bindings)
            if status:
                raise MemoryError(f"no memory for the scratch of {PASS_NAMES[kind]}")
            return 0
        cdef Program program = self.program(kind, variant_of(bindings))
        size = with_room_to_align(scratch_bytes(&program.plan, bindings[BIND_N]))
        cdef Address scratch = call.bytes("workspace", workspace, size, True)
        with nogil:
            status = execute(&self.place.context, &program.plan, bindings, scratch, call.raw_stream)
        return self.place.check(status, "enqueuing kernels")

    cdef Program program(self, PassKind kind, int variant):
        key = <int>kind * VARIANTS + variant
        program = self.programs.get(key)
        if program is None:
            plan = self.plan(numbered_pass(<int>kind, variant))
            program = self.programs[key] = Program(plan, self.place)
        return program

    # ---- Sizes and preparation

    def saved_bytes(self, n):
        """The size of `saved`, which `forward` fills so that later passes skip the gather."""
        return self.saved_size(row_count(n))

    def workspace_bytes(self, n, passes=None):
        """The size of a `workspace` that serves up to `n` rows. `passes` is as for `prepare`."""
        rows = row_count(n)
        plans = self.plans_for(self.requests(passes))
        return max([0] + [workspace_bytes(plan, rows) for plan in plans])

    def prepare(self, passes=None):
        """Compiles now instead of at first use, and lets `c_api` make these calls.

        `passes` narrows the work to one or more of "forward", "backward" and "double_backward",
        or of `Pass` objects, which also say which optional buffers the call will have.
        """
        self._check_open()
        requests = self.requests(passes)
        plans = self.plans_for(requests)
        if plans:
            load_kernels(plans, self.place)
        for kind, variant in map(numbers_of, requests):
            self.api.publish(kind, variant, self.program(kind, variant) if plans else None)

    cdef size_t saved_size(self, int64_t n) noexcept:
        return with_room_to_align(tiles_in(n) * self.saved_per_tile)

    cdef list requests(self, passes):
        return select_passes(passes, self.saved_per_tile != 0, self.n_params != 0)

    cdef list plans_for(self, list requests):
        if not self.place.is_gpu or not self.n_output_dims:
            return []
        return [self.plan(request) for request in requests]

    cdef object plan(self, request):
        plan = self.plans.get(request)
        if plan is None:
            plan = ngpnet.plan.plan_pass(self.spec, self.place.limits, request)
            self.plans[request] = plan
        return plan

    # ---- Other people's CUDA code

    @property
    def c_api(self):
        """The address of this field's `NgpnetApi`, the table that ngpnet.h declares."""
        self._check_open()
        return self.api.lend()

    def device_source(self, name):
        """A self-contained CUDA header that defines this field as the class template `name`."""
        return DeviceFunctions(self.spec, self.place.limits).source(name)

    def device_shared_bytes(self, warps, *, ddparams=False):
        """The dynamic shared memory that `device_source`'s class needs in a block of `warps`."""
        return DeviceFunctions(self.spec, self.place.limits).shared_bytes(warps, ddparams)

    # ---- Description

    @property
    def device(self):
        return self.place.name

    @property
    def config(self):
        """The canonical arguments: `Field(**field.config)` is the same field."""
        return self.parsed.to_dict() | {
            "precision": self.precision,
            "output_dtype": self.output_dtype,
            "param_dtype": self.param_dtype,
        }

    @property
    def layout(self):
        """The name, offset and shape of each matrix, bias and grid level in `params`."""
        return named_blocks(self.spec.layout)

    def initial_params(self, seed=1337):
        """Fresh float32 weights, equal to tiny-cuda-nn's for the same seed."""
        return initial_params(self.spec.layout, seed)

    def __repr__(self):
        return (
            f"<ngpnet.Field {self.n_input_dims} -> {self.n_output_dims}, "
            f"{self.n_params} parameters, {self.precision} on {self.device}>"
        )

    # ---- Lifetime

    def synchronize(self):
        """Returns when all work on `stream` has ended."""
        self._check_open()
        self.stream.synchronize()

    def close(self):
        """Refuses further calls. Work that is already enqueued still ends."""
        self.is_open = False
        # In place, since another thread may be in the middle of a lookup.
        self.plans.clear()
        self.programs.clear()

    def __enter__(self):
        self._check_open()
        return self

    def __exit__(self, *exception):
        self.close()

    cpdef int _check_open(self) except -1:
        if not self.is_open:
            raise ValueError("the field is closed")
        return 0


cdef int64_t row_count(n) except -1:
    return integer_in("n", n, 0, 1ULL << ROW_BITS)


cpdef int level_count(active_levels) except -1:
    """The value of `Binding.ACTIVE_LEVELS`. None, like any count past a grid's own, is all."""
    if active_levels is None or (type(active_levels) is int and active_levels > INT32_MAX):
        return INT32_MAX
    return min(integer_in("active_levels", active_levels, 0, UINT64_MAX), <uint64_t>INT32_MAX)
