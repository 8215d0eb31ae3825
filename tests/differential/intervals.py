"""Interval arithmetic that bounds the rounding error of each element."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The error bound of one operation, in machine epsilons: half an epsilon each for the kernel's
# rounding, the model's rounding, the rounding of a constant, and a different order of operations.
OPERATION_ERROR = 2
# Values below 1e-38 may be flushed to zero, and division by ε amplifies that error to this bound.
ABSOLUTE_TOLERANCE = 1e-26
DOUBLE_EPS = float(np.finfo(np.float64).eps)


@dataclasses.dataclass(frozen=True)
class Interval:
    low: Array
    high: Array
    eps: float  # machine epsilon of the dtype in which the optimizer computes this value

    __array_ufunc__ = None  # so that NumPy's scalars defer to the operators below

    @classmethod
    def from_exact(cls, values: Any, eps: float = 0.0) -> Interval:
        values = np.array(values, np.float64)
        return cls(values, values, eps)

    def widen(self, relative_error: float) -> Interval:
        low = self.low * (1 - np.copysign(relative_error, self.low))
        high = self.high * (1 + np.copysign(relative_error, self.high))
        return Interval(low, high, self.eps)

    def add_rounding_error(self) -> Interval:
        return self.widen(OPERATION_ERROR * self.eps)

    def convert_precision(self, eps: float) -> Interval:
        return Interval(self.low, self.high, eps).add_rounding_error()

    def __add__(self, other: Interval | float) -> Interval:
        other = _to_interval(other)
        eps = max(self.eps, other.eps)
        return Interval(self.low + other.low, self.high + other.high, eps).add_rounding_error()

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low, self.eps)

    def __sub__(self, other: Interval | float) -> Interval:
        return self + -other

    def __rsub__(self, other: float) -> Interval:
        return -self + other

    def __mul__(self, other: Interval | float) -> Interval:
        if not isinstance(other, Interval):
            if other < 0:
                return -self * -other
            return Interval(self.low * other, self.high * other, self.eps).add_rounding_error()
        a, b = self.low * other.low, self.low * other.high
        c, d = self.high * other.low, self.high * other.high
        low = np.minimum(np.minimum(a, b), np.minimum(c, d))
        high = np.maximum(np.maximum(a, b), np.maximum(c, d))
        return Interval(low, high, max(self.eps, other.eps)).add_rounding_error()

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, divisor: Interval | float) -> Interval:
        """`divisor` must be positive."""
        if not isinstance(divisor, Interval):
            return self * (1 / divisor)
        return self * Interval(1 / divisor.high, 1 / divisor.low, divisor.eps)

    def __abs__(self) -> Interval:
        min_magnitude = np.maximum(np.maximum(self.low, -self.high), 0)
        return Interval(min_magnitude, np.maximum(-self.low, self.high), self.eps)

    def __getitem__(self, index: Any) -> Interval:
        return Interval(self.low[index], self.high[index], self.eps)

    def find_violations(self, actual: Array) -> Array:
        """Return a mask of the elements of `actual` that are outside the interval.

        Where a bound is not finite, the element must not be finite either.
        """
        is_inside = (self.low - ABSOLUTE_TOLERANCE <= actual) & (
            actual <= self.high + ABSOLUTE_TOLERANCE
        )
        is_finite = np.isfinite(self.low) & np.isfinite(self.high)
        return np.where(is_finite, ~is_inside, np.isfinite(actual))


def to_real_components(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` as real numbers: for a complex `dtype`, as pairs along a new last axis."""
    return np.stack([array.real, array.imag], axis=-1) if dtype.kind == "c" else array


def make_exact_interval(array: Array, dtype: np.dtype[Any]) -> Interval:
    return Interval.from_exact(to_real_components(array, dtype), float(np.finfo(dtype).eps))


def _to_interval(x: Interval | float) -> Interval:
    return x if isinstance(x, Interval) else Interval.from_exact(x)


def square(x: Interval) -> Interval:
    magnitude = abs(x)
    return Interval(magnitude.low**2, magnitude.high**2, x.eps).add_rounding_error()


def sqrt(x: Interval) -> Interval:
    return Interval(np.sqrt(x.low), np.sqrt(x.high), x.eps).add_rounding_error()


def sign(x: Interval) -> Interval:
    return Interval(np.sign(x.low), np.sign(x.high), x.eps)


def maximum(x: Interval, y: Interval | float) -> Interval:
    y = _to_interval(y)
    return Interval(np.maximum(x.low, y.low), np.maximum(x.high, y.high), x.eps)


def clamp(x: Interval, limit: float) -> Interval:
    return Interval(
        np.clip(x.low, -limit, limit), np.clip(x.high, -limit, limit), x.eps
    ).add_rounding_error()


def sum_elements(x: Interval) -> Interval:
    """Sum values of one sign, assuming a summation whose error does not grow with their count."""
    return Interval(np.sum(x.low), np.sum(x.high), x.eps).widen(4 * OPERATION_ERROR * x.eps)


def where_rows(row_mask: Array, x: Interval, y: Interval) -> Interval:
    return where(row_mask.reshape(-1, *[1] * (x.low.ndim - 1)), x, y)


def where(condition: Array, x: Interval, y: Interval) -> Interval:
    return Interval(np.where(condition, x.low, y.low), np.where(condition, x.high, y.high), x.eps)
