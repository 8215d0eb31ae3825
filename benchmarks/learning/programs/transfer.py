"""Adapting a pretrained network to a related function."""

from typing import Any

import numpy as np

from benchmarks.learning import data
from benchmarks.learning.losses import compute_squared_error
from benchmarks.learning.networks import initialize_layers, run_relu_network
from benchmarks.learning.programs.program import Program, make_index_sampler
from benchmarks.learning.tasks import pretrain_network
from benchmarks.workloads import Arrays

(INPUTS, TARGETS), HELD_OUT = data.make_smooth_function(shift=0.6)
SMALL_DATA_SIZE = 2000
ADAPTER_RANK, ADAPTER_SCALE = 4, 8


def compute_network_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    output, backward = run_relu_network(params, INPUTS[indices])
    loss, d_output = compute_squared_error(output, TARGETS[indices])
    return loss, backward(d_output)


def evaluate_network(params: Arrays) -> float:
    return compute_squared_error(run_relu_network(params, HELD_OUT[0])[0], HELD_OUT[1])[0]


def replace_head(rng: np.random.Generator) -> Arrays:
    return [w.copy() for w in pretrain_network()[:4]] + initialize_layers(rng, (100, 1), 0.3)


NEW_HEAD = Program(
    steps=300,
    initialize_params=replace_head,
    objective=compute_network_loss,
    iterate_batches=make_index_sampler(SMALL_DATA_SIZE, 32),
    evaluate=evaluate_network,
)


def merge_adapter(params: Arrays) -> Arrays:
    merged = list(pretrain_network())
    merged[2] = merged[2] + ADAPTER_SCALE * params[0] @ params[1]
    return merged


def compute_adapter_loss(params: Arrays, indices: Any) -> tuple[float, Arrays]:
    loss, grads = compute_network_loss(merge_adapter(params), indices)
    d_product = ADAPTER_SCALE * grads[2]
    return loss, [d_product @ params[1].T, params[0].T @ d_product]


LOW_RANK_ADAPTER = Program(
    steps=300,
    initialize_params=lambda rng: [
        rng.uniform(-0.1, 0.1, (100, ADAPTER_RANK)).astype(np.float32),
        np.zeros((ADAPTER_RANK, 100), np.float32),
    ],
    objective=compute_adapter_loss,
    iterate_batches=make_index_sampler(len(INPUTS), 32),
    evaluate=lambda params: evaluate_network(merge_adapter(params)),
)
