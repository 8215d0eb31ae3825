"""Reference implementations of the update rules, in plain NumPy.

They are the specification, the test oracle and the benchmark baseline. A function that also exists
in `fastopt` has the same signature there. They take dense arrays, compute in the dtype of their
arguments, and validate only the names of modes. The element-wise rules take real arrays only.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastopt import functional
from fastopt._docstrings import inherit_parameters
from fastopt._matrix.soap import SOAP
from fastopt._optimizer import Optimizer
from fastopt._types import Array
from fastopt.optimizers import ScheduleFreeAdamW

__all__ = [
    "adadelta_step",
    "adagrad_step",
    "adam_step",
    "adamax_step",
    "decay",
    "ewma_step",
    "global_norm",
    "lion_step",
    "momentum_step",
    "muon_step",
    "nadam_step",
    "radam_step",
    "rmsprop_step",
    "scale_and_clip",
    "schedule_free_adamw_step",
    "sgd_step",
    "soap_step",
]


@inherit_parameters(functional.sgd_step)
def sgd_step(param: Array, grad: Array, *, lr: float = 0.01) -> None:
    """Apply one SGD update in place. See `fastopt.sgd_step` for the formula.

    Parameters
    ----------
    param : ndarray
        The parameter, updated in place.
    grad : ndarray
        Gradient of the loss with respect to `param`.

    Examples
    --------
    >>> param = np.zeros(2)
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.sgd_step(param, grad, lr=0.5)
    >>> param.round(4)
    array([-2.  ,  0.25])
    """
    param -= lr * grad


@inherit_parameters(sgd_step, functional.momentum_step)
def momentum_step(
    param: Array,
    grad: Array,
    velocity: Array,
    *,
    lr: float = 0.01,
    beta: float = 0.9,
    form: str = "ewma",
    nesterov: bool = False,
) -> None:
    """Apply one Momentum update in place. See `fastopt.momentum_step` for the formula.

    Examples
    --------
    >>> param, velocity = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.momentum_step(param, grad, velocity, lr=1.0)
    >>> param.round(4)
    array([-0.4 ,  0.05])
    """
    _check_choice("form", form, "ewma", "sum", "scaled")
    increment = grad if form == "sum" else (lr if form == "scaled" else 1 - beta) * grad
    velocity[...] = _update_average(velocity, beta, increment)
    step = _update_average(velocity, beta, increment) if nesterov else velocity
    param -= step if form == "scaled" else lr * step


@inherit_parameters(sgd_step, functional.rmsprop_step)
def rmsprop_step(
    param: Array,
    grad: Array,
    square_avg: Array,
    *,
    lr: float = 0.001,
    beta: float = 0.99,
    eps: float | None = None,
    eps_mode: str = "inside",
    centered: bool = False,
    momentum: float = 0.0,
    form: str = "ewma",
    grad_avg: Array | None = None,
    velocity: Array | None = None,
) -> None:
    """Apply one RMSProp update in place. See `fastopt.rmsprop_step` for the formula.

    Examples
    --------
    >>> param, square_avg = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.rmsprop_step(param, grad, square_avg, lr=0.01)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    if (centered and grad_avg is None) or (momentum and velocity is None):
        raise TypeError("centered needs grad_avg, and momentum needs velocity")
    square_avg[...] = _update_average(square_avg, beta, (1 - beta) * grad * grad)
    variance = square_avg
    if centered and grad_avg is not None:
        grad_avg[...] = _update_average(grad_avg, beta, (1 - beta) * grad)
        variance = np.maximum(square_avg - grad_avg * grad_avg, 0)
    normalized = grad / _compute_denominator(variance, _resolve_eps(eps, eps_mode), eps_mode)
    if momentum and velocity is not None:
        momentum_step(param, normalized, velocity, lr=lr, beta=momentum, form=form)
    else:
        param -= lr * normalized


