"""Runs a pass: chooses the back end, keeps the programs, and writes zeros where there is no work.

A call is an array of `Binding` values. Its `kind` is a position in `PASSES` of ngpnet/variants.py.
"""

cimport cython
from libc.string cimport memcpy

from ngpnet._runtime.call cimport FLAT
from ngpnet._runtime.device cimport get_device
from ngpnet._runtime.driver cimport Address
from ngpnet._runtime.program cimport GpuProgram, bytes_of, read_bindings, with_room_to_align
from ngpnet._runtime.bindings cimport *

from functools import cache, partial

import ngpnet.plan
from ngpnet._runtime.cpu import CpuPass
from ngpnet.dtypes import ITEM_BYTES
from ngpnet.plan.program import Binding
from ngpnet.variants import OPTIONAL, PASS_NAMES, PASSES, TANGENTS, field_buffers, pass_of

FORWARD, BACKWARD = PASS_NAMES.index("forward"), PASS_NAMES.index("backward")
DOUBLE_BACKWARD = PASS_NAMES.index("double_backward")
TRIPLE_BACKWARD = PASS_NAMES.index("triple_backward")
cdef tuple NAMES = tuple([binding.name.lower() for binding in Binding])
cdef vector[int] OPTIONAL_BINDINGS = OPTIONAL.values()
cdef vector[vector[int]] TANGENT_BINDINGS = [set(TANGENTS) & set(each) for each in PASSES.values()]


cdef class Runner:
    """The programs of one handle, each made at the first use of its variant, which is any key.

    On a GPU `make_plan(limits, variant)` gives a `Plan`, and on the CPU `make_cpu_program(variant)`
    a `Program`. `buffers` maps bindings to `Buffer`s, and has at least the results and all of
    which each field has its own.
    """

    def __init__(self, device, make_plan, make_cpu_program, dict buffers):
        """Plans and compiles nothing."""
        cdef int binding
        self.device, self.programs, self.declared = get_device(device), {}, buffers
        self.make_plan, self.make_cpu_program = make_plan, make_cpu_program
        for binding, (width, dtype, per_row, written) in buffers.items():
            self.buffers[binding] = Buffer(width, ITEM_BYTES[dtype], per_row, written, <void*>dtype)
            size = ITEM_BYTES[dtype] * width
            self.extents[binding] = Extent(0 if per_row else size, size if per_row else 0, 0)
            if written:
                self.results.push_back(binding)

    cdef Program program(self, variant):
        cdef Program program = self.programs.get(variant)
        if program is None:
            if self.device.is_gpu:
                program = GpuProgram(self.make_plan(self.device.limits, variant), self.device)
            else:
                program = self.make_cpu_program(variant)
            memcpy(program.extents, self.extents, sizeof(self.extents))
            self.programs[variant] = program
        return program

    def prepare(self, variants):
        """The programs of `variants`, with their kernels compiled in one parallel batch."""
        cdef Program program
        programs = [self.program(variant) for variant in variants]
        kernels = [kernel for program in programs for kernel in program.kernels]
        if kernels:
            self.device.load(kernels)
        for program in programs:
            program.load()
        return programs

    def compile_ahead(self, variants):
        """Has their kernels compiled in the background. A call, or `prepare`, loads them."""
        for variant in variants if self.device.is_gpu else ():
            self.program(variant).compile_ahead()

    def workspace_bytes(self, variants, int64_t n, int64_t n_fields=1):
        """The size that serves all of `variants` for up to `n_fields` fields of up to `n` rows."""
        return max([0] + [self.program(each).scratch_up_to(n, n_fields) for each in variants])

    def forget(self):
        """Drops the programs, in place, since another thread may be in the middle of a lookup."""
        self.programs.clear()

    # ---- Running

    def run_variant(self, Call call, variant, dict values, workspace=None):
        """Enqueues a call with these bindings, unless it has no result."""
        cdef uint64_t bindings[BIND_COUNT]
        read_bindings(values, bindings)
        self.run(call, variant, bindings, workspace)

    cdef int run(self, Call call, variant, uint64_t* bindings, workspace) except -1:
        if not self.has_results(bindings):
            return 0
        cdef Program program = self.program(variant)
        cdef size_t size = program.scratch_bytes(bindings[BIND_N], bindings[BIND_N_FIELDS])
        cdef Address scratch = call.bytes("workspace", workspace, size, True)
        return program.launch(bindings, scratch, call.raw_stream)

    # ---- Buffers

    cdef int read(self, Call call, uint64_t* bindings, int binding, buffer) except -1:
        """Checks a caller's array or pointer against its declaration, and binds it."""
        cdef const Buffer* to = &self.buffers[binding]
        cdef int64_t rows = <int64_t>bindings[BIND_N] if to.per_row else <int64_t>FLAT
        bindings[binding] = call.matrices(
            NAMES[binding], buffer, bindings[BIND_N_FIELDS], rows, to.width, <str>to.dtype,
            to.item_bytes, to.is_result,
        )
        return 0

    cdef size_t buffer_bytes(self, int binding, const uint64_t* bindings) noexcept nogil:
        return bindings[BIND_N_FIELDS] * bytes_of(&self.extents[binding], bindings[BIND_N])

    cdef bint has_results(self, const uint64_t* bindings) noexcept nogil:
        for binding in self.results:
            if bindings[binding]:
                return True
        return False

    cdef Status fill_zeros(self, uint64_t* bindings, Handle stream) noexcept nogil:
        """A call without work overwrites its results with zeros, but adds nothing to `dparams`."""
        cdef Status status = 0
        cdef int binding
        for binding in self.results:
            if bindings[binding] and not (binding == BIND_DPARAMS and bindings[BIND_ACCUMULATE]):
                size = self.buffer_bytes(binding, bindings)
                status = status or self.device.fill_zeros(bindings[binding], size, stream)
        return status

    cdef int write_zeros(self, uint64_t* bindings, Handle stream) except -1:
        with nogil:
            status = self.fill_zeros(bindings, stream)
        return self.device.check(status, "zeroing")


