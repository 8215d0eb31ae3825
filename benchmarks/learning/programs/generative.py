"""Fitting distributions: a GAN, variational inference and a Gaussian mixture."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.learning.losses import compute_logistic_loss
from benchmarks.learning.networks import Array, initialize_layers, run_relu_network
from benchmarks.learning.programs.program import Program, make_index_sampler, sigmoid, softmax
from benchmarks.workloads import Arrays

# A GAN on a noisy ring. One optimizer updates the generator and the discriminator together.
LATENT_SIZE, GAN_BATCH_SIZE = 4, 64


def draw_ring_points(rng: np.random.Generator, count: int) -> Array:
    angles = rng.uniform(0, 2 * np.pi, count)
    points = 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1) + [3, 1]
    return (points + rng.normal(0, 0.2, (count, 2))).astype(np.float32)


def iterate_gan_batches(params: Arrays, rng: np.random.Generator) -> Iterator[Any]:
    """A batch includes `params`, so that each network's loss treats the other as a constant."""
    while True:
        latents = rng.standard_normal((GAN_BATCH_SIZE, LATENT_SIZE), np.float32)
        yield draw_ring_points(rng, GAN_BATCH_SIZE), latents, params


def compute_gan_loss(params: Arrays, batch: Any) -> tuple[float, Arrays]:
    real, latents, constants = batch
    points = np.vstack([real, run_relu_network(constants[:4], latents)[0]])
    labels = np.repeat(np.float32([1, 0]), GAN_BATCH_SIZE)[:, None]
    logits, discriminator_backward = run_relu_network(params[4:], points)
    discriminator_loss, d_logits = compute_logistic_loss(logits, labels)

    fake, generator_backward = run_relu_network(params[:4], latents)
    w1, b1, w2, b2 = constants[4:]
    hidden = np.maximum(fake @ w1 + b1, 0)
    generator_loss, d_fake_logits = compute_logistic_loss(hidden @ w2 + b2, labels[:GAN_BATCH_SIZE])
    d_fake = (d_fake_logits * w2.T * (hidden > 0)) @ w1.T
    grads = generator_backward(d_fake) + discriminator_backward(d_logits)
    return generator_loss + discriminator_loss, grads


def compute_energy_distance(params: Arrays) -> float:
    rng = np.random.default_rng(0)
    real = draw_ring_points(rng, 400)
    fake = run_relu_network(params[:4], rng.standard_normal((400, LATENT_SIZE), np.float32))[0]
    return 2 * cdist(real, fake).mean() - cdist(real, real).mean() - cdist(fake, fake).mean()


GAN = Program(
    steps=1000,
    initialize_params=lambda rng: (
        initialize_layers(rng, (LATENT_SIZE, 32, 2), 0.5) + initialize_layers(rng, (2, 32, 1), 0.5)
    ),
    objective=compute_gan_loss,
    iterate_batches=iterate_gan_batches,
    evaluate=compute_energy_distance,
)

# Mean-field variational inference for Bayesian logistic regression, with a unit normal prior.
_rng = np.random.default_rng(0)
FEATURES = _rng.normal(size=(500, 20)) + _rng.normal(size=(500, 1))
OUTCOMES = _rng.random(500) < sigmoid(FEATURES @ _rng.normal(size=20))
EVALUATION_NOISE = np.vstack([noise := _rng.normal(size=(100, 20)), -noise])


def iterate_posterior_noise(params: Arrays, rng: np.random.Generator) -> Iterator[Array]:
    while True:
        yield rng.normal(size=(1, 20))


def compute_negative_elbo(params: Arrays, noise: Array) -> tuple[float, Arrays]:
    mean, log_std = params
    std = np.exp(log_std)
    likelihood_loss, d_logits = compute_logistic_loss((mean + std * noise) @ FEATURES.T, OUTCOMES)
    d_samples = d_logits @ FEATURES
    divergence = (mean**2 + std**2 - 1).sum() / 2 - log_std.sum()
    d_log_std = (d_samples * noise).sum(axis=0) * std + std**2 - 1
    return likelihood_loss + divergence, [d_samples.sum(axis=0) + mean, d_log_std]


VARIATIONAL_INFERENCE = Program(
    steps=100,
    initialize_params=lambda rng: [np.zeros(20), np.full(20, np.log(0.1))],
    objective=compute_negative_elbo,
    iterate_batches=iterate_posterior_noise,
    evaluate=lambda params: compute_negative_elbo(params, EVALUATION_NOISE)[0],
)

# A mixture of five Gaussians on the plane, initialized at random data points.
CLUSTERED_POINTS = _rng.normal(0, 12, (5, 2)).repeat(400, axis=0) + _rng.normal(0, 2, (2000, 2))


def compute_mixture_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    logits, means, log_stds = params
    weights, stds = softmax(logits), np.exp(log_stds)
    z = (CLUSTERED_POINTS[indices, None] - means) / stds
    log_joints = np.log(weights + 1e-300) - (z**2 / 2 + log_stds).sum(axis=2)
    posteriors = softmax(log_joints)[..., None] / len(z)
    grads = [
        weights - posteriors.sum(axis=(0, 2)),
        -(posteriors * z).sum(axis=0) / stds,
        (posteriors * (1 - z**2)).sum(axis=0),
    ]
    return -np.logaddexp.reduce(log_joints, axis=1).mean(), grads


GAUSSIAN_MIXTURE = Program(
    steps=300,
    initialize_params=lambda rng: [np.zeros(5), rng.choice(CLUSTERED_POINTS, 5), np.zeros((5, 2))],
    objective=compute_mixture_loss,
    iterate_batches=make_index_sampler(len(CLUSTERED_POINTS), 64),
)
