"""The update formulas of docs/formulas.md in interval arithmetic.

Each `compute_*_update` function takes a parameter's `StepContext` and hyperparameters `h`. It fills
`step.new_state` and returns the value to subtract from the weights, excluding decoupled weight
decay.
"""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from types import SimpleNamespace as Hyperparameters
from typing import Any

import numpy as np

from .intervals import DOUBLE_EPS, Array, Interval, maximum, sign, sqrt, square

NON_ELEMENTWISE_STATES = {
    *("peak_lr", "lr_square_sum", "last_beta1"),
    *("left_avg", "left_basis", "right_avg", "right_basis"),
    "calls",
}


@dataclasses.dataclass
class StepContext:
    dtype: np.dtype[Any]
    w: Interval
    g: Interval  # after scaling, clipping and the L2 penalty
    t: int
    get_old_state: Callable[[str], Interval]  # returns the named state from before this step
    # The optimizer's state after this step, for values that the model cannot predict.
    actual_state: dict[str, Array]
    new_state: dict[str, Interval] = dataclasses.field(default_factory=dict)

    def update_average(self, name: str, beta: float, x: Interval) -> Interval:
        self.new_state[name] = beta * self.get_old_state(name) + (1 - beta) * x
        return self.new_state[name]


def compute_bias_correction(beta: float, t: int) -> float:
    return float(1 - Fraction(beta) ** t)


def compute_denominator(
    s: Interval, h: Hyperparameters, inner_eps: float = 1e-16, outer_eps: float = 1e-8
) -> Interval:
    if h.eps_mode == "inside":
        return sqrt(s + (h.eps or inner_eps))
    return sqrt(s) + (h.eps or outer_eps)


def compute_corrected_denominator(s: Interval, t: int, h: Hyperparameters) -> Interval:
    if h.eps_mode == "hat":
        return compute_denominator(s, h) / math.sqrt(compute_bias_correction(h.beta2, t))
    return compute_denominator(s / compute_bias_correction(h.beta2, t), h)


def apply_momentum(
    step: StepContext, g: Interval, beta: float, h: Hyperparameters, nesterov: bool = False
) -> Interval:
    increment = {"ewma": 1 - beta, "sum": 1.0, "scaled": h.lr}[h.form] * g
    v = step.new_state["velocity"] = beta * step.get_old_state("velocity") + increment
    if nesterov:
        v = beta * v + increment
    return v if h.form == "scaled" else h.lr * v


def compute_sgd_update(step: StepContext, h: Hyperparameters) -> Interval:
    return h.lr * step.g


def compute_momentum_update(step: StepContext, h: Hyperparameters) -> Interval:
    return apply_momentum(step, step.g, h.beta, h, h.nesterov)


def compute_rmsprop_update(step: StepContext, h: Hyperparameters) -> Interval:
    s = step.update_average("square_avg", h.beta, square(step.g))
    if h.centered:
        m = step.update_average("grad_avg", h.beta, step.g)
        s = maximum(s - square(m), 0)
    normalized = step.g / compute_denominator(s, h)
    return apply_momentum(step, normalized, h.momentum, h) if h.momentum else h.lr * normalized


def compute_adagrad_update(step: StepContext, h: Hyperparameters) -> Interval:
    s = step.new_state["square_sum"] = step.get_old_state("square_sum") + square(step.g)
    return h.lr * step.g / compute_denominator(s, h, inner_eps=1e-20, outer_eps=1e-10)


def compute_adadelta_update(step: StepContext, h: Hyperparameters) -> Interval:
    s = step.update_average("square_avg", h.beta, square(step.g))
    d = step.g * sqrt(step.get_old_state("step_square_avg") + h.eps) / sqrt(s + h.eps)
    step.update_average("step_square_avg", h.beta, square(d))
    return h.lr * d


def compute_adam_update(step: StepContext, h: Hyperparameters) -> Interval:
    v = step.update_average("velocity", h.beta1, step.g)
    s = step.update_average("square_avg", h.beta2, square(step.g))
    if getattr(h, "amsgrad", False):
        s = step.new_state["max_square_avg"] = maximum(s, step.get_old_state("max_square_avg"))
    step_size = h.lr / compute_bias_correction(h.beta1, step.t)
    return step_size * v / compute_corrected_denominator(s, step.t, h)


def compute_adamax_update(step: StepContext, h: Hyperparameters) -> Interval:
    inner_eps, outer_eps = (h.eps, 0) if h.eps_mode == "inside" else (0, h.eps)
    v = step.update_average("velocity", h.beta1, step.g)
    u = step.new_state["max_abs"] = maximum(
        h.beta2 * step.get_old_state("max_abs"), abs(step.g) + inner_eps
    )
    return h.lr / compute_bias_correction(h.beta1, step.t) * v / (u + outer_eps)


