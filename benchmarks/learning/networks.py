"""Dense networks with hand-written backward passes. One also computes its Laplacian.

Parameters are [W, b, W, b, ...]. A forward pass returns its output and a function from the
loss's gradient at that output to the parameters' gradients.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads import Arrays

Array = NDArray[Any]
Backward = Callable[[Array], Arrays]

FREQUENCY = 30  # ω₀ of a SIREN


def initialize_weights(
    rng: np.random.Generator, fan_in: int, fan_out: int, gain: float = 1.0
) -> Array:
    return rng.normal(0, (gain / fan_in) ** 0.5, (fan_in, fan_out)).astype(np.float32)


def initialize_layers(
    rng: np.random.Generator, widths: tuple[int, ...], gain: float = 1.0
) -> Arrays:
    params = []
    for fan_in, fan_out in pairwise(widths):
        params += [initialize_weights(rng, fan_in, fan_out, gain), np.zeros(fan_out, np.float32)]
    return params


def sum_columns(x: Array) -> Array:
    return np.ones(len(x), x.dtype) @ x  # several times as fast as x.sum(axis=0)


def run_relu_network(params: Arrays, x: Array) -> tuple[Array, Backward]:
    return _run_dense_network(params, x, lambda z: np.maximum(z, 0, out=z), lambda h: h > 0)


def run_tanh_network(params: Arrays, x: Array) -> tuple[Array, Backward]:
    return _run_dense_network(params, x, lambda z: np.tanh(z, out=z), lambda h: 1 - h * h)


def initialize_sine_layers(rng: np.random.Generator, widths: tuple[int, ...]) -> Arrays:
    """The SIREN initialization of Sitzmann et al. (2020)."""
    params = []
    for fan_in, fan_out in pairwise(widths):
        bound = (6 / fan_in) ** 0.5 / FREQUENCY if params else 1 / fan_in
        w, b = (
            rng.uniform(-bound, bound, (fan_in, fan_out)),
            rng.uniform(-1, 1, fan_out) / fan_in**0.5,
        )
        params += [w.astype(np.float32), b.astype(np.float32)]
    return params


def run_sine_network(params: Arrays, x: Array) -> tuple[Array, Backward]:
    derivatives = {}  # keyed by id(output), as sin(z) does not determine cos(z)

    def activate(z: Array) -> Array:
        z *= FREQUENCY
        h = np.sin(z)
        derivatives[id(h)] = FREQUENCY * np.cos(z)
        return h

    return _run_dense_network(params, x, activate, lambda h: derivatives[id(h)])


def _run_dense_network(
    params: Arrays,
    x: Array,
    activate: Callable[[Array], Array],
    derivative: Callable[[Array], Array],
) -> tuple[Array, Backward]:
    inputs = [x]
    for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        z = inputs[-1] @ w
        z += b
        inputs.append(activate(z))

    def backward(delta: Array) -> Arrays:
        grads: Arrays = []
        for w, h in zip(params[-2::-2], inputs[::-1], strict=True):
            grads[:0] = h.T @ delta, sum_columns(delta)
            if h is not x:
                delta = np.dot(delta, w.T)
                delta *= derivative(h)
        return grads

    return inputs[-1] @ params[-2] + params[-1], backward


def run_laplacian_network(params: Arrays, points: Array) -> tuple[Array, Backward]:
    """A tanh network on the plane.

    Each layer carries a jet: its values, their derivatives in x and in y, and their Laplacian.
    """
    jet = np.zeros((4, *points.shape), points.dtype)
    jet[0], jet[1, :, 0], jet[2, :, 1] = points, 1, 1
    jets, tanh_backwards = [jet], []
    for w, b in zip(params[::2], params[1::2], strict=True):
        jet = jets[-1] @ w
        jet[0] += b
        if b is not params[-1]:
            jet, tanh_backward = _apply_tanh_to_jet(jet)
            jets.append(jet)
            tanh_backwards.append(tanh_backward)

    def backward(delta: Array) -> Arrays:
        grads: Arrays = []
        for i in reversed(range(len(jets))):
            w = params[2 * i]
            flat_jet, flat_delta = jets[i].reshape(-1, len(w)), delta.reshape(-1, w.shape[1])
            grads[:0] = flat_jet.T @ flat_delta, sum_columns(delta[0])
            if i > 0:
                delta = tanh_backwards[i - 1](np.dot(flat_delta, w.T).reshape(jets[i].shape))
        return grads

    return jet, backward


def _apply_tanh_to_jet(jet: Array) -> tuple[Array, Callable[[Array], Array]]:
    z, z_x, z_y, z_laplacian = jet
    h = np.tanh(z)
    first = 1 - h * h  # the first and second derivatives of tanh
    second = -2 * h * first
    squared_gradient_norm = z_x * z_x + z_y * z_y
    result = first * jet
    result[0] = h
    result[3] += second * squared_gradient_norm

    def backward(delta: Array) -> Array:
        _, d_x, d_y, d_laplacian = delta
        third = first * (4 - 6 * first)
        result = first * delta
        result[0] += second * (d_x * z_x + d_y * z_y + d_laplacian * z_laplacian)
        result[0] += third * squared_gradient_norm * d_laplacian
        result[1:3] += 2 * second * d_laplacian * jet[1:3]
        return result

    return result, backward
