"""Decides whether the compiled epoch is equivalent to scikit-learn's loop for a given fit."""

from typing import Any

import numpy as np
from sklearn.neural_network import _base
from sklearn.neural_network import _multilayer_perceptron as stock

from fastopt._types import Array
from fastopt.sklearn import _epoch
from fastopt.sklearn._solvers import get_state_arrays, has_unsupported_hyperparameters

# The methods that the compiled epoch replaces, or that could modify its inputs.
_LOOP_METHODS = (
    "_fit_stochastic",
    "_backprop",
    "_forward_pass",
    "_compute_loss_grad",
    "_update_no_improvement_count",
)
_UPDATE_METHODS = "update_params", "_get_updates"
_LOOP_FUNCTIONS = "gen_batches", "shuffle", "_safe_indexing", "safe_sparse_dot"


def can_compile(estimator: Any, optimizer: Any, x: Any, y: Any, weights: Array | None) -> bool:
    """Return whether to use the compiled epoch. `optimizer` is None if the loop will create it."""
    params = estimator.coefs_ + estimator.intercepts_
    if _has_overrides(estimator, _LOOP_METHODS) or not _has_stock_functions(estimator):
        return False
    if any(_is_third_party(getattr(stock, name)) for name in _LOOP_FUNCTIONS):
        return False
    if not (_are_c_arrays(params, x.dtype) and _has_consistent_shapes(estimator, x, y)):
        return False
    if y.dtype.kind not in ("b" if estimator.loss == "log_loss" else "biuf"):
        return False
    if weights is not None and weights.min() < 0:
        return False
    optimizer = optimizer or _make_placeholder_optimizer(estimator)
    if _has_overrides(optimizer, _UPDATE_METHODS) or has_unsupported_hyperparameters(
        optimizer, x.dtype
    ):
        return False
    return all(_are_c_arrays(arrays, x.dtype) for arrays in get_state_arrays(optimizer))


def _make_placeholder_optimizer(estimator: Any) -> Any:
    """Return an optimizer with no parameters, and the hyperparameters that a kernel validates."""
    if estimator.solver == "sgd":
        return stock.SGDOptimizer([], estimator.learning_rate_init, "constant", estimator.momentum)
    hyperparameters = (
        estimator.learning_rate_init,
        estimator.beta_1,
        estimator.beta_2,
        estimator.epsilon,
    )
    return stock.AdamOptimizer([], *hyperparameters)


def _is_third_party(function: object) -> bool:
    # Not `__module__`, which `functools.wraps` copies from the wrapped function.
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return not module.startswith(("sklearn.", "fastopt.sklearn"))


def _has_overrides(instance: object, methods: tuple[str, ...]) -> bool:
    """Return whether `instance` or any of its classes overrides one of `methods`."""
    for owner in instance, *type(instance).__mro__:
        for name in vars(owner).keys() & methods:
            if _is_third_party(vars(owner)[name]):
                return True
    return False


def _has_stock_functions(estimator: Any) -> bool:
    """Return False if scikit-learn's activation or loss dictionaries have been monkeypatched."""
    hidden, output, loss = estimator.activation, estimator.out_activation_, estimator.loss
    if hidden not in _epoch.ACTIVATIONS or (loss, output) not in _epoch.LOSSES:
        return False
    if (loss, output) == ("log_loss", "logistic"):
        loss = "binary_log_loss"
    loss_function = {"squared_error": "squared_loss", "poisson": "poisson_loss"}.get(loss, loss)
    functions = {
        f"inplace_{hidden}": stock.ACTIVATIONS[hidden],
        f"inplace_{hidden}_derivative": stock.DERIVATIVES[hidden],
        f"inplace_{output}": stock.ACTIVATIONS[output],
        loss_function: stock.LOSS_FUNCTIONS[loss],
    }
    return all(
        f is getattr(_base, name) and not _is_third_party(f) for name, f in functions.items()
    )


def _are_c_arrays(arrays: list[Any], dtype: np.dtype[Any]) -> bool:
    return all(type(a) is np.ndarray and a.dtype == dtype and a.flags.carray for a in arrays)


def _has_consistent_shapes(estimator: Any, x: Any, y: Any) -> bool:
    coefs, intercepts = estimator.coefs_, estimator.intercepts_
    if not (isinstance(y, np.ndarray) and len(coefs) == len(intercepts) == estimator.n_layers_ - 1):
        return False
    width = x.shape[1]
    for w, b in zip(coefs, intercepts, strict=True):
        if b.ndim != 1 or w.shape != (width, len(b)) or w.size == 0:
            return False
        width = len(b)
    if estimator.out_activation_ == "softmax" and np.count_nonzero(y) != len(y):
        return False  # the compiled loss requires one-hot targets
    return bool(width == y.shape[1])
