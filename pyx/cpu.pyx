"""The CPU's programs: each hands a description and a call's bindings to the C++ loops in cpu/."""

from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.vector cimport vector

from ngpnet._runtime.device cimport get_device
from ngpnet._runtime.driver cimport STATUS_OUT_OF_MEMORY, STATUS_SUCCESS, Address, Handle, Status
from ngpnet._runtime.program cimport Program
from ngpnet._runtime.bindings cimport BIND_N

from dataclasses import replace
from operator import attrgetter
from threading import get_ident, main_thread

import numpy as np

from ngpnet.jit.declarations import enumerators
from ngpnet.layout import parts
from ngpnet.optimizers.state import capacity
from ngpnet.plan.request import Terms

ctypedef int (*Poll)() noexcept nogil  # see cpu/interruption.h; may be null


cdef extern from "cpu/passes.h" namespace "ngpnet" nogil:
    enum class Activation: pass
    enum class Contraction: pass
    enum class FormulaKind: pass
    enum class Hash: pass
    enum class Interpolation: pass
    enum class Loss: pass

    struct Formula:
        FormulaKind kind
        int first_input, n_inputs, column, width, count
        float scale, offset


cdef extern from "cpu/passes.h" namespace "ngpnet::cpu" nogil:
    enum class Dtype:
        Float16, BFloat16, Float32

    struct InputMap:
        vector[int] sources
        vector[float] origins, scales
        Contraction contraction
        int first_result

    ctypedef struct Level:
        float scales[7]
        uint32_t size, inverse, offset
        bint hashed
        uint32_t strides[7]

    struct Grid:
        int first_input, n_inputs, column, n_features
        vector[Level] levels
        Interpolation interpolation
        Hash hash
        bint stochastic, clamp, align_corners

    struct Fill:
        int column, width
        float value

    struct Reduction:
        bint product
        int column, width
        vector[int] operands

    struct Source:
        int layer, column, width

    struct Output:
        Source source
        int first_output
        Activation activation
        float activation_parameter

    struct Layer:
        vector[Source] sources
        int n_in, n_out
        int64_t weight_offset, bias_offset
        Activation activation
        float activation_parameter

    cdef cppclass Description:
        int n_input_dims, n_output_dims, n_columns
        vector[InputMap] maps
        vector[Grid] grids
        vector[Formula] formulas
        vector[Fill] fills
        vector[Reduction] reductions
        vector[Layer] layers
        vector[Output] outputs
        int64_t n_network_params
        Dtype input_dtype, output_dtype, param_dtype

    bool forward(const Description&, const uint64_t* bindings)
    bool backward(const Description&, const uint64_t* bindings)
    bool double_backward(const Description&, const uint64_t* bindings)
    bool jacobian(const Description&, const uint64_t* bindings)
    bool gradient(const Description&, const uint64_t* bindings, Loss, Poll)
    bool objective_gradient(const Description&, const uint64_t* bindings, Loss, Poll)


cdef extern from "cpu/third_order.h" namespace "ngpnet::cpu" nogil:
    bool triple_backward(const Description&, const uint64_t* bindings)
    bool hessian(const Description&, const uint64_t* bindings)
    bool laplacian_gradient(const Description&, const uint64_t* bindings, Loss, Poll)


cdef extern from "cpu/training.h" namespace "ngpnet::cpu" nogil:
    cpdef enum class StageKind:
        Adam, SGD, Novograd, Shampoo, Frozen
        Average, Batched, Composite, Ema, ExponentialDecay, Lookahead

    cdef cppclass OptimizerStage:
        StageKind kind
        int settings_offset, arrays_offset, n_nested, tree_size
        bint averages, has_short_counts

    cdef cppclass ParameterCounts:
        int64_t n_params, n_network_params, capacity

    void draw_rows(const uint64_t* bindings, const float* dataset, int64_t width, float* batch)
    void next_batch(const uint64_t* bindings)
    void update(const uint64_t* bindings, ParameterCounts sizes, const OptimizerStage* stages)


cdef extern from "cpu/optimizer_lazy.h" namespace "ngpnet" nogil:
    struct LazyAdamTensor:
        pass

    struct LossScaling:
        const float* scale
        const float* found_inf

    void lazy_update "ngpnet::cpu::lazy_update" (const LazyAdamTensor*, int n_tensors, LossScaling)


