"""Problems whose parameters are projected after each step."""

from typing import Any

import numpy as np

from benchmarks.learning import data
from benchmarks.learning.losses import compute_squared_error
from benchmarks.learning.programs.program import Program
from benchmarks.workloads import Arrays

_rng = np.random.default_rng(0)

# Non-negative factorization of 150 digit images, with pixels from 0 to 16, at rank 8.
IMAGES = 16 * data.load_digit_vectors()[0][0][:150]


def compute_factorization_loss(params: Arrays, _: Any) -> tuple[float, Arrays]:
    left, right = params
    loss, d_product = compute_squared_error(left @ right, IMAGES)
    return loss, [d_product @ right.T, left.T @ d_product]


NMF = Program(
    steps=100,
    initialize_params=lambda rng: [rng.random(shape, np.float32) for shape in [(150, 8), (8, 64)]],
    objective=compute_factorization_loss,
    project=lambda params: [np.maximum(w, 0, out=w) for w in params],
)

# Deblurring a black and white image, whose pixels stay between 0 and 255.
BLUR = np.exp(-(np.subtract.outer(np.arange(32), np.arange(32)) ** 2) / 16)
BLUR /= BLUR.sum(axis=1, keepdims=True)
BLURRED = BLUR @ np.kron(255 * (_rng.random((8, 8)) < 0.5), np.ones((4, 4))) @ BLUR.T
BLURRED += _rng.normal(0, 0.05, BLURRED.shape)


def compute_deblurring_loss(params: Arrays, _: Any) -> tuple[float, Arrays]:
    loss, d_blurred = compute_squared_error(BLUR @ params[0] @ BLUR.T, BLURRED)
    return loss, [BLUR.T @ d_blurred @ BLUR]


BOX_CONSTRAINT = Program(
    steps=200,
    initialize_params=lambda rng: [np.full((32, 32), 128.0)],
    objective=compute_deblurring_loss,
    project=lambda params: params[0].clip(0, 255, out=params[0]),
)

# Thomson's problem: 40 charges repel each other on a sphere. The loss is the excess energy.
LEAST_KNOWN_ENERGY = 660.675


def compute_excess_energy(params: Arrays, _: Any) -> tuple[float, Arrays]:
    radii = np.linalg.norm(params[0], axis=1, keepdims=True)
    points = params[0] / radii
    inverse_distances = (2 - 2 * points @ points.T + np.eye(len(points)) + 1e-12) ** -0.5
    np.fill_diagonal(inverse_distances, 0)
    d_points = inverse_distances**3 @ points
    tangents = d_points - points * (d_points * points).sum(axis=1, keepdims=True)
    return inverse_distances.sum() / 2 - LEAST_KNOWN_ENERGY, [tangents / radii]


def normalize_rows(params: Arrays) -> Arrays:
    params[0] /= np.linalg.norm(params[0], axis=1, keepdims=True)
    return params


SPHERE = Program(
    steps=200,
    initialize_params=lambda rng: normalize_rows([rng.normal(size=(40, 3))]),
    objective=compute_excess_energy,
    project=normalize_rows,
)
