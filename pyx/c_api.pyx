# cython: cdivision=True
"""The table that ngpnet.h declares. What it points to runs without Python and without the GIL."""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t
from libc.stdio cimport snprintf
from libc.string cimport memset
from ngpnet_api cimport *

from ngpnet._runtime.call cimport ROW_BITS, may_use
from ngpnet._runtime.context cimport Context, Visit, enter, leave
from ngpnet._runtime.device cimport Device
from ngpnet._runtime.driver cimport *
from ngpnet._runtime.program cimport (
    Program, aligned, execute, scratch_bytes, tiles_in, with_room_to_align, workspace_up_to,
)
from ngpnet._runtime.spans cimport Span, add_span

cdef dict DTYPES = {
    "float16": NGPNET_FLOAT16, "bfloat16": NGPNET_BFLOAT16, "float32": NGPNET_FLOAT32,
}
cdef int[6] OPTIONAL = [BIND_SAVED, BIND_DDX, BIND_DDPARAMS, BIND_DX, BIND_DPARAMS, BIND_DDY]
cdef (const char*)[3] KIND_NAMES = [b"forward", b"backward", b"double_backward"]

# `release` may not touch a Python object. So a table whose address was given out stays here until
# Python, when it next lends or abandons one, finds that it has no holder.
cdef set lent = set()


@cython.final
@cython.no_gc
cdef class CApi:
    """A field's table, and all that its functions need."""

    def __cinit__(self, spec, Device place, CpuField cpu, size_t saved_per_tile):
        self.place, self.cpu, self.saved_per_tile, self.programs = place, cpu, saved_per_tile, []
        self.holders.store(1)  # the field
        for kind in range(3):
            self.prepared[kind].store(0)
        cdef NgpnetApi* table = &self.table
        table.version, table.size = NGPNET_API_VERSION, sizeof(NgpnetApi)
        table.field = <NgpnetField*><void*>self
        table.n_input_dims, table.n_params = spec.layout.n_input_dims, spec.layout.n_params
        table.n_output_dims = spec.layout.n_output_dims
        table.output_dtype, table.param_dtype = DTYPES[spec.output_dtype], DTYPES[spec.param_dtype]
        table.device = place.ordinal if place.is_gpu else -1
        table.forward, table.backward, table.double_backward = forward, backward, double_backward
        table.saved_bytes, table.workspace_bytes = saved_bytes, workspace_bytes
        table.last_error, table.retain, table.release = last_error, retain, release

    cdef int publish(self, PassKind kind, int variant, program) except -1:
        """Allows calls of one variant. `program` is None where no kernel runs."""
        if program is not None and not self.plans[<int>kind][variant]:
            self.programs.append(program)
            self.plans[<int>kind][variant] = &(<Program>program).plan
        self.prepared[<int>kind].fetch_or(1ULL << variant)
        return 0

    cdef size_t lend(self) except 0:
        free_unheld()
        lent.add(self)
        return <size_t>&self.table

    cdef void abandon(self) noexcept:
        """Ends the field's own hold."""
        self.holders.fetch_sub(1)
        if self in lent:
            free_unheld()


cdef int free_unheld() except -1:
    lent.difference_update([api for api in list(lent) if (<CApi>api).holders.load() <= 0])
    return 0


cdef int variant_of(const uint64_t* bindings) noexcept nogil:
    cdef int i, variant = 0
    for i in range(6):
        variant |= (bindings[OPTIONAL[i]] != 0) << i
    return variant


cdef int run_on_cpu(CpuField cpu, PassKind kind, const uint64_t* bindings) noexcept nogil:
    if kind == FORWARD:
        return cpu.forward(bindings)
    return cpu.backward(bindings) if kind == BACKWARD else cpu.double_backward(bindings)


# ---- The table's functions

cdef int forward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, FORWARD, arguments) if field else null(b"field")


cdef int backward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, BACKWARD, arguments) if field else null(b"field")


cdef int double_backward(NgpnetField* field, const NgpnetArguments* arguments) noexcept nogil:
    return run(<CApi><void*>field, DOUBLE_BACKWARD, arguments) if field else null(b"field")


cdef int saved_bytes(NgpnetField* field, int64_t n, size_t* size) noexcept nogil:
    cdef int status = check_query(field, n, size)
    if not status:
        size[0] = saved_size(<CApi><void*>field, n)
    return status


cdef int workspace_bytes(NgpnetField* field, int64_t n, size_t* size) noexcept nogil:
    return check_query(field, n, size) or largest_workspace(<CApi><void*>field, n, size)


cdef void retain(NgpnetField* field) noexcept nogil:
    if field:
        (<CApi><void*>field).holders.fetch_add(1)


cdef void release(NgpnetField* field) noexcept nogil:
    if field:
        (<CApi><void*>field).holders.fetch_sub(1)


# ---- Sizes

cdef int check_query(NgpnetField* field, int64_t n, size_t* size) noexcept nogil:
    return null(b"field") if not field else null(b"bytes") if not size else check_rows(n)


