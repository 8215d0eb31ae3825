"""The Muon and SOAP updates in interval arithmetic, for parameters that they treat as matrices.

Here a `StepContext` contains one matrix or a stack of matrices. A matrix product mixes the errors
of all elements, so each matrix has a single error radius.
"""

import dataclasses
import math
from collections.abc import Callable
from types import SimpleNamespace as Hyperparameters

import numpy as np

from fastopt import reference

from .formulas import NON_ELEMENTWISE_STATES, StepContext, compute_bias_correction
from .intervals import (
    OPERATION_ERROR,
    Array,
    Interval,
    make_exact_interval,
    maximum,
    sqrt,
    square,
    to_real_components,
)

# Muon's Newton-Schulz iteration amplifies a small singular value, and thus an error, by up to this
# factor.
NEWTON_SCHULZ_MAX_GAIN = 3.4445**5
# Also used for float64, because `adapt` may have converted the bases from float32.
ORTHONORMALITY_TOLERANCE = 100 * float(np.finfo(np.float32).eps)
BASIS_NAMES = "left_basis", "right_basis"

Formula = Callable[[StepContext, Hyperparameters], Interval]


def apply_to_matrices(
    formula: Formula, flat_indices: Array, step: StepContext, h: Hyperparameters
) -> Interval:
    """Apply `formula` to the matricized parameter, and restore the shapes of the results."""
    is_complex = step.dtype.kind == "c"
    shape = step.w.low.shape[:-1] if is_complex else step.w.low.shape
    to_matrices = unravel_indices(flat_indices, shape)
    inverse_indices = np.argsort(flat_indices, axis=None).reshape(shape)
    from_matrices = unravel_indices(inverse_indices, flat_indices.shape)

    def get_old_state(name: str) -> Interval:
        state = step.get_old_state(name)
        return state if name in NON_ELEMENTWISE_STATES else state[to_matrices]

    actual_state = {
        name: x if name in NON_ELEMENTWISE_STATES else x[to_matrices]
        for name, x in step.actual_state.items()
    }
    matrix_step = StepContext(
        step.dtype, step.w[to_matrices], step.g[to_matrices], step.t, get_old_state, actual_state
    )
    update = formula(matrix_step, h)
    for name, value in matrix_step.new_state.items():
        step.new_state[name] = value if name in NON_ELEMENTWISE_STATES else value[from_matrices]
    return update[from_matrices]


