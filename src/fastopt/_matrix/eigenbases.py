"""SOAP's eigenbases: their shapes, their initial values, and their migration under `adapt`."""

from typing import Any

import numpy as np

from fastopt._engine.matrix_shape import MatrixShape, Shape
from fastopt._matrix.steps import RotatedAdam
from fastopt._types import Array, Arrays

MOMENT_NAMES = "velocity", "square_avg"


class Eigenbases(RotatedAdam):
    hyperparameters = "renew_every", "longest_axis"
    extra_states = "left_avg", "left_basis", "right_avg", "right_basis"

    def get_extra_shapes(
        self, matrix_shape: MatrixShape, numbers: dict[str, Any]
    ) -> dict[str, Shape]:
        return {
            f"{side}_{state}": (*matrix_shape.stack, length, length)
            for side, length in [("left", matrix_shape.rows), ("right", matrix_shape.columns)]
            for state in ("avg", "basis")
            if 1 < length <= numbers["longest_axis"]
        }

    def needs_matmul(self, extra_shapes: dict[str, Shape]) -> bool:
        return bool(extra_shapes)

    def initialize_states(self, extra: Arrays, gradients: Array) -> None:
        for stack_index in np.ndindex(gradients.shape[:-2]):
            with np.errstate(all="ignore"):
                g = _normalize_gradient(gradients[stack_index])
                if "left_basis" in extra:
                    extra["left_basis"][stack_index] = _compute_eigenvectors(g @ g.conj().T)
                if "right_basis" in extra:
                    extra["right_basis"][stack_index] = _compute_eigenvectors(g.conj().T @ g)

    def transfer_state(
        self,
        state: Arrays,
        old: MatrixShape,
        new: MatrixShape,
        extra_shapes: dict[str, Shape],
        index: Array | None,
    ) -> Arrays | None:
        old_shapes = {name: state[name].shape for name in state.keys() - MOMENT_NAMES}
        if not (old_shapes or extra_shapes):
            return None
        if index is None:
            return state if old == new and old_shapes == extra_shapes else {}
        if old.stack and new.stack and old_shapes.keys() == extra_shapes.keys():
            return _select_matrices(state, index)
        row_counts = len(state["velocity"]), len(index)
        indexes_matrix_rows = (old.rows, new.rows) == row_counts and not (
            old.moved_axis or new.moved_axis
        )
        has_same_right_basis = old_shapes.get("right_basis") == extra_shapes.get("right_basis")
        if indexes_matrix_rows and has_same_right_basis and not (old.stack or new.stack):
            return _select_rows(state, index, "left_basis" in extra_shapes)
        return {}


def _normalize_gradient(g: Array) -> Array:
    """Scale `g` so that its squares cannot overflow. Return zeros if it is tiny or not finite."""
    max_abs = np.abs(g).max()
    return g / max_abs if np.finfo(g.dtype).tiny < max_abs < np.inf else np.zeros_like(g)


def _compute_eigenvectors(average: Array) -> Array:
    """Return the eigenvectors as columns, by decreasing eigenvalue."""
    return np.linalg.eigh(average)[1][:, ::-1]


def _take_rows(array: Array, index: Array) -> Array:
    """Return `array[index]`, with zero rows where `index` is -1."""
    rows: Array = array[index]
    rows[index < 0] = 0
    return rows


def _select_matrices(old: Arrays, index: Array) -> Arrays:
    state = {name: _take_rows(array, index) for name, array in old.items()}
    for name in state.keys() & {"left_basis", "right_basis"}:
        state[name][index < 0] = np.eye(state[name].shape[-1])
    return state


def _select_rows(old: Arrays, index: Array, has_left_basis: bool) -> Arrays:
    state = {name: array for name, array in old.items() if name.startswith("right")}
    if "left_basis" not in old:
        state |= {name: _take_rows(old[name], index) for name in MOMENT_NAMES}
        if has_left_basis:
            identity = np.eye(len(index), dtype=old["velocity"].dtype)
            state |= {"left_avg": np.zeros_like(identity), "left_basis": identity}
        return state

    change = _take_rows(old["left_basis"], index)  # from the old basis to the new rows
    if has_left_basis:
        state["left_avg"] = _take_rows(_take_rows(old["left_avg"], index).T, index).T
        is_permutation = np.array_equal(np.sort(index), np.arange(len(old["left_basis"])))
        state["left_basis"] = change if is_permutation else _compute_eigenvectors(state["left_avg"])
        change = state["left_basis"].conj().T @ change
    return state | _rotate_moments(old, change)


def _rotate_moments(old: Arrays, change: Array) -> Arrays:
    """As `rotate_moments` in rotated_adam.pxi, but `change` need not be square."""
    square_avg = np.tensordot(change.real**2, old["square_avg"], 1)
    if np.iscomplexobj(change):
        square_avg += np.tensordot(1j * change.imag**2, old["square_avg"].conj(), 1)
    return {"velocity": np.tensordot(change, old["velocity"], 1), "square_avg": square_avg}
