"""Shows `inspect` and `help` the arguments of a Cython class, which they seek only in Python's."""

import inspect
from typing import Any


class ConstructorSignature:
    """A class's `__signature__`. Cython records the signature of an `__init__` with a docstring."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        if instance is not None:
            return None
        _, *parameters = inspect.signature(owner.__init__).parameters.values()
        return inspect.Signature(parameters)
