"""Searches for the shortest run that ends at a target loss. Nothing here is timed.

A decaying schedule reaches its final loss only at its last step, so each length needs a separate
run. A tuned optimizer gets the best learning rate for each length.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.learning.results import compute_final_loss, compute_losses
from benchmarks.learning.runs import SEEDS, Plan
from benchmarks.learning.tasks import TASKS

TUNED = "tuned"
INITIAL_LR = 0.016
LENGTH_MULTIPLES = 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2  # of the task's steps
LENGTH_GROWTH_FACTOR = 1.08


class Candidate(NamedTuple):
    optimizer_name: str
    lr: float | str  # a number, "auto" or TUNED


class Target(NamedTuple):
    loss: float
    plan: Plan


def find_default_adam_target(task: str) -> Target:
    """Return the minimum loss of `Adam()` within the task's steps, and the run that ends there."""
    plan = Plan("Adam", TASKS[task].steps)
    evaluation_steps = tuple(plan.steps * i // 20 for i in range(1, 21))
    losses = np.exp(np.log(compute_losses(task, plan, evaluation_steps, SEEDS)).mean(axis=0))
    return Target(float(losses.min()), plan._replace(steps=evaluation_steps[losses.argmin()]))


def find_tuned_adam_target(task: str) -> Target:
    """Return tuned Adam's loss after all of the task's steps."""
    plans = _iterate_plans(task, Candidate("Adam", TUNED))
    plan = next(plan for plan in plans if plan.steps == TASKS[task].steps)
    return Target(compute_final_loss(task, plan), plan)


def find_shortest_run(task: str, candidate: Candidate, target_loss: float) -> Plan:
    """Return the shortest run that ends at `target_loss`, or else the longest run tried."""
    short_plan = None
    for plan in _iterate_plans(task, candidate):
        if compute_final_loss(task, plan) <= target_loss:
            if short_plan is None:
                return plan
            return _interpolate_run(task, short_plan, plan, target_loss)
        short_plan = plan
    return plan


def _interpolate_run(task: str, short_plan: Plan, long_plan: Plan, target_loss: float) -> Plan:
    """Interpolate on logarithmic scales, then lengthen the run until it reaches the loss."""
    short_loss = compute_final_loss(task, short_plan)
    long_loss = compute_final_loss(task, long_plan)
    fraction = 0.0
    if short_loss < math.inf:
        fraction = math.log(short_loss / target_loss) / math.log(short_loss / long_loss)
    steps = math.ceil(short_plan.steps * (long_plan.steps / short_plan.steps) ** fraction)
    while steps < long_plan.steps:
        plan = long_plan._replace(steps=steps)
        if compute_final_loss(task, plan) <= target_loss:
            return plan
        steps = math.ceil(LENGTH_GROWTH_FACTOR * steps)
    return long_plan


def _iterate_plans(task: str, candidate: Candidate) -> Iterator[Plan]:
    def compute_loss(steps: int, lr: float) -> float:
        return compute_final_loss(task, Plan(candidate.optimizer_name, steps, lr))

    lr = INITIAL_LR if candidate.lr == TUNED else candidate.lr
    for multiple in LENGTH_MULTIPLES:
        steps = round(multiple * TASKS[task].steps)
        if candidate.lr == TUNED:
            lr = tune_lr(functools.partial(compute_loss, steps), lr)
        yield Plan(candidate.optimizer_name, steps, lr)


def tune_lr(cost: Callable[[float], float], lr: float = INITIAL_LR) -> float:
    """Halve or double `lr` until it is a local minimum of `cost`."""
    while (best := min(lr, lr / 2, lr * 2, key=cost)) != lr:
        lr = best
    return lr
