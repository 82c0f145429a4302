"""The network handle: checks a call's arguments, and hands them to its runner."""

cimport cython
from libc.stdint cimport INT32_MAX, UINT64_MAX, int64_t, uint64_t
from libc.string cimport memset

from ngpnet._runtime.c_api cimport CApi
from ngpnet._runtime.call cimport FIELD_BITS, FLAT, ROW_BITS, Call, begin_call, integer_in, require
from ngpnet._runtime.device cimport Device, Stream, as_stream, get_device
from ngpnet._runtime.program cimport aligned
from ngpnet._runtime.runner cimport BACKWARD, DOUBLE_BACKWARD, FORWARD, TRIPLE_BACKWARD, FieldRunner
from ngpnet._runtime.bindings cimport *

from ngpnet._runtime.array import DeviceArray
from ngpnet.config import parse_field
from ngpnet.device_functions import DeviceFunctions
from ngpnet.dtypes import FLOAT_TYPES, dtype_name
from ngpnet.layout import build_layout, initial_params, named_blocks
from ngpnet.plan.program import Binding
from ngpnet.plan.request import FieldSpec
from ngpnet.signatures import ConstructorSignature
from ngpnet.variants import select_variants


@cython.no_gc_clear  # `__dealloc__` needs `api`
cdef class Field:
    """An encoding, an MLP, or one followed by the other. It holds no weights and no changing state.

    Each buffer of a pass is an integer pointer or an array, dense and row-major:

    ===================  ====================  ============
    x, dx, ddx, u, v     [n, n_input_dims]     input_dtype
    y, dy, ddy           [n, n_output_dims]    output_dtype
    params               [n_params]            param_dtype
    dparams, ddparams    [n_params]            float32
    ===================  ====================  ============

    Results are overwritten; one that is None or 0 is not computed. Every pass also takes `saved`
    and `workspace` (see `saved_bytes` and `workspace_bytes`), `active_levels` (how many of each
    grid's coarsest levels count), `seed` (for stochastic interpolation) and `stream`.

    With `n_fields=B` a pass runs B fields at once, and each buffer has a first axis of B.
    `row_limit` is int32 `[n_fields]` on the device: only so many of each field's rows take part.

    Parameters
    ----------
    n_input_dims, n_output_dims : int
        An encoding alone derives `n_output_dims`.
    encoding, network : mapping, optional
        tiny-cuda-nn configs.
    precision : {"float16", "bfloat16", "float32"}
        The type of the MLP's operands. Sums are float32.
    output_dtype, param_dtype, input_dtype : {"float16", "bfloat16", "float32"}
    device : str, optional
        "cpu", "cuda" or "cuda:N". By default the current GPU if there is one, else the CPU.
    stream : Stream, int or object with `__cuda_stream__`, optional
        For calls that name none. By default the device's shared stream.
    """

    cdef readonly int64_t n_input_dims, n_output_dims, n_params
    cdef readonly str precision, output_dtype, param_dtype, input_dtype
    cdef readonly Stream stream
    cdef readonly object spec
    cdef readonly FieldRunner _runner
    cdef object parsed
    cdef Device place
    cdef CApi api
    cdef bint is_open
    cdef object __weakref__
    __signature__ = ConstructorSignature()

    def __init__(
        self, n_input_dims, n_output_dims=None, encoding=None, network=None, *, precision="float16",
        output_dtype="float32", param_dtype="float32", input_dtype="float32", device=None,
        stream=None,
    ):
        """Checks the configs. Nothing is compiled before the first call, or `prepare`."""
        self.precision = dtype_name(precision, "precision", FLOAT_TYPES)
        self.output_dtype = dtype_name(output_dtype, "output_dtype", FLOAT_TYPES)
        self.param_dtype = dtype_name(param_dtype, "param_dtype", FLOAT_TYPES)
        self.input_dtype = dtype_name(input_dtype, "input_dtype", FLOAT_TYPES)
        self.parsed = parse_field(n_input_dims, n_output_dims, encoding, network)
        layout = build_layout(self.parsed)
        self.n_input_dims, self.n_output_dims = layout.n_input_dims, layout.n_output_dims
        self.n_params = layout.n_params
        self.spec = FieldSpec(
            layout, self.precision, self.output_dtype, self.param_dtype, self.input_dtype
        )
        self.place = get_device(device)
        self.stream = as_stream(self.place, stream)
        self._runner = FieldRunner(self.place, self.spec)
        self.api = CApi(self.spec, self._runner)
        self.is_open = True

    def __dealloc__(self):
        if self.api is not None:
            self.api.abandon()

    # ---- Passes

    def forward(
        self, n, x, params, y, *, n_fields=1, row_limit=None,
        saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Writes the field's values at `x` to `y`, and fills `saved`."""
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(
            bindings, FORWARD, n, n_fields, row_limit, x, params, saved, active_levels, seed, stream
        )
        self._runner.read(call, bindings, BIND_Y, y)
        if bindings[BIND_SAVED] and not bindings[BIND_Y]:  # no plan fills `saved` alone
            shape = n_fields, n, self.n_output_dims
            y = DeviceArray(shape, self.output_dtype, self.place, pooled=True)
            self._runner.read(call, bindings, BIND_Y, y)
        self.run(call, bindings, FORWARD, workspace)

    def backward(
        self, n, x, params, dy, *, dx=None, dparams=None, accumulate=False, n_fields=1,
        row_limit=None, saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Writes the gradients of `<dy, y>` to `dx` and `dparams`, or adds to `dparams`."""
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(
            bindings, BACKWARD, n, n_fields, row_limit, x, params, saved, active_levels, seed,
            stream,
        )
        self.gradients(call, bindings, dy, dx, dparams, accumulate)
        self.run(call, bindings, BACKWARD, workspace)

    def double_backward(
        self, n, x, params, dy, *, ddx=None, ddparams=None, dx=None, dparams=None, ddy=None,
        accumulate=False, n_fields=1, row_limit=None,
        saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Differentiates `S = <ddx, backward's dx> + <ddparams, backward's dparams>`.

        Writes dS/dx to `dx`, dS/dparams to `dparams` and dS/d(dy) to `ddy`. `ddy` alone is the
        forward-mode derivative, and needs no `dy`.
        """
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(
            bindings, DOUBLE_BACKWARD, n, n_fields, row_limit, x, params, saved, active_levels,
            seed, stream,
        )
        self._runner.read(call, bindings, BIND_DDX, ddx)
        self._runner.read(call, bindings, BIND_DDPARAMS, ddparams)
        self._runner.read(call, bindings, BIND_DDY, ddy)
        self.gradients(call, bindings, dy, dx, dparams, accumulate)
        self.run(call, bindings, DOUBLE_BACKWARD, workspace)

    def triple_backward(
        self, n, x, params, dy, u, v, *, dx=None, dparams=None, ddy=None, accumulate=False,
        n_fields=1, row_limit=None,
        saved=None, workspace=None, active_levels=None, seed=0, stream=None,
    ):
        """Writes `u^T H v` to `ddy`, where H is each output's Hessian by the input.

        Writes the gradients of `<dy, ddy>` to `dx` and `dparams`. `ddy` alone needs no `dy`.
        """
        cdef uint64_t bindings[BIND_COUNT]
        call = self.begin(
            bindings, TRIPLE_BACKWARD, n, n_fields, row_limit, x, params, saved, active_levels,
            seed, stream,
        )
        bindings[BIND_SAVED] = 0  # it has only values, which come with the tangents anyway
        self._runner.read(call, bindings, BIND_U, u)
        self._runner.read(call, bindings, BIND_V, v)
        self._runner.read(call, bindings, BIND_DDY, ddy)
        self.gradients(call, bindings, dy, dx, dparams, accumulate)
        self.run(call, bindings, TRIPLE_BACKWARD, workspace)

    cdef Call begin(
        self, uint64_t* bindings, int kind, n, n_fields, row_limit, x, params, saved,
        active_levels, seed, stream,
    ):
        """Reads the arguments that all passes share."""
        self._check_open()
        cdef Call call = begin_call(self.place, self.stream if stream is None else stream)
        memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
        cdef int64_t fields = field_count(n_fields)
        bindings[BIND_N], bindings[BIND_N_FIELDS] = row_count(n, fields), fields
        bindings[BIND_SEED] = integer_in("seed", seed, 0, UINT64_MAX)
        bindings[BIND_ACTIVE_LEVELS] = level_count(active_levels)
        bindings[BIND_ROW_LIMIT] = call.matrices(
            "row_limit", row_limit, fields, FLAT, FLAT, "int32", 4, False
        )
        self._runner.read(call, bindings, BIND_X, x)
        self._runner.read(call, bindings, BIND_PARAMS, params)
        size = self._runner.saved_bytes(bindings[BIND_N], fields)
        bindings[BIND_SAVED] = aligned(call.bytes("saved", saved, size, kind == FORWARD))
        return call

    cdef int gradients(self, Call call, uint64_t* bindings, dy, dx, dparams, accumulate) except -1:
        self._runner.read(call, bindings, BIND_DY, dy)
        self._runner.read(call, bindings, BIND_DX, dx)
        self._runner.read(call, bindings, BIND_DPARAMS, dparams)
        bindings[BIND_ACCUMULATE] = bool(accumulate)
        return 0

    cdef int run(self, Call call, uint64_t* bindings, int kind, workspace) except -1:
        cdef int missing = self._runner.missing_binding(kind, bindings)
        if missing:
            require(Binding(missing).name.lower(), 0, True)
        self._runner.run_pass(call, kind, bindings, workspace)
        call.finish()
        return 0

    # ---- Sizes and preparation

    def saved_bytes(self, n, n_fields=1):
        """The size of `saved`, which `forward` fills so that later passes need not repeat it."""
        fields = field_count(n_fields)
        return self._runner.saved_bytes(row_count(n, fields), fields)

    def workspace_bytes(self, n, passes=None, *, n_fields=1):
        """The size of a `workspace` that serves up to `n_fields` fields of up to `n` rows.

        `passes` is as for `prepare`.
        """
        fields = field_count(n_fields)
        rows, variants = row_count(n, fields), self.variants(passes)
        return self._runner.workspace_bytes(variants, rows, fields) if self.n_output_dims else 0

    def prepare(self, passes=None, *, wait=True):
        """Compiles now instead of at first use, and lets `c_api` make these calls.

        `passes` is one or more names of passes, or `Pass` objects, which also say which optional
        buffers the call will have. By default it is all passes but "triple_backward".
        Without `wait` it only starts compiling, in the background, and does nothing for `c_api`.
        """
        self._check_open()
        variants = self.variants(passes)
        with_kernels = variants if self.n_output_dims else []
        if wait:
            self.api.publish(variants, self._runner.prepare(with_kernels))
        else:
            self._runner.compile_ahead(with_kernels)

    cdef list variants(self, passes):
        return select_variants(passes, self._runner.saved_per_tile != 0, self.n_params != 0)

    # ---- Other people's CUDA code

    @property
    def c_api(self):
        """The address of this field's `NgpnetApi`, the table that ngpnet.h declares."""
        self._check_open()
        return self.api.lend(&self.api.table)

    def device_source(self, name):
        """A self-contained CUDA header that defines this field as the class template `name`."""
        return DeviceFunctions(self.spec, self.place.limits).source(name)

    def device_shared_bytes(self, warps, *, ddparams=False):
        """The dynamic shared memory that `device_source`'s class needs in a block of `warps`."""
        return DeviceFunctions(self.spec, self.place.limits).shared_bytes(warps, ddparams)

    # ---- Description

    @property
    def device(self):
        """Its name: "cpu" or "cuda:N"."""
        return self.place.name

    @property
    def config(self):
        """The canonical arguments: `Field(**field.config)` is the same field."""
        narrow_input = {} if self.input_dtype == "float32" else {"input_dtype": self.input_dtype}
        return self.parsed.to_dict() | {
            "precision": self.precision,
            "output_dtype": self.output_dtype,
            "param_dtype": self.param_dtype,
            **narrow_input,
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
        self._runner.forget()

    def __enter__(self):
        self._check_open()
        return self

    def __exit__(self, *exception):
        self.close()

    cpdef int _check_open(self) except -1:
        if not self.is_open:
            raise ValueError("the field is closed")
        return 0


cpdef int64_t field_count(n_fields, uint64_t least=0) except -1:
    return integer_in("n_fields", n_fields, least, 1ULL << FIELD_BITS)


cdef int64_t row_count(n, int64_t n_fields) except -1:
    return integer_in("n", n, 0, (1ULL << ROW_BITS) // <uint64_t>max(n_fields, 1))


cpdef int level_count(active_levels) except -1:
    """The value of `Binding.ACTIVE_LEVELS`. None, like any count past a grid's own, is all."""
    if active_levels is None or (type(active_levels) is int and active_levels > INT32_MAX):
        return INT32_MAX
    return min(integer_in("active_levels", active_levels, 0, UINT64_MAX), <uint64_t>INT32_MAX)
