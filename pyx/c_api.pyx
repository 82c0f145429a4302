# cython: cdivision=True
"""The table that ngpnet.h declares. What it points to runs without Python and without the GIL."""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from libcpp.string cimport string
from libcpp.vector cimport vector
from ngpnet_api cimport *

from ngpnet._runtime.call cimport FIELD_BITS, ROW_BITS, ByteRange, ByteRanges, add_range, may_use
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.program cimport Program, aligned
from ngpnet._runtime.runner cimport (
    BACKWARD, DOUBLE_BACKWARD, FORWARD, TRIPLE_BACKWARD, Buffer, variant_of
)
from ngpnet._runtime.bindings cimport *

from ngpnet.plan.program import Binding
from ngpnet.variants import OPTIONAL, PASSES


cdef extern from * nogil:
    "static thread_local char error_text[256];"
    char error_text[256]


cdef extern from "ngpnet.h" nogil:
    const size_t FIRST_ARGUMENTS "(offsetof(NgpnetArguments, active_levels) + 8)"  # in version 1


cdef enum:
    LARGEST_ARGUMENTS = 4096  # in bytes; a greater size was never set by any version


# The declarations of ngpnet/variants.py, in a form that needs no GIL.
cdef vector[string] BINDING_NAMES = [binding.name.lower().encode() for binding in Binding]
cdef vector[string] KIND_NAMES = map(str.encode, PASSES), OPTIONAL_NAMES = map(str.encode, OPTIONAL)
cdef vector[vector[int]] PASS_BINDINGS = PASSES.values()
cdef int N_VARIANTS = len(PASSES) << len(OPTIONAL)
cdef dict DTYPES = {
    "float16": NGPNET_FLOAT16, "bfloat16": NGPNET_BFLOAT16, "float32": NGPNET_FLOAT32,
}

# `release` may not touch a Python object. So a table whose address was given out stays here until
# Python, when it next lends or abandons one, finds that it has no holder.
cdef set lent = set()


@cython.no_gc
cdef class Table:
    """Functions for C, which last while anyone holds them."""

    def __cinit__(self, *arguments):
        self.holders.store(1)

    cdef size_t lend(self, const void* functions) except 0:
        free_unheld()
        lent.add(self)
        return <size_t>functions

    cdef void abandon(self) noexcept:
        """Ends the owner's hold."""
        self.holders.fetch_sub(1)
        if self in lent:
            free_unheld()


@cython.final
@cython.no_gc
cdef class CApi(Table):
    """A field's table, and all that its functions need."""

    def __init__(self, spec, FieldRunner runner):
        """Its one holder is the field."""
        self.runner, self.programs = runner, []
        self.prepared_kinds.store(0)
        self.prepared = <atomic[size_t]*>calloc(N_VARIANTS, sizeof(atomic[size_t]))
        if not self.prepared:
            raise MemoryError
        cdef NgpnetApi* table = &self.table
        table.version, table.size = NGPNET_API_VERSION, sizeof(NgpnetApi)
        table.field = <NgpnetField*><void*>self
        table.n_input_dims, table.n_params = spec.layout.n_input_dims, spec.layout.n_params
        table.n_output_dims = spec.layout.n_output_dims
        table.output_dtype, table.param_dtype = DTYPES[spec.output_dtype], DTYPES[spec.param_dtype]
        table.input_dtype = DTYPES[spec.input_dtype]
        table.device = runner.device.ordinal if runner.device.is_gpu else -1
        table.forward, table.backward, table.double_backward = forward, backward, double_backward
        table.triple_backward = triple_backward
        table.saved_bytes, table.workspace_bytes = saved_bytes, workspace_bytes
        table.saved_bytes_of_fields = saved_bytes_of_fields
        table.workspace_bytes_of_fields = workspace_bytes_of_fields
        table.last_error, table.retain, table.release = last_error, retain_field, release_field

    def __dealloc__(self):
        free(self.prepared)

    cdef int publish(self, list variants, list programs) except -1:
        """Allows calls of `variants`. `programs` are theirs, loaded, unless none has any work."""
        cdef int variant
        for variant, program in zip(variants, programs):
            if not self.prepared[variant].load():
                self.programs.append(program)
                self.prepared[variant].store(<size_t><void*>program)
        for variant in variants:
            self.prepared_kinds.fetch_or(1ULL << (variant >> OPTIONAL_NAMES.size()))
        return 0


