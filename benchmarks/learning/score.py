"""Scores one run per task in steps, against tuned Adam. Fast enough for tuning constants.

A score is the number of steps that tuned Adam needs for the run's final loss, divided by the steps
that the run took. `python -m benchmarks.learning.score` prints those of the fitted tasks.
"""

import functools
import statistics

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.learning.programs import FITTED_PROGRAMS, PROGRAMS
from benchmarks.learning.results import compute_final_loss
from benchmarks.learning.runs import RECOMMENDED, Plan
from benchmarks.learning.search import tune_lr
from benchmarks.learning.tasks import HELD_OUT_TASKS, TASKS

# Tuned Adam runs at these multiples of the scored run's length, which also bound a score.
PROGRAM_LENGTHS, NETWORK_LENGTHS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2), (1 / 4, 1 / 2, 1, 2)
NETWORK_STEP_FRACTION = 0.2  # about what tuned Adam needs to match `Adam()`
COARSE_LEARNING_RATES = [0.016 * 4.0**exponent for exponent in range(-4, 9)]

# The excluded program starts at its optimum, so it is only checked for divergence.
SCORED_PROGRAMS = [name for name in PROGRAMS if name != "restart at an optimum"]


def get_step_count(task: str) -> int:
    if task in PROGRAMS:
        return PROGRAMS[task].steps
    return max(round(NETWORK_STEP_FRACTION * TASKS[task].steps), 50)


@functools.cache
def compute_tuned_losses(task: str) -> dict[float, float]:
    """Return tuned Adam's final loss for each multiple of the scored run's length."""
    losses = {}
    for multiple in PROGRAM_LENGTHS if task in PROGRAMS else NETWORK_LENGTHS:
        step_count = round(multiple * get_step_count(task))

        def compute_loss(lr: float, step_count: int = step_count) -> float:
            return compute_final_loss(task, Plan("Adam", step_count, lr))

        if task in PROGRAMS or not losses:  # the loss may have several minima over `lr`
            lr = min(COARSE_LEARNING_RATES, key=compute_loss)
        lr = tune_lr(compute_loss, lr)
        losses[multiple] = compute_loss(lr)
    return losses


def convert_loss_to_score(task: str, loss: float) -> float:
    """Interpolate on logarithmic scales."""
    tuned_losses = compute_tuned_losses(task)
    minimum_losses = np.minimum.accumulate(list(tuned_losses.values()))
    log_score = np.interp(-np.log(loss), -np.log(minimum_losses), np.log(list(tuned_losses)))
    return float(np.exp(log_score))


def score_plan(task: str, optimizer_name: str, lr: str | None = "auto") -> float:
    return convert_loss_to_score(
        task, compute_final_loss(task, Plan(optimizer_name, get_step_count(task), lr))
    )


if __name__ == "__main__":
    threadpool_limits(1)
    networks = [name for name in TASKS if name not in HELD_OUT_TASKS]
    for tasks in networks, [name for name in SCORED_PROGRAMS if name in FITTED_PROGRAMS]:
        scores = {task: score_plan(task, RECOMMENDED) for task in tasks}
        scores["geometric mean"] = statistics.geometric_mean(scores.values())
        print(*(f"{score:5.2f} {task}" for task, score in scores.items()), "", sep="\n")