cdef extern from "cpu/feconv.h" namespace "ngpnet" nogil:
    cdef cppclass NodeGrid:
        uint32_t sizes[3]

    void apply_stencil "ngpnet::cpu::apply_stencil" [T](
        NodeGrid, bint adjoint, int64_t n_rows, const uint64_t* addresses
    )


cdef extern from "Python.h":
    int run_signal_handlers "PyErr_CheckSignals" ()  # leaves what they raise pending
    int raise_pending "!!PyErr_Occurred" () except 1


# ---- A field's description

cdef dict DTYPES = {"float16": Dtype.Float16, "bfloat16": Dtype.BFloat16, "float32": Dtype.Float32}


cdef dict members(part, dict enums):
    """Those of a dataclass, from which Cython fills a struct by name. `enums` has their types."""
    numbers = {key: enumerators(enum).index(getattr(part, key)) for key, enum in enums.items()}
    return vars(part) | numbers


cdef dict level_members(level):
    return vars(level) | {
        "inverse": (2**32 - 1) // level.size,
        "scales": level.scales + (0,) * (7 - len(level.scales)),
        "strides": level.strides + (0,) * (7 - len(level.strides)),
    }


cdef int describe(Description* field, spec) except -1:
    layout = spec.layout
    field.n_input_dims, field.n_output_dims = layout.n_input_dims, layout.n_output_dims
    field.n_columns, field.n_network_params = layout.encoding.n_columns, layout.n_network_params
    field.input_dtype = DTYPES[spec.input_dtype]
    field.output_dtype, field.param_dtype = DTYPES[spec.output_dtype], DTYPES[spec.param_dtype]
    first_results, n_inputs = {None: 0}, layout.n_input_dims
    for each in layout.encoding.maps:
        sources = [first_results[each.parent] + source for source in each.sources]
        places = {"sources": sources, "first_result": n_inputs}
        field.maps.push_back(members(each, {"contraction": "Contraction"}) | places)
        first_results[each], n_inputs = n_inputs, n_inputs + len(sources)
    for step in layout.encoding.steps:
        if isinstance(step, parts.Grid | parts.Formula):
            step = replace(step, first_input=first_results[step.map] + step.first_input)
        if isinstance(step, parts.Grid):
            grid = members(step, {"interpolation": "Interpolation", "hash": "Hash"})
            field.grids.push_back(grid | {"levels": map(level_members, step.levels)})
        elif isinstance(step, parts.Formula):
            field.formulas.push_back(members(step, {"kind": "FormulaKind"}))
        elif isinstance(step, parts.Fill):
            field.fills.push_back(vars(step))
        else:
            field.reductions.push_back(vars(step))
    read = [source for layer in layout.layers for source in layer.sources]
    read += [output.source for output in layout.outputs]
    ends = {source.layer: source.end for source in sorted(read, key=attrgetter("end"))}
    for index, layer in enumerate(layout.layers):
        bias = {"bias_offset": -1 if layer.bias_offset is None else layer.bias_offset}
        shape = {"sources": map(vars, layer.sources), "n_out": ends[index]}
        field.layers.push_back(members(layer, {"activation": "Activation"}) | bias | shape)
    for output in layout.outputs:
        shape = {"source": vars(output.source)}
        field.outputs.push_back(members(output, {"activation": "Activation"}) | shape)
    return 0


# ---- Programs. Each returns when its work is done.

cdef class CpuPass(Program):
    """A field's pass on host memory, computed in float32. It serves every variant."""

    cdef Description field
    cdef bool (*function)(const Description&, const uint64_t*) noexcept nogil

    def __init__(self, spec, str name):
        """`name` is one of `PASSES`, "jacobian" or "hessian"."""
        self.device, self.action = get_device("cpu"), name
        describe(&self.field, spec)
        if name == "forward":
            self.function = forward
        elif name == "backward":
            self.function = backward
        elif name == "double_backward":
            self.function = double_backward
        elif name == "triple_backward":
            self.function = triple_backward
        elif name == "jacobian":
            self.function = jacobian
        elif name == "hessian":
            self.function = hessian
        else:
            raise ValueError(f"the CPU has no pass {name!r}")

    cdef Status execute_field(self, const uint64_t* bindings) noexcept nogil:
        return STATUS_SUCCESS if self.function(self.field, bindings) else STATUS_OUT_OF_MEMORY