def compute_nadam_update(step: StepContext, h: Hyperparameters) -> Interval:
    v = step.update_average("velocity", h.beta1, step.g)
    s = step.update_average("square_avg", h.beta2, square(step.g))
    # Use exact fractions after the powers, because 1 − product cancels when β₁ is near 1.
    *mu, next_mu = (
        Fraction(h.beta1) * (1 - Fraction(0.96 ** (i * h.momentum_decay)) / 2)
        for i in range(1, step.t + 2)
    )
    product = math.prod(mu)
    velocity_coefficient = float(next_mu / (1 - product * next_mu))
    gradient_coefficient = float((1 - mu[-1]) / (1 - product))
    lookahead = velocity_coefficient * v + gradient_coefficient * step.g
    return h.lr * lookahead / compute_corrected_denominator(s, step.t, h)


def compute_radam_update(step: StepContext, h: Hyperparameters) -> Interval:
    v = step.update_average("velocity", h.beta1, step.g)
    s = step.update_average("square_avg", h.beta2, square(step.g))
    unrectified = h.lr / compute_bias_correction(h.beta1, step.t) * v
    beta2, t = Fraction(h.beta2), step.t
    n = 2 / (1 - beta2) - 1
    sma_length = n - 2 * t * beta2**t / (1 - beta2**t)
    if sma_length <= h.threshold:
        return unrectified
    rho = Interval.from_exact(float(sma_length), DOUBLE_EPS).add_rounding_error()
    rectifier = sqrt((rho - 4) * (rho - 2) / rho * float(n / ((n - 4) * (n - 2))))
    return rectifier * unrectified / compute_corrected_denominator(s, t, h)


def compute_lion_update(step: StepContext, h: Hyperparameters) -> Interval:
    direction = sign(h.beta1 * step.get_old_state("velocity") + (1 - h.beta1) * step.g)
    step.update_average("velocity", h.beta2, step.g)
    return h.lr * direction


def compute_schedule_free_update(step: StepContext, h: Hyperparameters) -> Interval:
    """Uses z and x of docs/formulas.md, with `offset` = z − w. Includes the weight decay."""
    lr = h.lr * min(1, step.t / max(h.warmup_steps, 1))
    lr_interval = Interval.from_exact(lr, DOUBLE_EPS).add_rounding_error()
    peak_lr = step.new_state["peak_lr"] = maximum(step.get_old_state("peak_lr"), lr_interval)
    weight = square(peak_lr if h.weighting == "peak_lr" else lr_interval)
    weight_sum = step.new_state["lr_square_sum"] = step.get_old_state("lr_square_sum") + weight
    c = (weight / weight_sum if weight.high else weight).convert_precision(step.w.eps)

    s = step.update_average("square_avg", h.beta2, square(step.g))
    denominator = compute_corrected_denominator(s, step.t, h)
    z_update = lr * (step.g / denominator + h.decoupled_decay * step.w)
    # The stored offset is β₁(z − x) for the previous step's β₁. A new β₁ changes w, but not x or z.
    last_beta1 = float(step.get_old_state("last_beta1").low)
    beta1_ratio = h.beta1 / (last_beta1 or h.beta1)
    step.new_state["last_beta1"] = Interval.from_exact(h.beta1)
    offset_coefficient = c + (1 - c) * (1 - beta1_ratio)
    edit = step.w - step.get_old_state("last_weights")
    offset = adjust_offset_for_edit(step.get_old_state("offset"), edit, last_beta1)
    update = (1 - h.beta1 * (1 - c)) * z_update - offset_coefficient * offset
    step.new_state["offset"] = offset - z_update + update
    return update


def adjust_offset_for_edit(offset: Interval, edit: Interval, beta1: float) -> Interval:
    """Return z − w after an external edit of w, which can only shrink it toward 0."""
    shifted = offset + beta1 / (1 - beta1) * edit
    limits = np.minimum(offset.low, 0), np.maximum(offset.high, 0)
    return Interval(np.clip(shifted.low, *limits), np.clip(shifted.high, *limits), shifted.eps)


def compute_custom_update(step: StepContext, h: Hyperparameters) -> Interval:
    v = step.update_average("velocity", h.beta, step.g)
    calls = step.new_state["calls"] = step.get_old_state("calls") + 1
    return h.lr * (v / sqrt(calls) + h.weight_coefficient / step.t * step.w)