cdef size_t saved_size(CApi api, int64_t n) noexcept nogil:
    return with_room_to_align(tiles_in(n) * api.saved_per_tile)


cdef int largest_workspace(CApi api, int64_t n, size_t* size) noexcept nogil:
    cdef const Plan* plan
    cdef size_t most = 0
    cdef int kind, variant
    cdef uint64_t prepared, any_prepared = 0
    for kind in range(3):
        prepared = api.prepared[kind].load()
        any_prepared |= prepared
        for variant in range(VARIANTS):
            plan = api.plans[kind][variant] if prepared >> variant & 1 else NULL
            if plan:
                most = max(most, workspace_up_to(plan, n))
    if not any_prepared:
        return not_prepared(b"the field", 0)
    size[0] = most
    return NGPNET_OK


# ---- Passes

cdef int run(CApi api, PassKind kind, const NgpnetArguments* given) noexcept nogil:
    cdef uint64_t bindings[BIND_COUNT]
    cdef Claims claims
    cdef int status = check_struct(given)
    if status:
        return status
    cdef uint64_t prepared = api.prepared[<int>kind].load()
    if not prepared:
        return not_prepared(KIND_NAMES[<int>kind], 0)
    read_bindings(api, kind, given, bindings, &claims)
    status = check_present(api, kind, given, bindings) or claims.status
    if status or not (bindings[BIND_Y] or bindings[BIND_DX] or bindings[BIND_DPARAMS] or bindings[BIND_DDY]):
        return status
    cdef bint has_tangents = bindings[BIND_DDX] or bindings[BIND_DDPARAMS]
    if not (given.n and api.table.n_output_dims) or (kind == DOUBLE_BACKWARD and not has_tangents):
        return write_zeros(api, given, bindings)
    cdef int variant = variant_of(bindings)
    if not prepared >> variant & 1:
        return not_prepared(KIND_NAMES[<int>kind], variant)
    if not api.place.is_gpu:
        if run_on_cpu(api.cpu, kind, bindings):
            return fail(NGPNET_OUT_OF_MEMORY, b"no memory for %s", KIND_NAMES[<int>kind])
        return NGPNET_OK

    cdef const Plan* plan = api.plans[<int>kind][variant]
    cdef size_t size = with_room_to_align(scratch_bytes(plan, given.n))
    cdef Address scratch = claim(&claims, b"workspace", given.workspace, size, 1, True)
    if scratch:
        status = check_size(b"workspace", given.workspace_bytes, size) or claims.status
    cdef const Context* context = &api.place.context
    return status or from_driver(context, execute(context, plan, bindings, scratch, given.stream))


cdef void read_bindings(
    CApi api, PassKind kind, const NgpnetArguments* given, uint64_t* bindings, Claims* claims
) noexcept nogil:
    cdef size_t output = item_bytes(api.table.output_dtype)
    cdef size_t param = item_bytes(api.table.param_dtype), n_params = api.table.n_params
    cdef size_t n_in = given.n * api.table.n_input_dims, n_out = given.n * api.table.n_output_dims
    memset(bindings, 0, BIND_COUNT * sizeof(uint64_t))
    claims.spans.count, claims.device, claims.status = 0, <void*>api.place, NGPNET_OK
    bindings[BIND_N], bindings[BIND_SEED] = given.n, given.seed
    bindings[BIND_ACCUMULATE] = given.accumulate != 0
    bindings[BIND_ACTIVE_LEVELS] = INT32_MAX
    if given.limit_levels:
        bindings[BIND_ACTIVE_LEVELS] = min(given.active_levels, INT32_MAX)
    bindings[BIND_ROW_LIMIT] = claim(claims, b"row_limit", given.row_limit, 1, 4, False)
    bindings[BIND_X] = claim(claims, b"x", given.x, n_in, 4, False)
    bindings[BIND_PARAMS] = claim(claims, b"params", given.params, n_params, param, False)
    cdef size_t size = saved_size(api, given.n)
    bindings[BIND_SAVED] = aligned(claim(claims, b"saved", given.saved, size, 1, kind == FORWARD))
    if kind == FORWARD:
        bindings[BIND_Y] = claim(claims, b"y", given.y, n_out, output, True)
        return
    bindings[BIND_DY] = claim(claims, b"dy", given.dy, n_out, output, False)
    bindings[BIND_DX] = claim(claims, b"dx", given.dx, n_in, 4, True)
    bindings[BIND_DPARAMS] = claim(claims, b"dparams", given.dparams, n_params, 4, True)
    if kind == DOUBLE_BACKWARD:
        bindings[BIND_DDX] = claim(claims, b"ddx", given.ddx, n_in, 4, False)
        bindings[BIND_DDPARAMS] = claim(claims, b"ddparams", given.ddparams, n_params, 4, False)
        bindings[BIND_DDY] = claim(claims, b"ddy", given.ddy, n_out, output, True)


