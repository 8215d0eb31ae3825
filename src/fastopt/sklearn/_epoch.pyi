from collections.abc import Callable
from typing import Any, disjoint_base, final

from fastopt._engine.fastopt_core import Kernel
from fastopt._types import Array

ACTIVATIONS: dict[str, int]
LOSSES: dict[tuple[str, str], int]

@disjoint_base
class Update:
    @property
    def fuses_products(self) -> bool: ...

@final
class KernelUpdate(Update):
    def __init__(
        self,
        kernel: Kernel,
        hyperparameters: tuple[Any, ...],
        lr: float,
        states: list[tuple[Array, ...]],
        steps: int,
    ) -> None: ...
    @property
    def steps(self) -> int: ...
    def step_param(self, i: int, param: Array, grad: Array, penalty: float) -> int: ...

@final
class CallbackUpdate(Update):
    def __init__(self, function: Callable[[list[Array], list[Array]], None]) -> None: ...

@final
class Network:
    def __init__(
        self,
        coefs: list[Array],
        intercepts: list[Array],
        activation: str,
        loss: tuple[str, str],
        batch_size: int,
        is_sparse: bool,
        fuses_products: bool,
    ) -> None: ...
    def train(
        self,
        x: Any,
        order: Array,
        targets: Array,
        weights: Array | None,
        alpha: float,
        update: Update,
    ) -> float: ...
