"""Unpadded 3×3 convolutions with ReLU, then a dense layer, in channels-last layout."""

from itertools import pairwise, product

import numpy as np

from benchmarks.learning.networks import (
    Array,
    Backward,
    initialize_layers,
    initialize_weights,
    sum_columns,
)
from benchmarks.workloads import Arrays

OFFSETS = list(product(range(3), repeat=2))


def initialize_params(
    rng: np.random.Generator, channels: tuple[int, ...], image_size: int, class_count: int
) -> Arrays:
    params = []
    for in_channels, out_channels in pairwise(channels):
        kernel = initialize_weights(rng, 9 * in_channels, out_channels, gain=2).reshape(
            3, 3, in_channels, out_channels
        )
        params += [kernel, np.zeros(out_channels, np.float32)]
        image_size -= 2
    return params + initialize_layers(rng, (image_size * image_size * channels[-1], class_count))


def forward(params: Arrays, images: Array) -> tuple[Array, Backward]:
    *convolutions, head, head_bias = params
    x, saved = images, []
    for kernel, bias in zip(convolutions[::2], convolutions[1::2], strict=True):
        image_size, matrix = x.shape[1] - 2, kernel.reshape(-1, len(bias))
        patches = np.stack(
            [x[:, i : i + image_size, j : j + image_size] for i, j in OFFSETS], axis=3
        )
        patches = patches.reshape(-1, len(matrix))
        x = np.maximum(patches @ matrix + bias, 0).reshape(len(x), image_size, image_size, -1)
        saved.append((kernel, patches, x))
    features = x.reshape(len(x), -1)

    def backward(delta: Array) -> Arrays:
        grads = [features.T @ delta, sum_columns(delta)]
        delta = delta @ head.T
        for kernel, patches, output in reversed(saved):
            batch_size, image_size, _, out_channels = output.shape
            delta = (delta.reshape(output.shape) * (output > 0)).reshape(-1, out_channels)
            grads[:0] = (patches.T @ delta).reshape(kernel.shape), sum_columns(delta)
            if kernel is not params[0]:
                d_input = np.zeros(
                    (batch_size, image_size + 2, image_size + 2, kernel.shape[2]), delta.dtype
                )
                for i, j in OFFSETS:
                    d_patch = (delta @ kernel[i, j].T).reshape(
                        batch_size, image_size, image_size, -1
                    )
                    d_input[:, i : i + image_size, j : j + image_size] += d_patch
                delta = d_input
        return grads

    return features @ head + head_bias, backward
