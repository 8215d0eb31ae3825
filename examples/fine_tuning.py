"""Trains on the digits 0 to 4, and then fine-tunes on 5 to 9 with a new head.

It shows a dataclass as the model, `Outer`, warm-up with cosine decay, a lower learning rate for
the body, a moving average of the weights, and resuming from a checkpoint.
"""

import copy
import io
from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits

import fastopt

STEPS_PER_TASK, WARMUP_STEPS, BATCH_SIZE = 400, 40, 32


@dataclass
class Dense:
    W: np.ndarray
    b: np.ndarray


@dataclass
class Model:
    body: Dense
    heads: dict[str, Dense]
    task: str  # a static field, which the optimizer skips


def initialize_dense(rng, fan_in, fan_out):
    return Dense(rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), np.zeros(fan_out))


def forward(model, x):
    hidden, head = np.maximum(x @ model.body.W + model.body.b, 0), model.heads[model.task]
    return hidden, hidden @ head.W + head.b


def backward(model, x, y):
    hidden, logits = forward(model, x)
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits = (exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(5)[y]) / len(y)
    d_hidden = d_logits @ model.heads[model.task].W.T * (hidden > 0)
    head = Dense(fastopt.Outer(hidden, d_logits), d_logits.sum(axis=0))
    heads = {task: head if task == model.task else None for task in model.heads}
    return {"body": Dense(fastopt.Outer(x, d_hidden), d_hidden.sum(axis=0)), "heads": heads}


def compute_lr(steps):
    """Return the learning rate: linear warm-up, then cosine decay, restarted for each task."""
    steps %= STEPS_PER_TASK
    return 0.02 * min((steps + 1) / WARMUP_STEPS, (1 + np.cos(np.pi * steps / STEPS_PER_TASK)) / 2)


def train(model, average, opt, x, y, last_step):
    while opt.steps < last_step:
        batch = np.random.default_rng(opt.steps).integers(len(x), size=BATCH_SIZE)
        opt.step(model, backward(model, x[batch], y[batch]))
        fastopt.ewma_step(average, model, beta=0.95)


def get_named_arrays(model):
    layers = {"body": model.body, **model.heads}
    return {f"{name}.{key}": w for name, layer in layers.items() for key, w in vars(layer).items()}


def run_experiment(is_interrupted):
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    low, high = (rng.permutation(np.flatnonzero(y // 5 == half)) for half in (0, 1))
    x, y = x / 16, y % 5
    held_out, high = high[:300], high[300:]

    model = Model(
        initialize_dense(rng, 64, 128), {"low": initialize_dense(rng, 128, 5)}, task="low"
    )
    opt = fastopt.AdamW(compute_lr, clip_norm=1.0, groups={"*.b": {"weight_decay": 0}})
    train(model, copy.deepcopy(model), opt, x[low], y[low], last_step=STEPS_PER_TASK)

    model.heads["high"], model.task = initialize_dense(rng, 128, 5), "high"
    opt.adapt(model)  # the body keeps its state, and the new head gets initial state
    opt.groups = {**opt.groups, "body.*": {"lr_scale": 0.1}}
    average = copy.deepcopy(model)

    if is_interrupted:
        train(model, average, opt, x[high], y[high], last_step=STEPS_PER_TASK + 100)
        trees_by_prefix = {"model/": model, "average/": average}
        weights = {
            prefix + name: w
            for prefix, tree in trees_by_prefix.items()
            for name, w in get_named_arrays(tree).items()
        }
        np.savez(file := io.BytesIO(), **weights, **opt.state_dict(prefix="opt/"))

        file.seek(0)
        checkpoint = np.load(file)
        opt = fastopt.AdamW(compute_lr)  # the checkpoint restores the groups
        opt.load_state_dict(checkpoint, prefix="opt/")
        for name, w in weights.items():
            w[...] = checkpoint[name]

    train(model, average, opt, x[high], y[high], last_step=2 * STEPS_PER_TASK)
    return average, np.mean(forward(average, x[held_out])[1].argmax(axis=1) != y[held_out])


if __name__ == "__main__":
    resumed, error_rate = run_experiment(is_interrupted=True)
    uninterrupted, _ = run_experiment(is_interrupted=False)
    is_identical = np.array_equal(resumed.body.W, uninterrupted.body.W)
    print(f"the resumed run equals an uninterrupted one: {is_identical}")
    print(f"error rate of the averaged weights on held-out digits: {error_rate:.3f}")
