"""How Muon and SOAP reshape a parameter into matrices, following the table in the manual."""

import math
from types import SimpleNamespace as Hyperparameters

import numpy as np

from .intervals import Array

Shape = tuple[int, ...]


def compute_matrix_indices(shape: Shape, h: Hyperparameters) -> Array | None:
    """Return each element's flat index, arranged as the matrices, or None for the Adam fallback."""
    if h.as_adam or len(shape) < 2 or 0 in shape:
        return None
    flat_indices = np.arange(math.prod(shape)).reshape(shape)
    if h.stacked:
        return flat_indices
    axis = infer_output_axis(shape) if h.output_axis is None else h.output_axis % len(shape)
    if axis is None:
        return None
    output_major = np.moveaxis(flat_indices, axis, 0).reshape(shape[axis], -1)
    is_output_last = axis > 0 and math.prod(shape[axis + 1 :]) == 1
    return output_major.T if is_output_last else output_major


def infer_output_axis(shape: Shape) -> int | None:
    nonsingleton_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(nonsingleton_axes) < 2:
        return None
    if len(shape) == 4:
        kernels = [(shape[i], 3 if i == 0 else 0) for i in range(3) if shape[i] == shape[i + 1]]
        if kernels:
            # Prefer the smallest kernel, then the longest output axis.
            _, _, output_axis = min((size, -shape[axis], axis) for size, axis in kernels)
            return output_axis
    return nonsingleton_axes[0] if len(nonsingleton_axes) == 2 else None


def is_same_matricization(a: Array | None, b: Array | None) -> bool:
    return a is b if a is None or b is None else np.array_equal(a, b)
