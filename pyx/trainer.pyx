"""The part of a trainer that runs on every step: orders it among streams, and enqueues it."""

from libc.stdint cimport INT32_MAX, int64_t, uint64_t
from libc.string cimport memcpy

from ngpnet._batch cimport begin_batch
from ngpnet._call cimport Call, begin_call
from ngpnet._cpu_trainer cimport CpuTrainer
from ngpnet._device cimport Device, get_device
from ngpnet._driver cimport *
from ngpnet._loss cimport MOST_TERMS, Loss, LossCells, wait_for_all_streams
from ngpnet._program cimport Program, execute, scratch_bytes, with_room_to_align, workspace_up_to
from ngpnet._stream cimport Stream
from ngpnet._view cimport View

from ngpnet._array import DeviceArray
from ngpnet.optimizers.state import LEARNING_RATE_OFFSET
from ngpnet.plan.program import Slot
from ngpnet.plan.request import Terms

cdef int VALUE = Terms.VALUE, ALL = Terms.ALL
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
    cdef uint64_t constant_slots[SLOT_COUNT]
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
        self.constant_slots[SLOT_PARAMS] = self.params.address
        self.constant_slots[SLOT_DPARAMS] = dparams.address
        self.constant_slots[SLOT_STATE] = state.address
        self.constant_slots[SLOT_OPTIMIZER] = arrays.address
        self.programs, self.captured_workspaces = {}, []
        self.losses = LossCells(self.device)

    def run_batch(
        self, bint updates, x, target, pdf, tuple options, n, batch_size, active_levels, stream
    ):
        """`Trainer.step`, or without `updates` `Trainer.gradient`.

        `options` holds `target_gradient` and the three weights.
        """
        cdef uint64_t slots[SLOT_COUNT]
        cdef Call call = self.begin(slots, stream)
        cdef bint capturing = self.device.is_capturing(call.raw_stream)
        slots[SLOT_ACTIVE_LEVELS] = INT32_MAX if active_levels is None else active_levels
        batch = begin_batch(call, slots, self.n_input_dims, self.n_output_dims, capturing)
        batch.read(x, target, pdf, options, n, batch_size)
        cdef bint is_ordered = self.claim_weights(call, slots, capturing, call.views is not None)

        cdef Loss loss = self.losses.take()
        loss.n_terms = MOST_TERMS if batch.terms == ALL else 1
        loss.is_captured, loss.is_unordered = capturing, not is_ordered
        slots[SLOT_LOSS] = loss.address
        if slots[SLOT_N] == 0:
            self.device.zero(loss.address, 4 * loss.n_terms, call.raw_stream)
            self.device.zero(self.dparams.address, self.dparams.nbytes, call.raw_stream)
        else:
            drawn_widths = batch.drawn_widths or NOTHING_DRAWN
            self.run(call, slots, True, updates, batch.terms, drawn_widths, capturing)
        call.finish()
        return loss

    def apply(self, stream):
        cdef uint64_t slots[SLOT_COUNT]
        cdef Call call = self.begin(slots, stream)
        cdef bint capturing = self.device.is_capturing(call.raw_stream)
        self.claim_weights(call, slots, capturing, True)
        self.run(call, slots, False, True, VALUE, NOTHING_DRAWN, capturing)
        call.finish()

    def set_learning_rate(self, float rate):
        """The next update writes it, in its own stream's order. A replay would not, so once there
        is a graph it is written now.
        """
        self.rate, self.rate_is_stale = rate, True
        if self.was_captured:
            wait_for_all_streams(self.device)
            self.write_rate_now()

    # ---- Buffers

    cdef Call begin(self, uint64_t* slots, stream):
        self.check_open()
        memcpy(slots, self.constant_slots, sizeof(self.constant_slots))
        slots[SLOT_INFERENCE_PARAMS] = (<View>self.model._inference_params).address
        return begin_call(self.device, stream)

    cdef bint claim_weights(
        self, Call call, uint64_t* slots, bint capturing, bint has_arrays
    ) except -1:
        """Whether the shared stream, on which the host reads results, will wait for this call.

        A call with arrays treats the weights as one more. A call with only pointers pays for no
        events; the model is told instead.
        """
        cdef size_t size = self.params.nbytes
        call.claim("params", slots[SLOT_PARAMS], size, 4, True)
        call.claim("dparams", slots[SLOT_DPARAMS], size, 4, True)
        if slots[SLOT_INFERENCE_PARAMS] != slots[SLOT_PARAMS]:
            call.claim("inference_params", slots[SLOT_INFERENCE_PARAMS], size, 4, True)
        if has_arrays:
            call.view("params", self.params)
        self.was_captured |= capturing
        if not capturing and (has_arrays or call.raw_stream == self.device.context.stream):
            return True
        self.model._has_unordered_work = True
        return False

    # ---- Launching

    cdef int run(
        self, Call call, uint64_t* slots, bint has_gradient, bint has_update, int terms,
        dict drawn_widths, bint capturing,
    ) except -1:
        if has_update and self.rate_is_stale:
            if capturing:  # or else every replay would set the rate back
                self.write_rate_now()
            else:
                self.write_rate(call.raw_stream)
        if self.cpu is not None:
            if has_gradient:
                self.cpu.gradient(slots, terms == ALL, drawn_widths)
            if has_update:
                self.cpu.apply(slots)
        else:
            self.enqueue(call, slots, has_gradient, has_update, terms, drawn_widths)
        if has_update and not self.averages:
            self.replace_average(slots[SLOT_INFERENCE_PARAMS], call.raw_stream)
        return 0

    cdef int replace_average(self, Address inference, Handle stream) except -1:
        """If another trainer has left one, calls would go on using it and miss this update."""
        if inference != self.params.address:
            self.device.copy(inference, self.params.address, self.params.nbytes, stream)
        return 0

    cdef int enqueue(
        self, Call call, uint64_t* slots, bint has_gradient, bint has_update, int terms,
        dict drawn_widths,
    ) except -1:
        variant = has_gradient, has_update, terms, *drawn_widths
        cdef Program program = self.programs.get(variant)
        if program is None:
            widths = {Slot(slot): width for slot, width in drawn_widths.items()}
            plan = self.make_plan(has_gradient, has_update, Terms(terms), widths)
            program = self.programs[variant] = Program(plan, self.device)
        cdef View workspace = self.workspace_for(program, slots[SLOT_N])
        with nogil:
            status = execute(
                &self.device.context, &program.plan, slots, workspace.address, call.raw_stream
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
