"""Converts gradients to arrays that compiled code reads, and state to and from bfloat16.

A complex number is a pair of reals. In bfloat16, that pair is packed into one uint32.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt._engine import errors


def as_numbers(value: object, name: object) -> NDArray[Any]:
    errors.check_not_masked(value, name)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} cannot be read as an array of real or complex numbers: {error}"
        ) from error
    if array.dtype == object and array is not value:
        raise TypeError(
            f"{name} is {errors.describe_type(value)}; it must be an array, Rows, Outer or None"
        )
    if not np.can_cast(array.dtype, np.complex128, "same_kind"):
        raise errors.make_dtype_error(array, name, "real and complex numbers")
    return array


def get_arithmetic_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype to multiply and sum these in. A narrower one could overflow or wrap."""
    common = np.result_type(*dtypes)
    if common.kind == "c":
        return np.dtype(np.complex64 if common.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if common.kind == "f" and common.itemsize <= 4 else np.float64)


def copy_as(array: NDArray[Any], dtype: np.dtype[Any], order: Any = "K") -> NDArray[Any]:
    with np.errstate(all="ignore"):  # `on_nonfinite` handles an overflow
        return array.astype(dtype, order)


def copy_rows(indices: Any, values: Any, name: object) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the arrays of a `Rows` as C-contiguous copies with one leading axis."""
    indices, values = as_indices(indices, name), as_numbers(values, name)
    if values.shape[: indices.ndim] != indices.shape and (indices.size or values.size):
        raise ValueError(
            f"{name} has values of shape {values.shape}, which must begin with the shape of its "
            f"indices, {indices.shape}"
        )
    row_shape = values.shape[indices.ndim :]
    values = copy_as(values, get_arithmetic_dtype(values.dtype), "C")
    return np.array(indices, np.intp, order="C").ravel(), values.reshape(indices.size, *row_shape)


def as_indices(indices: Any, name: object) -> NDArray[Any]:
    try:
        array = np.asarray(indices)
    except ValueError as error:
        raise ValueError(f"{name} has row indices that do not form an array: {error}") from None
    if isinstance(indices, np.ma.MaskedArray):
        raise TypeError(f"{name} has masked row indices; omit those rows instead")
    if array.dtype.kind not in "iu" and array.size:
        items = array.flat[:1000].tolist()
        invalid = [
            item for item in items if not (isinstance(item, float) and item % 1 == 0)
        ] or items
        raise TypeError(
            f"{name} has the row index {invalid[0]!r} of dtype {array.dtype}, but indices must be "
            "integers; use .astype(int), or np.flatnonzero for a mask"
        )
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.intp).max:
        raise ValueError(f"{name} has the row index {array.max()}, which is out of range")
    return array


Array = NDArray[Any]
Dtype = np.dtype[Any]

BFLOAT16_BITS = np.dtype(np.uint16), np.dtype(np.uint32)  # for a real and for a complex number
TO_NEAREST = 0x8000  # the dither that rounds to nearest


def get_storage_dtype(param: Dtype, in_bfloat16: bool) -> Dtype:
    return BFLOAT16_BITS[param.kind == "c"] if in_bfloat16 else param


def make_fill_value(initial_value: float, dtype: Dtype) -> Array:
    """Return the initial value of a state element. Both parts of a complex one equal it."""
    return np.array(
        complex(initial_value, initial_value) if dtype.kind == "c" else initial_value, dtype
    )


def get_real_components(stored: Array) -> Array:
    """Return the real and imaginary parts as a flat real array, decoded from bfloat16."""
    flat = np.ravel(stored)
    if stored.dtype not in BFLOAT16_BITS:
        return flat.view(flat.real.dtype)
    return (flat.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def decode_bfloat16(stored: Array, dtype: Dtype) -> Array:
    """Return `stored` as `dtype` if it is in bfloat16, and otherwise unchanged."""
    if stored.dtype not in BFLOAT16_BITS:
        return stored
    return (
        get_real_components(stored).astype(np.finfo(dtype).dtype).view(dtype).reshape(stored.shape)
    )


def decode_arrays(arrays: dict[str, Array], dtype: Dtype) -> dict[str, Array]:
    return {name: decode_bfloat16(array, dtype) for name, array in arrays.items()}


def has_nonfinite(stored: Array, old: Array, is_strict: bool) -> bool:
    """Unless `is_strict`, ignore the elements that were already non-finite in `old`."""
    is_valid = np.isfinite(decode_bfloat16(stored, old.dtype))
    return not (is_valid if is_strict else is_valid | ~np.isfinite(old)).all()


def copy_result(value: Any, template: Array, optimizer: object, label: str, name: object) -> Array:
    """Validate a result of `direction`, and copy it in C order with the dtype of `template`."""
    array, source = np.asarray(value), f"{type(optimizer).__name__}.direction"
    if not np.can_cast(array.dtype, template.dtype, "same_kind"):
        raise TypeError(
            f"{source} returned {label} of dtype {array.dtype} for {name}, which cannot be cast "
            f"to {template.dtype}"
        )
    if array.shape != template.shape:
        raise ValueError(
            f"{source} returned {label} of shape {array.shape} for {name}, where it must have "
            f"shape {template.shape}; nothing is broadcast"
        )
    return array.astype(template.dtype, order="C")


def convert_state(stored: Array, dtype: Dtype, target: Dtype, dither: int = TO_NEAREST) -> Array:
    """Convert a state array of a `dtype` parameter to the storage dtype `target`."""
    if stored.dtype == target:
        return stored
    values = decode_bfloat16(stored, dtype)
    if target not in BFLOAT16_BITS:
        return values
    with np.errstate(all="ignore"):  # the next step reports an overflow
        bits = get_real_components(values).astype(np.float32).view(np.uint32)
    return ((bits + dither) >> 16).astype(np.uint16).view(target).reshape(values.shape)
