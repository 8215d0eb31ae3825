"""Runs scikit-learn's own training loop, with each epoch compiled.

The validation split, stopping criteria, learning-rate schedules and warnings differ between
scikit-learn versions, so they are not reimplemented. Instead the stock loop sees each epoch as a
single batch, and its `_backprop` is replaced by one that trains on all of that epoch's batches.
"""

import inspect
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from sklearn.neural_network._multilayer_perceptron import BaseMultilayerPerceptron

from fastopt._types import Array
from fastopt.sklearn._epoch import Network
from fastopt.sklearn._solvers import use_compiled_update

SIGNATURE = inspect.signature(BaseMultilayerPerceptron._fit_stochastic)


def fit_compiled(estimator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Run the stock `_fit_stochastic` with a copy of its globals, three of them replaced."""
    runner, stock = _EpochRunner(estimator), BaseMultilayerPerceptron._fit_stochastic
    changes = {
        "gen_batches": runner.make_single_batch,
        "_safe_indexing": _IndexedView,
        "shuffle": _shuffle_indices,
    }
    loop = FunctionType(stock.__code__, stock.__globals__ | changes, argdefs=stock.__defaults__)
    return loop(_EstimatorProxy(estimator, _backprop=runner.train), *arguments, **keywords)


def _shuffle_indices(order: Array, random_state: np.random.RandomState) -> Array:
    """Draw as `sklearn.utils.shuffle` does, whose validation can cost more than a small epoch."""
    return random_state.permutation(order)


class _IndexedView(NamedTuple):
    """Represents `x_all[order]` without copying it."""

    x_all: Any
    order: Array


class _EstimatorProxy:
    """Forwards attribute access to `original`, except for the names in `overrides`."""

    def __init__(self, original: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original, name)
        if name == "_optimizer":  # the compiled epoch has already applied the updates
            return _EstimatorProxy(value, update_params=lambda params, grads: None)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)


class _EpochRunner:
    batch_size: int

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.network: Network | None = None

    def make_single_batch(self, sample_count: int, batch_size: int) -> list[slice]:
        self.batch_size = batch_size
        return [slice(0, sample_count)]

    def train(
        self, x: Any, y: Array, weights: Array | None, *_: Any
    ) -> tuple[float, list[Array], list[Array]]:
        """Replace `_backprop`: train for one epoch, and return its loss and no gradients."""
        model = self.estimator
        x_all, order = x if isinstance(x, _IndexedView) else (x, np.arange(len(y)))
        is_sparse = not isinstance(x_all, np.ndarray)
        with use_compiled_update(model._optimizer) as update:
            self.network = self.network or Network(
                model.coefs_,
                model.intercepts_,
                model.activation,
                (model.loss, model.out_activation_),
                self.batch_size,
                is_sparse,
                update.fuses_products,
            )
            x_all = x_all.tocsr() if is_sparse else x_all
            loss = self.network.train(x_all, order, y, weights, model.alpha, update)
        return np.float64(loss), [], []
