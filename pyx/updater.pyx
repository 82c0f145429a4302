"""The part of an optimizer that runs on every step. It knows nothing of who owns the weights."""

cimport cython
from libc.string cimport memset

from ngpnet._runtime.call cimport FLAT, View, begin_call, require
from ngpnet._runtime.context cimport Visit, enter, leave
from ngpnet._runtime.device cimport Stream, get_device
from ngpnet._runtime.bindings cimport *

from ngpnet._runtime.cpu import CpuUpdate
from ngpnet.jit.declarations import offset_of
from ngpnet.optimizers.memory import OptimizerMemory
from ngpnet.optimizers.plans import plan_apply_half
from ngpnet.plan.program import Binding
from ngpnet.variants import Buffer


@cython.final
cdef class Updater:
    """Moves float32 weights of `n_fields` fields of one layout by the tree of stages at `root`.

    A kernel that finishes a gradient may run the update itself. Its launch then follows
    `fill_bindings`, and lies between `begin_update` and `end_update`.
    """

    def __init__(self, layout, root, seed, device, n_fields=1):
        """`seed` starts the random state, which lies beside the counters."""
        self.device, self.root = get_device(device), root
        self.memory = memory = OptimizerMemory(root, layout, seed, self.device.name, n_fields)
        self.state, self.arrays = memory.state.ptr, memory.arrays.ptr
        self.rate_address = self.state + offset_of("TrainingState", "learning_rate")
        self.n_params, self.n_fields, self.averages = layout.n_params, n_fields, root.averages
        self.rate = root.learning_rate
        weights = Buffer(layout.n_params, per_row=False)
        buffers = dict.fromkeys((Binding.PARAMS, Binding.DPARAMS, Binding.INFERENCE_PARAMS), weights)
        for binding, array in ((Binding.STATE, memory.state), (Binding.OPTIMIZER, memory.arrays)):
            buffers[binding] = Buffer(array.nbytes // n_fields, "uint8", per_row=False)
        self.runner = Runner(
            self.device,
            lambda limits, _: plan_apply_half(layout, limits, root, n_fields),
            lambda _: CpuUpdate(layout, memory.placement.root),
            buffers,
        )

    def step(self, params, dparams, View average, stream):
        """`Optimizer.step`. `average` receives the inference weights, or is None."""
        cdef Call call = begin_call(self.device, stream)
        cdef int64_t count = self.n_fields, n = self.n_params
        cdef Address weights = call.matrices("params", params, count, FLAT, n, "float32", 4, True)
        cdef Address gradient = call.matrices(
            "dparams", dparams, count, FLAT, n, "float32", 4, False
        )
        require("params", weights, True)
        require("dparams", gradient, True)
        cdef Address inference = weights
        if average is not None:
            inference = call.claim("inference_params", average.address, average.nbytes, 4, True)
        if call.views is not None:  # a call with arrays is ordered with the shared stream
            call.view("state", self.memory.state)
        self.update(call, weights, gradient, inference)
        call.finish()

    cdef int update(self, Call call, Address params, Address dparams, Address inference) except -1:
        """Enqueues one. `inference` receives the average, or without one the weights.

        In the first case it is aligned to 16 bytes and, for one field, padded to its `capacity`. In
        the second it may be `params`.
        """
        cdef uint64_t bindings[BIND_COUNT]
        self.fill_bindings(bindings, params, dparams, inference)
        self.begin_update(call)
        self.runner.program(None).launch(bindings, 0, call.raw_stream)
        return self.end_update(call, bindings)

    cdef void fill_bindings(
        self, uint64_t* bindings, Address params, Address dparams, Address inference
    ) noexcept nogil:
        """Sets those of an update, and clears the others."""
        memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
        bindings[BIND_STATE], bindings[BIND_OPTIMIZER] = self.state, self.arrays
        bindings[BIND_PARAMS], bindings[BIND_DPARAMS] = params, dparams
        bindings[BIND_INFERENCE_PARAMS], bindings[BIND_N_FIELDS] = inference, self.n_fields
        bindings[BIND_LEARNING_RATE] = self.rate_address  # the first field's

    cdef int begin_update(self, Call call) except -1:
        if call.is_captured():
            self.runs_unseen = True
            if self.rate_is_stale:  # outside the graph, or else every replay would set it back
                self.refresh_rate_now()
        elif self.rate_is_stale:
            self.refresh_rate(call.raw_stream)
        return 0

    cdef int end_update(self, Call call, const uint64_t* bindings) except -1:
        """If another optimizer has left an average, calls would use it and miss this update."""
        cdef Address params = bindings[BIND_PARAMS], inference = bindings[BIND_INFERENCE_PARAMS]
        if not self.averages and inference != params:
            self.device.copy(inference, params, 4 * self.n_params, call.raw_stream)
        return 0

    cdef Program lend_program(self):
        """That of an update, loaded, for a caller that runs it by `fill_bindings` alone."""
        (program,) = self.runner.prepare([None])
        self.runs_unseen = True
        if self.rate_is_stale:
            self.learning_rate = self.rate
        return program

    @property
    def learning_rate(self):
        """The next update writes a new one. If that `runs_unseen`, the setter does."""
        return self.rate

    @learning_rate.setter
    def learning_rate(self, double rate):
        self.rate, self.rate_is_stale = rate, True
        if self.runs_unseen:
            self.device.synchronize()
            self.refresh_rate_now()

    cdef Status write_rate(self, float rate, Handle stream) noexcept nogil:
        """The driver has read pageable memory by the time that it returns."""
        cdef Visit visit
        if not self.device.is_gpu:
            (<float*>self.rate_address)[0] = rate
            return 0
        return enter(&self.device.context, &visit) or leave(
            &self.device.context,
            &visit,
            self.device.context.driver.copy(self.rate_address, <Address>&rate, 4, stream),
        )

    cdef int refresh_rate(self, Handle stream) except -1:
        with nogil:
            status = self.write_rate(self.rate, stream)
        self.device.check(status, "copying")
        self.rate_is_stale = False
        return 0

    cdef int refresh_rate_now(self) except -1:
        cdef Stream aside = Stream(self.device, blocking=False)
        self.refresh_rate(aside.raw)
        return self.device.synchronize_stream(aside.raw)
