"""The exact overlap test, for arrays whose address ranges intersect."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PAIRWISE_COUNT = (
    12  # up to this many arrays, testing every pair is cheaper than visiting every element
)


def find_first_overlap(
    arrays: list[NDArray[Any]], check_self_overlap: bool
) -> tuple[int, int] | None:
    """Return the indices of two arrays that share a byte, or None.

    With `check_self_overlap`, an array that overlaps itself gives its index twice.
    """
    arrays = [np.asarray(array) for array in arrays]  # a subclass could misreport its layout
    if len(arrays) <= MAX_PAIRWISE_COUNT and not check_self_overlap:
        pairs = itertools.combinations(range(len(arrays)), 2)
        return next(((i, j) for i, j in pairs if np.shares_memory(arrays[i], arrays[j])), None)

    for i, array in enumerate(arrays if check_self_overlap else ()):
        if _has_self_overlap(array):
            return i, i
    for i, occupancy in enumerate(_make_occupancy_views(arrays)):
        if occupancy.any():
            return next(j for j in range(i) if np.shares_memory(arrays[j], arrays[i])), i
        occupancy[...] = True
    return None


def _make_occupancy_views(arrays: list[NDArray[Any]]) -> list[NDArray[np.bool_]]:
    """Return views of one zeroed occupancy mask, with the arrays' relative memory layout."""
    addresses = [array.__array_interface__["data"][0] for array in arrays]
    layouts = [((*a.shape, a.itemsize), (*a.strides, 1)) for a in arrays]
    granularity = math.gcd(
        *(address - addresses[0] for address in addresses),
        *(size for array in arrays for size in (array.itemsize, *array.strides)),
    )
    ends = [
        address
        + sum(bound(0, (length - 1) * stride) for length, stride in zip(*layout, strict=True))
        for address, layout in zip(addresses, layouts, strict=True)
        for bound in (min, max)
    ]
    low = min(ends)
    mask = np.zeros((max(ends) - low) // granularity + 1, bool)
    return [
        np.ndarray(
            (*array.shape, array.itemsize // granularity),
            bool,
            mask,
            (address - low) // granularity,
            (*(stride // granularity for stride in array.strides), 1),
        )
        for array, address in zip(arrays, addresses, strict=True)
    ]


def _has_self_overlap(array: NDArray[Any]) -> bool:
    (occupancy,) = _make_occupancy_views([array])
    mask = np.asarray(occupancy.base)
    if occupancy.size <= mask.size:  # a broadcast array can be far larger than its memory
        occupancy[...] = True
    return bool(np.count_nonzero(mask) < occupancy.size)
