"""The CPU back end: hands a `FieldSpec` to the C++ loops in cpu/."""

from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libcpp.vector cimport vector

from ngpnet._runtime.driver cimport BIND_COUNT, BIND_N

from threading import get_ident, main_thread

import numpy as np

from ngpnet.layout import parts
from ngpnet.optimizers.state import capacity

# The C++ enumerators, in their order.
ACTIVATIONS = (
    "None", "ReLU", "LeakyReLU", "SiLU", "Exponential", "Sine", "Sigmoid", "Tanh", "Squareplus",
    "Softplus",
)
DTYPES = ("float16", "bfloat16", "float32")
FORMULA_KINDS = ("Identity", "Frequency", "TriangleWave", "OneBlob", "SphericalHarmonics")
HASHES = ("CoherentPrime", "Prime", "ReversedPrime", "BaseConvert", "Rng", "Spatial", "Periodic")
INTERPOLATIONS = ("Nearest", "Linear", "Smoothstep", "Extrapolating")
LOSSES = (
    "L2", "RelativeL2", "RelativeL2Luminance", "L1", "RelativeL1", "MAPE", "SMAPE", "CrossEntropy",
    "Variance",
)


cdef extern from "cpu/passes.h" namespace "ngpnet" nogil:
    ctypedef int Activation
    ctypedef int FormulaKind
    ctypedef int Hash
    ctypedef int Interpolation
    ctypedef int Loss

    cdef cppclass Level:
        float scale
        uint32_t size, inverse, offset
        bint hashed
        uint32_t strides[7]

    cdef cppclass Formula:
        FormulaKind kind
        int first_input, n_inputs, column, width, count
        float scale, offset


cdef extern from "cpu/passes.h" namespace "ngpnet::cpu" nogil:
    ctypedef int Dtype

    cdef cppclass Grid:
        int first_input, n_inputs, column, n_features
        vector[Level] levels
        Interpolation interpolation
        Hash hash
        bint stochastic, clamp

    cdef cppclass Fill:
        int column, width
        float value

    cdef cppclass Reduction:
        bint product
        int column, width
        vector[int] operands

    cdef cppclass Layer:
        int n_in, n_out
        int64_t weight_offset, bias_offset
        Activation activation
        float activation_parameter

    cdef cppclass Description:
        Description() except +
        int n_input_dims, n_output_dims, n_columns
        vector[Grid] grids
        vector[Formula] formulas
        vector[Fill] fills
        vector[Reduction] reductions
        vector[Layer] layers
        int64_t n_network_params
        Dtype output_dtype, param_dtype

    bint forward(const Description&, const uint64_t* bindings)
    bint backward(const Description&, const uint64_t* bindings)
    bint double_backward(const Description&, const uint64_t* bindings)
    bint jacobian(const Description&, const uint64_t* bindings)
    bint gradient(const Description&, const uint64_t* bindings, Loss, Poll)
    bint objective_gradient(const Description&, const uint64_t* bindings, Loss, Poll)


cdef int position(tuple names, str name) except -1:
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")
    return names.index(name)


cdef Level describe_level(source) except *:
    cdef Level level
    level.scale, level.size, level.offset = source.scale, source.size, source.offset
    level.inverse = (2**32 - 1) // source.size
    level.hashed = source.hashed
    level.strides = [*source.strides] + [0] * (7 - len(source.strides))
    return level


cdef Grid describe_grid(source) except *:
    cdef Grid grid
    grid.first_input, grid.n_inputs = source.first_input, source.n_inputs
    grid.column, grid.n_features = source.column, source.n_features
    grid.interpolation = <Interpolation>position(INTERPOLATIONS, source.interpolation)
    grid.hash = <Hash>position(HASHES, source.hash)
    grid.stochastic, grid.clamp = source.stochastic, source.clamp
    for level in source.levels:
        grid.levels.push_back(describe_level(level))
    return grid


