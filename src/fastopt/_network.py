"""A small classifier in plain NumPy, for `python -m fastopt` and the benchmarks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt._types import Array


def compute_dense_product(layer: Array, delta: Array) -> Any:
    return np.dot(layer.T, delta)


def compute_gradients(
    params: list[Array],
    inputs: Array,
    labels: Array,
    product: Callable[..., Any] = compute_dense_product,
) -> tuple[float, list[Any]]:
    """Return the cross-entropy loss and gradients of a ReLU network with `params` [W, b, ...].

    `product` computes a weight's gradient from its two factors, and may be `fastopt.Outer`.
    """
    weights, biases = params[::2], params[1::2]
    layers = [inputs]
    for w, b in zip(weights[:-1], biases, strict=False):
        layers.append(np.maximum(layers[-1] @ w + b, 0))
    logits = layers[-1] @ weights[-1] + biases[-1]
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    correct = np.arange(len(labels)), labels

    delta = np.exp(logits)
    delta[correct] -= 1
    delta /= len(labels)
    grads: list[Any] = []
    for w, layer in zip(weights[::-1], layers[::-1], strict=True):
        grads[:0] = product(layer, delta), delta.sum(axis=0)
        if layer is not inputs:
            delta = (delta @ w.T) * (layer > 0)
    return -float(logits[correct].mean()), grads
