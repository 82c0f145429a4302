from collections.abc import Iterable, Mapping
from typing import Any, final

@final
class LazyUpdate:
    def __new__(cls, device: str) -> LazyUpdate: ...
    def configure(
        self,
        rate: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        weight_decay: float,
        network_rate_factor: float,
        network_weight_decay: float,
        rate_at: int = 0,
        beta1_at: int = 0,
    ) -> None: ...
    def add(
        self,
        weights: int,
        gradients: int,
        first_moments: int,
        second_moments: int,
        counts: int,
        size: int,
        n_network: int,
        has_short_counts: bool,
    ) -> None: ...
    def run(self, stream: int | None, scale: int = 0, found_inf: int = 0) -> None: ...

@final
class LazySteps:
    def __init__(self, framework: Any) -> None: ...
    def take(
        self,
        groups: Iterable[Mapping[str, Any]],
        states: Mapping[Any, Any],
        scale: Any,
        found_inf: Any,
    ) -> None: ...