cdef Formula describe_formula(source) except *:
    cdef Formula formula
    formula.kind = <FormulaKind>position(FORMULA_KINDS, source.kind)
    formula.first_input, formula.n_inputs = source.first_input, source.n_inputs
    formula.column, formula.width, formula.count = source.column, source.width, source.count
    formula.scale, formula.offset = source.scale, source.offset
    return formula


cdef Fill describe_fill(source) except *:
    cdef Fill fill
    fill.column, fill.width, fill.value = source.column, source.width, source.value
    return fill


cdef Reduction describe_reduction(source) except *:
    cdef Reduction reduction
    reduction.product, reduction.operands = source.product, source.operands
    reduction.column, reduction.width = source.column, source.width
    return reduction


cdef Layer describe_layer(source) except *:
    cdef Layer layer
    layer.n_in, layer.n_out, layer.weight_offset = source.n_in, source.n_out, source.weight_offset
    layer.bias_offset = -1 if source.bias_offset is None else source.bias_offset
    layer.activation = <Activation>position(ACTIVATIONS, source.activation)
    layer.activation_parameter = source.activation_parameter
    return layer


cdef int describe(Description* field, spec) except -1:
    layout = spec.layout
    field.n_input_dims, field.n_output_dims = layout.n_input_dims, layout.n_output_dims
    field.n_columns, field.n_network_params = layout.encoding.n_columns, layout.n_network_params
    field.output_dtype = <Dtype>position(DTYPES, spec.output_dtype)
    field.param_dtype = <Dtype>position(DTYPES, spec.param_dtype)
    for step in layout.encoding.steps:
        if isinstance(step, parts.Grid):
            field.grids.push_back(describe_grid(step))
        elif isinstance(step, parts.Formula):
            field.formulas.push_back(describe_formula(step))
        elif isinstance(step, parts.Fill):
            field.fills.push_back(describe_fill(step))
        else:
            field.reductions.push_back(describe_reduction(step))
    for layer in layout.layers:
        field.layers.push_back(describe_layer(layer))
    if layout.layers:
        field.layers.back().n_out = layout.n_output_dims
    return 0


cdef inline int status(bint finished) noexcept nogil:
    return CPU_OK if finished else CPU_UNFINISHED


cdef class CpuField:
    """A field's passes on host memory, computed in float32."""

    def __cinit__(self, spec):
        self.description = new Description()
        describe(<Description*>self.description, spec)

    def __dealloc__(self):
        cdef Description* description = <Description*>self.description
        del description

    cdef int forward(self, const uint64_t* bindings) noexcept nogil:
        return status(forward((<Description*>self.description)[0], bindings))

    cdef int backward(self, const uint64_t* bindings) noexcept nogil:
        return status(backward((<Description*>self.description)[0], bindings))

    cdef int double_backward(self, const uint64_t* bindings) noexcept nogil:
        return status(double_backward((<Description*>self.description)[0], bindings))

    cdef int gradient(self, const uint64_t* bindings, int loss, Poll poll) noexcept nogil:
        return status(gradient((<Description*>self.description)[0], bindings, <Loss>loss, poll))

    cdef int objective_gradient(self, const uint64_t* bindings, int loss, Poll poll) noexcept nogil:
        cdef Description* description = <Description*>self.description
        return status(objective_gradient(description[0], bindings, <Loss>loss, poll))

    def jacobian(self, dict bindings):
        """Writes Y, and `[n, outputs, inputs]` to DX. `bindings` is as for `Program.run`."""
        cdef vector[uint64_t] values = [bindings.get(binding, 0) for binding in range(BIND_COUNT)]
        with nogil:
            finished = jacobian((<Description*>self.description)[0], values.data())
        if not finished:
            raise MemoryError("no memory for the scratch of a Jacobian")


# The enumerators of `StageKind` in cpu/optimizer_stages.h.
KINDS = (
    "Adam", "SGD", "Novograd", "Shampoo", "Frozen",
    "Average", "Batched", "Composite", "Ema", "ExponentialDecay", "Lookahead",
)


