"""A field's passes on a framework's tensors: checks them, makes the results and takes scratch.

It is compiled for the host's sake, and knows the framework only through Python objects.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ngpnet._runtime.call cimport Call, begin_call, require
from ngpnet._runtime.program cimport TILE_ROWS, aligned
from ngpnet._runtime.runner cimport BACKWARD, DOUBLE_BACKWARD, FORWARD, TRIPLE_BACKWARD, FieldRunner
from ngpnet._runtime.bindings cimport *

from ngpnet.plan.program import Binding


cdef class TensorRunner:
    """Each pass takes tensors, where None is an absent one, and then which results are wanted.

    If `x` has three axes, the first is of fields, and every other tensor has that axis too.
    A pass adds to `dparams` if it is given one. `framework` is as in ngpnet/torch/tensors.py.
    """

    cdef FieldRunner runner
    cdef readonly tuple params_shape
    cdef readonly object device, n_input_dims, n_output_dims, input_dtype, output_dtype, stream
    cdef object float32, uint8, empty, empty_like, new_dparams, is_zero_tensor, dense
    cdef object scratch, draw_seed
    cdef str params_name, ddparams_name
    cdef int64_t level_count, saved_fixed, saved_per_row

    def __init__(
        self, FieldRunner runner, spec, framework, int64_t level_count, str params_name,
        tuple params_shape,
    ):
        """`spec` is the runner's `FieldSpec`, and `params_shape` that of one field."""
        self.runner, self.level_count = runner, level_count
        self.params_name, self.ddparams_name = params_name, f"dd{params_name}"
        self.params_shape = params_shape
        self.n_input_dims, self.n_output_dims = spec.layout.n_input_dims, spec.layout.n_output_dims
        names = spec.input_dtype, spec.output_dtype, "float32", "uint8"
        self.input_dtype, self.output_dtype, self.float32, self.uint8 = map(framework.dtype, names)
        self.device, self.stream = framework.device, framework.stream
        self.empty, self.empty_like = framework.empty, framework.empty_like
        self.new_dparams, self.dense = framework.new_dparams, framework.dense
        self.is_zero_tensor, self.scratch = framework.is_zero_tensor, framework.scratch
        if any([grid.stochastic for grid in spec.layout.encoding.grids]):
            self.draw_seed = framework.draw_seed
        self.saved_fixed = runner.saved_bytes(1, 1)
        self.saved_per_row = (runner.saved_per_tile + TILE_ROWS - 1) // <size_t>TILE_ROWS

    cpdef saved_bytes(self, n):
        """`saved` grows by whole tiles of rows. A tracer would record that rounding, so this is a
        straight line above the steps: it meets each where its tile begins.
        """
        return self.saved_fixed + n * self.saved_per_row

    def forward(self, x, params, tuple wanted):
        """`y` and `saved`."""
        cdef uint64_t bindings[BIND_COUNT]
        rows, x, params = self.dense_inputs(x, params)
        y, saved = self.new_output(rows), None
        if wanted[1]:
            saved = self.empty(self.saved_size(rows), dtype=self.uint8, device=self.device)
        call = self.begin(bindings, rows, x, params, saved)
        self.bind(call, bindings, BIND_Y, y)
        self.run(call, bindings, FORWARD)
        return y, saved

    def backward(self, x, params, dy, saved, tuple wanted, dparams=None):
        """`dx` and `dparams`."""
        return self.reverse(BACKWARD, x, params, dy, None, None, None, saved, wanted, dparams)[:2]

    def double_backward(
        self, x, params, dy, ddx, ddparams, saved, tuple wanted, dparams=None, dy_tangent=None
    ):
        """`dx`, `dparams` and `ddy`. The first two include `backward` of `dy_tangent`."""
        return self.reverse(
            DOUBLE_BACKWARD, x, params, dy, dy_tangent, ddx, ddparams, saved, wanted, dparams
        )

    def triple_backward(self, x, params, dy, u, v, tuple wanted):
        """`dx`, `dparams` and `ddy`."""
        return self.reverse(
            TRIPLE_BACKWARD, x, params, dy, None, None, None, None, wanted, None, u, v
        )

    cdef tuple reverse(
        self, int kind, x, params, dy, dy_tangent, ddx, ddparams, saved, tuple wanted, dparams,
        u=None, v=None,
    ):
        cdef uint64_t bindings[BIND_COUNT]
        cdef bint accumulates = dparams is not None
        cdef tuple rows
        rows, x, params = self.dense_inputs(x, params)
        cdef tuple params_shape = rows[:-1] + self.params_shape
        if dy is not None:
            dy = self.checked("dy", dy, rows + (self.n_output_dims,), self.output_dtype)
        if dy_tangent is not None:
            dy_tangent = self.checked("dy", dy_tangent, tuple(dy.shape), self.output_dtype)
        if ddx is not None:
            ddx = self.checked("ddx", ddx, rows + (self.n_input_dims,), self.input_dtype)
        if kind == TRIPLE_BACKWARD:
            u = self.checked("u", u, tuple(x.shape), self.input_dtype)
            v = self.checked("v", v, tuple(x.shape), self.input_dtype)
        if ddparams is not None:
            ddparams = self.checked(self.ddparams_name, ddparams, params_shape, self.float32)
        if saved is not None:
            saved = self.checked("saved", saved, (self.saved_size(rows),), self.uint8)
        dx = self.empty_like(x) if wanted[0] else None
        if accumulates:
            dparams = self.checked("dparams", dparams, params_shape, self.float32)
        elif wanted[1]:
            dparams = self.new_dparams(params)
        ddy = self.new_output(rows) if kind != BACKWARD and wanted[2] else None

        call = self.begin(bindings, rows, x, params, saved)
        self.bind(call, bindings, BIND_DY, dy)
        self.bind(call, bindings, BIND_DY_TANGENT, dy_tangent)
        self.bind(call, bindings, BIND_DDX, ddx)
        self.bind(call, bindings, BIND_DDPARAMS, ddparams)
        self.bind(call, bindings, BIND_U, u)
        self.bind(call, bindings, BIND_V, v)
        self.bind(call, bindings, BIND_DX, dx)
        self.bind(call, bindings, BIND_DPARAMS, dparams)
        self.bind(call, bindings, BIND_DDY, ddy)
        bindings[BIND_ACCUMULATE] = accumulates
        if self.draw_seed is not None and kind == BACKWARD and bindings[BIND_DPARAMS]:
            seed = self.draw_seed(self.device)
            bindings[BIND_STATE] = seed.data_ptr()  # where a trainer's seed would be
        self.run(call, bindings, kind)
        return dx, dparams, ddy

    # ---- Tensors

    cdef object saved_size(self, tuple rows):
        return count_fields(rows) * self.saved_bytes(rows[-1])

    cdef object new_output(self, tuple rows):
        shape = rows + (self.n_output_dims,)
        return self.empty(*shape, dtype=self.output_dtype, device=self.device)

    cdef tuple dense_inputs(self, x, params):
        """`(n,)` or `(n_fields, n)`, and both tensors made dense."""
        shape = x.shape
        cdef tuple fields = (shape[0],) if len(shape) == 3 else ()
        cdef tuple rows = fields + (shape[len(fields)],)
        return (
            rows,
            self.checked("x", x, rows + (self.n_input_dims,), self.input_dtype),
            self.checked(self.params_name, params, fields + self.params_shape, self.float32),
        )

    cdef object checked(self, str name, tensor, tuple shape, dtype):
        """`tensor` in the form that its pointer promises. Only an unusual one goes to Python."""
        if (
            tensor.dtype is dtype and tensor.shape == shape and tensor.device == self.device
            and not self.is_zero_tensor(tensor) and tensor.is_contiguous() and not tensor.is_neg()
        ):
            return tensor
        return self.dense(name, tensor, shape, dtype, self.device)

    # ---- Pointers

    cdef Call begin(self, uint64_t* bindings, tuple rows, x, params, saved):
        cdef Call call = begin_call(self.runner.device, self.stream())
        memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
        bindings[BIND_N], bindings[BIND_ACTIVE_LEVELS] = rows[-1], self.level_count
        bindings[BIND_N_FIELDS] = count_fields(rows)
        self.bind(call, bindings, BIND_X, x)
        self.bind(call, bindings, BIND_PARAMS, params)
        if saved is not None and self.saved_fixed:
            bindings[BIND_SAVED] = aligned(saved.data_ptr())
        return call

    cdef int bind(self, Call call, uint64_t* bindings, int binding, tensor) except -1:
        return 0 if tensor is None else self.runner.read(call, bindings, binding, tensor.data_ptr())

    cdef int run(self, Call call, uint64_t* bindings, int kind) except -1:
        if not self.runner.has_results(bindings):
            return 0
        cdef int missing = self.runner.missing_binding(kind, bindings)
        if missing:
            require(Binding(missing).name.lower(), 0, True)
        cdef size_t size = self.runner.scratch_bytes(kind, bindings)
        if size == 0 or self.scratch is None:
            return self.runner.run_pass(call, kind, bindings, None)
        workspace = self.scratch.take(size, call.stream_owner)
        try:
            return self.runner.run_pass(call, kind, bindings, workspace)
        finally:
            self.scratch.give_back(workspace, call.stream_owner)


cdef inline object count_fields(tuple rows):
    return rows[0] if len(rows) == 2 else 1
