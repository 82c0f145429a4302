"""Files of weights: our own checkpoints, and tiny-cuda-nn's snapshots."""

from ngpnet.checkpoints.format import Checkpoint, open_checkpoint, write_checkpoint
from ngpnet.checkpoints.snapshots import read_snapshot
from ngpnet.operating_system import FilePath

__all__ = ["Checkpoint", "FilePath", "open_checkpoint", "read_snapshot", "write_checkpoint"]
