"""A training run: an optimizer, its learning rate and its number of steps."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastopt
from benchmarks.learning.networks import Array
from benchmarks.learning.prodigy import Prodigy
from benchmarks.learning.programs import PROGRAMS
from benchmarks.learning.programs.program import Program
from benchmarks.learning.tasks import TASKS, Task
from benchmarks.workloads import Arrays

ALL_TASKS = TASKS | PROGRAMS
RECOMMENDED, SCHEDULE_FREE = "recommended", "ScheduleFreeAdamW"
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "Adam": fastopt.Adam,
    "NAdam": fastopt.NAdam,
    "RMSProp": fastopt.RMSProp,
    "SGD": fastopt.SGD,
    "Momentum": fastopt.Momentum,
    "Muon": fastopt.Muon,
    "SOAP": fastopt.SOAP,
    SCHEDULE_FREE: fastopt.ScheduleFreeAdamW,
    RECOMMENDED: functools.partial(fastopt.NAdam, beta2=0.95, momentum_decay=1),
    "Prodigy": Prodigy,
}
SEEDS = 0, 1, 2
WARMUP_FRACTION = 0.05


class Plan(NamedTuple):
    optimizer_name: str
    steps: int
    lr: float | str | None = None  # None selects the optimizer's default
    has_total_steps: bool = True

    def create_optimizer(self) -> Any:
        factory, steps, lr = OPTIMIZERS[self.optimizer_name], self.steps, self.lr
        warmup_steps = max(1, round(WARMUP_FRACTION * steps))
        if lr is None:
            return factory()
        if lr == "auto":
            has_decay = self.has_total_steps and factory is not fastopt.ScheduleFreeAdamW
            return factory(lr, total_steps=steps if has_decay else None)
        if factory is fastopt.ScheduleFreeAdamW:
            return factory(lr, warmup_steps=warmup_steps)
        return factory(
            lambda t: lr * min((t + 1) / warmup_steps, (steps - t) / (steps - warmup_steps))
        )


class Curve(NamedTuple):
    seconds: Array  # cumulative training time, excluding evaluation
    losses: Array  # on held-out data


def train(
    task: Task | Program, plan: Plan, seed: int, evaluation_steps: list[int]
) -> tuple[Curve, Arrays]:
    """Return the loss after each step count in `evaluation_steps`, and the final parameters."""
    rng, opt = np.random.default_rng(seed), plan.create_optimizer()
    params = task.initialize_params(rng)
    gradients = task.iterate_gradients(params, rng)
    if isinstance(task, Task):
        task.load_data()  # load the dataset outside the timed region
    seconds, losses = [], []
    for step_count in evaluation_steps:
        start = time.thread_time()
        for _ in range(step_count - opt.steps):
            opt.step(params, next(gradients))
            if task.project is not None:
                task.project(params)
        seconds.append(time.thread_time() - start)
        is_averaging = isinstance(opt, fastopt.ScheduleFreeAdamW)
        losses.append(task.compute_held_out_loss(opt.averaged(params) if is_averaging else params))
    return Curve(np.cumsum(seconds), np.nan_to_num(losses, nan=np.inf, posinf=np.inf)), params


def aggregate_seeds(curves: list[Curve]) -> Curve:
    """Return the median time and the geometric mean of the loss."""
    seconds, losses = zip(*curves, strict=True)
    return Curve(np.median(seconds, axis=0), np.exp(np.log(losses).mean(axis=0)))
