"""Propagates exceptions to every rank, since raising on only one would deadlock the others."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastopt.mpi._channel import Channel


class Failure(NamedTuple):
    class_name: str
    pickled: bytes


def propagate_errors[T](
    channel: Channel,
    action: Callable[..., T],
    *arguments: Any,
    operation: str = "an internal operation",
    is_mismatched: bool = False,
) -> list[T]:
    """Return each rank's result of `action`. If it raises on any rank, raise on all.

    `operation` names the user's call, which must be the same on every rank. `is_mismatched`
    means that this rank has already taken part in the comparison, which found a difference.
    """
    try:
        result = action(*arguments)
    except Exception as error:
        failure = Failure(type(error).__qualname__, _serialize_error(error))
        allgather = channel.comm.allgather if is_mismatched else channel.allgather
        outcomes = _require_same_operation(allgather((operation, failure)))
        if not _can_raise_local(error, outcomes):
            _raise_first(outcomes)
        raise
    if not is_mismatched and channel.is_equal_on_all_ranks((operation, result)):
        return [result] * channel.size
    outcomes = _require_same_operation(channel.comm.allgather((operation, result)))
    _raise_first(outcomes)
    return outcomes


def _require_same_operation(outcomes: list[tuple[str, Any]]) -> list[Any]:
    first = outcomes[0][0]
    for rank, (other, _) in enumerate(outcomes):
        if other != first:
            raise ValueError(
                f"rank 0 is in {first}, but rank {rank} is in {other}; every rank must "
                "create and step its DataParallel instances in the same order"
            )
    return [outcome for _, outcome in outcomes]


def _can_raise_local(error: Exception, outcomes: list[Any]) -> bool:
    """Return whether the other ranks raise the same class, so that the same handler runs."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    class_names = [failure.class_name for failure in failures]
    is_everywhere = class_names == [type(error).__qualname__] * len(outcomes)
    return is_everywhere or type(error) is type(pickle.loads(failures[0].pickled))


def _raise_first(outcomes: list[Any]) -> None:
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Failure):
            raise pickle.loads(outcome.pickled) from RuntimeError(f"on rank {rank}")


def _serialize_error(error: Exception) -> bytes:
    """Pickle `error`, or a substitute if it does not round-trip through pickle."""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            return pickled
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(_InitBypass(error))
        pickle.loads(pickled)
        return pickled
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))


class _InitBypass:
    """Unpickles as `error` without calling `__init__`, which would format the message twice."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            _create_uninitialized,
            (type(self.error),),
            {"args": self.error.args, **vars(self.error)},
        )


def _create_uninitialized(cls: type[Exception]) -> Exception:
    return cls.__new__(cls)


def are_equal(values: Sequence[Any]) -> bool:
    return values.count(values[0]) == len(values)


def require_equal(descriptions: Sequence[str], hint: str) -> None:
    """Raise ValueError with the first line in which the ranks' descriptions differ."""
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            first, other = (
                [*text.splitlines(), "no further entry"] for text in (descriptions[0], description)
            )
            expected, actual = next((a, b) for a, b in zip(first, other, strict=False) if a != b)
            raise ValueError(f"rank 0 has {expected}, but rank {rank} has {actual}; {hint}")
