"""The matrices that an array represents under Muon and SOAP."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fastopt._engine.conversion import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class MatrixShape:
    """A matricization. Two are equal if they put the same elements at the same indices."""

    stack: Shape  # the batch axes, if each matrix in the last two axes is updated separately
    rows: int
    columns: int
    moved_axis: int = 0  # the axis that is moved to the front before reshaping
    output_axis: int | None = field(default=None, compare=False)  # None for a stack
    is_legacy: bool = field(default=False, compare=False)  # from a checkpoint of format 3

    @classmethod
    def from_output_axis(cls, shape: Shape, axis: int, is_legacy: bool = False) -> MatrixShape:
        """Flatten all axes but `axis`, which gives the rows, or the columns if it is the last."""
        before, length, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if axis > 0 and after == 1:
            return cls((), before, length, 0, axis, is_legacy)
        return cls((), length, before * after, axis if before > 1 else 0, axis, is_legacy)

    @classmethod
    def from_stack(cls, shape: Shape) -> MatrixShape:
        return cls(shape[:-2], shape[-2], shape[-1])

    @classmethod
    def from_format_3(cls, shape: Shape) -> MatrixShape:
        """Format 3 used the longer of the first and last axes as the output axis."""
        axis = 0 if shape[0] >= shape[-1] else len(shape) - 1
        return cls.from_output_axis(shape, axis, is_legacy=True)

    def to_matrices(self, array: Array) -> Array:
        return np.moveaxis(array, self.moved_axis, 0).reshape(*self.stack, self.rows, self.columns)

    def count_outputs(self, shape: Shape) -> int:
        return self.rows if self.output_axis is None else shape[self.output_axis]


@dataclass(frozen=True)
class MatrixShapeResolver:
    as_adam: bool = False
    stacked: bool = False
    output_axis: int | None = None
    has_torch_layout: bool = False  # where Linear and Conv2d weights have their outputs first

    @classmethod
    def from_hyperparameters(cls, hyperparameters: Mapping[str, Any]) -> MatrixShapeResolver:
        names = hyperparameters.keys() & {field_spec.name for field_spec in fields(cls)}
        return cls(**{name: hyperparameters[name].value for name in names})

    def resolve(self, shape: Shape, old: MatrixShape | None, name: object) -> MatrixShape | None:
        """Return the matricization of an array of `shape`, or None if Adam updates it."""
        if self.as_adam or len(shape) < 2 or 0 in shape:
            return None
        if self.stacked and self.output_axis is not None:
            raise ValueError(f"groups give {name} both stacked and output_axis; keep one of them")
        if self.stacked:
            return MatrixShape.from_stack(shape)
        if self.output_axis is not None:
            if not -len(shape) <= self.output_axis < len(shape):
                raise ValueError(
                    f"groups give {name} the output_axis {self.output_axis}, but its shape is "
                    f"{shape}"
                )
            return MatrixShape.from_output_axis(shape, self.output_axis % len(shape))
        if self.has_torch_layout and len(shape) in (2, 4):
            return MatrixShape.from_output_axis(shape, 0)
        if old is not None and old.is_legacy:
            return MatrixShape.from_format_3(shape)
        axis = _infer_output_axis(shape)
        return None if axis is None else MatrixShape.from_output_axis(shape, axis)


def _infer_output_axis(shape: Shape) -> int | None:
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) < 2:
        return None
    if len(shape) == 4 and (axis := _infer_convolution_output_axis(shape)) is not None:
        return axis
    return long_axes[0] if len(long_axes) == 2 else None


def _infer_convolution_output_axis(shape: Shape) -> int | None:
    """Take the smallest pair of equal adjacent axes as the spatial ones.

    If they come first, the output axis is the last. Otherwise it is the first.
    """
    pairs = [axis for axis in range(3) if shape[axis] == shape[axis + 1]]
    if not pairs:
        return None
    smallest = min(shape[axis] for axis in pairs)
    output_axes = {3 if axis == 0 else 0 for axis in pairs if shape[axis] == smallest}
    return max(sorted(output_axes), key=lambda axis: shape[axis])