cdef void retain(void* table) noexcept nogil:
    if table:
        (<Table>table).holders.fetch_add(1)


cdef void release(void* table) noexcept nogil:
    if table:
        (<Table>table).holders.fetch_sub(1)


cdef int free_unheld() except -1:
    lent.difference_update([api for api in list(lent) if (<Table>api).holders.load() <= 0])
    return 0


# ---- The table's functions

cdef int forward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, FORWARD, arguments) if field else null(b"field")


cdef int backward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, BACKWARD, arguments) if field else null(b"field")


cdef int double_backward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, DOUBLE_BACKWARD, arguments) if field else null(b"field")


cdef int triple_backward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, TRIPLE_BACKWARD, arguments) if field else null(b"field")


cdef int saved_bytes(NgpnetField* field, int64_t n, size_t* size) noexcept nogil:
    return saved_bytes_of_fields(field, n, 1, size)


cdef int workspace_bytes(NgpnetField* field, int64_t n, size_t* size) noexcept nogil:
    return workspace_bytes_of_fields(field, n, 1, size)


cdef int saved_bytes_of_fields(
    NgpnetField* field, int64_t n, int64_t n_fields, size_t* size
) noexcept nogil:
    cdef int status = check_query(field, n, n_fields, size)
    if not status:
        size[0] = (<CApi><void*>field).runner.saved_bytes(n, max(n_fields, 1))
    return status


cdef int workspace_bytes_of_fields(
    NgpnetField* field, int64_t n, int64_t n_fields, size_t* size
) noexcept nogil:
    cdef int status = check_query(field, n, n_fields, size)
    return status or largest_workspace(<CApi><void*>field, n, max(n_fields, 1), size)


cdef const char* last_error() noexcept nogil:
    return error_text


cdef void retain_field(NgpnetField* field) noexcept nogil:
    retain(field)


cdef void release_field(NgpnetField* field) noexcept nogil:
    release(field)


# ---- Sizes

cdef int check_query(NgpnetField* field, int64_t n, int64_t n_fields, size_t* size) noexcept nogil:
    return null(b"field") if not field else check_counts(n, n_fields) if size else null(b"bytes")


cdef int largest_workspace(CApi api, int64_t n, int64_t n_fields, size_t* size) noexcept nogil:
    cdef size_t most = 0
    if not api.prepared_kinds.load():
        return not_prepared(b"the field", 0)
    for variant in range(N_VARIANTS):
        program = <void*>api.prepared[variant].load()
        if program:
            most = max(most, (<Program>program).scratch_up_to(n, n_fields))
    size[0] = most
    return NGPNET_OK


# ---- Passes

cdef int run(CApi api, int kind, const NgpnetArguments* arguments) noexcept nogil:
    cdef uint64_t bindings[BIND_COUNT]
    cdef Claims claims
    cdef NgpnetArguments given
    cdef int status = read_struct(arguments, &given)
    if status:
        return status
    if not api.prepared_kinds.load() >> kind & 1:
        return not_prepared(KIND_NAMES[kind].c_str(), kind << OPTIONAL_NAMES.size())
    read_arguments(api, kind, &given, bindings, &claims)
    status = check_present(api, kind, &given, bindings) or claims.status
    if status or not api.runner.has_results(bindings):
        return status
    if not api.runner.has_work(kind, bindings):
        status = api.runner.fill_zeros(bindings, given.stream)
        return from_status(api.runner.device, KIND_NAMES[kind].c_str(), status)
    cdef int variant = variant_of(kind, bindings)
    cdef void* program = <void*>api.prepared[variant].load()
    if not program:
        return not_prepared(KIND_NAMES[kind].c_str(), variant)

    cdef size_t size = (<Program>program).scratch_bytes(given.n, given.n_fields)
    cdef Address scratch = claim(
        api.runner.device, &claims, b"workspace", given.workspace, size, 1, True
    )
    if scratch:
        status = check_size(b"workspace", given.workspace_bytes, size) or claims.status
    if status:
        return status
    status = (<Program>program).execute(bindings, scratch, given.stream)
    return from_status(api.runner.device, KIND_NAMES[kind].c_str(), status)


