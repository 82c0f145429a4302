"""The part of a trainer that runs on every step: reads the batch, enqueues, and gives a loss."""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t, uint64_t
from libcpp.vector cimport vector

from ngpnet._runtime.call cimport ROW_BITS, Call, View, begin_call, integer_in, is_array, require
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport Address
from ngpnet._runtime.program cimport Program
from ngpnet._runtime.runner cimport Runner
from ngpnet._runtime.updater cimport Updater
from ngpnet._runtime.bindings cimport *

import math

import numpy as np

from ngpnet._runtime.array import DeviceArray
from ngpnet.batches import batch_rows, upload
from ngpnet.plan.program import Binding
from ngpnet.plan.request import TERM_NAMES, Terms
from ngpnet.signatures import ConstructorSignature
from ngpnet.terms import LossTerms, split_weights
from ngpnet.variants import Buffer


cdef enum:
    MOST_TERMS = 4
    FIRST_PAGE_CELLS = 1024


cdef object ndarray = np.ndarray
cdef tuple WEIGHT_NAMES = tuple([f"{term}_weights" for term in TERM_NAMES])
cdef vector[int] WEIGHTS = [Binding[f"{term.upper()}_WEIGHTS"] for term in TERM_NAMES]
cdef vector[int] WEIGHT_BITS = [Binding[f"{term.upper()}_WEIGHT_BITS"] for term in TERM_NAMES]
cdef uint64_t BITS_OF_ONE = 0x3F800000
cdef int VALUE = Terms.VALUE, WEIGHTED_VALUE = Terms.WEIGHTED_VALUE, ALL = Terms.ALL
cdef int LAPLACIAN = Terms.LAPLACIAN

# For each term, the latest int that proved a pointer. A loop then asks the driver only once.
cdef list known_pointers = [None] * <int>MOST_TERMS


