"""Chooses between allreduce of a dense gradient and allgather of its factors or rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from fastopt import Outer, Rows
from fastopt._types import Array

# Approximate costs on one core. They are constants rather than measurements, so that runs are
# bitwise reproducible.
MULTIPLIED_BYTES_PER_SECOND = 4e11  # 200 GFLOPS in float32
COPIED_BYTES_PER_SECOND = 2e10
ALLREDUCE_MEMORY_PASSES = 2  # one write and one read
ALLGATHER_MEMORY_PASSES = 6  # a read and a write each to pack, unpack and concatenate
ALLGATHER_SECONDS_PER_RANK = 1e-5


class GradientMetadata(NamedTuple):
    """Format and cost of a rank's structured or missing gradient."""

    kind: Literal["none", "product", "factors", "rows", "lazy rows"]
    byte_count: int = 0
    multiplication_count: int = 0


NO_GRADIENT = GradientMetadata("none")


def describe_gradient(gradient: Outer | Rows | None) -> GradientMetadata:
    if gradient is None:
        return NO_GRADIENT
    first, second = gradient._get_pair()
    if first is None:
        return GradientMetadata("product")
    size = first.size * first.dtype.itemsize + second.size * second.dtype.itemsize
    if isinstance(gradient, Rows):
        return GradientMetadata("lazy rows" if gradient.lazy else "rows", size)
    # A sparse factor's size counts only its stored entries.
    return GradientMetadata("factors", size, first.size * second.size // max(first.shape[0], 1))


def choose_route(
    metadata: Sequence[GradientMetadata | None], param: Array, name: str, link_gbps: float
) -> Literal["skipped", "summed", "gathered"]:
    """`metadata` has an entry for each rank, which is None for a dense gradient."""
    kinds = {entry.kind if entry else "array" for entry in metadata} - {"none"}
    if not kinds:
        return "skipped"
    if kinds == {"lazy rows"}:
        return "gathered"
    if "lazy rows" in kinds:
        raise ValueError(
            f"the gradient of {name} is lazy Rows on some ranks and not on others, so they cannot "
            "be summed; pass lazy Rows or None on every rank, or omit lazy=True"
        )
    if kinds not in ({"factors"}, {"rows"}):
        return "summed"
    parts = [entry for entry in metadata if entry]
    allgather_seconds = estimate_allgather_seconds(parts, param, link_gbps)
    return (
        "gathered"
        if allgather_seconds < estimate_allreduce_seconds(len(parts), param, link_gbps)
        else "summed"
    )


def estimate_allreduce_seconds(rank_count: int, param: Array, link_gbps: float) -> float:
    sent = 2 * param.nbytes * (rank_count - 1) / rank_count
    return (
        _estimate_transfer_seconds(sent, link_gbps)
        + ALLREDUCE_MEMORY_PASSES * param.nbytes / COPIED_BYTES_PER_SECOND
    )


def estimate_allgather_seconds(
    metadata: Sequence[GradientMetadata], param: Array, link_gbps: float
) -> float:
    """Each rank receives the other ranks' factors, and computes their products too."""
    remote_fraction = (len(metadata) - 1) / len(metadata)
    size = sum(entry.byte_count for entry in metadata)
    multiplied = sum(entry.multiplication_count for entry in metadata) * param.itemsize
    return (
        _estimate_transfer_seconds(remote_fraction * size, link_gbps)
        + remote_fraction * multiplied / MULTIPLIED_BYTES_PER_SECOND
        + ALLGATHER_MEMORY_PASSES * size / COPIED_BYTES_PER_SECOND
        + ALLGATHER_SECONDS_PER_RANK * len(metadata)
    )


def _estimate_transfer_seconds(size: float, link_gbps: float) -> float:
    return 8 * size / (link_gbps * 1e9)
