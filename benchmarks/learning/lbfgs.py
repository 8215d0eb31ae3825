"""Adam followed by full-batch L-BFGS from SciPy, as is usual for physics-informed networks."""

import functools
import time
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from benchmarks.learning.networks import Array
from benchmarks.learning.results import cache_on_disk
from benchmarks.learning.runs import SEEDS, Curve, Plan, aggregate_seeds, train
from benchmarks.learning.search import Target
from benchmarks.learning.tasks import TASKS
from benchmarks.workloads import Arrays

ADAM_FRACTIONS = 1 / 16, 1 / 4  # fractions of the task's steps
POINT_COUNTS = 1024, 4096
BUDGET = 4  # a multiple of the examples that Adam alone processes
EVALUATION_COUNT = 40


class LbfgsConfig(NamedTuple):
    adam_plan: Plan
    point_count: int


def find_best_config(task: str, target: Target) -> LbfgsConfig:
    """Return the configuration that reaches `target` on the fewest examples, or the closest."""

    def compute_cost(config: LbfgsConfig) -> tuple[int, float]:
        losses = _compute_losses(task, *config)
        miss_count = int(np.sum(np.minimum.accumulate(losses) > target.loss))
        return miss_count, losses.min()

    plans = (
        target.plan._replace(steps=round(fraction * target.plan.steps))
        for fraction in ADAM_FRACTIONS
    )
    return min((LbfgsConfig(*choice) for choice in product(plans, POINT_COUNTS)), key=compute_cost)


def measure_curve(task: str, config: LbfgsConfig) -> Curve:
    return aggregate_seeds([_run_seed(task, config, seed) for seed in SEEDS])


@functools.partial(cache_on_disk, "_losses")
def _compute_losses(task: str, adam_plan: Plan, point_count: int) -> Array:
    return measure_curve(task, LbfgsConfig(adam_plan, point_count)).losses


def _run_seed(name: str, config: LbfgsConfig, seed: int) -> Curve:
    """Return the loss at evenly spaced fractions of the budget, which includes Adam's examples."""
    task, (adam_plan, point_count) = TASKS[name], config
    (seconds, losses), params = train(task, adam_plan, seed, [adam_plan.steps])
    inputs, targets = (array[:point_count] for array in task.load_data()[0])
    seconds, losses = list(seconds), list(losses)
    example_counts = [adam_plan.steps * task.batch_size]
    budget = BUDGET * task.steps * task.batch_size
    example_count, split_indices = example_counts[0], np.cumsum([w.size for w in params])[:-1]

    def unflatten_params(x: Array) -> Arrays:
        pieces = np.split(x.astype(np.float32), split_indices)
        return [piece.reshape(w.shape) for piece, w in zip(pieces, params, strict=True)]

    def compute_loss_and_gradient(x: Array) -> tuple[float, Array]:
        nonlocal example_count
        example_count += point_count
        output, backward = task.forward(unflatten_params(x), inputs)
        loss, delta = task.compute_loss(output, targets)
        return loss, np.concatenate(backward(delta), axis=None, dtype=float)

    def record_loss(intermediate_result: Any) -> None:
        nonlocal start
        if example_count >= example_counts[-1] + budget / EVALUATION_COUNT:
            seconds.append(seconds[-1] + time.thread_time() - start)
            example_counts.append(example_count)
            losses.append(task.compute_held_out_loss(unflatten_params(intermediate_result.x)))
            start = time.thread_time()

    options = {"maxfun": (budget - example_count) // point_count, "ftol": 0, "gtol": 0}
    x, start = np.concatenate(params, axis=None, dtype=float), time.thread_time()
    optimize.minimize(
        compute_loss_and_gradient,
        x,
        jac=True,
        method="L-BFGS-B",
        callback=record_loss,
        options=options,
    )
    evaluation_counts = np.linspace(0, budget, EVALUATION_COUNT + 1)[1:]
    return Curve(
        np.interp(evaluation_counts, example_counts, seconds),
        np.interp(evaluation_counts, example_counts, losses),
    )
