from typing import Any, final

from mpi4py import MPI

from fastopt import Optimizer
from fastopt._types import Array
from fastopt.mpi._channel import Channel
from fastopt.mpi._gradient_sync import GradientSync

SAME: int
DIFFERENT: int
EXITED: int
COMPLETED: int
INAPPLICABLE: int
MISMATCHED: int
EXIT_TIMEOUT_SECONDS: float

def find_mismatches(
    templates: list[Any], items: list[Any], allows_subclasses: bool
) -> list[int]: ...
def copy_matching(targets: list[Any], sources: list[Any]) -> None: ...
def compute_max_payload_bytes(rank_count: int, is_shared: bool) -> int: ...

@final
class SharedSlots:
    def __init__(self, comm: MPI.Intracomm, slot_bytes: int) -> None: ...
    @property
    def window(self) -> MPI.Win: ...

@final
class ReplicaChecksum:
    def __init__(self, param_count: int) -> None: ...
    @property
    def ever_stepped(self) -> list[int]: ...
    def record_step(self, stepped: list[int], row_indices: dict[int, list[Array]]) -> None: ...
    def compute(self, weights: list[Any]) -> int: ...

@final
class Exchange:
    def __init__(self, channel: Channel, payload_bytes: int) -> None: ...
    @property
    def payload(self) -> Array: ...
    def compare_digest(self, digest: int) -> bool: ...
    def sum_payloads(self, arrays: list[Array]) -> None: ...

@final
class CachedStep:
    def __init__(
        self,
        optimizer: Optimizer,
        sync: GradientSync,
        comm: MPI.Intracomm,
        checksum: ReplicaChecksum,
        instance_number: int,
        grads: list[Any],
    ) -> None: ...
    def run(self, params: Any, grads: Any, grad_scale: float) -> int: ...
