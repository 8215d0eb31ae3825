"""What a step costs while lr="auto" searches, and afterwards, as multiples of a plain step."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fastopt
from benchmarks.report import format_microseconds, format_speedup, format_table
from benchmarks.workloads import Shapes, make_arrays, make_mlp_shapes

ROUNDS = 15
STEPS = 60  # fewer than any search takes
MAX_SEARCH_STEPS = 400

GradientFactory = Callable[[Any, np.random.Generator], Any]


def make_dense_gradient(w: Any, rng: np.random.Generator) -> Any:
    return rng.standard_normal(w.shape, w.dtype)


def make_outer_gradient(w: Any, rng: np.random.Generator) -> Any:
    return fastopt.Outer(*(rng.standard_normal((32, n), w.dtype) for n in w.shape))


def make_lazy_rows_gradient(w: Any, rng: np.random.Generator) -> Any:
    values = rng.standard_normal((256, w.shape[1]), w.dtype)
    return fastopt.Rows(rng.integers(len(w), size=256), values, lazy=True)


MODELS: dict[str, tuple[Shapes, GradientFactory]] = {
    "10-100-100-1": (make_mlp_shapes(10, 100, 100, 1), make_dense_gradient),
    "784-128-10": (make_mlp_shapes(784, 128, 10), make_dense_gradient),
    "400 small arrays": ([(16, 16), (16,)] * 200, make_dense_gradient),
    "`Outer`, 300 × 300, batch 32": ([(300, 300)], make_outer_gradient),
    "lazy `Rows`, 256 of 50,000 × 32": ([(50_000, 32)], make_lazy_rows_gradient),
}


def time_step(opt: fastopt.Optimizer, model: str, warmup_step_count: int) -> float:
    (shapes, make_gradient), rng = MODELS[model], np.random.default_rng(0)
    params = make_arrays(shapes, np.float32, 0)
    grads = itertools.cycle([[make_gradient(w, rng) for w in params] for _ in range(3)])
    for _ in range(warmup_step_count):
        opt.step(params, next(grads))
    start = time.perf_counter()
    for _ in range(STEPS):
        opt.step(params, next(grads))
    return (time.perf_counter() - start) / STEPS


def measure() -> str:
    rows = []
    for cls, model in itertools.product([fastopt.Adam, fastopt.SGD], MODELS):
        runs = list(itertools.product([3, MAX_SEARCH_STEPS], [1e-3, "auto"]))
        times = [[time_step(cls(lr), model, n) for n, lr in runs] for _ in range(ROUNDS)]
        early, searching, late, afterwards = np.transpose(times)
        row = (
            format_microseconds(early),
            format_speedup(searching, early),
            format_speedup(afterwards, late),
        )
        rows.append([f"{cls.__name__}, {model}", *row])
    return format_table(
        ["float32", "µs per step at a numeric `lr`", "during the search", "afterwards"], rows
    )