cdef void read_arguments(
    CApi api, int kind, const NgpnetArguments* given, uint64_t* bindings, Claims* claims
) noexcept nogil:
    cdef const void* starts[BIND_COUNT]
    cdef const Buffer* buffer
    starts[BIND_X], starts[BIND_DX], starts[BIND_DDX] = given.x, given.dx, given.ddx
    starts[BIND_Y], starts[BIND_DY], starts[BIND_DDY] = given.y, given.dy, given.ddy
    starts[BIND_PARAMS], starts[BIND_DPARAMS] = given.params, given.dparams
    starts[BIND_DDPARAMS], starts[BIND_SAVED] = given.ddparams, given.saved
    starts[BIND_U], starts[BIND_V] = given.u, given.v

    memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
    claims.ranges.count, claims.status = 0, NGPNET_OK
    bindings[BIND_N], bindings[BIND_SEED] = given.n, given.seed
    bindings[BIND_N_FIELDS] = given.n_fields
    bindings[BIND_ACCUMULATE] = given.accumulate != 0
    bindings[BIND_ACTIVE_LEVELS] = INT32_MAX
    if given.limit_levels:
        bindings[BIND_ACTIVE_LEVELS] = min(given.active_levels, INT32_MAX)
    bindings[BIND_ROW_LIMIT] = claim(
        api.runner.device, claims, b"row_limit", given.row_limit, 4 * given.n_fields, 4, False
    )
    for binding in PASS_BINDINGS[kind]:
        name, start = BINDING_NAMES[binding].c_str(), starts[binding]
        buffer = &api.runner.buffers[binding]
        if binding == BIND_SAVED:
            size = api.runner.saved_bytes(given.n, given.n_fields)
            bindings[binding] = aligned(
                claim(api.runner.device, claims, name, start, size, 1, kind == FORWARD)
            )
        else:
            size, item = api.runner.buffer_bytes(binding, bindings), buffer.item_bytes
            bindings[binding] = claim(
                api.runner.device, claims, name, start, size, item, buffer.is_result
            )


# ---- Checks. Each that returns an int gives NGPNET_OK, or another code after setting `last_error`.

cdef int check_present(
    CApi api, int kind, const NgpnetArguments* given, const uint64_t* bindings
) noexcept nogil:
    cdef int missing = api.runner.missing_binding(kind, bindings)
    if missing:
        return null(BINDING_NAMES[missing].c_str())
    if not bindings[BIND_SAVED]:
        return NGPNET_OK
    if kind == FORWARD and not given.y:
        return invalid(b"%s is null, but is required to fill saved", b"y")
    return check_size(b"saved", given.saved_bytes, api.runner.saved_bytes(given.n, given.n_fields))


cdef Address claim(
    Device device, Claims* claims, const char* name, const void* start, size_t size,
    size_t alignment, bint written,
) noexcept nogil:
    """The address of a buffer, or 0 if it is absent or empty. A fault goes to `claims.status`."""
    cdef Address address = <Address>start if size else 0
    cdef ByteRange used = ByteRange(address, address + size, written, name)
    if address and not claims.status:
        claims.status = check_range(device, &claims.ranges, used, alignment)
    return address


cdef int check_range(
    Device device, ByteRanges* earlier, ByteRange used, size_t alignment
) noexcept nogil:
    cdef const char* name = <const char*>used.name
    if not may_use(device, used.start, used.end - used.start):
        return invalid(b"%s points to memory that is not on the field's device", name)
    if used.start % alignment:
        return invalid(b"%s is not aligned to its elements", name)
    cdef const char* other = <const char*>add_range(earlier, used)
    if not other:
        return NGPNET_OK
    snprintf(error_text, sizeof(error_text), b"%s overlaps %s, and one of them is written",
             name, other)
    return NGPNET_INVALID_ARGUMENT


