"""Whole scikit-learn fits, stock and through `fastopt.sklearn`."""

import functools
import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import fastopt.sklearn
from benchmarks.report import compute_speedup, format_factor, format_mean_speedup, format_table
from benchmarks.timing import BLAS_IDLE_SECONDS, IDLE_SECONDS, Step, Times

SAMPLE_COUNT, EPOCHS, ROUNDS = 3200, 20, 3  # a fit on the defaults runs up to 200 epochs
# (is_classification, batch size, hidden layers): each pair of choices occurs once.
TASKS = [(False, 32, (100,)), (False, 200, (100, 100)), (True, 32, (100, 100)), (True, 200, (100,))]
WIDE_FEATURE_COUNTS = 400, 1000
VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": np.float32},
    "tanh": {"activation": "tanh"},
    "logistic": {"activation": "logistic"},
    "identity": {"activation": "identity"},
    '`"sgd"`': {"solver": "sgd"},
    "`partial_fit`": {"is_incremental": True},
}


def make_dataset(feature_count: int, is_classification: bool) -> tuple[Any, Any]:
    """The target is the sum or the argmax of ten noisy nonlinear signals."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SAMPLE_COUNT, feature_count))
    signals = np.tanh(x @ rng.normal(0, feature_count**-0.5, (feature_count, 10)))
    signals += rng.normal(0, 0.2, signals.shape)
    return x, signals.argmax(axis=1) if is_classification else signals.sum(axis=1)


def make_fits(
    x: Any, y: Any, dtype: Any = np.float64, is_incremental: bool = False, **keywords: Any
) -> list[functools.partial[float]]:
    """Return the stock and compiled fits. Each runs all epochs and returns the final loss."""
    name = "MLPRegressor" if y.dtype.kind == "f" else "MLPClassifier"
    keywords = {"max_iter": EPOCHS, "n_iter_no_change": EPOCHS, "random_state": 0, **keywords}
    data = x.astype(dtype), y.astype(dtype) if y.dtype.kind == "f" else y
    return [
        functools.partial(
            run_partial_fits if is_incremental else run_fit,
            getattr(module, name)(**keywords),
            *data,
        )
        for module in (neural_network, fastopt.sklearn)
    ]


def run_fit(model: Any, x: Any, y: Any) -> float:
    return float(model.fit(x, y).loss_)


def run_partial_fits(model: Any, x: Any, y: Any) -> float:
    model = clone(model)
    keywords = {} if y.dtype.kind == "f" else {"classes": np.unique(y)}
    for _ in range(model.max_iter):
        model.partial_fit(x, y, **keywords)
    return float(model.loss_)


def time_fits(title: str, fits: list[Step], tolerance: float = 1e-3) -> list[Times]:
    """Time interleaved rounds, stock first, and check that all fits reach the same loss."""
    times, losses = np.empty((len(fits), ROUNDS)), []
    for round_index, (i, fit) in itertools.product(range(ROUNDS), enumerate(fits)):
        start = time.perf_counter()
        losses.append(fit())
        times[i, round_index] = time.perf_counter() - start
        time.sleep(BLAS_IDLE_SECONDS if i == 0 else IDLE_SECONDS)
    np.testing.assert_allclose(losses, losses[0], rtol=tolerance)
    print(title, "ms:", *np.median(times * 1e3, axis=1).round(1), file=sys.stderr)
    return list(times)


def measure_defaults() -> Iterator[list[str]]:
    from benchmarks import scanned_mlp

    results = []
    for feature_count, (is_classification, batch, layers) in itertools.product((10, 100), TASKS):
        x, y = make_dataset(feature_count, is_classification)
        stock, compiled = make_fits(x, y, batch_size=batch, hidden_layer_sizes=layers)
        scanned = scanned_mlp.make_fit(stock.args[0], x, y)
        scanned()  # compiles
        title = (
            f"{feature_count} features, {is_classification=}, {batch=}, {layers}; stock, ours, JAX"
        )
        results.append(time_fits(title, [stock, compiled, scanned]))
    yield ["defaults", format_mean_speedup((stock, compiled) for stock, compiled, _ in results)]
    yield [
        "defaults, over JAX instead",
        format_mean_speedup((scanned, compiled) for _, compiled, scanned in results),
    ]


def measure_variants() -> Iterator[list[str]]:
    for title, keywords in VARIANTS.items():
        results = []
        for is_classification, batch, layers in TASKS[0], TASKS[-1]:  # the default architecture
            shape = {"batch_size": batch, "hidden_layer_sizes": layers, "max_iter": EPOCHS // 3}
            stock, compiled = time_fits(
                title, make_fits(*make_dataset(20, is_classification), **shape, **keywords), 0.02
            )
            results.append((stock, compiled))
        yield [title, format_mean_speedup(results)]


def measure_wide_inputs() -> list[str]:
    """Default settings. The time goes to the first layer's two matrix products."""
    results = []
    for feature_count, dtype in itertools.product(WIDE_FEATURE_COUNTS, (np.float32, np.float64)):
        fits = make_fits(*make_dataset(feature_count, True), dtype)
        stock, compiled = time_fits(f"{feature_count} features, {dtype.__name__}", fits, 0.02)
        results.append((stock, compiled))
    return ["400 to 1,000 features, float32 and float64", format_mean_speedup(results)]


def generate_large_problems() -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    x, y = load_digits(return_X_y=True)
    yield (
        "two layers of 1,024, batch 32",
        x / 16,
        y,
        {"hidden_layer_sizes": (1024, 1024), "batch_size": 32},
    )
    rng = np.random.default_rng(0)
    text = scipy.sparse.random(3000, 50_000, 0.002, "csr", random_state=rng)
    yield "50,000 sparse features", text, rng.integers(20, size=3000), {}


def measure_speedups() -> str:
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = [*measure_defaults(), *measure_variants(), measure_wide_inputs()]
    for title, x, y, keywords in generate_large_problems():
        stock, compiled = time_fits(title, make_fits(x, y, max_iter=1, **keywords), 0.02)
        rows.append([title, format_factor(compute_speedup(stock, compiled))])
    return format_table(["Whole fit", "Speedup over stock"], rows)
