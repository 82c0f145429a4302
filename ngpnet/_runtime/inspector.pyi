from typing import Any, final

@final
class Inspector:
    def __init__(self, exchange_api: object, framework: Any) -> None: ...
