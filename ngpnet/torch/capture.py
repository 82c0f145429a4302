"""One captured step: its graph, and the tensors through which calls enter and leave it."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Number
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ngpnet.torch.internals import copy_all, version_of
from ngpnet.torch.schedules import Optimizers, Schedules, parameters
from ngpnet.torch.trees import leaves, map_leaves

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


class Capture:
    """Making one runs nothing on the device, and neither does failing to.

    Graphs of one pool overwrite each other's memory. So all that must outlast a replay lies outside
    it or is copied out at once, but for gradients, which each replay assigns anew.
    """

    def __init__(
        self,
        step: Callable[[list[Tensor]], Any],
        inputs: list[Tensor],
        optimizers: Optimizers,
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        self.params, self.schedules = parameters(optimizers), Schedules(optimizers, stream.device)
        self.inputs = [tensor.detach().to(stream.device, copy=True) for tensor in inputs]
        before = [_owned_gradient(param) for param in self.params]
        versions = [None if each is None else version_of(each) for each in before + self.inputs]
        read: set[int] = set()

        def before_update(optimizer: Optimizer, *_: Any) -> None:
            if optimizer not in optimizers:
                raise RuntimeError(f"its {type(optimizer).__name__} is not among `optimizers`")
            read.update(id(param.grad) for param in parameters([optimizer]))

        self.graph = torch.cuda.CUDAGraph()
        try:
            hook = register_optimizer_step_pre_hook(before_update)
            with hook, _capturing(self.graph, stream, pool), self.schedules.in_groups():
                self.results = step(self.inputs)
            after = [param.grad for param in self.params]
        finally:
            for param, gradient in zip(self.params, before, strict=True):
                param.grad = gradient

        self.outputs = [result for result in leaves(self.results) if isinstance(result, Tensor)]
        # A gradient from before the call is an input too, unless `zero_grad` only dropped it.
        used = read | set(map(id, after))
        for tensor, version in zip(before + self.inputs, versions, strict=True):
            if tensor is not None and version_of(tensor) != version:
                used.add(id(tensor))
        self.changed_inputs = [index for index, each in enumerate(self.inputs) if id(each) in used]
        self.gradients_in = [each if id(each) in used else None for each in before]
        self.gradients_out = [
            new if new is old else _borrowed(new, self.graph)
            for new, old in zip(after, before, strict=True)
        ]

    @torch.no_grad()
    def replay(self, inputs: list[Tensor]) -> Any:
        copy_all(self.inputs, inputs)
        for ours, param in zip(self.gradients_in, self.params, strict=True):
            if ours is not None and ours is not param.grad:
                ours.copy_(param.grad)
        self.schedules.refresh()
        self.graph.replay()
        for index in self.changed_inputs:
            inputs[index].copy_(self.inputs[index])
        for gradient, param in zip(self.gradients_out, self.params, strict=True):
            param.grad = gradient
        copies = list(map(torch.empty_like, self.outputs))
        copy_all(copies, self.outputs)
        rest = iter(copies)
        return map_leaves(self.results, lambda old: next(rest) if isinstance(old, Tensor) else old)


def detached(result: Any) -> Any:
    """A result that kept its autograd graph would tie the next step to this one's stream."""
    if isinstance(result, Tensor):
        return result.detach()
    if result is None or isinstance(result, Number | str):
        return result
    raise TypeError(
        "a graphed function may return tensors, numbers and strings, in tuples, lists, dicts and "
        f"dataclasses, but not a {type(result).__name__}"
    )


@contextmanager
def _capturing(graph: Any, stream: torch.cuda.Stream, pool: Any) -> Iterator[None]:
    """Captures the block, or raises an error that says where that failed."""
    host_random_state = torch.get_rng_state()
    try:
        with ExitStack() as stack:
            if gc.isenabled():  # collecting another graph would spoil this one
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            # Other threads, such as a loader's, may go on using the device.
            stack.enter_context(
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
            )
            try:
                yield
                if _capture_status(stream) != "CU_STREAM_CAPTURE_STATUS_ACTIVE":
                    raise RuntimeError("it caught the error of an operation that waits")
                if not torch.equal(torch.get_rng_state(), host_random_state):
                    raise RuntimeError("it draws random numbers on the CPU; draw them on the GPU")
            except BaseException:
                _restart_capture(stream)
                raise
    except BaseException as error:
        graph.reset()
        traceback.clear_frames(error.__traceback__)  # their autograd graph would spoil a second try
        if isinstance(error, torch.cuda.OutOfMemoryError) or not isinstance(error, Exception):
            raise
        raise RuntimeError(_explanation(error)) from error


def _capture_status(stream: torch.cuda.Stream) -> str:
    return driver.cuStreamIsCapturing(stream.cuda_stream)[1].name


def _restart_capture(stream: torch.cuda.Stream) -> None:
    """Gives PyTorch an empty capture to end. A spoilt one breaks its allocator and generator."""
    status, partial = driver.cuStreamEndCapture(stream.cuda_stream)
    if status == driver.CUresult.CUDA_SUCCESS:
        driver.cuGraphDestroy(partial)
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    driver.cuStreamBeginCapture(stream.cuda_stream, mode)


def _explanation(error: BaseException) -> str:
    cause = str(error).partition("\n")[0]
    lines = [
        f' at {frame.filename}, line {frame.lineno}: "{frame.line}"'
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        and Path(frame.filename).name != "contextlib.py"
    ]
    if "captur" in cause:  # as CUDA's and PyTorch's refusals say
        cause += (
            ". A graph cannot wait for the GPU, as item(), print(), `if tensor`, a boolean index "
            "and a copy from the CPU do; nor can it follow a backward pass into an autograd graph "
            "that was made outside the function and is still held"
        )
    where = lines[-1] if lines else ""
    return f"the step cannot be captured in a CUDA graph, and was not taken{where}: {cause}"


def _borrowed(gradient: Tensor | None, graph: Any) -> Tensor | None:
    """A view that holds the pool but not the allocation, so that later graphs can use that too."""
    if gradient is None or gradient.layout != torch.strided or not gradient.numel():
        return gradient
    storage = gradient.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
    interface["data"] = storage.data_ptr(), False
    lender = SimpleNamespace(__cuda_array_interface__=interface, graph=graph)
    lent = torch.as_tensor(lender, device=gradient.device)
    place = gradient.storage_offset(), gradient.shape, gradient.stride()
    return gradient.new_empty(0).set_(lent.untyped_storage(), *place)


def _owned_gradient(param: Tensor) -> Tensor | None:
    """A capture may allocate over a borrowed one, which shows by a storage that cannot grow."""
    gradient = param.grad
    is_dense = gradient is not None and gradient.layout == torch.strided
    if is_dense and not gradient.untyped_storage().resizable():
        param.grad = gradient.clone()
    return param.grad
