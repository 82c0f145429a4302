"""tiny-cuda-nn has an extension for each compute capability, as in `_86_C`. Here all are one."""

import re
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from ngpnet.torch import native


class _AnyCapability(MetaPathFinder, Loader):
    """No list of files would hold the cards that come out later."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if re.fullmatch(rf"{__name__}\._\d+_C", name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = native


sys.meta_path.append(_AnyCapability())
