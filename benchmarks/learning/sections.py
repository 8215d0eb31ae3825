"""The time-to-loss tables of docs/choosing.md."""

import statistics
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.learning import lbfgs, results, search
from benchmarks.learning.runs import RECOMMENDED, SCHEDULE_FREE, SEEDS, Plan, aggregate_seeds, train
from benchmarks.learning.search import TUNED, Candidate
from benchmarks.learning.tasks import HELD_OUT_TASKS, MATRIX_OPTIMIZER_TASKS, TASKS
from benchmarks.report import format_factor, format_table

MATRIX_OPTIMIZERS = "Muon", "SOAP"
OPTIMIZER_NAMES = RECOMMENDED, "Adam", SCHEDULE_FREE, *MATRIX_OPTIMIZERS
TUNED_ADAM, DEFAULT_ADAM = Candidate("Adam", TUNED), Candidate("Adam", "default")
SMOOTH_TASKS = "smooth function, ReLU", "smooth function, tanh", "physics-informed network"

# More threads gain nothing at these sizes, and would change the rounding of the cached losses.
single_threaded = threadpool_limits.wrap(limits=1)


class Result(NamedTuple):
    plan: Plan
    seconds: float
    has_reached_target: bool


TaskResults = dict[Candidate, Result]


@single_threaded
def measure_time_to_default_loss() -> str:
    """Tabulate each optimizer's time to the minimum loss of `Adam()`, under lr="auto"."""
    automatic = [Candidate(name, "auto") for name in OPTIMIZER_NAMES]
    candidates = [TUNED_ADAM, *automatic]
    all_results, rows = {}, []
    for task in TASKS:
        target = search.find_default_adam_target(task)
        plans = {each: search.find_shortest_run(task, each, target.loss) for each in candidates}
        task_results = _time_plans(task, plans | {DEFAULT_ADAM: target.plan}, target.loss)
        all_results[task] = task_results
        label = task + " †" * (task in HELD_OUT_TASKS)
        cells = [_format_speedup(task_results, candidate) for candidate in automatic]
        rows.append([label, f"{task_results[TUNED_ADAM].plan.steps:,}", *cells])

    def format_means(tasks: Iterable[str], baseline: Candidate) -> list[str]:
        subset = [all_results[task] for task in tasks]
        return [_format_mean_speedup(subset, candidate, baseline) for candidate in automatic]

    rows += [
        ["**all networks**", "", *format_means(TASKS, TUNED_ADAM)],
        ["**held-out networks**", "", *format_means(HELD_OUT_TASKS, TUNED_ADAM)],
        ["all, over `Adam()`", "", *format_means(TASKS, DEFAULT_ADAM)],
    ]
    return format_table(
        ['speedup of `"auto"` over tuned Adam', "Adam's steps", *OPTIMIZER_NAMES], rows
    )


@single_threaded
def measure_time_to_tuned_loss() -> str:
    """Tabulate each tuned optimizer's time to the final loss of tuned Adam."""
    candidates = [
        Candidate(optimizer_name, TUNED) for optimizer_name in ("Adam", *MATRIX_OPTIMIZERS)
    ]
    all_results, rows = [], []
    for task in MATRIX_OPTIMIZER_TASKS:
        target = search.find_tuned_adam_target(task)
        plans = {
            candidate: search.find_shortest_run(task, candidate, target.loss)
            for candidate in candidates
        }
        all_results.append(task_results := _time_plans(task, plans, target.loss))
        cells = [
            f"{_format_speedup(task_results, candidate)} ({task_results[candidate].plan.steps:,})"
            for candidate in candidates[1:]
        ]
        lbfgs_cell = (
            _format_lbfgs_speedup(task, target, task_results[TUNED_ADAM])
            if task in SMOOTH_TASKS
            else ""
        )
        rows.append([task, f"{task_results[TUNED_ADAM].plan.steps:,}", *cells, lbfgs_cell])
    means = [
        _format_mean_speedup(all_results, candidate, TUNED_ADAM) for candidate in candidates[1:]
    ]
    rows.append(["**geometric mean**", "", *means, ""])
    return format_table(
        ["speedup when tuned (steps)", "Adam's steps", *MATRIX_OPTIMIZERS, "Adam, then L-BFGS"],
        rows,
    )


def _format_lbfgs_speedup(task: str, target: search.Target, adam: Result) -> str:
    seconds, losses = lbfgs.measure_curve(task, lbfgs.find_best_config(task, target))
    if losses.min() > target.loss:
        return "<" + format_factor(adam.seconds / seconds[-1])
    return format_factor(adam.seconds / seconds[losses <= target.loss][0])


def _time_plans(task: str, plans: dict[Candidate, Plan], target_loss: float) -> TaskResults:
    """Interleave the candidates, so that system noise affects all of them equally."""
    print(f"timing {task}", file=sys.stderr)
    curves = {candidate: [] for candidate in plans}
    for seed in SEEDS:
        for candidate, plan in plans.items():
            curves[candidate].append(train(TASKS[task], plan, seed, [plan.steps])[0])
    task_results = {}
    for candidate, plan in plans.items():
        (seconds,), (loss,) = aggregate_seeds(curves[candidate])
        cached_loss = results.compute_final_loss(task, plan)
        if not np.isclose(loss, cached_loss, rtol=1e-6):
            raise RuntimeError(
                f"{plan} does not reproduce its cached loss on {task!r}; "
                f"delete {results.CACHE_DIRECTORY}"
            )
        task_results[candidate] = Result(plan, seconds, cached_loss <= target_loss * (1 + 1e-9))
    return task_results


def _compute_speedup(task_results: TaskResults, candidate: Candidate, baseline: Candidate) -> float:
    return task_results[baseline].seconds / task_results[candidate].seconds


def _format_speedup(task_results: TaskResults, candidate: Candidate) -> str:
    prefix = "" if task_results[candidate].has_reached_target else "<"
    return prefix + format_factor(_compute_speedup(task_results, candidate, TUNED_ADAM))


def _format_mean_speedup(
    all_results: Iterable[TaskResults], candidate: Candidate, baseline: Candidate
) -> str:
    all_results = list(all_results)
    has_reached_all = all(each[candidate].has_reached_target for each in all_results)
    speedups = [_compute_speedup(each, candidate, baseline) for each in all_results]
    return ("" if has_reached_all else "<") + format_factor(statistics.geometric_mean(speedups))