cdef class CpuUpdate(Program):
    """An optimizer's step."""

    cdef ParameterCounts sizes
    cdef vector[OptimizerStage] stages

    def __init__(self, layout, root):
        """`root` is the `Node` of the optimizer's placement."""
        cdef OptimizerStage made
        self.device = get_device("cpu")
        self.sizes.n_params, self.sizes.n_network_params = layout.n_params, layout.n_network_params
        self.sizes.capacity = capacity(layout.n_params)
        for node in root.walk():
            made.kind = getattr(StageKind, node.stage.kind)
            made.settings_offset, made.arrays_offset = node.settings_offset, node.arrays_offset
            made.averages, made.has_short_counts = node.stage.averages, node.stage.types == ("u16",)
            made.n_nested, made.tree_size = len(node.nested), len(list(node.walk()))
            self.stages.push_back(made)

    cdef Status execute_field(self, const uint64_t* bindings) noexcept nogil:
        update(bindings, self.sizes, self.stages.data())
        return STATUS_SUCCESS


cdef class CpuLazyUpdate(Program):
    """A step of lazy Adam on a list of tensors."""

    cdef int n_tensors, tensors, scale, found_inf

    def __init__(self, int n_tensors, buffers):
        """`buffers` are the bindings of the list, the loss's scale and the mark of an overflow."""
        self.device, self.n_tensors = get_device("cpu"), n_tensors
        self.tensors, self.scale, self.found_inf = buffers

    cdef Status execute(self, uint64_t* bindings, Address workspace, Handle stream) noexcept nogil:
        cdef LossScaling scaling
        scaling.scale = <const float*>bindings[self.scale]
        scaling.found_inf = <const float*>bindings[self.found_inf]
        lazy_update(<const LazyAdamTensor*>bindings[self.tensors], self.n_tensors, scaling)
        return STATUS_SUCCESS


cdef class CpuTraining(Program):
    """A loss and its gradient. Ctrl-C can stop it, so it has only `launch`."""

    cdef Description field
    cdef Loss loss
    cdef bool (*function)(const Description&, const uint64_t*, Loss, Poll) noexcept nogil
    cdef dict drawn_widths
    cdef CpuUpdate update

    def __init__(self, spec, str loss, terms, dict drawn_widths, CpuUpdate update):
        """`drawn_widths` is as for `with_drawn_rows`. `update` follows, unless it is None."""
        self.device, self.action = get_device("cpu"), "a training step"
        describe(&self.field, spec)
        self.loss, self.function = enumerators("Loss").index(loss), gradient
        if terms == Terms.ALL:
            self.function = objective_gradient
        elif terms == Terms.LAPLACIAN:
            self.function = laplacian_gradient
        self.drawn_widths, self.update = drawn_widths, update

    cdef int launch(self, uint64_t* bindings, Address workspace, Handle stream) except -1:
        cdef int binding
        cdef int64_t width
        cdef uintptr_t batch
        batches = []
        for binding, width in self.drawn_widths.items():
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
            finished = self.function(self.field, bindings, self.loss, poll)
        if not finished:
            raise_pending()
            self.device.check(STATUS_OUT_OF_MEMORY, self.action)
        next_batch(bindings)
        return 0 if self.update is None else self.update.launch(bindings, workspace, stream)


cdef int poll_signals() noexcept nogil:
    with gil:
        return run_signal_handlers()


cdef class CpuStencil(Program):
    """feconv or its adjoint."""

    cdef NodeGrid grid
    cdef bint is_double, adjoint
    cdef int buffers[5]

    def __init__(self, shape, str dtype, bint adjoint, buffers):
        """`buffers` are the bindings of the input, the three tables and the output."""
        self.device, self.grid.sizes, self.buffers = get_device("cpu"), shape, buffers
        self.is_double, self.adjoint = dtype == "float64", adjoint

    cdef Status execute(self, uint64_t* bindings, Address workspace, Handle stream) noexcept nogil:
        cdef uint64_t addresses[5]
        for i in range(5):
            addresses[i] = bindings[self.buffers[i]]
        if self.is_double:
            apply_stencil[double](self.grid, self.adjoint, bindings[BIND_N], addresses)
        else:
            apply_stencil[float](self.grid, self.adjoint, bindings[BIND_N], addresses)
        return STATUS_SUCCESS