cdef int read_struct(const NgpnetArguments* theirs, NgpnetArguments* ours) noexcept nogil:
    """Copies that of any version. What an earlier one lacks is zero."""
    cdef size_t i
    if not theirs:
        return null(b"arguments")
    if not FIRST_ARGUMENTS <= theirs.size <= LARGEST_ARGUMENTS:
        return invalid(b"%s must be sizeof(NgpnetArguments)", b"size")
    for i in range(sizeof(NgpnetArguments), theirs.size):
        if (<const char*>theirs)[i]:
            return invalid(b"%s sets a member that needs a later ngpnet", b"arguments")
    memset(ours, 0, sizeof(NgpnetArguments))
    memcpy(ours, theirs, min(theirs.size, sizeof(NgpnetArguments)))
    if ours.limit_levels and ours.active_levels < 0:
        return invalid(b"%s must not be negative", b"active_levels")
    ours.n_fields = ours.n_fields or 1
    return check_counts(ours.n, ours.n_fields)


cdef int check_counts(int64_t n, int64_t n_fields) noexcept nogil:
    return (
        check_count(b"n_fields", n_fields, 1LL << FIELD_BITS)
        or check_count(b"n", n, (1LL << ROW_BITS) // max(n_fields, 1))
    )


cdef int check_count(const char* name, long long count, long long most) noexcept nogil:
    if 0 <= count <= most:
        return NGPNET_OK
    snprintf(error_text, sizeof(error_text), b"%s is %lld, but must be from 0 to %lld",
             name, count, most)
    return NGPNET_INVALID_ARGUMENT


cdef int check_size(const char* name, size_t size, size_t needed) noexcept nogil:
    if size >= needed:
        return NGPNET_OK
    snprintf(error_text, sizeof(error_text), b"%s_bytes is %zu, but must be at least %zu",
             name, size, needed)
    return NGPNET_INVALID_ARGUMENT


# ---- Errors

cdef int not_prepared(const char* what, int variant) noexcept nogil:
    cdef size_t room = sizeof(error_text)
    cdef int i, at = snprintf(error_text, room, b"%s", what)
    cdef const char* joint = b" with"
    for i in range(<int>OPTIONAL_NAMES.size()):
        if variant >> i & 1:
            at += snprintf(error_text + at, room - at, b"%s %s", joint, OPTIONAL_NAMES[i].c_str())
            joint = b","
    cdef const char* passes = b""
    if variant >> OPTIONAL_NAMES.size() == TRIPLE_BACKWARD:
        passes = b'"triple_backward"'
    snprintf(error_text + at, room - at,
             b" is not prepared: call field.prepare(%s) in Python first", passes)
    return NGPNET_NOT_PREPARED


cdef int from_status(Device device, const char* doing, Status status) noexcept nogil:
    cdef const char* name = NULL
    if not status:
        return NGPNET_OK
    if not device.is_gpu:
        return fail(NGPNET_OUT_OF_MEMORY, b"no memory for %s", doing)
    device.context.driver.error_name(status, &name)
    snprintf(error_text, sizeof(error_text), b"the driver failed with error %d (%s)",
             status, name if name else <const char*>b"unknown")
    return NGPNET_OUT_OF_MEMORY if status == STATUS_OUT_OF_MEMORY else NGPNET_CUDA_ERROR


cdef int null(const char* name) noexcept nogil:
    return invalid(b"%s is required, but is null", name)


cdef int invalid(const char* pattern, const char* name) noexcept nogil:
    return fail(NGPNET_INVALID_ARGUMENT, pattern, name)


cdef int fail(int code, const char* pattern, const char* name) noexcept nogil:
    snprintf(error_text, sizeof(error_text), pattern, name)
    return code
