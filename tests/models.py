"""Small models for scikit-learn's digits dataset. Each `train_*` function returns a loss."""

import itertools
from statistics import geometric_mean

import numpy as np
from sklearn.datasets import load_digits

from fastopt._network import compute_gradients

PIXELS, LABELS = load_digits(return_X_y=True)


def train_autoencoder(opt, seed=0):
    """Train an autoencoder whose mean loss and small initial weights give gradients near 1e-6."""
    rng, x = np.random.default_rng(seed), (PIXELS / 16 - PIXELS.mean(axis=0) / 16).astype("f4")
    params = [rng.normal(0, 1e-3, shape).astype("f4") for shape in [(64, 16), (16, 64)]]
    for step, batch in enumerate(x[rng.integers(len(x), size=(150, 128))]):
        hidden = np.tanh(batch @ params[0])
        output_grad = (hidden @ params[1] - batch) * (2 / batch.size)
        grads = [batch.T @ (output_grad @ params[1].T * (1 - hidden**2)), hidden.T @ output_grad]
        assert step or 1e-7 < np.median(abs(grads[0][grads[0] != 0])) < 1e-5
        opt.step(params, grads)
    return np.mean((np.tanh(x @ params[0]) @ params[1] - x) ** 2)


def generate_classifier_losses(opt, x, widths, seed=0):
    rng, params = np.random.default_rng(seed), []
    for rows, columns in itertools.pairwise(widths):
        weights = rng.uniform(-1, 1, (rows, columns)) / rows**0.5
        params += [weights.astype("f4"), np.zeros(columns, "f4")]
    for batch in rng.integers(len(x), size=(1000, 128)):
        loss, grads = compute_gradients(params, x[batch].astype("f4"), LABELS[batch])
        opt.step(params, grads)
        yield loss


def train_classifier(opt):
    return np.mean(list(generate_classifier_losses(opt, PIXELS / 16, [64, 64, 10]))[-100:])


def train_deep_network(opt, seed):
    """Train four hidden layers on unscaled pixels (0 to 16) for 30 steps.

    In a longer run, amplified rounding errors would determine the loss.
    """
    losses = generate_classifier_losses(opt, PIXELS, [64, 128, 128, 128, 128, 10], seed)
    return geometric_mean(itertools.islice(losses, 30))