@inherit_parameters(sgd_step, functional.adam_step)
def adam_step(
    param: Array,
    grad: Array,
    velocity: Array,
    square_avg: Array,
    t: int,
    *,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float | None = None,
    eps_mode: str = "inside",
    amsgrad: bool = False,
    max_square_avg: Array | None = None,
) -> None:
    """Apply one Adam update in place. See `fastopt.adam_step` for the formula.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.adam_step(param, grad, velocity, square_avg, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    if amsgrad and max_square_avg is None:
        raise TypeError("amsgrad needs max_square_avg")
    _update_moments(grad, velocity, square_avg, beta1, beta2)
    if amsgrad:
        square_avg = np.maximum(max_square_avg, square_avg, out=max_square_avg)  # type: ignore[arg-type]
    v_hat = velocity / _compute_bias_correction(beta1, t)
    param -= lr * v_hat / _compute_adam_denominator(square_avg, t, beta2, eps, eps_mode)


@inherit_parameters(sgd_step, functional.adagrad_step)
def adagrad_step(
    param: Array,
    grad: Array,
    square_sum: Array,
    *,
    lr: float = 0.01,
    eps: float | None = None,
    eps_mode: str = "inside",
) -> None:
    """Apply one Adagrad update in place. See `fastopt.adagrad_step` for the formula.

    Examples
    --------
    >>> param, square_sum = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.adagrad_step(param, grad, square_sum, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    square_sum += grad * grad
    eps = _resolve_eps(eps, eps_mode, inside=1e-20, outside=1e-10)
    param -= lr * grad / _compute_denominator(square_sum, eps, eps_mode)


@inherit_parameters(sgd_step, functional.adadelta_step)
def adadelta_step(
    param: Array,
    grad: Array,
    square_avg: Array,
    step_square_avg: Array,
    *,
    lr: float = 1.0,
    beta: float = 0.9,
    eps: float = 1e-6,
) -> None:
    """Apply one Adadelta update in place. See `fastopt.adadelta_step` for the formula.

    Examples
    --------
    >>> param, square_avg, step_square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.adadelta_step(param, grad, square_avg, step_square_avg, lr=1.0)
    >>> param.round(4)
    array([-0.0032,  0.0032])
    """
    square_avg[...] = _update_average(square_avg, beta, (1 - beta) * grad * grad)
    step = grad * np.sqrt(step_square_avg + eps) / np.sqrt(square_avg + eps)
    step_square_avg[...] = _update_average(step_square_avg, beta, (1 - beta) * step * step)
    param -= lr * step


@inherit_parameters(sgd_step, functional.adamax_step)
def adamax_step(
    param: Array,
    grad: Array,
    velocity: Array,
    max_abs: Array,
    t: int,
    *,
    lr: float = 0.002,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    eps_mode: str = "inside",
) -> None:
    """Apply one Adamax update in place. See `fastopt.adamax_step` for the formula.

    Examples
    --------
    >>> param, velocity, max_abs = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.adamax_step(param, grad, velocity, max_abs, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    _check_choice("eps_mode", eps_mode, "inside", "outside")
    inside, outside = (eps, 0) if eps_mode == "inside" else (0, eps)
    velocity[...] = _update_average(velocity, beta1, (1 - beta1) * grad)
    max_abs[...] = np.maximum(beta2 * max_abs, abs(grad) + inside)
    param -= lr * (velocity / _compute_bias_correction(beta1, t)) / (max_abs + outside)


@inherit_parameters(sgd_step, functional.nadam_step)
def nadam_step(
    param: Array,
    grad: Array,
    velocity: Array,
    square_avg: Array,
    t: int,
    *,
    lr: float = 0.002,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float | None = None,
    eps_mode: str = "outside",
    momentum_decay: float = 0.004,
) -> None:
    """Apply one NAdam update in place. See `fastopt.nadam_step` for the formula.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.nadam_step(param, grad, velocity, square_avg, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1056,  0.1056])
    """
    _update_moments(grad, velocity, square_avg, beta1, beta2)
    *mu, next_mu = (beta1 * (1 - 0.96 ** (np.arange(1, t + 2) * momentum_decay) / 2)).tolist()
    product = math.prod(mu)
    nesterov_moment = (
        next_mu / (1 - product * next_mu) * velocity + (1 - mu[-1]) / (1 - product) * grad
    )
    param -= lr * nesterov_moment / _compute_adam_denominator(square_avg, t, beta2, eps, eps_mode)


@inherit_parameters(sgd_step, functional.radam_step)
def radam_step(
    param: Array,
    grad: Array,
    velocity: Array,
    square_avg: Array,
    t: int,
    *,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float | None = None,
    eps_mode: str = "hat",
    threshold: float = 5.0,
) -> None:
    """Apply one RAdam update in place. See `fastopt.radam_step` for the formula.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.radam_step(param, grad, velocity, square_avg, t=1, lr=0.5)
    >>> param.round(4)
    array([-2.  ,  0.25])
    """
    _update_moments(grad, velocity, square_avg, beta1, beta2)
    step = lr * (velocity / _compute_bias_correction(beta1, t))
    denominator = _compute_adam_denominator(square_avg, t, beta2, eps, eps_mode)
    max_length = 2 / (1 - beta2) - 1
    # max_length - 2 * t * beta2**t / (1 - beta2**t), as a weighted mean to avoid cancellation.
    ages = np.arange(min(t, 25 * max_length))
    length = 1 + 2 * float(np.average(ages, weights=beta2**ages))
    if length > threshold:
        numerator = (length - 4) * (length - 2) * max_length
        variance = numerator / ((max_length - 4) * (max_length - 2) * length)
        step = step * math.sqrt(variance) / denominator
    param -= step


@inherit_parameters(sgd_step, functional.lion_step)
def lion_step(
    param: Array,
    grad: Array,
    velocity: Array,
    *,
    lr: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.99,
) -> None:
    """Apply one Lion update in place. See `fastopt.lion_step` for the formula.

    Examples
    --------
    >>> param, velocity = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.reference.lion_step(param, grad, velocity, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    param -= lr * np.sign(beta1 * velocity + (1 - beta1) * grad)
    velocity[...] = _update_average(velocity, beta2, (1 - beta2) * grad)


@inherit_parameters(sgd_step, ScheduleFreeAdamW, adam_step)
def schedule_free_adamw_step(
    param: Array,
    grad: Array,
    offset: Array,
    square_avg: Array,
    rates: list[float],
    *,
    lr: float = 0.0025,
    beta1: float = 0.9,
    beta2: float = 0.999,
    warmup_steps: int = 0,
    eps: float | None = None,
    eps_mode: str = "outside",
    weighting: str = "lr",
    weight_decay: float = 0.0,
) -> None:
    """Apply one update in place. See `fastopt.ScheduleFreeAdamW` for the formula.

    Parameters
    ----------
    offset : ndarray
        ``z - param``, updated in place. Initialize it with ``np.zeros_like(param)``.
    rates : list of float
        The learning rate of each step so far. It starts empty, and this call appends to it.

    Examples
    --------
    >>> param, offset, square_avg = np.zeros((3, 1))
    >>> rates = []
    >>> for _ in range(2):
    ...     fastopt.reference.schedule_free_adamw_step(
    ...         param, np.ones(1), offset, square_avg, rates, lr=0.1
    ...     )
    >>> param
    array([-0.155])
    """
    _check_choice("weighting", weighting, "lr", "peak_lr")
    t = len(rates) + 1
    rates.append(lr * min(1, t / max(warmup_steps, 1)))
    weights = np.square(np.maximum.accumulate(rates) if weighting == "peak_lr" else rates)
    averaging_weight = float(weights[-1] / weights.sum()) if weights.any() else 0.0

    square_avg[...] = _update_average(square_avg, beta2, (1 - beta2) * grad * grad)
    denominator = _compute_adam_denominator(square_avg, t, beta2, eps, eps_mode)
    z = param + offset
    x = (param - (1 - beta1) * z) / beta1
    z = z - rates[-1] * (grad / denominator + weight_decay * param)
    x = x + averaging_weight * (z - x)
    param[...] = beta1 * x + (1 - beta1) * z
    offset[...] = z - param


@inherit_parameters(momentum_step)
def muon_step(
    param: Array, grad: Array, velocity: Array, *, lr: float = 0.003, beta: float = 0.95
) -> None:
    """Apply one update to a matrix in place. See `fastopt.Muon` for the formula.

    Examples
    --------
    >>> param, velocity = np.zeros((2, 2, 2))
    >>> fastopt.reference.muon_step(param, np.eye(2), velocity, lr=1.0)
    >>> param.diagonal().round(2)
    array([-0.31, -0.31])
    """
    velocity[...] = beta * velocity + (1 - beta) * grad
    x = _reshape_to_matrix(beta * velocity + (1 - beta) * grad)
    if not x.any():
        return
    damping = min(20 * np.linalg.norm(grad) / np.linalg.norm(x), 1)
    x = x / np.linalg.norm(x)
    for _ in range(5):
        a = x @ x.conj().T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    param -= lr * damping * 0.2 * math.sqrt(max(x.shape)) * x.reshape(param.shape)


@inherit_parameters(sgd_step, SOAP, adam_step)
def soap_step(
    param: Array,
    grad: Array,
    state: dict[str, Any],
    t: int,
    *,
    lr: float = 0.003,
    beta1: float = 0.95,
    beta2: float = 0.95,
    eps: float | None = None,
    eps_mode: str = "inside",
    nesterov: bool = True,
    renew_every: int = 48,
    longest_axis: int = 400,
) -> None:
    """Apply one update to a matrix in place. See `fastopt.SOAP` for the formula.

    Parameters
    ----------
    state : dict
        The optimizer state, updated in place. It starts empty. As in the paper, the first moment
        is stored in the original coordinates rather than in the eigenbases.

    Examples
    --------
    >>> param, grad = np.zeros((2, 2)), np.diag([4.0, -0.5])
    >>> fastopt.reference.soap_step(param, grad, {}, t=1, lr=0.1, nesterov=False)
    >>> param.diagonal().round(4)
    array([-0.1,  0.1])
    """
    g = _reshape_to_matrix(grad)
    if not state:
        state["velocity"], state["squares"] = np.zeros_like(g), np.zeros_like(g)
        state["averages"] = [np.zeros((n, n), g.dtype) for n in g.shape]
        state["bases"] = [np.eye(n, dtype=g.dtype) for n in g.shape]
    averages, bases = state["averages"], state["bases"]
    axes = [axis for axis in (0, 1) if 1 < g.shape[axis] <= longest_axis]

    basis_interval = min(2 ** max(math.floor(math.log2(t)) - 1, 0), renew_every)
    sample_interval = min(max(basis_interval // 4, 1), 4)
    for axis in axes:
        if t % basis_interval % sample_interval == 0:
            gram = g @ g.conj().T if axis == 0 else g.conj().T @ g
            beta = beta2**sample_interval
            averages[axis] = beta * averages[axis] + (1 - beta) * gram
        if t % basis_interval == 0:
            old, bases[axis] = bases[axis], _update_eigenbasis(averages[axis], bases[axis], t)
            rotation, squares = bases[axis].conj().T @ old, state["squares"]
            if axis == 0:
                state["squares"] = _rotate_variances(rotation, squares)
            else:
                state["squares"] = _rotate_variances(rotation, squares.T).T.copy()

    eps = _resolve_eps(eps, eps_mode)
    if axes:
        size = beta2 * np.linalg.norm(state["squares"]) + (1 - beta2) * np.linalg.norm(g) ** 2
        size = size if eps_mode == "hat" else size / _compute_bias_correction(beta2, t)
        noise = float(100 * np.finfo(g.dtype).eps * math.sqrt(size / max(g.shape)))
        eps = max(eps, noise**2 if eps_mode == "inside" else noise)

    u, v = bases
    step, velocity = np.zeros_like(g), u.conj().T @ state["velocity"] @ v
    operands = step, u.conj().T @ g @ v, velocity, state["squares"]
    real_views = [array.view(g.real.dtype) for array in operands]  # complex as pairs of reals
    adam: Any = functools.partial(nadam_step, momentum_decay=math.inf) if nesterov else adam_step
    adam(*real_views, t, lr=lr, beta1=beta1, beta2=beta2, eps=eps, eps_mode=eps_mode)
    state["velocity"] = beta1 * state["velocity"] + (1 - beta1) * g
    param += (u @ step @ v.conj().T).reshape(param.shape)


@inherit_parameters(functional.ewma_step)
def ewma_step(average: Any, value: Any, *, beta: float = 0.9) -> None:
    """Update a moving average in place, as `fastopt.ewma_step` does.

    Examples
    --------
    >>> average = {"w": np.zeros(2)}
    >>> fastopt.reference.ewma_step(average, {"w": np.ones(2)}, beta=0.75)
    >>> average["w"]
    array([0.25, 0.25])
    """
    if isinstance(average, np.ndarray):
        if value is not None:
            average[...] = _update_average(average, beta, (1 - beta) * value)
    else:
        for key in average if isinstance(average, Mapping) else range(len(average)):
            ewma_step(average[key], value[key], beta=beta)


def global_norm(grads: Any) -> float:
    """Return the Euclidean norm of all gradients together, as `fastopt.global_norm` does.

    Parameters
    ----------
    grads : ndarray or container of ndarray
        Real gradients, in nested mappings, lists and tuples.

    Returns
    -------
    float
        The norm. It is not finite if any element is not finite.

    Examples
    --------
    >>> fastopt.reference.global_norm({"W": np.array([3.0]), "b": np.array([4.0])})
    5.0
    """
    if isinstance(grads, (Mapping, list, tuple)):
        parts = grads.values() if isinstance(grads, Mapping) else grads
        return math.hypot(*map(global_norm, parts))
    return 0.0 if grads is None else math.hypot(*np.ravel(grads).tolist())


@inherit_parameters(Optimizer)
def scale_and_clip(
    grads: Iterable[Array],
    *,
    grad_scale: float = 1.0,
    clip_value: float | None = None,
    clip_norm: float | None = None,
) -> list[Array]:
    """Apply an optimizer's gradient scaling and clipping.

    Parameters
    ----------
    grads : iterable of ndarray
        The gradients, which are not modified.
    grad_scale : float, default 1.0
        Multiplies each gradient before clipping.

    Returns
    -------
    list of ndarray
        The gradients that the update rule receives.

    Examples
    --------
    >>> fastopt.reference.scale_and_clip([np.array([3.0, 4.0])], clip_norm=1.0)
    [array([0.6, 0.8])]
    """
    grads = [grad_scale * grad for grad in grads]
    if clip_value is not None:
        grads = [np.clip(grad, -clip_value, clip_value) for grad in grads]
    if clip_norm is not None and (norm := global_norm(grads)) > clip_norm:
        grads = [clip_norm / norm * grad for grad in grads]
    return grads


@inherit_parameters(sgd_step, Optimizer)
def decay(
    param: Array, grad: Array, *, lr: float, weight_decay: float, decay_mode: str = "decoupled"
) -> Array:
    """Apply weight decay before an update rule. AdamW is this function followed by `adam_step`.

    Returns
    -------
    ndarray
        The gradient to pass to the update rule.

    Examples
    --------
    >>> param = np.ones(1)
    >>> grad = fastopt.reference.decay(param, np.zeros(1), lr=0.5, weight_decay=0.1)
    >>> param, grad
    (array([0.95]), array([0.]))
    """
    _check_choice("decay_mode", decay_mode, "decoupled", "l2")
    if decay_mode == "l2":
        result: Array = grad + weight_decay * param
        return result
    param -= lr * weight_decay * param
    return grad


def _update_eigenbasis(average: Array, basis: Array, t: int) -> Any:
    if t == 1:
        return np.linalg.eigh(average)[1][:, ::-1]
    eigenvalues = np.diag(basis.conj().T @ average @ basis).real
    return np.linalg.qr(average @ basis[:, np.argsort(-eigenvalues, kind="stable")])[0]


def _rotate_variances(rotation: Array, squares: Array) -> Any:
    """Return the variances of `rotation @ x`, given those of x.

    An imaginary factor swaps the variances of the real and imaginary parts.
    """
    rotated = rotation.real**2 @ squares
    if np.iscomplexobj(squares):
        rotated += rotation.imag**2 @ (squares.imag + 1j * squares.real)
    return rotated


def _reshape_to_matrix(array: Array) -> Array:
    """Flatten all axes except the output axis, preserving the element order."""
    shape = array.shape
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    kernel_axes = [axis for axis in range(3) if array.ndim == 4 and shape[axis] == shape[axis + 1]]
    if kernel_axes and len(long_axes) >= 2:
        # A convolution's outputs are last if its kernel, the smallest square, is first.
        kernel_size = min(shape[axis] for axis in kernel_axes)
        output_axes = {3 if axis == 0 else 0 for axis in kernel_axes if shape[axis] == kernel_size}
        axis = max(sorted(output_axes), key=shape.__getitem__)
    elif len(long_axes) == 2:
        axis = long_axes[0]
    else:
        axis = 0 if shape[0] >= shape[-1] else array.ndim - 1
    is_last = axis > 0 and math.prod(shape[axis + 1 :]) == 1
    return np.ascontiguousarray(array).reshape((-1, shape[axis]) if is_last else (shape[axis], -1))


def _update_average(average: Array, beta: float, increment: Any) -> Any:
    """Return `beta * average + increment`, avoiding the float32 rounding of a beta near 1."""
    if beta <= 0.999:
        return beta * average + increment
    return average + (increment - (1 - beta) * average)


def _update_moments(
    grad: Array, velocity: Array, square_avg: Array, beta1: float, beta2: float
) -> None:
    velocity[...] = _update_average(velocity, beta1, (1 - beta1) * grad)
    square_avg[...] = _update_average(square_avg, beta2, (1 - beta2) * grad * grad)


def _compute_adam_denominator(
    squares: Array, t: int, beta2: float, eps: float | None, eps_mode: str
) -> Any:
    """Apply the bias correction outside the square root, as s / (1 - beta2**t) can overflow."""
    _check_choice("eps_mode", eps_mode, "inside", "outside", "hat")
    correction, eps = _compute_bias_correction(beta2, t), _resolve_eps(eps, eps_mode)
    if eps_mode == "inside":
        return np.sqrt(squares + eps * correction) / math.sqrt(correction)
    if eps_mode == "outside":
        eps = eps * math.sqrt(correction)
    return (np.sqrt(squares) + eps) / math.sqrt(correction)


def _resolve_eps(
    eps: float | None, eps_mode: str, inside: float = 1e-16, outside: float = 1e-8
) -> float:
    return eps if eps is not None else inside if eps_mode == "inside" else outside


def _compute_denominator(squares: Array, eps: float, eps_mode: str) -> Any:
    _check_choice("eps_mode", eps_mode, "inside", "outside")
    return np.sqrt(squares + eps) if eps_mode == "inside" else np.sqrt(squares) + eps


def _compute_bias_correction(beta: float, t: int) -> float:
    """Return 1 - beta**t, without cancellation."""
    return -math.expm1(t * math.log(beta)) if beta else 1.0


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