cdef extern from "cpu/training.h" namespace "ngpnet::cpu" nogil:
    cdef cppclass ParameterCounts:
        int64_t n_params, n_network_params, capacity

    void draw_rows(const uint64_t* bindings, const float* dataset, int64_t width, float* batch)
    void next_batch(const uint64_t* bindings)
    void update(const uint64_t* bindings, ParameterCounts sizes, const void* stages)


cdef extern from "Python.h":
    int run_signal_handlers "PyErr_CheckSignals" ()  # leaves what they raise pending
    int raise_pending "!!PyErr_Occurred" () except 1


cdef int poll_signals() noexcept nogil:
    with gil:
        return run_signal_handlers()


cdef class CpuTrainer:
    def __init__(self, field, str loss, optimizer):
        layout = field.spec.layout
        self.field, self.loss = field.cpu, LOSSES.index(loss)
        self.n_params, self.n_network_params = layout.n_params, layout.n_network_params
        self.capacity = capacity(layout.n_params)
        self.stages = np.array([describe_stage(node) for node in optimizer.walk()],
                               np.int32).tobytes()

    cdef int gradient(self, uint64_t* bindings, bint all_terms, dict drawn_widths) except -1:
        """First replaces each array in `drawn_widths`, which is by binding, with its drawn rows."""
        cdef int binding
        cdef int64_t width
        cdef uintptr_t batch
        batches = []
        for binding, width in drawn_widths.items():
            batches.append(np.empty((bindings[BIND_N], width), np.float32))
            batch = batches[-1].ctypes.data
            with nogil:
                draw_rows(bindings, <const float*>bindings[binding], width, <float*>batch)
            bindings[binding] = batch
        # Only the main thread gets signals. At exit, taking the GIL would kill any other.
        cdef Poll poll = NULL
        if get_ident() == main_thread().ident:
            poll = poll_signals
        with nogil:
            if all_terms:
                failed = self.field.objective_gradient(bindings, self.loss, poll)
            else:
                failed = self.field.gradient(bindings, self.loss, poll)
        if failed:
            raise_pending()
            raise MemoryError("no memory for the scratch of a training step")
        next_batch(bindings)
        return 0

    cdef void apply(self, const uint64_t* bindings) noexcept:
        cdef ParameterCounts sizes
        sizes.n_params, sizes.n_network_params = self.n_params, self.n_network_params
        sizes.capacity = self.capacity
        cdef const char* stages = self.stages
        with nogil:
            update(bindings, sizes, stages)


cdef tuple describe_stage(node):
    """The members of `Stage` in cpu/optimizer_stages.h."""
    stage = node.stage
    return (
        KINDS.index(stage.kind), node.settings_offset, node.arrays_offset,
        stage.averages, stage.types == ("u16",), len(node.nested), len(list(node.walk())),
    )


cdef extern from "cpu/feconv.h" namespace "ngpnet" nogil:
    cdef cppclass NodeGrid:
        uint32_t sizes[3]


cdef extern from "cpu/feconv.h" namespace "ngpnet::cpu" nogil:
    cdef cppclass Stencil[T]:
        NodeGrid grid
        int64_t n_items
        const T* input
        const int* types
        const int* coordinates
        const T* filters
        T* output
        void forward()
        void adjoint()


ctypedef fused Real:
    float
    double


def apply_stencil(str dtype, bint adjoint, shape, int64_t n_items, tuple addresses):
    """`addresses` are those of the input, the three tables and the output, all checked."""
    if dtype == "float32":
        run[float](NULL, adjoint, shape, n_items, addresses)
    else:
        run[double](NULL, adjoint, shape, n_items, addresses)


cdef int run(Real* kind, bint adjoint, shape, int64_t n_items, tuple addresses) except -1:
    cdef Stencil[Real] stencil
    cdef uintptr_t source, types, coordinates, filters, result
    source, types, coordinates, filters, result = addresses
    stencil.grid.sizes, stencil.n_items = shape, n_items
    stencil.input, stencil.filters, stencil.output = <Real*>source, <Real*>filters, <Real*>result
    stencil.types, stencil.coordinates = <int*>types, <int*>coordinates
    with nogil:
        if adjoint:
            stencil.adjoint()
        else:
            stencil.forward()
    return 0
