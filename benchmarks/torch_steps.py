"""Compares `fastopt.torch` with `torch.optim` inside a training loop.

Each step therefore has new gradient tensors, the cache contents that the forward and backward
passes leave, and torch's threads still spinning.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import fastopt.torch
from benchmarks.report import format_microseconds, format_speedup, format_table
from benchmarks.timing import BLAS_IDLE_SECONDS, Times

ROUND_COUNT = 5
WARMUP_STEP_COUNT = 2  # untimed, as they allocate the state
# In each round, a candidate trains until it reaches both targets, or else until the timeout.
TARGET_STEP_COUNT = 16
TARGET_SECONDS = 0.1
TIMEOUT_SECONDS = 1.0

OptimizerFactory = Callable[[nn.Module], tuple[torch.optim.Optimizer, Any]]

MODELS = {
    "small": ([8, 32, 32, 1], 64),
    "medium": ([256, 512, 512, 10], 64),
    "large": ([1024, 2048, 2048, 2048, 10], 16),
}


def make_default_factory(cls: Any, **keywords: Any) -> OptimizerFactory:
    return lambda model: (cls(model.parameters(), **keywords), None)


def make_one_cycle_factory(cls: Any, **keywords: Any) -> OptimizerFactory:
    def make_optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, Any]:
        weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        optimizer = cls([{"params": weights}, {"params": biases, "weight_decay": 0}], **keywords)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [1e-3, 3e-3], total_steps=10**5
        )

    return make_optimizer


def make_matrix_factory(cls: Any) -> OptimizerFactory:
    return lambda model: (cls([p for p in model.parameters() if p.ndim == 2]), None)


CASES: list[tuple[str, Callable[..., OptimizerFactory], str, dict[str, Any], list[str]]] = [
    ("AdamW", make_default_factory, "AdamW", {}, list(MODELS)),
    ("SGD", make_default_factory, "SGD", {"momentum": 0.9}, ["small", "large"]),
    ("`OneCycleLR`, two groups", make_one_cycle_factory, "AdamW", {}, ["small"]),
    ("Muon", make_matrix_factory, "Muon", {}, ["small", "medium"]),
]


def is_round_finished(step_count: int, elapsed_seconds: float) -> bool:
    has_reached_targets = step_count >= TARGET_STEP_COUNT and elapsed_seconds >= TARGET_SECONDS
    return has_reached_targets or elapsed_seconds >= TIMEOUT_SECONDS


def measure_training(size: str, make_optimizer: OptimizerFactory) -> tuple[float, float]:
    """Return the median seconds in `step`, and in the forward and backward passes."""
    torch.manual_seed(0)
    widths, batch_size = MODELS[size]
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.Tanh())][:-1])
    x, y = torch.randn(batch_size, widths[0]), torch.randn(batch_size, widths[-1])
    optimizer, scheduler = make_optimizer(model)
    time.sleep(BLAS_IDLE_SECONDS)
    times: list[tuple[float, float]] = []
    round_start = time.perf_counter()
    while not is_round_finished(len(times), time.perf_counter() - round_start):
        optimizer.zero_grad()
        start = time.perf_counter()
        nn.functional.mse_loss(model(x), y).backward()
        middle = time.perf_counter()
        optimizer.step()
        times.append((time.perf_counter() - middle, middle - start))
        if scheduler is not None:
            scheduler.step()
    # If the round timed out during the warm-up, allocation is negligible beside its last step.
    step, passes = np.median(times[WARMUP_STEP_COUNT:] or times[-1:], axis=0)
    return step, passes


def measure_interleaved(size: str, *factories: OptimizerFactory) -> list[tuple[Times, Times]]:
    rounds = np.array(
        [
            [measure_training(size, make_optimizer) for make_optimizer in factories]
            for _ in range(ROUND_COUNT)
        ]
    )
    return [(rounds[:, i, 0], rounds[:, i, 1]) for i in range(len(factories))]


def compare_with_torch() -> str:
    rows = []
    for title, make_factory, name, keywords, sizes in CASES:
        fused = {} if name == "Muon" else {"fused": True}
        torch_factory = make_factory(getattr(torch.optim, name), **keywords, **fused)
        fastopt_factory = make_factory(getattr(fastopt.torch, name), **keywords)
        for size in sizes:
            (torch_step, torch_passes), (step, passes) = measure_interleaved(
                size, torch_factory, fastopt_factory
            )
            speedups = (
                format_speedup(torch_step, step),
                format_speedup(torch_step + torch_passes, step + passes),
            )
            rows.append(
                [
                    f"{title}, {size}",
                    format_microseconds(torch_step),
                    format_microseconds(step),
                    *speedups,
                ]
            )
    return format_table(
        ["µs per step", "torch", "fastopt", "speedup", "with forward and backward"], rows
    )


def measure_blas_interference() -> str:
    factories = [
        make_default_factory(cls)
        for cls in (fastopt.torch.AdamW, fastopt.torch.Muon, fastopt.torch.SOAP)
    ]
    adamw, muon, soap = (passes for _, passes in measure_interleaved("medium", *factories))
    return (
        "Relative to their time under `AdamW`, the medium model's forward and backward passes "
        f"take {format_speedup(muon, adamw)} under `Muon` "
        f"and {format_speedup(soap, adamw)} under `SOAP`.\n"
    )


def measure() -> str:
    return f"{compare_with_torch()}\n{measure_blas_interference()}"
