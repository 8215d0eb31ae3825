"""A small causal transformer, with a hand-written backward pass.

Parameters are the token and position embeddings, four matrices per block, and the head.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.learning.networks import Array, Backward, initialize_weights
from benchmarks.workloads import Arrays

HEAD_COUNT = 4

# Maps the gradient of a sublayer's output to the gradients of its input and its two matrices.
SublayerBackward = Callable[[Array], tuple[Array, Array, Array]]


def initialize_params(
    rng: np.random.Generator, block_count: int, width: int, token_count: int, context_length: int
) -> Arrays:
    params = [
        rng.normal(0, 0.1, (rows, width)).astype(np.float32)
        for rows in (token_count, context_length)
    ]
    for _ in range(block_count):
        params += [
            initialize_weights(rng, width, 3 * width),
            initialize_weights(rng, width, width, gain=0.1),
        ]
        params += [
            initialize_weights(rng, width, 4 * width),
            initialize_weights(rng, 4 * width, width, gain=0.1),
        ]
    return [*params, initialize_weights(rng, width, token_count)]


def forward(params: Arrays, text: Array) -> tuple[Array, Backward]:
    """Return the logits of each position's next token."""
    embedding, positions, *matrices, head = params
    x = (embedding[text] + positions).reshape(text.size, -1)
    backwards = []
    for i in range(0, len(matrices), 2):
        normalized, norm_backward = _normalize(x)
        if i % 4 == 0:
            residual, sublayer_backward = _attend(normalized, *matrices[i : i + 2], len(text))
        else:
            residual, sublayer_backward = _feed_forward(normalized, *matrices[i : i + 2])
        x = x + residual
        backwards.append((sublayer_backward, norm_backward))
    last, last_backward = _normalize(x)

    def backward(delta: Array) -> Arrays:
        grads = [last.T @ delta]
        delta = last_backward(delta @ head.T)
        for sublayer_backward, norm_backward in reversed(backwards):
            d_normalized, *matrix_grads = sublayer_backward(delta)
            grads[:0] = matrix_grads
            delta += norm_backward(d_normalized)
        one_hot = np.eye(len(embedding), dtype=delta.dtype)[text.ravel()]
        return [one_hot.T @ delta, delta.reshape(len(text), *positions.shape).sum(axis=0), *grads]

    return last @ head, backward


def _dot_rows(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)[..., None]


def _normalize(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    width = x.shape[1]
    scale = (_dot_rows(x, x) / width + 1e-6) ** -0.5
    normalized = x * scale
    return (
        normalized,
        lambda delta: scale * (delta - normalized * (_dot_rows(delta, normalized) / width)),
    )


def _feed_forward(x: Array, up: Array, down: Array) -> tuple[Array, SublayerBackward]:
    hidden = np.maximum(x @ up, 0)

    def backward(delta: Array) -> tuple[Array, Array, Array]:
        d_hidden = delta @ down.T
        d_hidden *= hidden > 0
        return d_hidden @ up.T, x.T @ d_hidden, hidden.T @ delta

    return hidden @ down, backward


def _attend(
    x: Array, qkv_weights: Array, output_weights: Array, batch_size: int
) -> tuple[Array, SublayerBackward]:
    context_length, head_size = len(x) // batch_size, x.shape[1] // HEAD_COUNT
    q, k, v = (
        (x @ qkv_weights)
        .reshape(batch_size, context_length, 3, HEAD_COUNT, head_size)
        .transpose(2, 0, 3, 1, 4)
    )
    scores = q @ k.swapaxes(2, 3) * head_size**-0.5
    scores += np.triu(np.full((context_length, context_length), -np.inf, x.dtype), 1)
    attention = np.exp(scores - scores.max(axis=3, keepdims=True))
    attention /= attention.sum(axis=3, keepdims=True)
    mixed = (attention @ v).swapaxes(1, 2).reshape(x.shape)

    def backward(delta: Array) -> tuple[Array, Array, Array]:
        d_mixed = (
            (delta @ output_weights.T)
            .reshape(batch_size, context_length, HEAD_COUNT, head_size)
            .swapaxes(1, 2)
        )
        d_attention = d_mixed @ v.swapaxes(2, 3)
        d_scores = attention * (d_attention - _dot_rows(d_attention, attention)) * head_size**-0.5
        d_qkv = d_scores @ k, d_scores.swapaxes(2, 3) @ q, attention.swapaxes(2, 3) @ d_mixed
        d_projected = np.stack(d_qkv).transpose(1, 3, 0, 2, 4).reshape(len(x), -1)
        return d_projected @ qkv_weights.T, x.T @ d_projected, mixed.T @ delta

    return mixed @ output_weights, backward
