"""An Elman recurrent network that predicts the next character."""

import numpy as np

from benchmarks.learning.networks import Array, Backward, initialize_layers, sum_columns
from benchmarks.workloads import Arrays


def initialize_params(rng: np.random.Generator, token_count: int, width: int) -> Arrays:
    embedding = rng.normal(0, 0.1, (token_count, width)).astype(np.float32)
    return [embedding, *initialize_layers(rng, (width, width, token_count), gain=1 / 3)]


def forward(params: Arrays, text: Array) -> tuple[Array, Backward]:
    embedding, recurrent_weights, bias, head, head_bias = params
    states = embedding[text] + bias  # batch × time × width
    state = np.zeros_like(states[:, 0])
    for current in states.swapaxes(0, 1):
        state = np.tanh(current + np.dot(state, recurrent_weights), out=current)
    flat = states.reshape(text.size, -1)

    def backward(delta: Array) -> Arrays:
        d_states, derivatives = (delta @ head.T).reshape(states.shape), 1 - states * states
        d_next_state = np.zeros_like(state)
        for t in reversed(range(text.shape[1])):
            d_output = d_states[:, t] + np.dot(d_next_state, recurrent_weights.T)
            d_next_state = d_output * derivatives[:, t]
            d_states[:, t] = d_next_state
        d_flat = d_states.reshape(flat.shape)
        one_hot = (np.arange(len(embedding))[:, None] == text.ravel()).astype(delta.dtype)
        width = len(recurrent_weights)
        previous_states = states[:, :-1].reshape(-1, width)
        d_recurrent_weights = previous_states.T @ d_states[:, 1:].reshape(-1, width)
        return [
            one_hot @ d_flat,
            d_recurrent_weights,
            sum_columns(d_flat),
            flat.T @ delta,
            sum_columns(delta),
        ]

    return flat @ head + head_bias, backward
