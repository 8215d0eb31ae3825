"""The tables of lr="auto" that count steps, and so do not depend on the machine's speed."""

import statistics

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.learning.programs import HELD_OUT_PROGRAMS, PROGRAMS
from benchmarks.learning.results import compute_losses
from benchmarks.learning.runs import ALL_TASKS, RECOMMENDED, SCHEDULE_FREE, Plan
from benchmarks.learning.score import SCORED_PROGRAMS, get_step_count, score_plan
from benchmarks.learning.tasks import HELD_OUT_TASKS, TASKS
from benchmarks.report import format_factor, format_table

HELD_OUT = {*HELD_OUT_TASKS, *HELD_OUT_PROGRAMS}
COLUMNS = {
    "recommended": (RECOMMENDED, "auto"),
    '`Adam("auto")`': ("Adam", "auto"),
    "Prodigy": ("Prodigy", "auto"),
}
SAFETY_OPTIMIZERS = RECOMMENDED, "Adam", "RMSProp", "SGD", "Momentum", SCHEDULE_FREE
SAFETY_SEEDS = 0, 1, 2, 3, 4
MAX_SAFE_RATIO = 1.2


@threadpool_limits.wrap(1)
def measure_scores() -> str:
    rows = []
    for label, tasks in ("networks", list(TASKS)), ("other programs", SCORED_PROGRAMS):
        scores = {
            task: [score_plan(task, *column) for column in COLUMNS.values()] for task in tasks
        }
        held_out = [task for task in tasks if task in HELD_OUT]
        for task in tasks:
            rows.append([task + " †" * (task in HELD_OUT), *_format_scores([scores[task]])])
        for name, subset in (f"all {label}", tasks), (f"held-out {label}", held_out):
            rows.append([f"**{name}**", *_format_scores([scores[task] for task in subset])])
    return format_table(["speedup over tuned Adam, in steps", *COLUMNS], rows)


def _format_scores(rows: list[list[float]]) -> list[str]:
    return [format_factor(statistics.geometric_mean(column)) for column in zip(*rows, strict=True)]


@threadpool_limits.wrap(1)
def measure_safety() -> str:
    rows = []
    for optimizer_name in SAFETY_OPTIMIZERS:
        ratios = {task: _compute_loss_ratios(task, optimizer_name) for task in [*TASKS, *PROGRAMS]}
        worst_task = max(ratios, key=lambda task: ratios[task].max())
        unsafe_count = sum(
            int((task_ratios > MAX_SAFE_RATIO).sum()) for task_ratios in ratios.values()
        )
        run_count = len(ratios) * len(SAFETY_SEEDS)
        worst = f"{ratios[worst_task].max():.3g}× ({worst_task})"
        rows.append([optimizer_name, f"{unsafe_count} of {run_count}", worst])
    return format_table(
        ["final loss over the initial loss", f"runs above {MAX_SAFE_RATIO}×", "worst"], rows
    )


def _compute_loss_ratios(task: str, optimizer_name: str) -> np.ndarray:
    plan, problem = Plan(optimizer_name, get_step_count(task), "auto"), ALL_TASKS[task]
    initial_params = (
        problem.initialize_params(np.random.default_rng(seed)) for seed in SAFETY_SEEDS
    )
    initial_losses = np.array(list(map(problem.compute_held_out_loss, initial_params)))
    return compute_losses(task, plan, (plan.steps,), SAFETY_SEEDS)[:, 0] / initial_losses
