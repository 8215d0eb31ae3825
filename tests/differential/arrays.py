"""Random shapes near the engine's size thresholds, and guarded arrays in random layouts."""

import dataclasses
import math

import numpy as np
from numpy.typing import DTypeLike

from .intervals import Array
from .sampler import Sampler

Shape = tuple[int, ...]

# Sizes at which the engine changes code path: SIMD widths, matrix product block sizes, the minimum
# contiguous run, strides that cause cache conflicts, alignment thresholds and tile sizes.
SIZE_THRESHOLDS = [
    2, 4, 6, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 2048, 3072, 4096, 8192, 16384,
]  # fmt: skip
LENGTHS = [threshold + offset for threshold in SIZE_THRESHOLDS for offset in (-1, 0, 1)]

# Maximum element counts. In increasing order they exercise: several tiles per step; several threads
# and fused products; waking sleeping workers; arrays larger than the cache.
SMALL, MEDIUM, LARGE, HUGE = 1_500, 20_000, 300_000, 1_300_000

GUARD = 0x3F  # a finite value in every float dtype; a NaN would be unchanged by a stray update
CACHE_LINE = 64


def draw_shape(sampler: Sampler, max_size: int, prefers_high_ndim: bool) -> Shape:
    """Draw a shape with at most `max_size` elements, and at least a quarter of that above SMALL."""
    if max_size == SMALL and sampler.draw_bool(0.06):
        return sampler.choice([(), (), (0,), (0, 3), (3, 0)])
    min_size = 1 if max_size == SMALL else max_size // 4
    ndim = sampler.choose_weighted(
        {1: 2, 2: 10, 3: 5, 4: 5} if prefers_high_ndim else {1: 2, 2: 16, 3: 2, 4: 1}
    )
    while True:
        shape = [draw_length(sampler, max_size) for _ in range(ndim)]
        if ndim == 4 and sampler.draw_bool(0.7):  # a convolution kernel
            kernel_axis = sampler.choice([0, 1, 2])
            shape[kernel_axis : kernel_axis + 2] = [sampler.choice([1, 2, 3, 5])] * 2
        if min_size <= math.prod(shape) <= max_size:
            return tuple(shape)


def draw_length(sampler: Sampler, max_size: int) -> int:
    if sampler.draw_bool(0.12):
        return 1
    if sampler.draw_bool(0.8):
        return sampler.choice(LENGTHS)
    return round(max_size ** sampler.choice_rng.random())


def draw_values(sampler: Sampler, shape: Shape, dtype: DTypeLike, scale: float = 1.0) -> Array:
    """Draw normal values multiplied by `scale`, or small integers for a non-float dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        low = -3 if dtype.kind == "i" else 0
        return np.asarray(sampler.value_rng.integers(low, 4, shape)).astype(dtype)
    values = sampler.value_rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * sampler.value_rng.standard_normal(shape)
    return np.asarray(scale * values).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Layout:
    strides: tuple[int, ...]
    offset: int  # bytes from the start of a cache line to the lowest address


def draw_layout(sampler: Sampler, shape: Shape, itemsize: int) -> Layout:
    fastest_first = list(reversed(range(len(shape))))
    if sampler.draw_edge_case(0.35):
        fastest_first = sampler.draw_permutation(fastest_first)
    is_noncontiguous = sampler.draw_edge_case(0.5)
    strides, extent = [0] * len(shape), itemsize
    for axis in fastest_first:
        step = sampler.choice([1, -1, 2, 3, -2]) if is_noncontiguous else 1
        strides[axis] = step * extent
        extent *= abs(step) * max(shape[axis], 1)
        if is_noncontiguous:
            extent += sampler.choice([0, 0, 0, itemsize, 5 * itemsize, 1])

    # An axis of length 1 may have any stride, and `reshape` gives it that of an adjacent axis.
    other_strides = [stride for stride, length in zip(strides, shape, strict=True) if length > 1]
    for axis, length in enumerate(shape):
        if length == 1 and other_strides and sampler.draw_bool(0.5):
            strides[axis] = sampler.choice(other_strides)
        elif length == 1 and sampler.draw_bool(0.5):
            strides[axis] = sampler.choice([0, 1, itemsize, -itemsize, 3 * itemsize, 4096])
    return Layout(tuple(strides), sampler.choice([0, 0, 16, 48, itemsize, 3 * itemsize, 1]))


class GuardedArray:
    """An `array` with the given layout, in a buffer whose other bytes are guard bytes."""

    def __init__(self, values: Array, layout: Layout) -> None:
        self.layout = layout
        extents = [max(n - 1, 0) * s for n, s in zip(values.shape, layout.strides, strict=True)]
        span = sum(map(abs, extents)) + values.itemsize
        self.buffer = np.full(span + 5 * CACHE_LINE, GUARD, np.uint8)
        lowest_offset = -self.buffer.ctypes.data % CACHE_LINE + CACHE_LINE + layout.offset
        self.data_offset = lowest_offset - sum(extent for extent in extents if extent < 0)
        self.array = np.ndarray(
            values.shape, values.dtype, self.buffer, self.data_offset, layout.strides
        )
        self.array[...] = values

    @classmethod
    def with_random_layout(cls, sampler: Sampler, values: Array) -> GuardedArray:
        return cls(values, draw_layout(sampler, values.shape, values.itemsize))

    def has_intact_guards(self) -> bool:
        masked_buffer = self.buffer.copy()
        shape, strides = (*self.array.shape, self.array.itemsize), (*self.layout.strides, 1)
        np.ndarray(shape, np.uint8, masked_buffer, self.data_offset, strides)[...] = GUARD
        return bool((masked_buffer == GUARD).all())

    def __str__(self) -> str:
        array, layout = self.array, self.layout
        return f"<{array.dtype} {array.shape} strides {layout.strides} at {layout.offset}>"
