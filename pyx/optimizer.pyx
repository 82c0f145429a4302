"""An optimizer on pointers. It owns its state, and knows nothing of who owns the weights."""

cimport cython
from libc.string cimport memset

from ngpnet._runtime.device cimport Stream, get_device
from ngpnet._runtime.bindings cimport *

from ngpnet._runtime.cpu import CpuUpdate
from ngpnet.jit.declarations import offset_of
from ngpnet.optimizers.memory import OptimizerMemory
from ngpnet.optimizers.plans import plan_apply_half


@cython.final
cdef class Optimizer:
    """Moves float32 weights of one layout by the tree of stages at `root`.

    A kernel that finishes a gradient may run the update itself. Its launch then follows
    `fill_bindings`, and lies between `begin_update` and `end_update`.
    """

    def __init__(self, layout, root, seed, device):
        """`seed` starts the random state, which lies beside the counters."""
        self.device, self.root = get_device(device), root
        self.memory = memory = OptimizerMemory(root, layout, seed, self.device.name)
        self.state, self.arrays = memory.state.ptr, memory.arrays.ptr
        self.params_bytes, self.averages = 4 * layout.n_params, root.averages
        self.rate = root.learning_rate
        self.runner = Runner(
            self.device,
            lambda limits, _: plan_apply_half(layout, limits, root),
            lambda _: CpuUpdate(layout, memory.placement.root),
            {},
        )

    cpdef step(self, Call call, Address params, Address dparams, Address inference):
        """Enqueues one update. Each array is aligned to 16 bytes and padded to its `capacity`.

        `inference` receives the average, or without one the weights, and may then be `params`.
        """
        cdef uint64_t bindings[BIND_COUNT]
        self.fill_bindings(bindings, params, dparams, inference)
        self.begin_update(call)
        self.runner.program(None).launch(bindings, 0, call.raw_stream)
        self.end_update(call, bindings)

    cdef void fill_bindings(
        self, uint64_t* bindings, Address params, Address dparams, Address inference
    ) noexcept:
        """Sets those of an update, and clears the others."""
        memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
        bindings[BIND_STATE], bindings[BIND_OPTIMIZER] = self.state, self.arrays
        bindings[BIND_PARAMS], bindings[BIND_DPARAMS] = params, dparams
        bindings[BIND_INFERENCE_PARAMS] = inference

    cdef int begin_update(self, Call call) except -1:
        if call.is_captured():
            self.was_captured = True
            if self.rate_is_stale:  # outside the graph, or else every replay would set it back
                self.write_rate_now()
        elif self.rate_is_stale:
            self.write_rate(call.raw_stream)
        return 0

    cdef int end_update(self, Call call, const uint64_t* bindings) except -1:
        """If another optimizer has left an average, calls would use it and miss this update."""
        cdef Address params = bindings[BIND_PARAMS], inference = bindings[BIND_INFERENCE_PARAMS]
        if not self.averages and inference != params:
            self.device.copy(inference, params, self.params_bytes, call.raw_stream)
        return 0

    @property
    def learning_rate(self):
        """The next update writes a new one. A replay would not, so with a graph the setter does."""
        return self.rate

    @learning_rate.setter
    def learning_rate(self, double rate):
        self.rate, self.rate_is_stale = rate, True
        if self.was_captured:
            self.device.synchronize()
            self.write_rate_now()

    cdef int write_rate(self, Handle stream) except -1:
        """The driver has read pageable memory by the time that it returns."""
        cdef float rate = self.rate
        cdef size_t offset = offset_of("TrainingState", "learning_rate")
        self.device.copy(self.state + offset, <Address>&rate, sizeof(rate), stream)
        self.rate_is_stale = False
        return 0

    cdef int write_rate_now(self) except -1:
        cdef Stream aside = Stream(self.device, blocking=False)
        self.write_rate(aside.raw)
        return self.device.synchronize_stream(aside.raw)
