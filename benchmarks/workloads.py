"""The benchmarked models, as lists of parameter shapes."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Arrays = list[NDArray[Any]]
Shapes = list[tuple[int, ...]]


def make_mlp_shapes(*widths: int) -> Shapes:
    return [shape for pair in pairwise(widths) for shape in (pair, pair[1:])]


def make_transformer_shapes(
    layer_count: int, width: int, vocabulary_size: int, context_length: int
) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    block = (
        norm
        + make_mlp_shapes(width, 3 * width)
        + make_mlp_shapes(width, width)
        + norm
        + make_mlp_shapes(width, 4 * width, width)
    )
    return [(vocabulary_size, width), (context_length, width), *block * layer_count]


WORKLOADS: dict[str, Shapes] = {
    "100 elements": [(100,)],
    "10k": [(10_000,)],
    "MLP, 6 arrays, 109k": make_mlp_shapes(784, 128, 64, 10),
    "200 arrays of 1k": [(1000,)] * 200,
    "1M": [(1_000_000,)],
    "transformer, 74 arrays, 11M": make_transformer_shapes(6, 384, 1000, 256),
    "32M": [(32_000_000,)],
}


def make_arrays(shapes: Shapes, dtype: DTypeLike, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    result = [rng.random(shape, np.dtype(dtype)) for shape in shapes]
    for array in result:
        array -= 0.5
    return result
