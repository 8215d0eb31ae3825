"""A variational autoencoder, whose input is the pixels and then the latent noise."""

import numpy as np

from benchmarks.learning.networks import (
    Array,
    Backward,
    initialize_layers,
    run_relu_network,
    sum_columns,
)
from benchmarks.workloads import Arrays


def initialize_params(
    rng: np.random.Generator, pixel_count: int, hidden_size: int, latent_size: int
) -> Arrays:
    encoder = initialize_layers(rng, (pixel_count, hidden_size, 2 * latent_size))
    decoder = initialize_layers(rng, (latent_size, hidden_size, pixel_count))
    return encoder + decoder


def forward(params: Arrays, inputs: Array) -> tuple[Array, Backward]:
    """Return the pixels' logits, concatenated with the latent means and log-variances."""
    *encoder, hidden_weights, hidden_bias, output_weights, output_bias = params
    latent_size, pixel_count = len(hidden_weights), len(output_bias)
    moments, encoder_backward = run_relu_network(encoder, inputs[:, :pixel_count])
    scaled_noise = inputs[:, pixel_count:] * np.exp(moments[:, latent_size:] / 2)
    latent = moments[:, :latent_size] + scaled_noise
    hidden = np.maximum(latent @ hidden_weights + hidden_bias, 0)

    def backward(delta: Array) -> Arrays:
        d_logits = delta[:, :pixel_count]
        d_hidden = (d_logits @ output_weights.T) * (hidden > 0)
        d_latent = d_hidden @ hidden_weights.T
        grads = encoder_backward(
            delta[:, pixel_count:] + np.hstack([d_latent, d_latent * scaled_noise / 2])
        )
        grads += latent.T @ d_hidden, sum_columns(d_hidden)
        return [*grads, hidden.T @ d_logits, sum_columns(d_logits)]

    return np.hstack([hidden @ output_weights + output_bias, moments]), backward
