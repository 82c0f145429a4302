from ngpnet._device cimport Device
from ngpnet._driver cimport Address, Handle


cdef class View:
    cdef Device place
    cdef Address address
    cdef readonly tuple shape
    cdef readonly str dtype_name
    cdef readonly size_t nbytes
    cdef bint read_only
    cdef object owner  # keeps the memory valid; None once closed
    cdef Handle stream  # where the owner's next work on it will go
    cdef bint is_ours  # a DeviceArray, which is freed in the order of `stream`
    cdef bint is_temporary  # a pooled one

    cdef int check_open(self, str name) except -1


cdef View view_of(str name, object array, Device device, Handle stream, bint capturing, set checked)
cpdef bint is_array(object value) except -1
