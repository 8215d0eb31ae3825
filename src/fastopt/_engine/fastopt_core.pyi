from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from fastopt._settings import Settings

def nonnegative(name: str, value: object) -> float: ...
def limit(name: str, value: object) -> float: ...
def choice(name: str, value: object, choices: tuple[str, ...]) -> int: ...

@final
class Structure:
    path: tuple[Hashable, ...]
    keys: tuple[Hashable, ...] | None
    children: tuple[Structure | None, ...] | None
    size: int
    static: tuple[str, ...] | None
    @property
    def is_ordered(self) -> bool: ...
    def paths(self) -> list[tuple[Hashable, ...]]: ...
    def fill(self, leaves: Iterator[Any]) -> Any: ...
    def leaves(self, tree: Any, label: str, partner: str | None = None) -> list[Any]: ...

def describe(tree: Any, label: str) -> Structure: ...

@final
class Rule:
    @property
    def states(self) -> list[str | None]: ...
    @property
    def eps(self) -> float: ...
    initial: float

@final
class State:
    def __new__(
        cls,
        dtype: np.dtype[Any] | None = None,
        shape: tuple[int, ...] | None = None,
        steps: int = 0,
        decays: bool | None = None,
        arrays: dict[str, NDArray[Any]] | None = None,
    ) -> State: ...
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] | None
    @property
    def steps(self) -> int: ...
    decays: bool | None
    arrays: dict[str, NDArray[Any]]
    def answered(self, decays: bool | None) -> State: ...

class Rows:
    def __init__(self, indices: ArrayLike, values: ArrayLike) -> None: ...
    @property
    def indices(self) -> ArrayLike: ...
    @property
    def values(self) -> ArrayLike: ...

_T = TypeVar("_T")

@disjoint_base
class Stepper:
    def __new__(cls: type[_T]) -> _T: ...
    _settings: Settings
    _structure: Structure | None
    _states: list[State]
    _revisions: int
    @property
    def steps(self) -> int: ...
    def step(self, params: Any, grads: Any, *, grad_scale: float = 1.0) -> None: ...
    def _alone(self, action: Callable[[], _T], reads_only: bool = False) -> _T: ...
    def _assign(
        self,
        values: dict[str, Any],
        settings: Settings | None = None,
        progress: tuple[int, Structure | None, list[State]] | None = None,
    ) -> None: ...

AVAILABLE: tuple[str, ...]
CHOSEN: str

def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
def calls_planned() -> int: ...
