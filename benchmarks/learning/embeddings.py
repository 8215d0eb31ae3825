"""Two embedding tables that score a pair of indices by the dot product of their rows."""

from typing import Any

import numpy as np

from benchmarks.learning.networks import Array, Backward
from benchmarks.workloads import Arrays
from fastopt import Rows


def initialize_word2vec(rng: np.random.Generator, word_count: int, width: int) -> Arrays:
    center_vectors = rng.uniform(-0.5, 0.5, (word_count, width)).astype(np.float32) / width
    return [center_vectors, np.zeros_like(center_vectors)]


def initialize_factors(
    rng: np.random.Generator, user_count: int, item_count: int, rank: int
) -> Arrays:
    return [
        rng.normal(0, 0.1, (row_count, rank)).astype(np.float32)
        for row_count in (user_count, item_count)
    ]


def forward(params: Arrays, pairs: Array) -> tuple[Array, Backward]:
    left_indices, right_indices = pairs.T
    left, right = params[0].take(left_indices, axis=0), params[1].take(right_indices, axis=0)

    def backward(delta: Array) -> list[Any]:
        return [
            Rows(left_indices, delta[:, None] * right),
            Rows(right_indices, delta[:, None] * left),
        ]

    return np.einsum("ij,ij->i", left, right), backward
