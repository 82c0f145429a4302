"""tiny-cuda-nn's times: recorded ones, and ones measured now if `tinycudann` is installed.

Each is the faster of its modes with and without JIT fusion.
"""

import importlib
import json
from pathlib import Path
from typing import Any

from benchmarks.timing import Call, EventClock, time_call
from benchmarks.workloads import ADAM, N_BATCHES, Workload

RECORDED = json.loads(Path(__file__).with_name("tiny_cuda_nn.json").read_text())


def import_peer() -> Any:
    """Raises ImportError or OSError if the real `tinycudann` is missing or cannot use the card."""
    tcnn = importlib.import_module("tinycudann")
    if tcnn.Encoding.__module__.startswith("ngpnet."):
        raise ImportError("the module of that name is ngpnet's own shim")
    return tcnn


def peer_if_usable(device: str) -> Any:
    """The real `tinycudann`, or else None."""
    try:
        return None if device == "cpu" else import_peer()
    except (ImportError, OSError) as error:
        print(f"tinycudann does not import: {error}")
        return None


def jit_modes(tcnn: Any) -> tuple[bool, ...]:
    has_jit = hasattr(tcnn, "supports_jit_fusion") and tcnn.supports_jit_fusion()
    return (False, True) if has_jit else (False,)


class LivePeer:
    """Raises ImportError or OSError if `tinycudann` is missing or cannot use the card."""

    kinds = ("inference", "step")
    description = (
        "Inference is its native module on float16 parameters, like for like. Its C++ trainer has "
        "no Python binding, so a step is its PyTorch module with fused torch.optim.Adam, which is "
        "slower: judge steps by the recorded ratio."
    )

    def __init__(self, ordinal: int) -> None:
        self.tcnn = import_peer()
        self.torch: Any = importlib.import_module("torch")
        self.torch.cuda.set_device(ordinal)
        self.stream = self.torch.cuda.Stream()
        self.clock = EventClock(ordinal, self.stream.cuda_stream)

    def time(self, workload: Workload, kind: str) -> float:
        make_call = {"inference": self._inference, "step": self._step}[kind]
        times = []
        with self.torch.cuda.stream(self.stream):
            for jit in jit_modes(self.tcnn):
                module = self.tcnn.NetworkWithInputEncoding(*workload.field_arguments)
                module.jit_fusion = jit
                times.append(time_call(self.clock, make_call(workload, module)))
        self.tcnn.free_temporary_memory()
        return min(times)

    def _inference(self, workload: Workload, module: Any) -> Call:
        x, params = self._upload(workload.x), module.params.detach().to(module.dtype)
        return lambda index: module.native_tcnn_module.fwd(x[index], params)

    def _step(self, workload: Workload, module: Any) -> Call:
        x, target = self._upload(workload.x), self._upload(workload.target)
        adam = self.torch.optim.Adam(
            module.parameters(),
            lr=ADAM["learning_rate"],
            betas=(ADAM["beta1"], ADAM["beta2"]),
            eps=ADAM["epsilon"],
            weight_decay=ADAM["l2_reg"],
            fused=True,
        )

        def step(index: int) -> None:
            adam.zero_grad()
            self.torch.nn.functional.mse_loss(module(x[index]).float(), target[index]).backward()
            adam.step()

        return step

    def _upload(self, batch: Call) -> list[Any]:
        return [self.torch.from_numpy(batch(index)).cuda() for index in range(N_BATCHES)]
