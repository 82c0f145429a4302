"""Neural fields on tensor cores: input encodings and small MLPs, to third order."""

from ngpnet import instant_ngp as instant_ngp
from ngpnet._runtime.array import DeviceArray
from ngpnet._runtime.device import Stream, free_temporary_memory
from ngpnet._runtime.field import Field
from ngpnet._runtime.trainer import Loss
from ngpnet.config import read_config
from ngpnet.errors import CudaError
from ngpnet.include import get_include
from ngpnet.model import Model, load
from ngpnet.optimizer import Optimizer
from ngpnet.plan.request import Pass
from ngpnet.trainer import Trainer

__all__ = [
    "CudaError",
    "DeviceArray",
    "Field",
    "Loss",
    "Model",
    "Optimizer",
    "Pass",
    "Stream",
    "Trainer",
    "free_temporary_memory",
    "get_include",
    "load",
    "read_config",
]
