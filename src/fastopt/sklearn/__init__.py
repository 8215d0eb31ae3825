"""Compiled drop-in replacements for scikit-learn's multi-layer perceptrons."""

# `_loop` runs the stock training loop with a compiled epoch, unless `_eligibility` finds that the
# results could differ. `_solvers` connects both loops to the optimizers.

import copy
import dataclasses
import re
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import sklearn
from sklearn import neural_network

from fastopt import Optimizer
from fastopt._docstrings import inherit_parameters
from fastopt._types import Array

__all__ = ["MLPClassifier", "MLPRegressor"]

LAST_TESTED_VERSION = 1, 10
_needs_hook_check = tuple(map(int, sklearn.__version__.split(".")[:2])) > LAST_TESTED_VERSION

_INCOMPATIBLE_MESSAGE = (
    f"fastopt.sklearn relies on private hooks that scikit-learn {sklearn.__version__} does not "
    "have; use sklearn.neural_network, or another scikit-learn (fastopt needs 1.9.1 or later)"
)

try:
    from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

    from fastopt.sklearn._eligibility import can_compile
    from fastopt.sklearn._loop import SIGNATURE, fit_compiled
    from fastopt.sklearn._solvers import Solver, use_average, use_training_point
except (AttributeError, ImportError) as error:
    raise ImportError(_INCOMPATIBLE_MESSAGE) from error

_Adam, _Momentum = AdamOptimizer, SGDOptimizer  # the names in pickles up to release 0.3


class _SGD:
    """Loads pickles of format version 1, whose velocities have the opposite sign."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, velocities=[-velocity for velocity in state["velocities"]])
        self.__class__ = SGDOptimizer


class _Constraints:
    """The next base class's `_parameter_constraints`, with `Optimizer` allowed as `solver`."""

    def __get__(self, instance: Any, owner: Any) -> dict[str, Any]:
        constraints = super(_FastoptMixin, owner)._parameter_constraints  # type: ignore[misc]
        return {**constraints, "solver": [*constraints["solver"], Optimizer]}


def _inherit_stock_parameters[T: type](cls: T) -> T:
    """Complete the docstring from scikit-learn's, without the links that only resolve there."""
    docstring = (cls.__bases__[-1].__doc__ or "").replace(", default=", ", default ")
    docstring = re.sub(r":\w+:`~?([^`<]+?)\s*(?:<.*?>)?`", r"\1", docstring)
    return inherit_parameters(SimpleNamespace(__doc__=docstring))(cls)


def _copy_solver(solver: object, changes: dict[str, Any]) -> Optimizer:
    if not isinstance(solver, Optimizer):
        raise ValueError(
            f"solver__{next(iter(changes))} needs a fastopt optimizer as the solver, not {solver!r}"
        )
    changed = copy.deepcopy(solver)
    changed.reset()  # as each fit does
    names = [field.name for field in dataclasses.fields(solver)]
    for name, value in changes.items():
        if name not in names:
            raise ValueError(f"Invalid parameter {name!r} for {solver!r}. Valid names: {names}.")
        if value is not getattr(solver, name):  # so that an unset eps stays unset
            setattr(changed, name, value)
    return changed


