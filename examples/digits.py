"""Trains a NumPy network on scikit-learn's digits, with fastopt and with its NumPy reference.

The backward pass returns each weight gradient as `fastopt.Outer`, in place of the matrix product.
"""

import time

import numpy as np
from sklearn.datasets import load_digits

import fastopt
from fastopt import reference

WIDTHS = 64, 256, 128, 10
EPOCH_COUNT, BATCH_SIZE = 15, 32
LAYER_INDICES = range(1, len(WIDTHS))
LEARNING_RATES = {"SGD": 0.2, "Momentum": 0.2, "RMSProp": 0.001, "Adam": 0.002}


def forward(params, x):
    activations = [x]
    for i in LAYER_INDICES:
        z = activations[-1] @ params[f"W{i}"] + params[f"b{i}"]
        activations.append(z if i == LAYER_INDICES[-1] else np.maximum(z, 0))
    return activations


def backward(params, x, y):
    *activations, logits = forward(params, x)
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    loss = -np.log(probabilities[np.arange(len(y)), y]).mean()
    delta, grads = (probabilities - np.eye(10, dtype=probabilities.dtype)[y]) / len(y), {}
    for i in reversed(LAYER_INDICES):
        grads[f"W{i}"] = fastopt.Outer(activations[i - 1], delta)  # activations.T @ delta
        grads[f"b{i}"] = delta.sum(axis=0)
        delta = (delta @ params[f"W{i}"].T) * (activations[i - 1] > 0)
    return loss, grads


class NumPyOptimizer:
    """The same interface, implemented with `fastopt.reference`."""

    def __init__(self, algorithm, lr):
        self.algorithm, self.lr, self.state, self.t = algorithm, lr, {}, 0

    def step(self, params, grads):
        self.t += 1
        for key, w in params.items():
            if key not in self.state:
                self.state[key] = np.zeros_like(w), np.zeros_like(w)
            v, s = self.state[key]
            state = {"SGD": (), "Momentum": (v,), "RMSProp": (s,), "Adam": (v, s, self.t)}
            function = getattr(reference, f"{self.algorithm.lower()}_step")
            function(w, np.asarray(grads[key]), *state[self.algorithm], lr=self.lr)


def train(opt, dtype=np.float32):
    """Return the loss of each epoch, the accuracy on held-out digits, and the time."""
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(dtype)
    held_out, training = np.split(rng.permutation(len(y)), [450])
    params = {}
    for i in LAYER_INDICES:
        fan_in, fan_out = WIDTHS[i - 1 : i + 1]
        params[f"W{i}"] = rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)).astype(dtype)
        params[f"b{i}"] = np.zeros(fan_out, dtype)

    epoch_losses, start = [], time.perf_counter()
    for _ in range(EPOCH_COUNT):
        losses = []
        for batch in np.array_split(rng.permutation(training), len(training) // BATCH_SIZE + 1):
            loss, grads = backward(params, x[batch], y[batch])
            opt.step(params, grads)
            losses.append(loss)
        epoch_losses.append(np.mean(losses))
    seconds = time.perf_counter() - start
    predicted = forward(params, x[held_out])[-1].argmax(axis=1)
    return epoch_losses, np.mean(predicted == y[held_out]), seconds


if __name__ == "__main__":
    print(fastopt.info())
    for algorithm, lr in LEARNING_RATES.items():
        for implementation, opt in (
            ("fastopt", getattr(fastopt, algorithm)(lr)),
            ("NumPy", NumPyOptimizer(algorithm, lr)),
        ):
            epoch_losses, accuracy, seconds = train(opt)
            summary = f"accuracy {accuracy:.1%}  loss {epoch_losses[-1]:.4f}  {seconds:.2f} s"
            print(f"{algorithm:9}{implementation:8} {summary}")
