from collections.abc import Callable
from typing import Any, final

@final
class Inspector:
    def __init__(
        self,
        exchange_api: object,
        tensor_type: type,
        parameter_type: type,
        is_negated: Callable[[Any], bool],
    ) -> None: ...