class _FastoptMixin:
    _parameter_constraints = _Constraints()
    _stock: Any
    _optimizer: Any
    solver: Any
    early_stopping: bool
    t_: int
    coefs_: list[Array]
    intercepts_: list[Array]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's parameters.

        Parameters
        ----------
        deep : bool, default True
            Whether to include each hyperparameter of a fastopt solver, as ``solver__<name>``.

        Returns
        -------
        dict
            The values by parameter name.

        Examples
        --------
        >>> from fastopt.sklearn import MLPRegressor
        >>> MLPRegressor(solver=fastopt.Adam(lr=0.01)).get_params()["solver__lr"]
        0.01
        """
        params: dict[str, Any] = super().get_params(deep)  # type: ignore[misc]
        if deep and isinstance(self.solver, Optimizer):
            names = [field.name for field in dataclasses.fields(self.solver)]
            params |= {f"solver__{name}": getattr(self.solver, name) for name in names}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set the estimator's parameters.

        Parameters
        ----------
        **params
            The values by parameter name. ``solver__<name>`` sets a hyperparameter on a copy of a
            fastopt solver, which replaces the original.

        Returns
        -------
        estimator
            This estimator.

        Raises
        ------
        ValueError
            If a name is unknown, or if ``solver__<name>`` is given without a fastopt solver.

        Examples
        --------
        >>> from fastopt.sklearn import MLPRegressor
        >>> solver = fastopt.Adam(lr=0.01)
        >>> model = MLPRegressor(solver=solver).set_params(solver__lr=0.1)
        >>> model.solver.lr, solver.lr
        (0.1, 0.01)
        """
        solver = params.get("solver", self.solver)
        if solver_keys := [key for key in params if key.startswith("solver__")]:
            changes = {key.removeprefix("solver__"): params.pop(key) for key in solver_keys}
            params["solver"] = _copy_solver(solver, changes)
        super().set_params(**params)  # type: ignore[misc]
        return self

    def _check_solver(self) -> bool:
        return isinstance(self.solver, Optimizer) or super()._check_solver()  # type: ignore[misc]

    def _fit(self, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(self.solver, Optimizer):
            return super()._fit(*arguments, **keywords)  # type: ignore[misc]
        # The stock method dispatches on the solver's name, until it calls `_fit_stochastic`.
        self._original_solver, self.solver = self.solver, "adam"
        try:
            super()._fit(*arguments, **keywords)  # type: ignore[misc]
        finally:
            was_ignored = self._restore_solver()
        if was_ignored:
            raise TypeError(
                f"the _fit_stochastic of {type(self).__name__} trained with 'adam', and not with "
                "the solver; to use a fastopt optimizer, it must call super()._fit_stochastic"
            )
        # The stock check looks for non-finite weights, which the optimizer never stores.
        has_diverged = isinstance(self._optimizer, Solver) and self._optimizer.has_diverged
        if has_diverged and not self.early_stopping:
            raise ValueError(
                "Solver produced non-finite parameter weights. The input data may contain large "
                "values and need to be preprocessed."
            )
        return self

    def _restore_solver(self) -> bool:
        if is_substituted := "_original_solver" in vars(self):
            self.solver = vars(self).pop("_original_solver")
        return is_substituted

    def _fit_stochastic(self, *arguments: Any, **keywords: Any) -> Any:
        self._restore_solver()
        bound_arguments = SIGNATURE.bind(self, *arguments, **keywords).arguments
        _check_hooks_once()
        optimizer = getattr(self, "_optimizer", None)
        continues_search = isinstance(optimizer, Solver) and optimizer.can_continue_search(
            self.solver
        )
        is_warm_start = self.t_ > 0
        if not (bound_arguments["incremental"] or (is_warm_start and continues_search)):
            optimizer = None
        if optimizer is None and isinstance(self.solver, Optimizer):
            optimizer = self._optimizer = Solver(self.solver)
        with use_training_point(optimizer, self.coefs_ + self.intercepts_):
            if can_compile(
                self,
                optimizer,
                bound_arguments["X"],
                bound_arguments["y"],
                bound_arguments.get("sample_weight"),
            ):
                return fit_compiled(self, *arguments, **keywords)
            return super()._fit_stochastic(*arguments, **keywords)  # type: ignore[misc]

    def _update_no_improvement_count(self, early_stopping: bool, *arguments: Any) -> None:
        optimizer = self._optimizer if early_stopping else None
        with use_average(optimizer, self.coefs_ + self.intercepts_):
            super()._update_no_improvement_count(early_stopping, *arguments)  # type: ignore[misc]

    # scikit-learn records and checks its version only for its own classes.
    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return dict(state, _sklearn_version=sklearn.__version__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_sklearn_version", sklearn.__version__)
        self._stock().__setstate__({"_sklearn_version": version})
        super().__setstate__(state)  # type: ignore[misc]


@_inherit_stock_parameters
class MLPClassifier(_FastoptMixin, neural_network.MLPClassifier):
    """``sklearn.neural_network.MLPClassifier`` with a compiled training loop.

    The parameters, attributes and methods are scikit-learn's. In float64, the loss curve matches
    scikit-learn's up to rounding.

    Parameters
    ----------
    solver : {"lbfgs", "sgd", "adam"} or Optimizer, default "adam"
        One of scikit-learn's solvers, or any fastopt optimizer. Each ``fit`` trains with a reset
        copy of the optimizer, and ``partial_fit`` continues with that copy. `alpha` still applies,
        but not the parameters of scikit-learn's solvers, such as `learning_rate_init`. Patterns in
        the optimizer's ``groups`` can match ``"coefs.*"`` and ``"intercepts.*"``. A schedule-free
        optimizer scores and predicts with its averaged weights. With `warm_start`, an optimizer
        with ``lr="auto"`` keeps its state.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fastopt.sklearn import MLPClassifier
    >>> x, y = load_digits(return_X_y=True)
    >>> model = MLPClassifier(early_stopping=True, random_state=0).fit(x, y)
    >>> model.score(x, y) > 0.9
    True
    """

    _stock = neural_network.MLPClassifier


@_inherit_stock_parameters
class MLPRegressor(_FastoptMixin, neural_network.MLPRegressor):
    """``sklearn.neural_network.MLPRegressor`` with a compiled training loop.

    The parameters, attributes and methods are scikit-learn's. In float64, the loss curve matches
    scikit-learn's up to rounding.

    Parameters
    ----------
    solver : {"lbfgs", "sgd", "adam"} or Optimizer, default "adam"
        One of scikit-learn's solvers, or any fastopt optimizer, as for `MLPClassifier`.

    Examples
    --------
    >>> from fastopt.sklearn import MLPRegressor
    >>> x = np.random.default_rng(0).normal(size=(1000, 2))
    >>> y = x[:, 0] * x[:, 1]
    >>> model = MLPRegressor(solver=fastopt.NAdam(lr=0.01), random_state=0).fit(x, y)
    >>> model.score(x, y) > 0.9
    True
    """

    _stock = neural_network.MLPRegressor


def check_hooks() -> None:
    """Raise ImportError unless a tiny fit gives the same weights as the stock estimator."""
    x = np.linspace(-1, 2, 9)
    for solver in ("adam", "sgd"):
        keywords = {"solver": solver, "alpha": 1, "batch_size": 4, "random_state": 0}
        compiled, stock = (cls(**keywords) for cls in (MLPRegressor, neural_network.MLPRegressor))
        try:
            for model in compiled, stock:
                model.partial_fit(x[:, None], x**2)
            results = [np.append(model.coefs_[0], model.loss_) for model in (compiled, stock)]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ImportError(_INCOMPATIBLE_MESSAGE) from error
        if not np.allclose(results[0], results[1], rtol=1e-9, atol=0):
            raise ImportError(_INCOMPATIBLE_MESSAGE)


def _check_hooks_once() -> None:
    """Run `check_hooks` on the first fit, if scikit-learn is newer than LAST_TESTED_VERSION."""
    global _needs_hook_check
    if _needs_hook_check:
        _needs_hook_check = False  # prevents recursion, as the check fits an estimator
        try:
            check_hooks()
        except BaseException:
            _needs_hook_check = True
            raise
