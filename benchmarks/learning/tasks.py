"""Sixteen supervised training tasks in float32."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import fastopt
from benchmarks.learning import convolution, data, embeddings, recurrent, transformer, variational
from benchmarks.learning.data import Examples
from benchmarks.learning.losses import (
    compute_cross_entropy,
    compute_logistic_loss,
    compute_negative_elbo,
    compute_poisson_loss,
    compute_squared_error,
)
from benchmarks.learning.networks import (
    Array,
    Backward,
    initialize_layers,
    initialize_sine_layers,
    run_laplacian_network,
    run_relu_network,
    run_sine_network,
    run_tanh_network,
)
from benchmarks.workloads import Arrays


@dataclass(frozen=True)
class Task:
    model: str
    steps: int  # Adam's step budget
    batch_size: int
    load_data: Callable[[], tuple[Examples, Examples]]  # the training set and the held-out set
    initialize_params: Callable[[np.random.Generator], Arrays]
    forward: Callable[[Arrays, Array], tuple[Array, Backward]]
    compute_loss: Callable[[Array, Array], tuple[float, Array]]  # returns the loss and its gradient
    project: None = None  # networks have no constraints

    def compute_gradients(self, params: Arrays, rng: np.random.Generator) -> Arrays:
        (inputs, targets), _ = self.load_data()
        indices = rng.integers(len(inputs), size=self.batch_size)
        output, backward = self.forward(params, inputs.take(indices, axis=0))
        return backward(self.compute_loss(output, targets.take(indices, axis=0))[1])

    def iterate_gradients(self, params: Arrays, rng: np.random.Generator) -> Iterator[Arrays]:
        while True:
            yield self.compute_gradients(params, rng)

    def compute_held_out_loss(self, params: Arrays) -> float:
        _, (inputs, targets) = self.load_data()
        return self.compute_loss(self.forward(params, inputs)[0], targets)[0]


MATRIX_OPTIMIZER_TASKS = {
    "smooth function, ReLU": Task(
        model="10-100-100-1",
        steps=4000,
        batch_size=200,
        load_data=data.make_smooth_function,
        initialize_params=lambda rng: initialize_layers(rng, (10, 100, 100, 1), gain=2),
        forward=run_relu_network,
        compute_loss=compute_squared_error,
    ),
    "smooth function, tanh": Task(
        model="10-64-64-64-1",
        steps=4000,
        batch_size=256,
        load_data=data.make_smooth_function,
        initialize_params=lambda rng: initialize_layers(rng, (10, 64, 64, 64, 1)),
        forward=run_tanh_network,
        compute_loss=compute_squared_error,
    ),
    "physics-informed network": Task(
        model="2-48-48-48-1",
        steps=1920,
        batch_size=256,
        load_data=data.make_poisson_points,
        initialize_params=lambda rng: initialize_layers(rng, (2, 48, 48, 48, 1)),
        forward=run_laplacian_network,
        compute_loss=compute_poisson_loss,
    ),
    "autoencoder of digits": Task(
        model="64-128-16-128-64",
        steps=1920,
        batch_size=128,
        load_data=data.load_autoencoder_digits,
        initialize_params=lambda rng: initialize_layers(rng, (64, 128, 16, 128, 64)),
        forward=run_tanh_network,
        compute_loss=compute_squared_error,
    ),
    "transformer on characters": Task(
        model="2 blocks of width 64",
        steps=480,
        batch_size=16,
        load_data=data.load_character_sequences,
        initialize_params=lambda rng: transformer.initialize_params(
            rng, 2, 64, data.CHARACTER_COUNT, data.CONTEXT_LENGTH
        ),
        forward=transformer.forward,
        compute_loss=compute_cross_entropy,
    ),
    "classifier of digits": Task(
        model="64-128-128-10",
        steps=320,
        batch_size=128,
        load_data=data.load_digit_vectors,
        initialize_params=lambda rng: initialize_layers(rng, (64, 128, 128, 10), gain=2),
        forward=run_relu_network,
        compute_loss=compute_cross_entropy,
    ),
    "photograph": Task(
        model="64-128-128-3",
        steps=1600,
        batch_size=512,
        load_data=data.load_photograph,
        initialize_params=lambda rng: initialize_layers(rng, (64, 128, 128, 3), gain=2),
        forward=run_relu_network,
        compute_loss=compute_squared_error,
    ),
}


@functools.cache
def pretrain_network() -> Arrays:
    task, rng = MATRIX_OPTIMIZER_TASKS["smooth function, ReLU"], np.random.default_rng(0)
    params, opt = task.initialize_params(rng), fastopt.Adam(lambda t: 0.01 * (1 - t / 1500))
    for _ in range(1500):
        opt.step(params, task.compute_gradients(params, rng))
    return params


TASKS = MATRIX_OPTIMIZER_TASKS | {
    "convolutional network": Task(
        model="3×3 kernels, 1-16-32 channels",
        steps=150,
        batch_size=32,
        load_data=data.load_digit_images,
        initialize_params=lambda rng: convolution.initialize_params(
            rng, (1, 16, 32), image_size=8, class_count=10
        ),
        forward=convolution.forward,
        compute_loss=compute_cross_entropy,
    ),
    "recurrent network": Task(
        model="48 units on 12 characters",
        steps=3000,
        batch_size=1,
        load_data=data.load_short_sequences,
        initialize_params=lambda rng: recurrent.initialize_params(rng, data.CHARACTER_COUNT, 48),
        forward=recurrent.forward,
        compute_loss=compute_cross_entropy,
    ),
    "word embeddings": Task(
        model="2 tables of 500 × 16",
        steps=5000,
        batch_size=128,
        load_data=data.load_word_pairs,
        initialize_params=lambda rng: embeddings.initialize_word2vec(rng, data.WORD_COUNT, 16),
        forward=embeddings.forward,
        compute_loss=compute_logistic_loss,
    ),
    "matrix factorisation": Task(
        model="400 × 300, rank 8",
        steps=5000,
        batch_size=64,
        load_data=data.make_ratings,
        initialize_params=lambda rng: embeddings.initialize_factors(
            rng, data.USER_COUNT, data.ITEM_COUNT, 8
        ),
        forward=embeddings.forward,
        compute_loss=compute_squared_error,
    ),
    "variational autoencoder": Task(
        model="64-64-8-64-64",
        steps=2500,
        batch_size=32,
        load_data=data.load_vae_digits,
        initialize_params=lambda rng: variational.initialize_params(rng, 64, 64, data.LATENT_SIZE),
        forward=variational.forward,
        compute_loss=compute_negative_elbo,
    ),
    "sine network": Task(
        model="2-64-64-64-1",
        steps=800,
        batch_size=256,
        load_data=data.load_grayscale_image,
        initialize_params=lambda rng: initialize_sine_layers(rng, (2, 64, 64, 64, 1)),
        forward=run_sine_network,
        compute_loss=compute_squared_error,
    ),
    "classifier of 784 pixels": Task(
        model="784-64-10",
        steps=1000,
        batch_size=64,
        load_data=data.load_large_digits,
        initialize_params=lambda rng: initialize_layers(rng, (784, 64, 10), gain=2),
        forward=run_relu_network,
        compute_loss=compute_cross_entropy,
    ),
    "badly scaled least squares": Task(
        model="40-1, from zeros",
        steps=5000,
        batch_size=32,
        load_data=data.make_ill_conditioned_regression,
        initialize_params=lambda rng: initialize_layers(rng, (40, 1), gain=0),
        forward=run_relu_network,
        compute_loss=compute_squared_error,
    ),
    "fine-tuning": Task(
        model="10-100-100-1, trained",
        steps=100,
        batch_size=64,
        load_data=functools.partial(data.make_smooth_function, shift=0.2),
        initialize_params=lambda rng: [w.copy() for w in pretrain_network()],
        forward=run_relu_network,
        compute_loss=compute_squared_error,
    ),
}

# Never tune a constant of lr="auto" on these tasks: their scores measure generalization.
HELD_OUT_TASKS = (
    "smooth function, tanh",
    "transformer on characters",
    "photograph",
    "convolutional network",
    "matrix factorisation",
)
