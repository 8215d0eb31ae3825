"""Fits a function with Adam and with SOAP, both with lr="auto", and plots the loss curves.

Usage: python fit_a_function.py [output.svg]
Without an argument, the plot is saved in a temporary directory.
"""

import os
import sys
import tempfile
import time
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

import fastopt

WIDTHS = 2, 64, 64, 1
STEP_COUNT, BATCH_SIZE = 2000, 256


def sample_points(rng, count):
    points = rng.uniform(-1, 1, (count, 2)).astype(np.float32)
    x, y = points.T
    return points, (np.sin(4 * x + 2 * y**2) * np.cos(3 * x * y))[:, None]


def compute_activations(layers, x):
    values = [x]
    for w, b in layers[:-1]:
        values.append(np.tanh(values[-1] @ w + b))
    w, b = layers[-1]
    return [*values, values[-1] @ w + b]


def compute_gradients(layers, x, y):
    *inputs, output = compute_activations(layers, x)
    delta, grads = 2 * (output - y) / len(y), []
    for (w, _), h in zip(layers[::-1], inputs[::-1], strict=True):
        grads.insert(0, (h.T @ delta, delta.sum(axis=0)))
        delta = np.dot(delta, w.T) * (1 - h * h)
    return grads


def train(opt):
    """Return the cumulative training time and the held-out error after every 50 steps."""
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(0, m**-0.5, (m, n)).astype(np.float32), np.zeros(n, np.float32))
        for m, n in pairwise(WIDTHS)
    ]
    held_out_x, held_out_y = sample_points(rng, 2000)
    seconds, errors = [], []
    while opt.steps < STEP_COUNT:
        start = time.perf_counter()
        for _ in range(50):
            opt.step(layers, compute_gradients(layers, *sample_points(rng, BATCH_SIZE)))
        seconds.append(time.perf_counter() - start)
        errors.append(np.mean((compute_activations(layers, held_out_x)[-1] - held_out_y) ** 2))
    return np.cumsum(seconds), errors


def main(output_path):
    curves = {
        "Adam": train(fastopt.Adam("auto", total_steps=STEP_COUNT)),
        "SOAP": train(fastopt.SOAP("auto", total_steps=STEP_COUNT)),  # only the class differs
    }
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, (seconds, errors) in curves.items():
        print(f"{name}: error {errors[-1]:.2e} after {seconds[-1]:.2f} s")
        axes.semilogy(seconds, errors, label=name)
    axes.set(xlabel="seconds", ylabel="mean squared error on held-out points")
    axes.legend()
    figure.savefig(output_path)
    print(f"Saved the plot to {output_path}", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        main(os.path.join(tempfile.mkdtemp(), "fit_a_function.svg"))
