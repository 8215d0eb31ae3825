"""Disk cache of losses, as searching for the shortest runs takes far longer than timing them.

A cache key includes the exact losses of a few short runs of the task and the optimizer, so a
change to either, or to the BLAS library, invalidates the entry.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.learning.networks import Array
from benchmarks.learning.runs import ALL_TASKS, SEEDS, Plan, train

CACHE_DIRECTORY = Path(__file__).parents[2] / ".benchmarks" / "learning"
FINGERPRINT_TASKS = "classifier of digits", "word embeddings", "badly scaled least squares"
FINGERPRINT_STEPS = 250  # delete the cache after a change that only affects later steps

_memory = joblib.Memory(CACHE_DIRECTORY, verbose=0)


def cache_on_disk[T](cache_name: str, function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function(task, plan, *others)`. joblib clears the cache if `compute` is edited."""

    def compute(_fingerprints: object, *arguments: Any) -> T:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # some rates diverge
            return function(*arguments)

    compute.__qualname__ = compute.__name__ = cache_name
    compute_cached = _memory.cache(compute)

    @functools.cache
    def look_up_result(task: str, plan: Plan, *others: Any) -> T:
        lr = 0.01 if isinstance(plan.lr, float) else plan.lr
        short_plan = plan._replace(steps=FINGERPRINT_STEPS, lr=lr)
        fingerprints = [_compute_fingerprint(name, short_plan) for name in FINGERPRINT_TASKS]
        task_fingerprint = _compute_fingerprint(task, Plan("Adam", 3))
        return compute_cached([task_fingerprint, *fingerprints], task, plan, *others)

    return look_up_result


@functools.cache
def _compute_fingerprint(task: str, plan: Plan) -> float:
    return float(train(ALL_TASKS[task], plan, 0, [plan.steps])[0].losses[0])


@functools.partial(cache_on_disk, "losses_at")
def compute_losses(
    task: str, plan: Plan, evaluation_steps: tuple[int, ...], seeds: tuple[int, ...]
) -> Array:
    """Return the held-out losses, with one row per seed and one column per evaluation."""
    return np.array(
        [train(ALL_TASKS[task], plan, seed, list(evaluation_steps))[0].losses for seed in seeds]
    )


def compute_final_loss(task: str, plan: Plan) -> float:
    return float(np.exp(np.log(compute_losses(task, plan, (plan.steps,), SEEDS)).mean()))
