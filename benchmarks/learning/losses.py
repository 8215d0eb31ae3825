"""Each function returns a batch's mean loss and its gradient with respect to the model's output."""

import numpy as np

from benchmarks.learning.networks import Array


def compute_squared_error(output: Array, targets: Array) -> tuple[float, Array]:
    error = output - targets
    return float(np.vdot(error, error)) / error.size, error * (2 / error.size)


def compute_cross_entropy(logits: Array, labels: Array) -> tuple[float, Array]:
    label_indices = np.arange(labels.size), labels.ravel()
    logits = logits - logits.max(axis=1, keepdims=True)
    delta = np.exp(logits)
    totals = delta.sum(axis=1, keepdims=True)
    loss = float(np.log(totals).sum() - logits[label_indices].sum()) / labels.size
    delta /= totals
    delta[label_indices] -= 1
    return loss, delta / labels.size


def compute_poisson_loss(jet: Array, targets: Array) -> tuple[float, Array]:
    """The squared residual of ∇²u = f inside the square, and of u = 0 on its boundary."""
    source, value_weight, laplacian_weight = targets.T[:, :, None]
    residual = value_weight * jet[0] + laplacian_weight * jet[3]
    loss, d_residual = compute_squared_error(residual, laplacian_weight * source)
    delta = np.zeros_like(jet)
    delta[0], delta[3] = value_weight * d_residual, laplacian_weight * d_residual
    return loss, delta


def compute_logistic_loss(logits: Array, targets: Array) -> tuple[float, Array]:
    probabilities = (1 + np.tanh(logits / 2)) / 2
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    loss = float((softplus - targets * logits).sum()) / len(logits)
    return loss, (probabilities - targets) / len(logits)


def compute_negative_elbo(output: Array, pixels: Array) -> tuple[float, Array]:
    """`output` holds the pixels' logits, then the latent means and log-variances."""
    logits, latent_moments = output[:, : pixels.shape[1]], output[:, pixels.shape[1] :]
    mean, log_variance = (
        latent_moments[:, : latent_moments.shape[1] // 2],
        latent_moments[:, latent_moments.shape[1] // 2 :],
    )
    reconstruction, d_logits = compute_logistic_loss(logits, pixels)
    variance_minus_one = np.expm1(log_variance)
    divergence = float((mean * mean + variance_minus_one - log_variance).sum()) / (2 * len(output))
    delta = np.hstack([d_logits, mean / len(output), variance_minus_one / (2 * len(output))])
    return reconstruction + divergence, delta
