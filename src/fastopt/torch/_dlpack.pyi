from collections.abc import Callable
from typing import Any, final

from torch import Tensor

from fastopt._engine.fastopt_core import ParamState
from fastopt._types import Array

def compute_entry_fingerprint(entry: dict[str, Any], state_keys: frozenset[str]) -> int: ...
def compute_fingerprint(
    groups: list[dict[str, Any]], state: dict[Any, Any], state_keys: frozenset[str]
) -> int: ...
def view_as_array(tensor: Tensor) -> Array | None: ...
def collect_gradients(
    groups: list[list[Tensor]],
    updated_params: list[Tensor],
    convert: Callable[[Tensor], Any],
    holds_storage: bool,
) -> list[list[Any]]: ...

@final
class StepCounters:
    def __init__(self, arrays: list[Array | None]) -> None: ...
    def has_edits(self) -> bool: ...
    def write(self, states: list[ParamState]) -> None: ...
