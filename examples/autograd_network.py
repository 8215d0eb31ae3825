"""Trains a network with autograd, whose nested gradients fastopt accepts without flattening."""

import autograd.numpy as np
from autograd import value_and_grad
from numpy.random import default_rng

import fastopt


def compute_loss(layers, x, y):
    for w, b in layers[:-1]:
        x = np.tanh(np.dot(x, w) + b)
    w, b = layers[-1]
    return np.mean((np.dot(x, w) + b - y) ** 2)


rng = default_rng(0)
x = rng.uniform(-3, 3, (256, 1))
layers = [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in [(1, 32), (32, 32), (32, 1)]]

opt = fastopt.Adam(lr=lambda steps: 0.02 * (1 - steps / 500))
for _ in range(500):
    loss, grads = value_and_grad(compute_loss)(layers, x, np.sin(2 * x))
    opt.step(layers, grads)
print(f"mean squared error: {loss:.5f}")
