from typing import final

from ngpnet._runtime.runner import FieldRunner
from ngpnet.plan.request import FieldSpec

@final
class CApi:
    def __init__(self, spec: FieldSpec, runner: FieldRunner) -> None: ...
