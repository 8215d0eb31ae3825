"""Least squares and inverse problems, in the units of their data."""

import functools
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from sklearn.datasets import load_breast_cancer

from benchmarks.learning.losses import compute_logistic_loss, compute_squared_error
from benchmarks.learning.networks import Array
from benchmarks.learning.programs.program import Program, make_index_sampler
from benchmarks.workloads import Arrays

_rng = np.random.default_rng(0)

# A peak on a decaying background, whose five parameters range from 0.02 to 250.
TIMES = np.linspace(0, 200, 200)


def evaluate_curve(coefficients: Array, times: Array) -> tuple[Array, Array]:
    """Return the curve's values and its Jacobian."""
    background, decay, height, center, width = coefficients
    z, exponential = (times - center) / width, np.exp(-decay * times)
    peak = np.exp(-(z**2) / 2)
    d_center = height * peak * z / width
    jacobian = np.array(
        [exponential, -background * times * exponential, peak, d_center, d_center * z]
    )
    return background * exponential + height * peak, jacobian


TRUE_COEFFICIENTS = np.array([250, 0.02, 60, 120, 8])
COUNTS = evaluate_curve(TRUE_COEFFICIENTS, TIMES)[0] + _rng.normal(0, 2, len(TIMES))


def compute_curve_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    values, jacobian = evaluate_curve(params[0], TIMES[indices])
    loss, d_values = compute_squared_error(values, COUNTS[indices])
    return loss, [jacobian @ d_values]


@functools.cache
def solve_curve_fit() -> Array:
    return least_squares(lambda c: evaluate_curve(c, TIMES)[0] - COUNTS, TRUE_COEFFICIENTS).x


CURVE_FIT = Program(
    1000, lambda rng: [TRUE_COEFFICIENTS * rng.uniform(0.8, 1.2, 5)], compute_curve_loss
)
RESTART = Program(
    steps=300,
    initialize_params=lambda rng: [solve_curve_fit().copy()],
    objective=compute_curve_loss,
    iterate_batches=make_index_sampler(len(TIMES), 16),
)

# Linear regression from zeros, with coefficients in the hundreds.
DESIGN = _rng.normal(size=(300, 30)) @ (np.eye(30) + _rng.normal(0, 0.15, (30, 30)))
PRICES = DESIGN @ _rng.normal(0, 500, 30) + _rng.normal(0, 0.01, 300)


def compute_regression_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    loss, d_predictions = compute_squared_error(DESIGN[indices] @ params[0], PRICES[indices])
    return loss, [d_predictions @ DESIGN[indices]]


DISTANT_SOLUTION = Program(200, lambda rng: [np.zeros(30)], compute_regression_loss)

# Logistic regression on the Wisconsin breast cancer data, whose columns range from 0.004 to 900.
MEASUREMENTS, DIAGNOSES = load_breast_cancer(return_X_y=True)


def compute_diagnosis_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    loss, d_logits = compute_logistic_loss(
        MEASUREMENTS[indices] @ params[0] + params[1], DIAGNOSES[indices]
    )
    return loss, [d_logits @ MEASUREMENTS[indices], d_logits.sum(keepdims=True)]


UNSCALED_FEATURES = Program(
    steps=1000,
    initialize_params=lambda rng: [np.zeros(30), np.zeros(1)],
    objective=compute_diagnosis_loss,
    iterate_batches=make_index_sampler(len(DIAGNOSES), 32),
)

# Affine registration of an image of Gaussian blobs, from the identity. The shift is in pixels.
PIXELS = np.indices((16, 16)).reshape(2, -1).T * 4.0 - 30
BLOB_CENTERS, BLOB_RADIUS = _rng.uniform(-22, 22, (6, 2)), 8


def render_blobs(points: Array) -> tuple[Array, Array]:
    """Return the brightness at each point, and its gradient."""
    z = (points[:, None] - BLOB_CENTERS) / BLOB_RADIUS
    blobs = np.exp(-(z**2).sum(axis=2) / 2)
    return blobs.sum(axis=1), -np.einsum("pb,pbd->pd", blobs, z) / BLOB_RADIUS


FIXED_IMAGE = render_blobs(PIXELS @ [[1.05, 0.2], [-0.15, 0.9]] + [6, -4])[0]
FIXED_IMAGE += _rng.normal(0, 1e-4, len(PIXELS))


def compute_registration_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    brightness, image_gradients = render_blobs(PIXELS[indices] @ params[0] + params[1])
    loss, d_brightness = compute_squared_error(brightness, FIXED_IMAGE[indices])
    d_points = d_brightness[:, None] * image_gradients
    return loss, [PIXELS[indices].T @ d_points, d_points.sum(axis=0)]


REGISTRATION = Program(100, lambda rng: [np.eye(2), np.zeros(2)], compute_registration_loss)

# Phase retrieval: a signal from the squares of its projections, from a small random initialization.
SENSORS = _rng.normal(size=(200, 40))
INTENSITIES = (SENSORS @ _rng.normal(0, 3, 40)) ** 2 + _rng.normal(0, 0.001, 200)


def compute_intensity_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    amplitudes = SENSORS[indices] @ params[0]
    loss, d_intensities = compute_squared_error(amplitudes**2, INTENSITIES[indices])
    return loss, [(2 * d_intensities * amplitudes) @ SENSORS[indices]]


PHASE_RETRIEVAL = Program(200, lambda rng: [rng.normal(0, 0.1, 40)], compute_intensity_loss)