def unravel_indices(flat_indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Replaces `np.unravel_index`, which some releases get wrong for long (..., 1) inputs."""
    return tuple(coordinates.ravel()[flat_indices] for coordinates in np.indices(shape))


def compute_norms(matrices: Array) -> Array:
    return np.linalg.norm(matrices, axis=(-2, -1), keepdims=True)


def conjugate_transpose(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-2, -1)


def from_real_components(pairs: Array, step: StepContext) -> Array:
    return pairs[..., 0] + 1j * pairs[..., 1] if step.dtype.kind == "c" else pairs


@dataclasses.dataclass
class FrobeniusBall:
    """The set of matrices within Frobenius distance `radius` of `center`."""

    center: Array
    radius: Array

    @classmethod
    def from_interval(cls, x: Interval, step: StepContext) -> FrobeniusBall:
        """Enclose `x`, with a margin for the rounding error of subsequent matrix products."""
        center = from_real_components((x.low + x.high) / 2, step)
        rounding_count = 4 + math.sqrt(max(center.shape[-2:]))
        rounding_error = rounding_count * OPERATION_ERROR * step.w.eps * compute_norms(center)
        diameter = compute_norms(from_real_components(x.high - x.low, step))
        return cls(center, diameter / 2 + rounding_error)

    def to_interval(self, step: StepContext) -> Interval:
        center = to_real_components(self.center, step.dtype)
        radius = expand_to_components(self.radius, step)
        return Interval(center - radius, center + radius, step.w.eps)

    def compute_norm(self, step: StepContext) -> Interval:
        center = expand_to_components(compute_norms(self.center), step)
        radius = expand_to_components(self.radius, step)
        return Interval(np.maximum(center - radius, 0), center + radius, step.w.eps)


def expand_to_components(values: Array, step: StepContext) -> Array:
    return values[..., None] if step.dtype.kind == "c" else values


def compute_muon_update(step: StepContext, h: Hyperparameters) -> Interval:
    v = step.update_average("velocity", h.beta, step.g)
    x = FrobeniusBall.from_interval(h.beta * v + (1 - h.beta) * step.g, step)
    update = np.zeros_like(x.center)
    for stack_index in np.ndindex(update.shape[:-2]):
        update[stack_index] = orthogonalize_matrix(x.center[stack_index])

    # Dividing by the norm at most doubles a relative error.
    error = np.where(x.radius > 0, np.minimum(2 * x.radius / compute_norms(x.center), 1), 0)
    scale = 0.2 * math.sqrt(max(update.shape[-2:]))
    gradient_norm = FrobeniusBall.from_interval(step.g, step).compute_norm(step)
    ratio = 20 * gradient_norm / maximum(x.compute_norm(step), 1e-300)
    damping = Interval(np.minimum(ratio.low, 1), np.minimum(ratio.high, 1), ratio.eps)
    update_ball = FrobeniusBall(update, scale * NEWTON_SCHULZ_MAX_GAIN * error)
    return h.lr * damping * update_ball.to_interval(step)


def orthogonalize_matrix(matrix: Array) -> Array:
    if matrix.shape[0] > matrix.shape[1]:  # the reference implementation is slow for tall matrices
        return orthogonalize_matrix(matrix.T).T
    result = np.zeros_like(matrix)
    reference.muon_step(result, -matrix, np.zeros_like(matrix), lr=1, beta=0)
    return result


def compute_soap_update(step: StepContext, h: Hyperparameters) -> Interval:
    """Uses the optimizer's actual eigenbases, which are ill-conditioned for close eigenvalues."""
    actual_intervals = {
        name: make_exact_interval(array, array.dtype) for name, array in step.actual_state.items()
    }
    step.new_state |= actual_intervals
    bases = [step.actual_state.get(name) for name in BASIS_NAMES]
    for basis in bases:
        if basis is not None:
            error = conjugate_transpose(basis) @ basis - np.eye(basis.shape[-1])
            assert abs(error).max() <= ORTHONORMALITY_TOLERANCE, "a basis is not orthonormal"

    basis_changes = [compute_basis_change(step, name) for name in BASIS_NAMES]
    g = rotate_matrices(step.g, bases, step)
    squares = rotate_variances(step.get_old_state("square_avg"), basis_changes, step)
    v = rotate_matrices(step.get_old_state("velocity"), basis_changes, step)
    step.new_state["velocity"] = h.beta1 * v + (1 - h.beta1) * g
    step.new_state["square_avg"] = h.beta2 * squares + (1 - h.beta2) * square(g)

    # A rotated element may be pure rounding error, so compute the update from the optimizer's
    # actual moments.
    v, s = (actual_intervals[name].widen(h.state_rounding) for name in ("velocity", "square_avg"))
    lookahead = v / compute_bias_correction(h.beta1, step.t)
    if h.nesterov:
        gradient_coefficient = (1 - h.beta1) / compute_bias_correction(h.beta1, step.t)
        velocity_coefficient = h.beta1 / compute_bias_correction(h.beta1, step.t + 1)
        lookahead = velocity_coefficient * v + gradient_coefficient * g
    inverse_bases = [None if basis is None else conjugate_transpose(basis) for basis in bases]
    rotated_update = lookahead / compute_soap_denominator(s, squares, step, h)
    return h.lr * rotate_matrices(rotated_update, inverse_bases, step)


def compute_soap_denominator(
    s: Interval, old_squares: Interval, step: StepContext, h: Hyperparameters
) -> Interval:
    """Return Adam's denominator, with ε at least 100 times the moments' rotation error."""
    old_norm = FrobeniusBall.from_interval(old_squares, step).compute_norm(step)
    gradient_norm = FrobeniusBall.from_interval(step.g, step).compute_norm(step)
    moment_norm = h.beta2 * old_norm + (1 - h.beta2) * square(gradient_norm)
    max_dimension = max(step.actual_state["velocity"].shape[-2:])
    noise = 100 * s.eps * sqrt(moment_norm / max_dimension)
    bias_correction = compute_bias_correction(h.beta2, step.t)
    if h.eps_mode == "inside":
        return sqrt(s / bias_correction + maximum(square(noise) / bias_correction, h.eps or 1e-16))
    if h.eps_mode == "outside":
        eps = maximum(noise / math.sqrt(bias_correction), h.eps or 1e-8)
        return sqrt(s / bias_correction) + eps
    return (sqrt(s) + maximum(noise, h.eps or 1e-8)) / math.sqrt(bias_correction)


def compute_basis_change(step: StepContext, name: str) -> Array | None:
    """Return the new basis in coordinates of the old one, or None if it was not updated."""
    if name not in step.actual_state or step.t == 1:
        return None
    old_basis = from_real_components(step.get_old_state(name).low, step)
    new_basis = step.actual_state[name]
    is_unchanged = (old_basis == new_basis).all((-2, -1), keepdims=True)
    if is_unchanged.all():
        return None
    identity = np.eye(new_basis.shape[-1])
    return np.where(is_unchanged, identity, conjugate_transpose(old_basis) @ new_basis)


def rotate_matrices(x: Interval, bases: list[Array | None], step: StepContext) -> Interval:
    """Return UᴴXV for `bases` = [U, V], where None is the identity."""
    left, right = bases
    if left is None and right is None:
        return x
    ball = FrobeniusBall.from_interval(x, step)
    matrices = ball.center if left is None else conjugate_transpose(left) @ ball.center
    if right is not None:
        matrices = matrices @ right
    return FrobeniusBall(matrices, ball.radius).to_interval(step)


def rotate_variances(
    variances: Interval, basis_changes: list[Array | None], step: StepContext
) -> Interval:
    """Return the variances of UᴴXV from those of X. An imaginary factor swaps the components."""
    left, right = basis_changes
    if left is None and right is None:
        return variances

    def multiply_variances(s: Array, basis_change: Array) -> Array:
        result = s @ basis_change.real**2
        if s.dtype.kind == "c":
            result = result + (s.imag + 1j * s.real) @ basis_change.imag**2
        return result

    ball = FrobeniusBall.from_interval(variances, step)
    s = ball.center
    if left is not None:
        s = multiply_variances(s.swapaxes(-2, -1), left).swapaxes(-2, -1)
    if right is not None:
        s = multiply_variances(s, right)
    # Squaring the basis change doubles its relative error.
    return FrobeniusBall(s, 2 * ball.radius).to_interval(step)
