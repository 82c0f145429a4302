"""One gradient of the parameters for a backward pass, however many calls it goes through.

Left alone, each of our nodes would write a dense gradient, and autograd would add them. Instead,
nodes that send theirs along the same edge add into one tensor, and all but the last return None.
Autograd sees that tensor only when it is finished, and the graph has the shape that it would have.
Nodes become peers by `enlist`, in pyx/eager.pyx.
"""

from threading import Lock
from typing import Any

import torch
from torch import Tensor

from ngpnet._runtime.eager import has_peers
from ngpnet.torch.internals import backward_id, is_eager, will_execute

_lock = Lock()  # a node whose cotangents are None may run on another thread than its peers


class GradientSum:
    """Of `n_terms` more nodes."""

    def __init__(self) -> None:
        self.n_terms = 0
        self.total: Tensor | None = None

    def add(self, term: Tensor | None) -> Tensor | None:
        """What a node should return for its `term`, which is `total` if it has added to that."""
        with _lock:
            if term is not None and term is not self.total:
                self.total = term if self.total is None else self.total + term
            self.n_terms -= 1
            if self.n_terms:
                return None
            total, self.total = self.total, None  # autograd copies a gradient that others hold
            return total


def sum_for(node: Any) -> GradientSum | None:
    """For a running node whose `dparams` is wanted. It must then call the sum's `add`, once."""
    if not has_peers(node):
        return None
    with _lock:
        sums: dict[int, GradientSum] = vars(node).setdefault("sums", {})
        if (task := backward_id()) not in sums and may_share(task):
            _deal_sums(node, task)
        return sums.pop(task, None)


def may_share(task: int) -> bool:
    """A gradient that will be differentiated, traced or inspected has to be the node's own."""
    return task >= 0 and is_eager() and not (torch.is_grad_enabled() or torch.is_anomaly_enabled())


def _deal_sums(first: Any, task: int) -> None:
    """Gives a sum to each peer that will run in this backward pass, of which none has yet."""
    sums: dict[Any, GradientSum] = {}
    for reference, stream in first.peers.copy().items():
        node = reference()
        if node is first or (node is not None and will_execute(node)):
            shared = sums.setdefault((node.next_functions[1], stream), GradientSum())
            shared.n_terms += 1
            vars(node).setdefault("sums", {})[task] = shared
