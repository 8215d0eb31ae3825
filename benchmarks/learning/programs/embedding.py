"""Programs whose parameters are coordinates: t-SNE, and a large table with few active rows."""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.learning import data
from benchmarks.learning.losses import compute_squared_error
from benchmarks.learning.programs.program import Program, make_index_sampler
from benchmarks.workloads import Arrays
from fastopt import Rows


def compute_affinities(points: Any, neighbor_count: int = 8) -> Any:
    distances = cdist(points, points, "sqeuclidean")
    affinities = np.exp(-4 * distances / np.sort(distances)[:, [neighbor_count]])
    np.fill_diagonal(affinities, 0)
    affinities /= affinities.sum(axis=1, keepdims=True)
    return (affinities + affinities.T) / (2 * len(points))


AFFINITIES = compute_affinities(data.load_digit_vectors()[0][0][:80])
ENTROPY = -np.vdot(AFFINITIES, np.log(AFFINITIES + 1e-300))


def compute_tsne_loss(params: Arrays, _: Any) -> tuple[float, Arrays]:
    (points,) = params
    kernel = 1 / (1 + cdist(points, points, "sqeuclidean"))
    cross_entropy = np.log(kernel.sum() - len(points)) - np.vdot(AFFINITIES, np.log(kernel))
    np.fill_diagonal(kernel, 0)
    forces = 4 * (AFFINITIES - kernel / kernel.sum()) * kernel
    return cross_entropy - ENTROPY, [forces.sum(axis=1, keepdims=True) * points - forces @ points]


TSNE = Program(300, lambda rng: [rng.normal(0, 1e-4, (80, 2))], compute_tsne_loss)

# Only 60 of the table's rows occur in the data. Each example is the sum of three of them.
ROW_COUNT, ROW_WIDTH = 20_000, 8
_rng = np.random.default_rng(0)
_tokens = _rng.integers(60, size=(2000, 3))
TOKEN_ROWS = _rng.choice(ROW_COUNT, 60, replace=False)[_tokens]
TOKEN_SUMS = _rng.normal(size=(60, ROW_WIDTH))[_tokens].sum(axis=1)
TOKEN_SUMS += _rng.normal(0, 0.1, TOKEN_SUMS.shape)


def compute_table_loss(params: Arrays, indices: Any) -> tuple[float, list[Any]]:
    rows = TOKEN_ROWS[indices]
    loss, d_sums = compute_squared_error(params[0][rows].sum(axis=1), TOKEN_SUMS[indices])
    return loss, [Rows(rows, d_sums[:, None].repeat(3, axis=1))]


SPARSE_TABLE = Program(
    steps=150,
    initialize_params=lambda rng: [0.02 * rng.standard_normal((ROW_COUNT, ROW_WIDTH), np.float32)],
    objective=compute_table_loss,
    iterate_batches=make_index_sampler(len(TOKEN_ROWS), 8),
)
