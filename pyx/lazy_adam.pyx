"""Lazy Adam's step, many tensors a launch; see math/lazy_adam.cuh.

It is compiled for the host's sake, and knows the framework only through Python objects.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t, uintptr_t
from libc.string cimport memset
from libcpp.vector cimport vector

from ngpnet._runtime.device cimport stream_handle
from ngpnet._runtime.inspector cimport Inspector, Plain, are_equal, count_elements, type_code_named
from ngpnet._runtime.program cimport Program
from ngpnet._runtime.bindings cimport BIND_COUNT, BIND_N

from ngpnet.optimizers import lazy_adam as plan


cdef extern from "math/lazy_adam.cuh" namespace "ngpnet":
    struct LazyAdamSettings:
        uint64_t rate_at, beta1_at
        float rate, beta1, beta2_share, epsilon, weight_decay
        float network_rate_factor, network_weight_decay

    struct LazyAdamTensor:
        uint64_t weights, gradients, first_moments, second_moments, counts
        uint64_t size, n_network, has_short_counts
        LazyAdamSettings settings
        uint64_t first_chunk


cdef enum:
    COUNTS = 4  # the last of a `LazyAdamTensor`'s arrays
    N_ARRAYS


cdef uint64_t CHUNK = plan.CHUNK
cdef size_t FEW_TENSORS = plan.FEW_TENSORS, TENSORS_PER_LAUNCH = plan.TENSORS_PER_LAUNCH
cdef int BIND_TENSORS, BIND_SCALE, BIND_FOUND_INF
BIND_TENSORS, BIND_SCALE, BIND_FOUND_INF = plan.BUFFERS
cdef object program_for = plan.program_for
cdef str FIRST_MOMENTS, SECOND_MOMENTS, STEPS
FIRST_MOMENTS, SECOND_MOMENTS, STEPS = plan.STATE_NAMES
cdef int FLOAT32 = type_code_named("float32")
cdef int INT16 = type_code_named("int16"), INT32 = type_code_named("int32")
# Up to this beta, 2^15 steps leave a bias that float32 rounds away. So a count may stop there, and
# int16 spares a ninth of the step's traffic.
cdef double MOST_SHORT_BETA = 2 ** (-25 / 2.0**15)


@cython.final
cdef class LazyUpdate:
    """One step on one device, on pointers. It owns no memory, and checks no address."""

    cdef object device
    cdef LazyAdamSettings settings
    cdef vector[LazyAdamTensor] tensors

    def __cinit__(self, device):
        self.device = device

    cpdef configure(
        self, double rate, double beta1, double beta2, double epsilon, double weight_decay,
        double network_rate_factor, double network_weight_decay, uint64_t rate_at=0,
        uint64_t beta1_at=0,
    ):
        """For the tensors that follow. The last two are as in `LazyAdamSettings`."""
        cdef LazyAdamSettings* to = &self.settings
        to.rate, to.beta1, to.beta2_share, to.epsilon = rate, beta1, 1 - beta2, epsilon
        to.weight_decay, to.network_weight_decay = weight_decay, network_weight_decay
        to.network_rate_factor, to.rate_at, to.beta1_at = network_rate_factor, rate_at, beta1_at

    cpdef add(
        self, uint64_t weights, uint64_t gradients, uint64_t first_moments,
        uint64_t second_moments, uint64_t counts, uint64_t size, uint64_t n_network,
        bint has_short_counts,
    ):
        self.tensors.emplace_back()
        cdef LazyAdamTensor* to = &self.tensors.back()
        to.weights, to.gradients, to.counts = weights, gradients, counts
        to.first_moments, to.second_moments = first_moments, second_moments
        to.has_short_counts = has_short_counts
        to.size, to.n_network, to.settings = size, n_network, self.settings

    cpdef run(self, stream, uint64_t scale=0, uint64_t found_inf=0):
        """Enqueues it, once. Gradients are first divided by the float32 at `scale`, in place.

        Nothing changes if that at `found_inf` is not zero.
        """
        cdef size_t first, i, n_tensors = self.tensors.size()
        cdef size_t per_launch = FEW_TENSORS if n_tensors <= FEW_TENSORS else TENSORS_PER_LAUNCH
        cdef Program program = program_for(self.device, per_launch)
        cdef uint64_t bindings[BIND_COUNT]
        self.tensors.resize((n_tensors + per_launch - 1) // per_launch * per_launch)
        for first in range(0, n_tensors, per_launch):
            memset(bindings, 0, sizeof(bindings))
            for i in range(first, first + per_launch):
                self.tensors[i].first_chunk = bindings[BIND_N] if i < n_tensors else UINT64_MAX
                bindings[BIND_N] += (self.tensors[i].size + CHUNK - 1) // CHUNK
            bindings[BIND_TENSORS] = <uintptr_t>&self.tensors[first]
            bindings[BIND_SCALE], bindings[BIND_FOUND_INF] = scale, found_inf
            program.launch(bindings, 0, stream_handle(program.device, stream))


@cython.final
cdef class LazySteps:
    """Those of one optimizer, on tensors. `framework` is as in ngpnet/torch/lazy_adam.py."""

    cdef Inspector inspector
    cdef object place, conform, is_on_gpu, float32_on, network_size, mark_written
    cdef dict network_sizes  # by a parameter's `id`, each with that parameter

    def __init__(self, framework):
        self.inspector, self.place = framework.inspector, framework.place
        self.is_on_gpu, self.float32_on = framework.is_on_gpu, framework.float32_on
        self.conform, self.mark_written = framework.conform, framework.mark_written
        self.network_size, self.network_sizes = framework.network_size, {}

    def take(self, groups, states, scale, found_inf):
        """Checks everything before it enqueues any work. The last two are tensors or None."""
        cdef dict batches = {}  # by GPU
        earlier, self.network_sizes = self.network_sizes, {}  # lets go of any that were taken out
        for group in groups:
            for param in group["params"]:
                key = <uintptr_t><void*>param
                known = earlier.get(key) or (self.network_size(param), param)
                self.network_sizes[key], gradient = known, param.grad
                if gradient is None:
                    continue
                gpu = param.get_device()
                if gpu not in batches:
                    batches[gpu] = Batch(self, gpu)
                (<Batch>batches[gpu]).add(param, gradient, states[param], group, known[0])
        for batch in batches.values():
            (<Batch>batch).run(scale, found_inf)


@cython.final
@cython.internal
cdef class Batch:
    """One step's work on one device."""

    cdef LazySteps steps
    cdef LazyUpdate update
    cdef object device, stream
    cdef object group  # for which `update` is configured
    cdef bint allows_short_counts  # by that group's betas
    cdef list params
    cdef list stand_ins  # parameters with gaps, and their dense copies
    cdef list copies  # which must last until the work is enqueued

    def __cinit__(self, LazySteps steps, gpu):
        self.device, name, self.stream = steps.place(gpu)
        self.steps, self.update = steps, LazyUpdate(name)
        self.params, self.stand_ins, self.copies = [], [], []

    cdef int add(self, param, gradient, state, group, uint64_t n_network) except -1:
        cdef Plain found[N_ARRAYS]
        if group is not self.group:
            self.configure(group)
        arrays = (
            param, gradient, state.get(FIRST_MOMENTS), state.get(SECOND_MOMENTS), state.get(STEPS)
        )
        if self.are_ready(arrays, found):
            size, is_short = count_elements(&found[0].shape), found[COUNTS].type_code == INT16
        else:
            arrays = self.steps.conform(param, gradient, state, self.allows_short_counts)
            size, is_short = param.numel(), arrays[COUNTS].element_size() == 2
            for i in range(<int>N_ARRAYS):
                found[i].address = arrays[i].data_ptr()
            self.copies.append(arrays)
            if arrays[0] is not param:
                self.stand_ins.append((param.detach(), arrays[0]))
        self.update.add(
            found[0].address, found[1].address, found[2].address, found[3].address,
            found[COUNTS].address, size, n_network, is_short,
        )
        self.params.append(param)
        return 0

    cdef bint are_ready(self, tuple arrays, Plain* found) except -1:
        """Whether all are plain, of one shape on one device, and of the types that they need."""
        for i in range(<int>N_ARRAYS):
            if not self.steps.inspector.is_plain(arrays[i], &found[i]):
                return False
            if found[i].gpu != found[0].gpu or not are_equal(&found[i].shape, &found[0].shape):
                return False
            if i != COUNTS and found[i].type_code != FLOAT32:
                return False
        cdef int of_counts = found[COUNTS].type_code
        return of_counts == INT32 or (of_counts == INT16 and self.allows_short_counts)

    cdef int configure(self, group) except -1:
        self.group = group
        beta1, beta2 = group["betas"]
        (rate, rate_at), (beta1, beta1_at) = self.number(group["lr"]), self.number(beta1)
        self.allows_short_counts = beta1 <= MOST_SHORT_BETA and beta2 <= MOST_SHORT_BETA
        decay, network_decay = group["weight_decay"], group["network_weight_decay"]
        self.update.configure(
            rate, beta1, beta2, group["eps"], decay, group["network_lr_factor"],
            decay if network_decay is None else network_decay, rate_at, beta1_at,
        )
        return 0

    cdef tuple number(self, value):
        """Its value, or else its address, if only a wait could read it."""
        if type(value) is float or not self.steps.is_on_gpu(value):
            return value, 0
        return 0, self.address_of(value)

    cdef uint64_t address_of(self, number) except? 1:
        if number is None:
            return 0
        self.copies.append(self.steps.float32_on(self.device, number))
        return self.copies[-1].data_ptr()

    cdef int run(self, scale, found_inf) except -1:
        self.update.run(self.stream(), self.address_of(scale), self.address_of(found_inf))
        for weights, dense in self.stand_ins:
            weights.copy_(dense)
        self.steps.mark_written(self.params)
        return 0
