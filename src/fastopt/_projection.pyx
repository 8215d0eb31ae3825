"""The bounds and the stopping test of `fastopt.scipy`, which in NumPy cost more than the step."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cnp.import_array()


@cython.final
cdef class BoxIterate:
    """The vector `x`, which the optimizer updates in place, and its lower and upper bounds."""

    cdef readonly cnp.ndarray x
    cdef cnp.ndarray lower, upper
    cdef Py_ssize_t bound_stride  # 0 if one pair of bounds applies to all elements
    cdef bint is_bounded

    def __init__(self, x0, lower, upper):
        self.x = np.array(x0, np.float64).ravel()
        self.lower, self.upper = np.array(np.broadcast_arrays(lower, upper), np.float64, order="C")
        if self.lower.shape[0] not in (1, self.x.shape[0]) or self.lower.ndim != 1:
            raise ValueError(f"there are {self.lower.size} bounds for {self.x.size} variables")
        if not (self.lower <= self.upper).all():
            raise ValueError("in bounds, each lower bound must be at most its upper bound")
        self.bound_stride = self.lower.shape[0] > 1
        self.is_bounded = (self.lower > -np.inf).any() or (self.upper < np.inf).any()
        self.clip()

    def clip(self):
        """Project `x` onto the bounds. NaN stays NaN."""
        cdef double* x = <double*>self.x.data
        cdef const double* lower = <double*>self.lower.data
        cdef const double* upper = <double*>self.upper.data
        cdef double value
        cdef Py_ssize_t stride = self.bound_stride, i
        for i in range(self.x.shape[0] if self.is_bounded else 0):
            value = lower[i * stride] if x[i] < lower[i * stride] else x[i]
            x[i] = upper[i * stride] if value > upper[i * stride] else value

    def is_stationary(self, cnp.ndarray gradient not None, double penalty, double tol):
        """Return whether gradient + penalty·x is within `tol`, except at active bounds."""
        gradient = as_doubles(gradient)
        cdef const double* x = <double*>self.x.data
        cdef double total
        cdef Py_ssize_t i
        for i in range(self.x.shape[0]):
            total = (<double*>gradient.data)[i] + (penalty * x[i] if penalty else 0)
            if not (fabs(total) <= tol
                    or total > 0 and x[i] <= (<double*>self.lower.data)[i * self.bound_stride]
                    or total < 0 and x[i] >= (<double*>self.upper.data)[i * self.bound_stride]):
                return False
        return True


def is_finite(cnp.ndarray vector not None):
    """As `np.isfinite(vector).all()`, without the temporary array."""
    vector = as_doubles(vector)
    cdef uint64_t exponent_unit = <uint64_t>1 << 52, bits, carries = 0
    cdef Py_ssize_t i
    for i in range(vector.shape[0]):
        memcpy(&bits, vector.data + i * sizeof(double), sizeof(double))
        # Only an exponent of all ones carries into the sign bit.
        carries |= (bits & 0x7FF * exponent_unit) + exponent_unit
    return carries >> 63 == 0


cdef inline cnp.ndarray as_doubles(cnp.ndarray vector):
    if cnp.PyArray_TYPE(vector) == cnp.NPY_DOUBLE and cnp.PyArray_ISCARRAY_RO(vector):
        return vector
    return vector.astype(np.float64, order="C", casting="same_kind")
