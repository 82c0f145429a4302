"""A field's passes on a framework's tensors: checks them, makes the results and takes scratch.

It is compiled for the host's sake, and knows the framework only through Python objects.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from ngpnet._runtime.allocator cimport Allocator, as_tuple
from ngpnet._runtime.call cimport Call, begin_call, require
from ngpnet._runtime.device cimport stream_handle
from ngpnet._runtime.driver cimport Handle
from ngpnet._runtime.inspector cimport Inspector, Plain, Shape, are_equal, type_code_named
from ngpnet._runtime.program cimport TILE_ROWS, Program, aligned
from ngpnet._runtime.runner cimport (
    BACKWARD, DOUBLE_BACKWARD, FORWARD, TRIPLE_BACKWARD, FieldRunner, variant_of
)
from ngpnet._runtime.bindings cimport *

from ngpnet.plan.program import Binding


@cython.final
@cython.freelist(4)
@cython.internal
cdef class Arguments:
    """Of one pass."""

    cdef uint64_t bindings[BIND_COUNT]
    cdef bint has_fields_axis
    cdef bint has_slopes  # at the end of `saved`
    cdef Call call  # checks the alignment and overlap of tensors that were not plain
    cdef list copies  # of those; they must last until the work is enqueued


cdef class TensorRunner:
    """Each pass takes tensors, where None is an absent one, and then which results are wanted.

    If `x` has three axes, the first is of fields, and every other tensor has that axis too.
    A pass adds to `dparams` if it is given one. `framework` is as in ngpnet/torch/tensors.py.
    """

    cdef FieldRunner runner
    cdef Inspector inspector
    cdef Allocator allocator
    cdef readonly tuple params_shape
    cdef readonly object device, n_input_dims, n_output_dims, output_dtype, stream
    cdef object dense, draw_seed
    cdef dict names, dtypes  # by binding
    cdef int type_codes[BIND_COUNT]
    cdef bint has_gaps
    cdef int64_t level_count

    def __init__(
        self, FieldRunner runner, spec, framework, int64_t level_count, str params_name,
        tuple params_shape, bint has_gaps,
    ):
        """`spec` is the runner's `FieldSpec`, and `params_shape` that of one field.

        `has_gaps` says that no pass writes all of `dparams`.
        """
        self.runner, self.level_count, self.params_shape = runner, level_count, params_shape
        self.has_gaps = has_gaps
        self.n_input_dims, self.n_output_dims = spec.layout.n_input_dims, spec.layout.n_output_dims
        types = {binding: buffer.dtype for binding, buffer in runner.declared.items()}
        types[Binding.SAVED] = "uint8"
        self.names, self.dtypes = {}, {}
        for binding, dtype in types.items():
            self.type_codes[<int>binding] = type_code_named(dtype)
            self.dtypes[int(binding)] = framework.dtype(dtype)
            self.names[int(binding)] = binding.name.lower().replace("params", params_name)
        self.output_dtype = self.dtypes[BIND_Y]

        self.device, self.stream, self.dense = framework.device, framework.stream, framework.dense
        self.inspector, self.allocator = framework.inspector, framework.allocator
        if any([grid.stochastic for grid in spec.layout.encoding.grids]):
            self.draw_seed = framework.draw_seed

    def saved_bytes(self, n, bint has_slopes=False):
        """`n` may be a tracer's symbol."""
        fixed, per_row = self.saved_line(has_slopes)
        return fixed + n * per_row

    cdef (int64_t, int64_t) saved_line(self, bint has_slopes) noexcept:
        """`saved` grows by whole tiles of rows. A tracer would record that rounding, so this is a
        straight line above the steps: it meets each where its tile begins.
        """
        cdef size_t slopes = self.runner.extents[BIND_SLOPES].per_tile if has_slopes else 0
        per_row = (self.runner.saved_per_tile + slopes + TILE_ROWS - 1) // <size_t>TILE_ROWS
        return self.runner.saved_bytes(1, 1) + slopes, per_row

    def forward(self, x, params, tuple wanted):
        """`y` and `saved`. A third flag adds the grids' slopes to that, for `dx`."""
        given = self.begin(x, params)
        given.has_slopes = wanted[1] and len(wanted) > 2 and wanted[2]
        y = self.new_result(given, BIND_Y)
        saved = self.new_result(given, BIND_SAVED) if wanted[1] else None
        self.run(given, FORWARD)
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
        given = self.begin(x, params)
        self.bind(given, BIND_DY, dy)
        self.bind(given, BIND_DY_TANGENT, dy_tangent)
        self.bind(given, BIND_DDX, ddx)
        self.bind(given, BIND_DDPARAMS, ddparams)
        self.bind(given, BIND_U, u)
        self.bind(given, BIND_V, v)
        if saved is not None:
            given.has_slopes = saved.numel() > self.shape_of(given, BIND_SAVED).sizes[0]
            self.bind(given, BIND_SAVED, saved)
        given.bindings[BIND_ACCUMULATE] = dparams is not None
        if dparams is None and wanted[1]:
            dparams = self.new_result(given, BIND_DPARAMS)
            if self.has_gaps:
                dparams.zero_()
        else:
            dparams = self.bind(given, BIND_DPARAMS, dparams)
        dx = self.new_result(given, BIND_DX) if wanted[0] else None
        ddy = self.new_result(given, BIND_DDY) if kind != BACKWARD and wanted[2] else None
        if self.draw_seed is not None and kind == BACKWARD and given.bindings[BIND_DPARAMS]:
            seed = self.draw_seed(self.device)
            given.bindings[BIND_STATE] = seed.data_ptr()  # where a trainer's seed would be
        self.run(given, kind)
        return dx, dparams, ddy

    # ---- Shapes

    cdef Shape shape_of(self, Arguments given, int binding) except *:
        cdef int64_t n = given.bindings[BIND_N], n_fields = given.bindings[BIND_N_FIELDS]
        cdef int64_t fixed, per_row
        cdef Shape shape
        shape.ndim = 0
        if binding == BIND_SAVED:
            fixed, per_row = self.saved_line(given.has_slopes)
            append(&shape, n_fields * (fixed + n * per_row))
            return shape
        if given.has_fields_axis:
            append(&shape, n_fields)
        if self.runner.buffers[binding].per_row:
            append(&shape, n)
            append(&shape, self.runner.buffers[binding].width)
        else:
            for size in self.params_shape:
                append(&shape, size)
        return shape

    cdef object new_result(self, Arguments given, int binding):
        cdef Shape shape = self.shape_of(given, binding)
        result = self.allocator.new_tensor(&shape, self.dtypes[binding])
        given.bindings[binding] = result.data_ptr()  # null if it is empty
        return result

    # ---- Pointers

    cdef Arguments begin(self, x, params):
        """Binds `x`, which tells the sizes, and `params`."""
        cdef Arguments given = Arguments.__new__(Arguments)
        cdef Plain plain
        cdef bint is_bound = False
        given.bindings[BIND_ACTIVE_LEVELS] = self.level_count
        if self.inspector.is_plain(x, &plain) and plain.shape.ndim == 2:
            given.bindings[BIND_N_FIELDS], given.bindings[BIND_N] = 1, plain.shape.sizes[0]
            is_bound = self.bind_plain(given, BIND_X, &plain)
        else:
            shape = x.shape
            given.has_fields_axis = len(shape) == 3
            given.bindings[BIND_N_FIELDS] = shape[0] if given.has_fields_axis else 1
            given.bindings[BIND_N] = shape[<int>given.has_fields_axis]
        if not is_bound:
            self.bind(given, BIND_X, x)
        self.bind(given, BIND_PARAMS, params)
        return given

    cdef bint bind_plain(self, Arguments given, int binding, const Plain* plain) except -1:
        """Binds it if it has the right shape, type and device."""
        cdef Shape shape = self.shape_of(given, binding)
        if plain.gpu != self.allocator.gpu or plain.type_code != self.type_codes[binding]:
            return False
        if not are_equal(&plain.shape, &shape):
            return False
        given.bindings[binding] = plain.address
        return True

    cdef object bind(self, Arguments given, int binding, tensor):
        """Returns `tensor` in the form that its pointer promises. Python converts or refuses it."""
        if tensor is None:
            return None
        cdef Plain plain
        if self.inspector.is_plain(tensor, &plain) and self.bind_plain(given, binding, &plain):
            return tensor
        cdef Shape shape = self.shape_of(given, binding)
        name, dtype = self.names[binding], self.dtypes[binding]
        tensor = self.dense(name, tensor, as_tuple(shape.sizes, shape.ndim), dtype, self.device)
        given.copies = [*(given.copies or ()), tensor]
        if binding == BIND_SAVED:
            given.bindings[binding] = tensor.data_ptr()
        else:
            given.call = given.call or begin_call(self.runner.device, None)
            self.runner.read(given.call, given.bindings, binding, tensor.data_ptr())
        return tensor

    cdef int run(self, Arguments given, int kind) except -1:
        cdef uint64_t* bindings = given.bindings
        if not self.runner.has_results(bindings):
            return 0
        cdef int missing = self.runner.missing_binding(kind, bindings)
        if missing:
            require(Binding(missing).name.lower(), 0, True)
        bindings[BIND_SAVED] = aligned(bindings[BIND_SAVED]) if self.runner.saved_per_tile else 0
        cdef bint uses_slopes = kind == FORWARD or (kind == BACKWARD and bindings[BIND_DX])
        if given.has_slopes and uses_slopes and self.runner.extents[BIND_SLOPES].per_tile:
            before = self.runner.buffer_bytes(BIND_SAVED, bindings)
            bindings[BIND_SLOPES] = bindings[BIND_SAVED] + before
        return self.enqueue(kind, bindings, self.stream())

    cdef int enqueue(self, int kind, uint64_t* bindings, stream) except -1:
        cdef Handle handle = stream_handle(self.runner.device, stream)
        if not self.runner.has_work(kind, bindings):
            return self.runner.write_zeros(bindings, handle)
        cdef Program program = self.runner.program(variant_of(kind, bindings))
        cdef size_t size = program.scratch_bytes(bindings[BIND_N], bindings[BIND_N_FIELDS])
        if size == 0 or self.allocator.gpu < 0:
            return program.launch(bindings, 0, handle)
        workspace = self.allocator.take_scratch(size, stream)
        try:
            return program.launch(bindings, workspace, handle)
        finally:
            self.allocator.give_back(workspace, size, stream)


cdef inline void append(Shape* shape, int64_t size) noexcept:
    shape.sizes[shape.ndim] = size
    shape.ndim += 1
