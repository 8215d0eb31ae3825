"""Complete training steps of a NumPy network, with the default number of BLAS threads.

A matrix product leaves the BLAS threads spinning and evicts the optimizer's state from the cache,
so an optimizer that is fastest in isolation can be slower here.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fastopt
from benchmarks import backends
from benchmarks.backends import Backend, OptimizerConfig, Update
from benchmarks.report import format_mean_speedup, format_microseconds, format_speedup, format_table
from benchmarks.timing import Step, Times, find_fastest, time_interleaved
from benchmarks.workloads import Arrays, make_arrays, make_mlp_shapes
from fastopt._network import compute_dense_product, compute_gradients

# Layer widths and batch size.
NETWORKS = [
    ((784, 128, 64, 10), 32),
    ((784, 256, 256, 10), 32),
    ((784, 512, 512, 10), 64),
    ((784, 1024, 1024, 10), 32),
    ((784, 2048, 2048, 10), 32),
]
WIDE_NETWORKS = [(1009, 1021, 1013, 10), (1920, 1920, 1920, 10)]
INPUT_BATCH_COUNT = 16
ADAM = OptimizerConfig("Adam")
SERIAL_NUMBA = backends.NUMBA["serial"]

# A backend, and the function that forms a weight's gradient from its two factors.
Candidate = tuple[Backend, Callable[..., Any]]


def make_training_step(
    widths: tuple[int, ...], batch_size: int, dtype: str, candidate: Candidate
) -> Step:
    backend, product = candidate
    params = [
        w / w.dtype.type(len(w) ** 0.5) for w in make_arrays(make_mlp_shapes(*widths), dtype, 0)
    ]
    (batches,) = make_arrays([(INPUT_BATCH_COUNT, batch_size, widths[0])], dtype, 1)
    inputs, rng = itertools.cycle(batches), np.random.default_rng(0)
    update = backend(params, ADAM)

    def step() -> None:
        nonlocal params
        # New labels in each step keep the gradients from decaying to subnormal numbers.
        labels = rng.integers(widths[-1], size=batch_size)
        new_params: Arrays | None = update(
            compute_gradients(params, next(inputs), labels, product)[1]
        )
        if new_params is not None:
            params = [np.asarray(w) for w in new_params]

    return step


def make_noop(params: Arrays, config: OptimizerConfig) -> Update:
    return lambda grads: None


def time_network(
    widths: tuple[int, ...], batch_size: int, dtype: str, candidates: dict[str, Candidate]
) -> tuple[str, dict[str, Times]]:
    """Return the row's title and the times. Every candidate uses BLAS, so its threads may spin."""
    weight_count = sum(map(math.prod, make_mlp_shapes(*widths)))
    title = f"{weight_count / 1e6:.2g}M weights, batch {batch_size}"
    setups = {
        name: functools.partial(make_training_step, widths, batch_size, dtype, candidate)
        for name, candidate in candidates.items()
    }
    return title, time_interleaved(title, setups, duration=0.1)


def measure_dense() -> str:
    libraries = {
        "naive NumPy": backends.make_naive,
        "NumPy out=": backends.make_numpy_out,
        **backends.LIBRARIES,
    }
    others = {"Numba": SERIAL_NUMBA, "fastopt": backends.make_fastopt, "none": make_noop}
    candidates = {
        name: (backend, compute_dense_product)
        for name, backend in (libraries | others).items()
        if backend is make_noop or backends.is_available(backend, ADAM, "float32")
    }
    rows = []
    for widths, batch_size in NETWORKS:
        title, times = time_network(widths, batch_size, "float32", candidates)
        library = find_fastest(times, libraries)
        naive_speedup, library_speedup, numba_speedup = (
            format_speedup(times[name], times["fastopt"])
            for name in ("naive NumPy", library, "Numba")
        )
        speedups = naive_speedup, f"{library_speedup} ({library})", numba_speedup
        rows.append(
            [
                title,
                format_microseconds(times["none"]),
                format_microseconds(times["fastopt"]),
                *speedups,
            ]
        )
    header = ["float32", "no optimizer, µs", "fastopt, µs", "speedup over naive NumPy"]
    return format_table([*header, "over the fastest library", "over serial Numba"], rows)


def measure_outer() -> str:
    variants = {
        "speedup with arrays": (backends.make_fastopt, compute_dense_product),
        "with `Outer`": (backends.make_fastopt, fastopt.Outer),
        "with `Outer` and bfloat16": (backends.make_fastopt_bfloat16, fastopt.Outer),
    }
    candidates = {"Numba": (SERIAL_NUMBA, compute_dense_product), **variants}
    rows, all_pairs = [], []
    for dtype, widths, batch_size in itertools.product(
        ("float32", "float64"), WIDE_NETWORKS, (8, 16, 32)
    ):
        assert backends.is_available(SERIAL_NUMBA, ADAM, dtype)
        title, times = time_network(widths, batch_size, dtype, candidates)
        pairs = [(times["Numba"], times[name]) for name in variants]
        all_pairs.append(pairs)
        speedups = [format_speedup(*pair) for pair in pairs]
        rows.append([f"{title}, {dtype}", format_microseconds(times["Numba"]), *speedups])
    rows.append(["**geometric mean**", "", *map(format_mean_speedup, zip(*all_pairs, strict=True))])
    return format_table(["training step", "serial Numba, µs", *variants], rows)
