"""Markdown tables of times and ratios."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.timing import Times


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_microseconds(times: Times) -> str:
    value = float(f"{np.median(times) * 1e6:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compute_speedup(baseline: Times, candidate: Times) -> float:
    return float(np.median(baseline) / np.median(candidate))


def format_factor(factor: float) -> str:
    return f"{factor:.{2 if factor < 10 else 0}f}×"


def format_speedup(baseline: Times, candidate: Times) -> str:
    """Format the ratio of the medians, ± half the interquartile range of the per-round ratios."""
    round_count = min(len(baseline), len(candidate))
    low, median, high = np.percentile(
        baseline[:round_count] / candidate[:round_count], [25, 50, 75]
    )
    return f"{format_factor(compute_speedup(baseline, candidate))} ±{(high - low) / 2 / median:.0%}"


def format_mean_speedup(pairs: Iterable[tuple[Times, Times]]) -> str:
    speedups = [compute_speedup(*pair) for pair in pairs]
    return (
        f"{format_factor(statistics.geometric_mean(speedups))} (min {format_factor(min(speedups))})"
    )
