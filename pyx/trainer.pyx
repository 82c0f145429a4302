"""The part of a trainer that runs on every step: orders it among streams, and enqueues it."""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t, uint64_t
from libc.string cimport memcpy

from ngpnet._runtime.call cimport ROW_BITS, Call, View, begin_call, integer_in, is_array, require
from ngpnet._runtime.cpu cimport CpuTrainer
from ngpnet._runtime.device cimport Device, Stream, get_device
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.program cimport (
    Program, execute, scratch_bytes, with_room_to_align, workspace_up_to,
)

import math

import numpy as np

from ngpnet._runtime.array import DeviceArray
from ngpnet.batches import batch_rows, upload
from ngpnet.optimizers.state import LEARNING_RATE_OFFSET
from ngpnet.plan.program import Binding
from ngpnet.plan.request import Terms
from ngpnet.terms import LossTerms, split_weights

cdef dict NOTHING_DRAWN = {}


cdef class Stepper:
    """Runs a trainer's calls on its buffers.

    `make_plan(has_gradient, has_update, terms, drawn_widths)` gives a call's plan on a GPU, and
    `cpu` is the `CpuTrainer` otherwise.
    """

    cdef Device device
    cdef object model, check_open, make_plan
    cdef CpuTrainer cpu
    cdef View params, dparams, state, arrays
    cdef bint averages
    cdef int64_t n_input_dims, n_output_dims
    cdef uint64_t constant_bindings[BIND_COUNT]
    cdef dict programs  # by variant
    cdef LossCells losses
    cdef View workspace
    cdef list captured_workspaces  # graphs hold their addresses
    cdef bint was_captured
    cdef float rate
    cdef bint rate_is_stale  # on the device

    def __init__(
        self, model, View dparams, bint averages, View state, View arrays, make_plan, CpuTrainer cpu
    ):
        field = model.field
        self.check_open = field._check_open
        self.device, self.model = get_device(field.device), model
        self.make_plan, self.cpu = make_plan, cpu
        self.n_input_dims, self.n_output_dims = field.n_input_dims, field.n_output_dims
        self.params, self.dparams, self.averages = model.params, dparams, averages
        self.state, self.arrays = state, arrays
        self.constant_bindings[BIND_PARAMS] = self.params.address
        self.constant_bindings[BIND_DPARAMS] = dparams.address
        self.constant_bindings[BIND_STATE] = state.address
        self.constant_bindings[BIND_OPTIMIZER] = arrays.address
        self.programs, self.captured_workspaces = {}, []
        self.losses = LossCells(self.device)

    def run_batch(
        self, bint updates, x, target, pdf, tuple options, n, batch_size, active_levels, stream
    ):
        """`Trainer.step`, or without `updates` `Trainer.gradient`.

        `options` holds `target_gradient` and the three weights.
        """
        cdef uint64_t bindings[BIND_COUNT]
        cdef Call call = self.begin(bindings, stream)
        cdef bint capturing = self.device.is_capturing(call.raw_stream)
        bindings[BIND_ACTIVE_LEVELS] = INT32_MAX if active_levels is None else active_levels
        batch = begin_batch(call, bindings, self.n_input_dims, self.n_output_dims, capturing)
        batch.read(x, target, pdf, options, n, batch_size)
        cdef bint is_ordered = self.claim_weights(call, bindings, capturing, call.views is not None)

        cdef Loss loss = self.losses.take()
        loss.n_terms = MOST_TERMS if batch.terms == ALL else 1
        loss.is_captured, loss.is_unordered = capturing, not is_ordered
        bindings[BIND_LOSS] = loss.address
        if bindings[BIND_N] == 0:
            self.device.zero(loss.address, 4 * loss.n_terms, call.raw_stream)
            self.device.zero(self.dparams.address, self.dparams.nbytes, call.raw_stream)
        else:
            drawn_widths = batch.drawn_widths or NOTHING_DRAWN
            self.run(call, bindings, True, updates, batch.terms, drawn_widths, capturing)
        call.finish()
        return loss

    def apply(self, stream):
        cdef uint64_t bindings[BIND_COUNT]
        cdef Call call = self.begin(bindings, stream)
        cdef bint capturing = self.device.is_capturing(call.raw_stream)
        self.claim_weights(call, bindings, capturing, True)
        self.run(call, bindings, False, True, VALUE, NOTHING_DRAWN, capturing)
        call.finish()

    def set_learning_rate(self, float rate):
        """The next update writes it, in its own stream's order. A replay would not, so once there
        is a graph it is written now.
        """
        self.rate, self.rate_is_stale = rate, True
        if self.was_captured:
            self.device.synchronize()
            self.write_rate_now()

    # ---- Buffers

    cdef Call begin(self, uint64_t* bindings, stream):
        self.check_open()
        memcpy(bindings, self.constant_bindings, sizeof(self.constant_bindings))
        bindings[BIND_INFERENCE_PARAMS] = (<View>self.model._inference_params).address
        return begin_call(self.device, stream)

    cdef bint claim_weights(
        self, Call call, uint64_t* bindings, bint capturing, bint has_arrays
    ) except -1:
        """Whether the shared stream, on which the host reads results, will wait for this call.

        A call with arrays treats the weights as one more. A call with only pointers pays for no
        events; the model is told instead.
        """
        cdef size_t size = self.params.nbytes
        call.claim("params", bindings[BIND_PARAMS], size, 4, True)
        call.claim("dparams", bindings[BIND_DPARAMS], size, 4, True)
        if bindings[BIND_INFERENCE_PARAMS] != bindings[BIND_PARAMS]:
            call.claim("inference_params", bindings[BIND_INFERENCE_PARAMS], size, 4, True)
        if has_arrays:
            call.view("params", self.params)
        self.was_captured |= capturing
        if not capturing and (has_arrays or call.raw_stream == self.device.context.stream):
            return True
        self.model._has_unordered_work = True
        return False

    # ---- Launching

    cdef int run(
        self, Call call, uint64_t* bindings, bint has_gradient, bint has_update, int terms,
        dict drawn_widths, bint capturing,
    ) except -1:
        if has_update and self.rate_is_stale:
            if capturing:  # or else every replay would set the rate back
                self.write_rate_now()
            else:
                self.write_rate(call.raw_stream)
        if self.cpu is not None:
            if has_gradient:
                self.cpu.gradient(bindings, terms == ALL, drawn_widths)
            if has_update:
                self.cpu.apply(bindings)
        else:
            self.enqueue(call, bindings, has_gradient, has_update, terms, drawn_widths)
        if has_update and not self.averages:
            self.replace_average(bindings[BIND_INFERENCE_PARAMS], call.raw_stream)
        return 0

    cdef int replace_average(self, Address inference, Handle stream) except -1:
        """If another trainer has left one, calls would go on using it and miss this update."""
        if inference != self.params.address:
            self.device.copy(inference, self.params.address, self.params.nbytes, stream)
        return 0

    cdef int enqueue(
        self, Call call, uint64_t* bindings, bint has_gradient, bint has_update, int terms,
        dict drawn_widths,
    ) except -1:
        variant = has_gradient, has_update, terms, *drawn_widths
        cdef Program program = self.programs.get(variant)
        if program is None:
            widths = {Binding(binding): width for binding, width in drawn_widths.items()}
            plan = self.make_plan(has_gradient, has_update, Terms(terms), widths)
            program = self.programs[variant] = Program(plan, self.device)
        cdef View workspace = self.workspace_for(program, bindings[BIND_N])
        with nogil:
            status = execute(
                &self.device.context, &program.plan, bindings, workspace.address, call.raw_stream
            )
        return self.device.check(status, "enqueuing kernels")

    cdef View workspace_for(self, Program program, uint64_t n):
        """Scratch of our own spares each step two calls to the pool, and each graph two nodes."""
        cdef size_t size = with_room_to_align(scratch_bytes(&program.plan, n))
        cdef size_t held = 0 if self.workspace is None else self.workspace.nbytes
        if self.workspace is None or size > held:
            if self.was_captured:
                self.captured_workspaces.append(self.workspace)
            self.workspace = None  # freed first, which waits for the steps that use it
            # Growing by quarters makes this rare, but no batch needs more than a whole chunk's.
            size = max(size, min(held + held // 4, workspace_up_to(&program.plan, INT32_MAX)))
            self.workspace = DeviceArray(size, "uint8", self.device)
        return self.workspace

    cdef int write_rate(self, Handle stream) except -1:
        """The driver has read pageable memory by the time that it returns."""
        self.device.copy(self.state.address + LEARNING_RATE_OFFSET, <Address>&self.rate, 4, stream)
        self.rate_is_stale = False
        return 0

    cdef int write_rate_now(self) except -1:
        cdef Stream aside = Stream(self.device, blocking=False)
        self.write_rate(aside.raw)
        return self.device.synchronize_stream(aside.raw)


cdef object ndarray = np.ndarray
cdef tuple WEIGHT_NAMES = ("value_weights", "gradient_weights",
                           "eikonal_weights")  # as in `Binding`
cdef uint64_t BITS_OF_ONE = 0x3F800000
cdef int VALUE = Terms.VALUE, WEIGHTED_VALUE = Terms.WEIGHTED_VALUE, ALL = Terms.ALL

# For each term, the latest int that proved a pointer. A loop then asks the driver only once.
cdef list known_pointers = [None] * <int>MOST_TERMS


@cython.final
@cython.freelist(2)
cdef class Batch:
    cdef int read(self, x, target, pdf, tuple options, n, batch_size) except -1:
        """`options` holds `target_gradient` and the three weights."""
        x, self.has_n = self.placed("x", x), n is not None
        if not self.has_n:
            if not is_array(x):
                raise TypeError(f"x must be an array unless n is given, not {type(x).__name__}")
            if not isinstance(x, View):
                x = self.call.view("x", x)
            n = batch_rows(x.shape, self.n_input_dims)
        self.bindings[BIND_N] = self.bindings[BIND_DATASET_ROWS] = integer_in("n", n, 0,
                                                                              1ULL << ROW_BITS)
        if batch_size is not None:
            self.bindings[BIND_N] = integer_in("batch_size", batch_size, 1, 1ULL << ROW_BITS)
            self.drawn_widths = {}
            if self.bindings[BIND_DATASET_ROWS] == 0:
                raise ValueError("batch_size draws from the rows of x, but x has none")

        target_gradient, value_weights, gradient_weights, eikonal_weights = options
        self.terms = VALUE if value_weights is None else WEIGHTED_VALUE
        if is_given(target_gradient) or gradient_weights is not None or eikonal_weights is not None:
            self.terms = ALL
        self.read_rows(BIND_X, "x", x, self.n_input_dims)
        if is_given(target) or self.terms != ALL:
            self.read_rows(BIND_TARGET, "target", self.placed("target", target), self.n_output_dims)
        if is_given(pdf):
            self.read_rows(BIND_PDF, "pdf", self.placed("pdf", pdf), self.n_output_dims)
        if is_given(target_gradient):
            row_shape = self.n_output_dims, self.n_input_dims
            self.read_shaped(BIND_TARGET_GRADIENT, "target_gradient", target_gradient, row_shape)

        self.bindings[BIND_VALUE_WEIGHT_BITS] = BITS_OF_ONE
        if self.terms != VALUE:
            self.read_weight(0, value_weights, "target", is_given(target))
            self.read_weight(1, gradient_weights, "target_gradient", is_given(target_gradient))
            self.read_weight(2, eikonal_weights, None, False)
        return 0

    cdef object placed(self, str name, buffer):
        if not isinstance(buffer, ndarray):
            return buffer
        if self.capturing:
            raise ValueError(f"{name} is a NumPy array, whose upload cannot be captured in a graph")
        return upload(name, buffer, self.call.device.name)

    cdef int read_rows(self, int binding, str name, buffer, int64_t width) except -1:
        cdef int64_t rows = self.bindings[BIND_DATASET_ROWS]
        self.bindings[binding] = self.call.matrix(name, buffer, rows, width, "float32", False)
        if self.bindings[binding] and self.drawn_widths is not None:
            self.drawn_widths[binding] = width
        return require(name, self.bindings[binding], rows != 0 and width != 0)

    cdef int read_shaped(self, int binding, str name, buffer, tuple row_shape) except -1:
        """An array may leave out the first axis of its rows, if that has length 1."""
        buffer = self.placed(name, buffer)
        if not is_array(buffer):
            return self.read_rows(binding, name, buffer, math.prod(row_shape))
        view = self.call.view(name, buffer)
        if row_shape[0] == 1 and len(view.shape) <= len(row_shape):
            row_shape = row_shape[1:]
        shape = self.bindings[BIND_DATASET_ROWS], *row_shape
        self.bindings[binding] = self.call.read(name, view, shape, "float32")
        if self.bindings[binding] and self.drawn_widths is not None:
            self.drawn_widths[binding] = math.prod(row_shape)
        return 0

    cdef int read_weight(self, int term, weights, str target_name, bint has_target) except -1:
        """A term's weight is by default 1 if it has a target, and else 0."""
        name = WEIGHT_NAMES[term]
        buffer, bits = split_weights(name, weights, float(has_target))
        if type(buffer) is int:
            self.check_is_pointer(term, buffer)
        if target_name and not has_target and (bits or buffer is not None):
            raise ValueError(f"{name} is given, but {target_name} is not")
        self.bindings[<int>BIND_VALUE_WEIGHT_BITS + term] = bits
        if buffer is not None:
            self.read_shaped(<int>BIND_VALUE_WEIGHTS + term, name, buffer, (1,))
        return 0

    cdef int check_is_pointer(self, int term, value) except -1:
        """A large int may have been meant as a weight, and reading from it would be fatal."""
        cdef size_t size = 4 * self.bindings[BIND_DATASET_ROWS]
        if self.has_n and (size == 0 or value == known_pointers[term]):
            return 0
        if not (self.has_n and value < 2**63 and self.call.device.holds(value, size)):
            raise ValueError(
                f"{WEIGHT_NAMES[term]} is {value}: an int from 2^20 on must point to n floats on "
                f"{self.call.device.name}, with n given. Write a weight this large as a float"
            )
        known_pointers[term] = value
        return 0


cdef Batch begin_batch(
    Call call, uint64_t* bindings, int64_t n_input_dims, int64_t n_output_dims, bint capturing
):
    cdef Batch batch = Batch.__new__(Batch)
    batch.call, batch.bindings, batch.capturing = call, bindings, capturing
    batch.n_input_dims, batch.n_output_dims = n_input_dims, n_output_dims
    return batch


cdef bint is_given(buffer):
    return buffer is not None and not (type(buffer) is int and buffer == 0)


cdef size_t FIRST_PAGE_CELLS = 1024


cdef class LossCells:
    """A float32 on the device for each term of each loss that is held and unread.

    A dropped loss's cell is reused at once, even if its step is still to run: the next step to
    write there comes later, as a trainer's steps are in order.
    """

    def __init__(self, Device device):
        self.device, self.pages = device, []

    cdef Loss take(self):
        cdef size_t count = max(self.n_cells, FIRST_PAGE_CELLS)
        cdef Address start
        if self.unused.empty():
            page = DeviceArray((count, MOST_TERMS), "float32", self.device)
            self.pages.append(page)
            start = page.ptr
            self.n_cells += count
            self.unused.reserve(self.n_cells)  # so that giving a cell back cannot fail
            for i in range(count):
                self.unused.push_back(start + 4 * MOST_TERMS * i)
        cdef Loss loss = Loss.__new__(Loss)
        loss.cells, loss.address = self, self.unused.back()
        self.unused.pop_back()
        return loss


@cython.no_gc
cdef class Loss:
    """The loss of one batch, before its update. `float(loss)` waits for it.

    It keeps its value however many steps follow. The loss of a step that was captured in a CUDA
    graph is that of the graph's latest replay.
    """

    def __init__(self):
        raise TypeError("a Loss comes from Trainer.step or Trainer.gradient")

    def __dealloc__(self):
        self.release()

    def __float__(self):
        self.read()
        return <double>self.values[0] + self.values[1] + self.values[2]

    @property
    def terms(self):
        """The weighted `value`, `gradient` and `eikonal` parts, which add up to the loss. Waits."""
        self.read()
        return LossTerms(*self.values)

    def __format__(self, specification):
        return format(float(self), specification)

    def __str__(self):
        return str(float(self))

    def __repr__(self):
        """Never waits."""
        return f"<ngpnet.Loss {float(self) if self.cells is None else 'not yet read'}>"

    cdef int read(self) except -1:
        cdef float values[MOST_TERMS]
        cdef LossCells cells = self.cells
        if cells is None:
            return 0
        cdef Device device = cells.device
        if self.is_unordered:
            device.synchronize()
        device.download(<Address>&values[0], self.address, 4 * self.n_terms)
        if self.cells is not None:  # else another thread was quicker, and the cell is reused
            for i in range(self.n_terms):
                self.values[i] = values[i]
            self.release()
        return 0

    cdef void release(self) noexcept:
        """A graph writes its cell on every replay, so that one is never given back."""
        if self.cells is not None and not self.is_captured:
            self.cells.unused.push_back(self.address)
            self.cells = None
