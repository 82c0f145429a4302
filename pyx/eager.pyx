"""An eager call's way through PyTorch's autograd, compiled for the host's sake.

Such a call is neither transformed nor traced. Its backward runs on another thread, which wakes with
cold caches, so each Python frame and each of a tensor's attributes costs about a microsecond.
Whatever is unusual goes on to ngpnet/torch/derivatives.py.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef

from ngpnet._runtime.inspector cimport Inspector, Plain, type_code_named


cdef extern from "Python.h":
    object PyInstanceMethod_New(object function)


cdef int FLOAT32 = type_code_named("float32")


@cython.final
cdef class EagerCalls:
    """`forward` and `backward` make an autograd function, whose `apply` must be set as `record`.

    `node_method` is `backward`, in the form that binds to a node.
    """

    cdef public object record
    cdef readonly object node_method
    cdef Inspector inspector
    cdef tuple unusual_modes
    cdef dict forward_mode
    cdef str level_name
    cdef object is_grad_enabled, wanted_gradients, any_backward, passes_for, device, watches_frames
    cdef dict input_dtypes  # by type code

    def __init__(self, framework):
        """`framework` is as in ngpnet/torch/derivatives.py."""
        self.inspector, self.is_grad_enabled = framework.inspector, framework.is_grad_enabled
        self.forward_mode, self.level_name = framework.forward_level
        self.wanted_gradients, self.any_backward = framework.wanted_gradients, framework.backward
        self.passes_for, self.device = framework.passes_for, framework.device
        self.unusual_modes, self.watches_frames = framework.unusual_modes, framework.watches_frames
        self.node_method = PyInstanceMethod_New(self.backward)
        self.input_dtypes = {type_code_named(name): dtype for name, dtype in framework.input_dtypes}

    def call_module(self, x, params, config, active_levels, third_order):
        """`evaluate`, or None if the call is not eager or a tensor needs converting."""
        cdef Plain of_x, of_params
        if not self.is_eager():
            return None
        if not (self.inspector.is_plain(x, &of_x) and self.inspector.is_plain(params, &of_params)):
            return None
        dtype = self.input_dtypes.get(of_x.type_code)
        if dtype is None or of_params.type_code != FLOAT32:
            return None
        if of_x.shape.ndim != 2 or of_x.gpu != of_params.gpu:
            return None
        n, width = of_x.shape.sizes[0], of_x.shape.sizes[1]
        device = self.device(of_params.gpu)
        passes = self.passes_for(config, device, active_levels, third_order, dtype)
        return self.evaluate(x, params, passes, n) if width == passes.n_input_dims else None

    cpdef evaluate(self, x, params, passes, n):
        """The values at the `n` rows of `x`, with their derivatives."""
        if self.is_grad_enabled():
            dx, dparams = x.requires_grad, params.requires_grad
            if dx or dparams:
                wanted = True, n >= passes.saving_rows(dx, dparams), dx
                return self.record(x, params, (passes, wanted))
        return passes.forward(x, params, (True, False))[0]

    def forward(self, node, x, params, tuple settings):
        passes, wanted = settings
        y, saved = passes.forward(x, params, wanted)
        node.passes, node.to_save, node.materialize_grads = passes, (x, params, saved), False
        enlist(node, passes)
        return y

    def backward(self, node, dy):
        """Runs the pass itself, unless that must be recorded, or shared with another node."""
        cdef Plain of_dy
        # While it watches frames, `torch.compile` would trace whatever Python this calls.
        is_usual = not self.is_grad_enabled() and self.is_eager() and not self.watches_frames()
        if not is_usual or hasattr(node, "pair"):
            return self.any_backward(node, dy)
        cdef tuple wanted = node.needs_input_grad
        if wanted[0] and wanted[1]:
            wanted = self.wanted_gradients(node)
        if not self.inspector.is_plain(dy, &of_dy) or (wanted[1] and has_peers(node)):
            return self.any_backward(node, dy)
        x, params, saved = node.saved_tensors
        dx, dparams = node.passes.backward(x, params, dy, saved, wanted[:2])
        return dx, dparams, None

    cdef bint is_eager(self) except -1:
        """As in ngpnet/torch/internals.py."""
        for is_active in self.unusual_modes:
            if is_active():
                return False
        return <int>self.forward_mode[self.level_name] < 0


cpdef enlist(node, passes):
    """Makes a node, which is being recorded and whose second input is `params`, a peer."""
    node.peers = peers = passes.recent_nodes
    peers[PyWeakref_NewRef(node, peers.pop)] = passes.stream()  # on which its backward will run


cpdef bint has_peers(node) except -1:
    """Whether a running node may have to share its `dparams`; see ngpnet/torch/sums.py."""
    peers = getattr(node, "peers", None)
    if peers is None:
        return False
    passes = node.passes
    if passes.recent_nodes is peers:
        passes.recent_nodes = {}  # later calls belong to the next step
    return len(peers) > 1 or hasattr(node, "sums")
