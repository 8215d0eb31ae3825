"""Test loss and fit time of scikit-learn estimators with a fastopt optimizer as the `solver`."""

import sys
import time
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import gmean
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, scale

import fastopt
from benchmarks.report import format_factor, format_table
from fastopt.sklearn import MLPClassifier, MLPRegressor

SEED_COUNT = 3
Dataset = tuple[Any, Any]  # features and targets


def make_solvers() -> dict[str, Any]:
    return {
        'Adam("auto")': fastopt.Adam("auto"),
        'ScheduleFreeAdamW("auto")': fastopt.ScheduleFreeAdamW("auto"),
        "SOAP()": fastopt.SOAP(),
        'SOAP("auto")': fastopt.SOAP("auto"),
    }


def make_smooth_datasets() -> list[Dataset]:
    """Each has 4,000 samples and little noise."""
    return [
        datasets.make_friedman1(4000, noise=0.3, random_state=0),
        datasets.make_friedman3(4000, noise=0.02, random_state=0),
        datasets.make_gaussian_quantiles(n_samples=4000, n_features=8, random_state=0),
    ]


def load_small_datasets() -> list[Dataset]:
    loaders = datasets.load_digits, datasets.load_breast_cancer, datasets.load_diabetes
    return [load(return_X_y=True) for load in loaders]


def run_trial(x: Any, y: Any, seed: int, **keywords: Any) -> tuple[float, float]:
    """Return the loss on a 25% test split, and the fit time in seconds."""
    is_classification = y.dtype.kind != "f"
    x, x_test, y, y_test = train_test_split(
        x, y if is_classification else scale(y), random_state=seed
    )
    scaler = StandardScaler().fit(x)
    x, x_test = scaler.transform(x), scaler.transform(x_test)
    model = (MLPClassifier if is_classification else MLPRegressor)(random_state=seed, **keywords)
    start = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - start
    if is_classification:
        return log_loss(y_test, model.predict_proba(x_test)), seconds
    return mean_squared_error(y_test, model.predict(x_test)), seconds


def run_trials(problems: list[Dataset], **keywords: Any) -> NDArray[np.float64]:
    """Return (loss, seconds), indexed by dataset and seed."""
    return np.array(
        [[run_trial(*t, seed, **keywords) for seed in range(SEED_COUNT)] for t in problems]
    )


def measure_solvers() -> str:
    """Each figure is a ratio to the default solver's, as a geometric mean."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    groups = make_smooth_datasets(), load_small_datasets()
    defaults = [run_trials(problems) for problems in groups]
    rows = []
    for name, solver in make_solvers().items():
        ratios = [run_trials(t, solver=solver) / d for t, d in zip(groups, defaults, strict=True)]
        by_dataset = gmean(ratios, axis=2)
        print(name, "losses by dataset:", *by_dataset[..., 0].round(2), file=sys.stderr)
        figures = *gmean(by_dataset[..., 0], axis=1), gmean(by_dataset[..., 1], axis=None)
        rows.append([f"`{name}`", *map(format_factor, figures)])
    return format_table(["Solver", "Loss, smooth", "Loss, small", "Time"], rows)
