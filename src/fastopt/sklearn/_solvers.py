"""The objects that an estimator stores in `_optimizer`, and their compiled updates."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, BaseOptimizer

from fastopt import Adam, Momentum, Optimizer
from fastopt._engine.fastopt_core import Kernel
from fastopt._types import Array
from fastopt.sklearn._epoch import CallbackUpdate, KernelUpdate, Update

_SKLEARN_MOMENTUM = Kernel("downhill_momentum", Momentum._spec.domains, {"velocity": False})


class Solver(BaseOptimizer):
    """A copy of a fastopt optimizer, behind scikit-learn's optimizer interface.

    A schedule-free optimizer evaluates gradients at the training point, and predicts with the
    averaged weights. Outside training, the estimator's arrays hold the averaged weights.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = copy.deepcopy(optimizer)
        self.optimizer.reset()
        self.training_point: list[Array] | None = None  # while the arrays hold the average

    @property
    def has_diverged(self) -> bool:
        """Whether a step has skipped an element that would have become non-finite."""
        return self.optimizer._engine.guarded_step_count > 0

    def can_continue_search(self, solver: object) -> bool:
        """Return whether a warm start under `solver` should keep this optimizer's state."""
        optimizer = self.optimizer
        has_steps_left = optimizer.total_steps is None or optimizer.steps < optimizer.total_steps
        is_unchanged = repr(solver) == repr(optimizer)
        return optimizer.lr == "auto" and is_unchanged and has_steps_left and not self.has_diverged

    def update_params(self, params: list[Array], grads: list[Array]) -> None:
        self.optimizer.step(_to_param_tree(params), _to_param_tree(grads))

    def load_average(self, params: list[Array]) -> None:
        if hasattr(self.optimizer, "averaged") and self.training_point is None:
            averages = self._compute_averages(params)
            self.training_point = [w.copy() for w in params]
            for w, average in zip(params, averages, strict=True):
                w[...] = average

    def load_training_point(self, params: list[Array]) -> None:
        """Undo `load_average`, except for weights that have been assigned since."""
        if self.training_point is not None:
            averages = self._compute_averages(self.training_point)
            for w, trained, average in zip(params, self.training_point, averages, strict=True):
                np.copyto(w, trained, where=w == average)
            self.training_point = None

    def _compute_averages(self, params: list[Array]) -> list[Array]:
        averages = self.optimizer.averaged(_to_param_tree(params))  # type: ignore[attr-defined]
        return [*averages["coefs"], *averages["intercepts"]]


@contextmanager
def use_training_point(optimizer: Any, params: list[Array]) -> Iterator[None]:
    if isinstance(optimizer, Solver):
        optimizer.load_training_point(params)
    try:
        yield
    finally:
        if isinstance(optimizer, Solver):
            optimizer.load_average(params)


@contextmanager
def use_average(optimizer: Any, params: list[Array]) -> Iterator[None]:
    if isinstance(optimizer, Solver):
        optimizer.load_average(params)
    yield
    if isinstance(optimizer, Solver):
        optimizer.load_training_point(params)


def _to_param_tree(arrays: list[Array]) -> dict[str, list[Array]]:
    """Label the arrays, so that patterns in `groups` can select coefs or intercepts."""
    layer_count = len(arrays) // 2
    return {"coefs": arrays[:layer_count], "intercepts": arrays[layer_count:]}


def get_state_arrays(optimizer: Any) -> list[list[Array]]:
    """Return the arrays of each state of a scikit-learn optimizer, in the kernel's order."""
    if isinstance(optimizer, Solver):
        return []
    if isinstance(optimizer, AdamOptimizer):
        return [optimizer.vs, optimizer.ms]
    return [optimizer.velocities]


def _make_kernel_update(optimizer: Any, states: list[tuple[Array, ...]]) -> KernelUpdate:
    if isinstance(optimizer, AdamOptimizer):
        adam = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, "hat"
        lr = optimizer.learning_rate_init
        return KernelUpdate(Adam._spec.kernel, adam, lr, states, optimizer.t)
    momentum = optimizer.momentum, "scaled", optimizer.nesterov
    return KernelUpdate(_SKLEARN_MOMENTUM, momentum, optimizer.learning_rate, states, 0)


def has_unsupported_hyperparameters(optimizer: Any, dtype: np.dtype[Any]) -> bool:
    """Return whether the kernel rejects a value that scikit-learn allows, such as momentum=1."""
    if isinstance(optimizer, Solver):
        return False
    w, g, *states = np.zeros((2 + len(get_state_arrays(optimizer)), 1), dtype)
    try:
        _make_kernel_update(optimizer, [tuple(states)]).step_param(0, w, g, 0)
    except TypeError, ValueError:
        return True
    return False


@contextmanager
def use_compiled_update(optimizer: Any) -> Iterator[Update]:
    """Yield the compiled update, then leave `optimizer` in the state `update_params` would."""
    if isinstance(optimizer, Solver):
        yield CallbackUpdate(optimizer.update_params)
        return
    update = _make_kernel_update(optimizer, list(zip(*get_state_arrays(optimizer), strict=True)))
    try:
        yield update
    finally:
        if isinstance(optimizer, AdamOptimizer) and update.steps:
            t = optimizer.t = update.steps
            correction = math.sqrt(1 - optimizer.beta_2**t) / (1 - optimizer.beta_1**t)
            optimizer.learning_rate = optimizer.learning_rate_init * correction