cdef class Stepper:
    """Orders a trainer's calls among streams, and owns their workspace."""

    cdef Device device
    cdef object weights, check_open
    cdef Updater updater
    cdef Runner runner
    cdef View params, dparams
    cdef int64_t n_input_dims, n_output_dims
    cdef LossCells losses
    cdef View workspace
    cdef list captured_workspaces  # graphs hold their addresses
    cdef bint was_captured

    def __init__(
        self, field, weights, View dparams, Updater updater, make_plan, make_cpu_program
    ):
        """The last two are as for `Runner`, and take a `StepVariant` of ngpnet/trainer.py."""
        self.check_open, self.device = field._check_open, updater.device
        self.n_input_dims, self.n_output_dims = field.n_input_dims, field.n_output_dims
        self.weights, self.params, self.dparams = weights, weights.lend_training(), dparams
        results = {
            Binding.LOSS: Buffer(MOST_TERMS, per_row=False, is_result=True),
            Binding.DPARAMS: Buffer(field.n_params, per_row=False, is_result=True),
        }
        self.runner = Runner(self.device, make_plan, make_cpu_program, results)
        self.updater, self.losses = updater, LossCells(self.device)
        self.captured_workspaces = []

    def run_batch(
        self, bint updates, x, target, pdf, tuple options, n, batch_size, active_levels, stream
    ):
        """`Trainer.step`, or without `updates` `Trainer.gradient`.

        `options` holds `target_gradient`, `target_laplacian` and the four weights.
        """
        cdef uint64_t bindings[BIND_COUNT]
        self.check_open()
        cdef Call call = begin_call(self.device, stream)
        cdef Address inference = (<View>self.weights.inference).address
        self.updater.fill_bindings(bindings, self.params.address, self.dparams.address, inference)
        bindings[BIND_ACTIVE_LEVELS] = INT32_MAX if active_levels is None else active_levels
        cdef BatchReader batch = BatchReader.__new__(BatchReader)
        batch.call, batch.bindings = call, bindings
        batch.n_input_dims, batch.n_output_dims = self.n_input_dims, self.n_output_dims
        batch.read(x, target, pdf, options, n, batch_size)
        cdef bint is_ordered = self.claim_weights(call, inference, call.views is not None)

        cdef Loss loss = self.losses.take()
        loss.n_terms = MOST_TERMS if batch.terms == LAPLACIAN else 3 if batch.terms == ALL else 1
        loss.is_captured, loss.is_unordered = call.is_captured(), not is_ordered
        bindings[BIND_LOSS] = loss.address
        if bindings[BIND_N] == 0:
            self.runner.write_zeros(bindings, call.raw_stream)
        else:
            self.run(call, bindings, (updates, batch.terms, batch.drawn), updates)
        call.finish()
        return loss

    def apply(self, stream):
        self.check_open()
        cdef Call call = begin_call(self.device, stream)
        cdef Address inference = (<View>self.weights.inference).address
        self.claim_weights(call, inference, True)
        self.updater.update(call, self.params.address, self.dparams.address, inference)
        call.finish()

    cdef bint claim_weights(self, Call call, Address inference, bint has_arrays) except -1:
        """Whether the shared stream, on which the host reads results, will wait for this call.

        A call with arrays treats the weights as one more. A call with only pointers pays for no
        events; the weights are told instead.
        """
        cdef size_t size = self.params.nbytes
        call.claim("params", self.params.address, size, 4, True)
        call.claim("dparams", self.dparams.address, size, 4, True)
        if inference != self.params.address:
            call.claim("inference_params", inference, size, 4, True)
        if has_arrays:
            call.view("params", self.params)
        if call.is_captured():
            self.was_captured = True
        elif has_arrays or call.raw_stream == self.device.context.stream:
            return True
        self.weights.has_unordered_work = True
        return False

    cdef int run(self, Call call, uint64_t* bindings, tuple variant, bint updates) except -1:
        cdef Program program = self.runner.program(variant)
        cdef View workspace = self.workspace_for(program, bindings[BIND_N])
        if updates:
            self.updater.begin_update(call)
        program.launch(bindings, workspace.address, call.raw_stream)
        return self.updater.end_update(call, bindings) if updates else 0

    cdef View workspace_for(self, Program program, uint64_t n):
        """Scratch of our own spares each step two calls to the pool, and each graph two nodes."""
        cdef size_t size = program.scratch_bytes(n, 1)
        cdef size_t held = 0 if self.workspace is None else self.workspace.nbytes
        if self.workspace is None or size > held:
            if self.was_captured:
                self.captured_workspaces.append(self.workspace)
            self.workspace = None  # freed first, which waits for the steps that use it
            # Growing by quarters makes this rare, but no batch needs more than a whole chunk's.
            size = max(size, min(held + held // 4, program.scratch_up_to(INT32_MAX, 1)))
            self.workspace = DeviceArray(size, "uint8", self.device)
        return self.workspace


@cython.final
@cython.internal
@cython.freelist(2)
cdef class BatchReader:
    """Checks the data of one training step, and puts it in `bindings`."""

    cdef Call call
    cdef uint64_t* bindings
    cdef int64_t n_input_dims, n_output_dims
    cdef bint has_n, draws
    cdef int terms  # a `Terms`
    cdef tuple drawn  # with `batch_size`, the binding of each array and the floats in its rows

    cdef int read(self, x, target, pdf, tuple options, n, batch_size) except -1:
        """`options` holds `target_gradient`, `target_laplacian` and the four weights."""
        x, self.has_n = self.placed("x", x), n is not None
        if not self.has_n:
            if not is_array(x):
                raise TypeError(f"x must be an array unless n is given, not {type(x).__name__}")
            if not isinstance(x, View):
                x = self.call.view("x", x)
            n = batch_rows(x.shape, self.n_input_dims)
        self.bindings[BIND_DATASET_ROWS] = integer_in("n", n, 0, 1ULL << ROW_BITS)
        self.bindings[BIND_N] = self.bindings[BIND_DATASET_ROWS]
        self.draws, self.drawn = batch_size is not None, ()
        if self.draws:
            self.bindings[BIND_N] = integer_in("batch_size", batch_size, 1, 1ULL << ROW_BITS)
            if self.bindings[BIND_DATASET_ROWS] == 0:
                raise ValueError("batch_size draws from the rows of x, but x has none")

        (
            target_gradient, target_laplacian,
            value_weights, gradient_weights, eikonal_weights, laplacian_weights,
        ) = options
        self.terms = VALUE if value_weights is None else WEIGHTED_VALUE
        if is_given(target_gradient) or gradient_weights is not None or eikonal_weights is not None:
            self.terms = ALL
        if is_given(target_laplacian):
            self.terms = LAPLACIAN
        self.read_rows(BIND_X, "x", x, self.n_input_dims)
        if is_given(target) or self.terms < ALL:
            self.read_rows(BIND_TARGET, "target", self.placed("target", target), self.n_output_dims)
        if is_given(pdf):
            self.read_rows(BIND_PDF, "pdf", self.placed("pdf", pdf), self.n_output_dims)
        if is_given(target_gradient):
            row_shape = self.n_output_dims, self.n_input_dims
            self.read_shaped(BIND_TARGET_GRADIENT, "target_gradient", target_gradient, row_shape)
        if is_given(target_laplacian):
            row_shape = (self.n_output_dims,)
            self.read_shaped(BIND_TARGET_LAPLACIAN, "target_laplacian", target_laplacian, row_shape)

        self.bindings[BIND_VALUE_WEIGHT_BITS] = BITS_OF_ONE
        if self.terms != VALUE:
            self.read_weight(0, value_weights, "target", is_given(target))
            self.read_weight(1, gradient_weights, "target_gradient", is_given(target_gradient))
            self.read_weight(2, eikonal_weights, None, False)
        if self.terms == LAPLACIAN or laplacian_weights is not None:
            self.read_weight(3, laplacian_weights, "target_laplacian", self.terms == LAPLACIAN)
        return 0

    cdef object placed(self, str name, buffer):
        if not isinstance(buffer, ndarray):
            return buffer
        if self.call.is_captured():
            raise ValueError(f"{name} is a NumPy array, whose upload cannot be captured in a graph")
        return upload(name, buffer, self.call.device.name)

    cdef int read_rows(self, int binding, str name, buffer, int64_t width) except -1:
        cdef int64_t rows = self.bindings[BIND_DATASET_ROWS]
        self.bindings[binding] = self.call.matrices(
            name, buffer, 1, rows, width, "float32", 4, False
        )
        if self.bindings[binding] and self.draws:
            self.drawn += ((binding, width),)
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
        if self.bindings[binding] and self.draws:
            self.drawn += ((binding, math.prod(row_shape)),)
        return 0

    cdef int read_weight(self, int term, weights, str target_name, bint has_target) except -1:
        """A term's weight is by default 1 if it has a target, and else 0."""
        name = WEIGHT_NAMES[term]
        buffer, bits = split_weights(name, weights, float(has_target))
        if type(buffer) is int:
            self.check_is_pointer(term, buffer)
        if target_name and not has_target and (bits or buffer is not None):
            raise ValueError(f"{name} is given, but {target_name} is not")
        self.bindings[WEIGHT_BITS[term]] = bits
        if buffer is not None:
            self.read_shaped(WEIGHTS[term], name, buffer, (1,))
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


cdef bint is_given(buffer):
    return buffer is not None and not (type(buffer) is int and buffer == 0)


@cython.internal
cdef class LossCells:
    """A float32 on the device for each term of each loss that is held and unread.

    A dropped loss's cell is reused at once, even if its step is still to run: the next step to
    write there comes later, as a trainer's steps are in order.
    """

    cdef Device device
    cdef list pages
    cdef size_t n_cells
    cdef vector[Address] unused

    def __init__(self, Device device):
        self.device, self.pages = device, []

    cdef Loss take(self):
        cdef size_t count = max(self.n_cells, <size_t>FIRST_PAGE_CELLS)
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

    cdef LossCells cells  # None once `values` are known
    cdef Address address
    cdef int n_terms  # that the step writes; the others are 0
    cdef float values[MOST_TERMS]
    cdef bint is_unordered  # the shared stream does not wait for the step
    cdef bint is_captured
    __signature__ = ConstructorSignature()

    def __init__(self):
        """Only a trainer makes one."""
        raise TypeError("a Loss comes from Trainer.step or Trainer.gradient")

    def __dealloc__(self):
        self.release()

    def __float__(self):
        self.read()
        return <double>self.values[0] + self.values[1] + self.values[2] + self.values[3]

    @property
    def terms(self):
        """The weighted `value`, `gradient` and `eikonal` parts. Waits."""
        self.read()
        return LossTerms(self.values[0], self.values[1], self.values[2])

    @property
    def laplacian(self):
        """The weighted Laplacian term. With `terms`, it adds up to the loss. Waits."""
        self.read()
        return self.values[3]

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