@cython.final
cdef class FieldRunner(Runner):
    """For the passes of a field. Its variants are the numbers of ngpnet/variants.py."""

    def __init__(self, device, spec):
        """`spec` is a `FieldSpec`."""
        cpu_pass = cache(partial(CpuPass, spec))  # which serves all variants of its name
        super().__init__(
            device,
            lambda limits, variant: ngpnet.plan.plan_pass(spec, limits, pass_of(variant)),
            lambda variant: cpu_pass(pass_of(variant).name),
            field_buffers(spec),
        )
        if self.device.is_gpu:
            self.saved_per_tile = ngpnet.plan.saved_bytes_per_tile(spec, self.device.limits)
            slopes_per_tile = ngpnet.plan.slope_bytes_per_tile(spec, self.device.limits)
            self.extents[BIND_SLOPES].per_tile = slopes_per_tile
        self.extents[BIND_SAVED].per_tile = self.saved_per_tile

    cdef size_t saved_bytes(self, int64_t n, int64_t n_fields) noexcept nogil:
        return with_room_to_align(n_fields * bytes_of(&self.extents[BIND_SAVED], n))

    cdef int missing_binding(self, int kind, const uint64_t* bindings) noexcept nogil:
        """The binding of an input that the call needs but lacks, or else 0."""
        if bindings[BIND_N] == 0 or bindings[BIND_N_FIELDS] == 0:
            return 0
        if self.buffers[BIND_X].width and not bindings[BIND_X]:
            return BIND_X
        if self.buffers[BIND_PARAMS].width and not bindings[BIND_PARAMS]:
            return BIND_PARAMS
        cdef bint needs_dy = bindings[BIND_DX] != 0 or bindings[BIND_DPARAMS] != 0
        if needs_dy and self.buffers[BIND_DY].width and not bindings[BIND_DY]:
            return BIND_DY
        if kind == TRIPLE_BACKWARD and not (bindings[BIND_U] and bindings[BIND_V]):
            return BIND_V if bindings[BIND_U] else BIND_U
        return 0

    cdef bint has_work(self, int kind, const uint64_t* bindings) noexcept nogil:
        if bindings[BIND_N] == 0 or self.buffers[BIND_Y].width == 0:
            return False
        for binding in TANGENT_BINDINGS[kind]:
            if bindings[binding]:
                return True
        return TANGENT_BINDINGS[kind].empty()

    cdef int run_pass(self, Call call, int kind, uint64_t* bindings, workspace) except -1:
        if not self.has_work(kind, bindings):
            return self.write_zeros(bindings, call.raw_stream)
        return self.run(call, variant_of(kind, bindings), bindings, workspace)

    def run_named(self, Call call, str name, dict values, workspace):
        """Enqueues the pass of that name, with these bindings."""
        cdef uint64_t bindings[BIND_COUNT]
        read_bindings(values, bindings)
        self.run_pass(call, PASS_NAMES.index(name), bindings, workspace)


cdef int variant_of(int kind, const uint64_t* bindings) noexcept nogil:
    cdef size_t i
    cdef int variant = kind << OPTIONAL_BINDINGS.size()
    for i in range(OPTIONAL_BINDINGS.size()):
        if bindings[OPTIONAL_BINDINGS[i]]:
            variant |= 1 << i
    return variant
