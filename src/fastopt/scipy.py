"""fastopt's optimizers as methods of `scipy.optimize.minimize`."""

import copy
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import Bounds, OptimizeResult

from fastopt import SGD, SOAP, Momentum, Muon, Optimizer
from fastopt._projection import BoxIterate, is_finite

__all__ = ["method"]

Vector = NDArray[np.float64]

CONVERGED, MAXITER_REACHED, NOT_FINITE, STOPPED = 0, 1, 3, 99  # SciPy's own status codes
MESSAGES = {
    CONVERGED: "The projected gradient is within tol.",
    MAXITER_REACHED: "Maximum number of iterations has been exceeded.",
    NOT_FINITE: "The function or its gradient is not finite.",
    STOPPED: "`callback` raised `StopIteration`.",
}


def method(
    optimizer: Optimizer, *, shape: tuple[int, ...] | None = None
) -> Callable[..., OptimizeResult]:
    """Return a ``method=`` for ``scipy.optimize.minimize`` that runs a fastopt optimizer.

    Each run steps its own copy of `optimizer`, in float64, so the method can be reused.

    Parameters
    ----------
    optimizer : Optimizer
        The optimizer to copy, with its current state.
    shape : tuple of int or None, default None
        The shape in which the optimizer sees SciPy's vector ``x``. Required for ``Muon`` and
        ``SOAP``, which update matrices.

    Returns
    -------
    callable
        The method. Its result has ``x``, ``fun``, ``jac``, ``nit``, ``nfev``, ``njev``,
        ``success``, ``message`` and ``status``: 0 for convergence, 1 for ``maxiter``, 3 for a
        non-finite value or gradient, and 99 if the callback raised ``StopIteration``.

    Raises
    ------
    TypeError
        If `optimizer` is not an ``Optimizer`` instance.
    ValueError
        If a matrix optimizer has no `shape`.

    Notes
    -----
    The method supports these arguments of ``minimize``. Any other, such as ``constraints`` or
    ``hess``, raises ``ValueError``.

    ``jac``
        Required: a function, or True if ``fun`` also returns the gradient.
    ``bounds``
        ``x`` is clipped to them at the start and after each step.
    ``tol``
        The run converges when no element of the gradient exceeds it in magnitude, ignoring those
        at an active bound. The default is 1e-5.
    ``options={"maxiter": ...}``
        The step limit. The default is what remains of the optimizer's ``total_steps``, or 1,000
        if it has none.
    ``args``, ``callback``, ``options={"disp": ...}``
        As for SciPy's own methods.

    Weight decay is equivalent to an L2 penalty with ``decay_mode="l2"``, and in both modes for
    ``SGD`` and ``Momentum``. The convergence test then includes the penalty's gradient, while
    ``result.fun`` and ``result.jac`` exclude it. For other decoupled decay, as in ``AdamW``, the
    test uses ``jac`` alone, and the decay may keep it above ``tol``.

    Examples
    --------
    >>> from scipy.optimize import minimize
    >>> from fastopt.scipy import method
    >>> result = minimize(
    ...     lambda x: ((x - 3) ** 2).sum(),
    ...     x0=[0.0, 0.0],
    ...     jac=lambda x: 2 * (x - 3),
    ...     bounds=[(None, None), (0, 1)],
    ...     method=method(fastopt.Adam(lr=0.1)),
    ... )
    >>> result.success, result.x.round(3)
    (True, array([3., 1.]))
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer, such as fastopt.Adam(lr=0.1), not {optimizer!r}")
    if shape is None and isinstance(optimizer, (Muon, SOAP)):
        raise ValueError(
            f"{type(optimizer).__name__} updates matrices, and would fall back to Adam for SciPy's "
            "1-D x; pass the matrix shape, as in method(optimizer, shape=(m, n)), or use Adam"
        )
    return functools.partial(_minimize, optimizer, shape)


def _minimize(
    optimizer: Optimizer,
    shape: tuple[int, ...] | None,
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    jac: Callable[..., ArrayLike] | None = None,
    bounds: Any = None,
    callback: Callable[..., object] | None = None,
    maxiter: float | None = None,
    tol: float | None = None,
    disp: bool = False,
    **other_options: Any,
) -> OptimizeResult:
    # minimize passes hess, hessp and constraints whether or not they were given.
    if unsupported := [name for name, value in other_options.items() if not _is_absent(value)]:
        raise ValueError(
            f"a fastopt method does not support {', '.join(unsupported)}; it takes jac, args, "
            "bounds, callback, tol, maxiter and disp"
        )
    if not callable(jac):
        raise ValueError("a fastopt method needs the gradient: pass a function or True as jac")
    maxiter = _get_default_maxiter(optimizer) if maxiter is None else maxiter
    tol = 1e-5 if tol is None else tol
    if not (maxiter >= 0 and tol >= 0):
        raise ValueError(f"maxiter and tol must be >= 0, not {maxiter!r} and {tol!r}")
    if np.iscomplexobj(x0):
        raise TypeError("x0 is complex, and only real numbers are supported")

    optimizer = copy.deepcopy(optimizer)
    iterate = BoxIterate(x0, *_parse_bounds(bounds))
    x = iterate.x
    weights = x if shape is None else x.reshape(shape)  # a view
    penalty = _get_l2_penalty(optimizer, weights)
    result = OptimizeResult(nfev=0)

    def compute_value() -> float:
        result.nfev += 1
        return float(np.asarray(fun(x.copy(), *args)).item())

    run_callback = None if callback is None else _adapt_callback(callback, compute_value)
    status, step_count, is_stopped = None, 0, False
    while status is None:
        gradient = _as_vector(jac(x.copy(), *args), x)
        if is_stopped:
            status = STOPPED
        elif not is_finite(gradient):
            status = NOT_FINITE
        elif iterate.is_stationary(gradient, penalty, tol):
            status = CONVERGED
        elif step_count >= maxiter:
            status = MAXITER_REACHED
        else:
            optimizer.step(weights, gradient if shape is None else gradient.reshape(shape))
            iterate.clip()
            step_count += 1
            is_stopped = run_callback is not None and run_callback(x.copy())

    result.update(x=x, fun=compute_value(), jac=gradient, status=status)
    result.update(nit=step_count, njev=step_count + 1)
    if type(fun).__name__ == "MemoizeJac":  # under jac=True, one call gives value and gradient
        result.nfev = result.njev
    if not (np.isfinite(result.fun) and np.isfinite(x).all()):
        result.status = NOT_FINITE
    result.update(success=result.status == CONVERGED, message=MESSAGES[result.status])
    if disp:
        print(result)
    return result


def _get_default_maxiter(optimizer: Optimizer) -> int:
    total_steps = optimizer.total_steps
    return 1000 if total_steps is None else max(total_steps - optimizer.steps, 0)


def _get_l2_penalty(optimizer: Optimizer, x: Vector) -> float:
    """Return p such that the weight decay amounts to minimizing fun(x) + p * |x|**2 / 2."""

    def get_hyperparameter(name: str) -> Any:
        groups = (optimizer.groups or {}).values()  # each must match x, the only parameter
        return [getattr(optimizer, name), *(group[name] for group in groups if name in group)][-1]

    if optimizer.decay_mask is not None and not optimizer.decay_mask(None, x):
        return 0.0
    decay: float = get_hyperparameter("weight_decay")
    if optimizer.decay_mode == "l2" or isinstance(optimizer, SGD):
        return decay
    if isinstance(optimizer, Momentum):  # its other forms converge to a velocity of g / (1 - beta)
        return decay if optimizer.form == "ewma" else decay * (1 - get_hyperparameter("beta"))
    return 0.0  # with adaptive scaling, decoupled decay equals no fixed penalty


def _as_vector(returned: ArrayLike, x: Vector) -> Vector:
    """Accept a row, a column or a scalar, as L-BFGS-B does."""
    gradient: Vector = np.asarray(returned)
    if gradient.shape == x.shape:
        return gradient
    gradient = np.atleast_1d(np.squeeze(gradient))
    if gradient.shape != x.shape:
        raise ValueError(f"jac returned shape {np.shape(returned)}, but x has shape {x.shape}")
    return gradient


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, (list, tuple)) and not value)


def _parse_bounds(bounds: Any) -> tuple[ArrayLike, ArrayLike]:
    if bounds is None:
        bounds = Bounds()
    elif not isinstance(bounds, Bounds):
        pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
        bounds = Bounds(*([np.asarray(pair[side]).item() for pair in pairs] for side in (0, 1)))
    return np.atleast_1d(bounds.lb), np.atleast_1d(bounds.ub)


def _adapt_callback(
    callback: Callable[..., object], compute_value: Callable[[], float]
) -> Callable[[Vector], bool]:
    """Return a function that calls `callback` as SciPy would, and returns whether to stop."""
    try:
        signature = inspect.signature(callback, annotation_format=Format.STRING)
        takes_result = list(signature.parameters) == ["intermediate_result"]
    except ValueError:  # some built-in functions have no signature
        takes_result = False

    def run_callback(x: Vector) -> bool:
        try:
            if takes_result:
                callback(intermediate_result=OptimizeResult(x=x, fun=compute_value()))
            else:
                callback(x)
        except StopIteration:
            return True
        return False

    return run_callback
