"""The factors of an `Outer`, dense or sparse, as matrices with a row for each sample."""

import contextvars
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt._engine.conversion import as_numbers, copy_as, get_arithmetic_dtype


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr")


def as_matrices(left: Any, right: Any, name: object, copy: bool) -> tuple[Any, Any]:
    """Return both as matrices of their product's dtype. Without `copy`, dense ones may be views."""
    left, right = (
        factor if is_sparse(factor) else as_numbers(factor, f"the {side} factor of {name}")
        for side, factor in [("left", left), ("right", right)]
    )
    if not (left.ndim and right.ndim and left.shape[:-1] == right.shape[:-1]):
        raise ValueError(
            f"{name} is an Outer of shapes {left.shape} and {right.shape}; they must be (..., m) "
            "and (..., n) with the same leading axes, as x and dy are for x.T @ dy"
        )
    dtype, row_count = get_arithmetic_dtype(left.dtype, right.dtype), math.prod(left.shape[:-1])
    return _as_matrix(left, row_count, dtype, copy), _as_matrix(right, row_count, dtype, copy)


def _as_matrix(factor: Any, row_count: int, dtype: np.dtype[Any], copy: bool) -> Any:
    if copy or factor.dtype != dtype:
        factor = _copy_sparse(factor, dtype) if is_sparse(factor) else copy_as(factor, dtype)
    return factor if factor.ndim == 2 else factor.reshape(row_count, factor.shape[-1])


def _copy_sparse(factor: Any, dtype: np.dtype[Any]) -> Any:
    """Avoid `astype`, which sums duplicate entries in the narrower dtype first."""
    copy = factor.copy() if factor.format in ("coo", "csr", "csc") else factor.tocoo(copy=True)
    copy.data = copy_as(copy.data, dtype)
    return copy


def count_bytes(factor: Any) -> int:
    if not is_sparse(factor):
        return int(factor.nbytes)
    return int(factor.nnz * (factor.dtype.itemsize + 8) + 4 * factor.shape[0])  # and indptr


def stack_rows(factors: list[Any], dtype: np.dtype[Any]) -> Any:
    """Concatenate the rows of `factors`. The result is sparse if any of them is."""
    if not any(map(is_sparse, factors)):
        return np.concatenate(factors, dtype=dtype)
    from scipy import sparse  # which the user has imported already

    return sparse.vstack([sparse.csr_matrix(factor) for factor in factors], "csr", dtype)


def sum_products(products: list[NDArray[Any]]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return functools.reduce(np.add, products)


def scale_factor(
    other: Any, factor: Any, ufunc: np.ufunc, numbers: tuple[Any, ...]
) -> tuple[Any, Any]:
    """Return `other` and `ufunc(factor, *numbers)` in a common dtype. `other` may be None."""
    if is_sparse(factor):
        factor = factor.copy()
        factor.data = ufunc(factor.data, *numbers)
    else:
        factor = ufunc(factor, *numbers)
    dtype = get_arithmetic_dtype(factor.dtype)
    if other is not None:
        other = _as_matrix(other, other.shape[0], dtype, copy=False)
    return other, _as_matrix(factor, factor.shape[0], dtype, copy=False)


def multiply(left: Any, right: Any, out: NDArray[Any] | None = None) -> Any:
    """Return left.T @ right. The product of dense factors is written to `out`, if given."""
    with np.errstate(all="ignore"):  # `on_nonfinite` handles an overflow
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
            return np.matmul(left.T, right, out=out)
        result = left.T @ right
        return result.toarray() if is_sparse(result) else np.asarray(result)


def make_errstate_context() -> contextvars.Context:
    """Return a context that ignores overflow. `np.errstate` costs more than a small product."""
    with np.errstate(all="ignore"):
        return contextvars.copy_context()


def copy_sparse_terms(left: Any, right: Any, dtype: Any) -> tuple[NDArray[Any], ...] | None:
    """Copy a sparse `left` as CSC arrays and a dense `right`, or return None if that is slow."""
    dtype = np.promote_types(dtype, right.dtype)
    if not is_sparse(left) or is_sparse(right) or dtype.kind == "c":
        return None
    # A term costs about as much as storing 64 elements of the product, and the conversion 1,000.
    if 64 * (left.nnz + 1000) > left.shape[1] * right.shape[1]:
        return None
    columns = left.tocsc()
    starts, samples = columns.indptr.astype(np.intp), columns.indices.astype(np.intp)
    return (
        starts,
        samples,
        columns.data.astype(np.float64),
        np.array(right, dtype, order="C"),
    )