cdef int check_present(
    CApi api, PassKind kind, const NgpnetArguments* given, const uint64_t* bindings
) noexcept nogil:
    if given.n == 0:
        return NGPNET_OK
    if api.table.n_input_dims and not given.x:
        return null(b"x")
    if api.table.n_params and not given.params:
        return null(b"params")
    if api.table.n_output_dims and not given.dy and (bindings[BIND_DX] or bindings[BIND_DPARAMS]):
        return null(b"dy")
    if not bindings[BIND_SAVED]:
        return NGPNET_OK
    if kind == FORWARD and not given.y:
        return invalid(b"%s is null, but is required to fill saved", b"y")
    return check_size(b"saved", given.saved_bytes, saved_size(api, given.n))


cdef int write_zeros(CApi api, const NgpnetArguments* given,
                     const uint64_t* bindings) noexcept nogil:
    cdef size_t output = item_bytes(api.table.output_dtype)
    cdef Address dparams = 0 if given.accumulate else bindings[BIND_DPARAMS]
    return (
        zero(api, bindings[BIND_DX], 4 * given.n * api.table.n_input_dims, given.stream)
        or zero(api, dparams, 4 * api.table.n_params, given.stream)
        or zero(api, bindings[BIND_DDY], output * given.n * api.table.n_output_dims, given.stream)
    )


cdef int zero(CApi api, Address address, size_t size, Handle stream) noexcept nogil:
    cdef const Context* context = &api.place.context
    cdef Visit visit
    if not address:
        return NGPNET_OK
    if not api.place.is_gpu:
        memset(<void*>address, 0, size)
        return NGPNET_OK
    cdef Status status = enter(context, &visit)
    if not status:
        status = leave(context, &visit, context.driver.fill(address, 0, size, stream))
    return from_driver(context, status)


cdef inline size_t item_bytes(int dtype) noexcept nogil:
    return 4 if dtype == NGPNET_FLOAT32 else 2


cdef extern from * nogil:
    "static thread_local char error_text[256];"
    char error_text[256]

cdef enum:
    LARGEST_ARGUMENTS = 4096  # in bytes; a greater size was never set by any version

cdef (const char*)[6] OPTIONAL_NAMES = [b"saved", b"ddx", b"ddparams", b"dx", b"dparams", b"ddy"]


cdef const char* last_error() noexcept nogil:
    return error_text


# ---- Checks

cdef Address claim(
    Claims* claims, const char* name, const void* start, size_t count, size_t item, bint written
) noexcept nogil:
    """The address of a buffer, or 0 if it is absent or empty. A fault goes to `claims.status`."""
    cdef Address address = <Address>start if count else 0
    cdef Span span = Span(address, address + count * item, written, name)
    if address and not claims.status:
        claims.status = check_span(claims, span, item)
    return address


cdef int check_span(Claims* claims, Span span, size_t alignment) noexcept nogil:
    cdef const char* name = <const char*>span.name
    if not may_use(<Device>claims.device, span.start, span.end - span.start):
        return invalid(b"%s points to memory that is not on the field's device", name)
    if span.start % alignment:
        return invalid(b"%s is not aligned to its elements", name)
    cdef const char* other = <const char*>add_span(&claims.spans, span)
    if not other:
        return NGPNET_OK
    snprintf(error_text, sizeof(error_text), b"%s overlaps %s, and one of them is written",
             name, other)
    return NGPNET_INVALID_ARGUMENT


cdef int check_struct(const NgpnetArguments* given) noexcept nogil:
    cdef size_t i
    if not given:
        return null(b"arguments")
    if not sizeof(NgpnetArguments) <= given.size <= LARGEST_ARGUMENTS:
        return invalid(b"%s must be sizeof(NgpnetArguments)", b"size")
    for i in range(sizeof(NgpnetArguments), given.size):
        if (<const char*>given)[i]:
            return invalid(b"%s sets a member that needs a later ngpnet", b"arguments")
    if given.limit_levels and given.active_levels < 0:
        return invalid(b"%s must not be negative", b"active_levels")
    return check_rows(given.n)


cdef int check_rows(int64_t n) noexcept nogil:
    if 0 <= n <= 1LL << ROW_BITS:
        return NGPNET_OK
    snprintf(error_text, sizeof(error_text), b"n is %lld, but must be from 0 to 2^%d",
             <long long>n, <int>ROW_BITS)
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
    for i in range(6):
        if variant >> i & 1:
            at += snprintf(error_text + at, room - at, b"%s %s", joint, OPTIONAL_NAMES[i])
            joint = b","
    snprintf(error_text + at, room - at, b" is not prepared: call field.prepare() in Python first")
    return NGPNET_NOT_PREPARED


cdef int from_driver(const Context* context, Status status) noexcept nogil:
    cdef const char* name = NULL
    if not status:
        return NGPNET_OK
    context.driver.error_name(status, &name)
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
