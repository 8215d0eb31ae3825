"""Random gradients of every supported type, each with its equivalent dense array."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np
import scipy.sparse

import fastopt

from .arrays import MEDIUM, GuardedArray, Shape, draw_values
from .intervals import DOUBLE_EPS, Array
from .sampler import Sampler

# Near the batch sizes up to which a product is fused, with and without a norm, on each instruction
# set.
BATCH_SIZES = [0, 1, 1, 1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 130]
ROW_COUNTS = [0, 1, 1, 2, 3, 5, 6, 40, 300, 4200, 9000]
SPARSE_FORMATS = [
    scipy.sparse.csr_matrix,
    scipy.sparse.csr_array,
    scipy.sparse.csc_array,
    scipy.sparse.coo_array,
]


@dataclasses.dataclass
class GradientCase:
    argument: Any  # the object passed to `step`
    description: str
    value: Array  # the equivalent dense array, in double precision
    magnitude: Array  # the sum of the absolute values of each element's terms
    rounding_count: int  # upper bound on the number of roundings per element
    eps: float  # machine epsilon of the least precise dtype involved
    lazy_rows: Array | None = None  # for lazy rows, a mask of the rows to update


def to_double_precision(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def make_dense_case(array: Array, description: str) -> GradientCase:
    value = to_double_precision(array)
    return GradientCase(array, description, value, abs(value), rounding_count=1, eps=0.0)


def get_largest_eps(*arrays: Any) -> float:
    """Return the largest machine epsilon. Computation uses at least float32."""
    return max(float(np.finfo(np.promote_types(a.dtype, np.float32)).eps) for a in arrays)


class GradientGenerator:
    """Draws a gradient for one parameter, and records the arrays it was built from."""

    def __init__(self, sampler: Sampler, param: Array, allows_lazy_rows: bool) -> None:
        self.sampler, self.param, self.allows_lazy_rows = sampler, param, allows_lazy_rows
        self.scale = sampler.choice([1.0, 1.0, 1.0, 30.0, 1e-2, 1e-5])
        self.nonfinite_value: float | None = None
        self.copied_arrays: list[Array] = []  # may be overwritten before the step
        self.borrowed_arrays: list[Array] = []  # read by the step, which must not modify them

    def draw_gradient(self) -> GradientCase:
        generators = {
            self.draw_array: 20.0 if self.sampler.prefers_fast_path else 4.0,
            self.draw_broadcast_array: 0.3,
            self.alias_parameter: 0.2,
        }
        if 0 < self.param.size <= MEDIUM:
            generators[self.draw_nested_list] = 0.5
        if self.param.ndim:
            generators |= {
                self.draw_rows: 2,
                self.draw_expression: 3,
                self.draw_lazy_expression: 1.5 * self.allows_lazy_rows,
            }
        if self.param.ndim == 2:
            generators |= {self.draw_outer: 8, self.draw_sparse_outer: 3}
        return self.sampler.choose_weighted(generators)()

    def draw_nonfinite_gradient(self) -> GradientCase:
        """Draw a gradient that contains a NaN or an infinity, unless it is empty."""
        generators = [self.draw_array]
        if self.param.ndim:
            generators.append(self.draw_rows)
        if self.param.ndim == 2:
            generators.append(self.draw_outer)
        generate = self.sampler.choice(generators)
        self.nonfinite_value = (
            math.nan if generate == self.draw_outer else self.sampler.choice([math.nan, -math.inf])
        )
        with np.errstate(invalid="ignore"):
            return generate()

    # Operands

    def draw_dtype(self) -> np.dtype[Any]:
        if not self.sampler.draw_edge_case(0.7):
            return self.param.dtype
        dtypes = {"f4": 5, "f8": 8, "f2": 1, ">f4": 0.5, "i8": 1, "i1": 0.5, "u1": 0.5, "?": 0.5}
        if self.param.dtype.kind == "c":
            dtypes |= {"c8": 4, "c16": 4}
        return np.dtype(self.sampler.choose_weighted(dtypes))

    def draw_operand(self, shape: Shape, scale: float) -> GuardedArray:
        dtype = self.draw_dtype() if self.nonfinite_value is None else self.param.dtype
        values = draw_values(self.sampler, shape, dtype, scale)
        if self.sampler.draw_bool(0.15):  # as after a ReLU
            values[self.sampler.value_rng.random(shape) < 0.5] = 0
        if self.nonfinite_value is not None and values.size:
            value = self.nonfinite_value
            index = self.sampler.value_rng.integers(values.size)
            values.flat[index] = complex(value, value) if dtype.kind == "c" else value
        return GuardedArray.with_random_layout(self.sampler, values)

    def draw_copy_keywords(self, *arrays: Array) -> dict[str, bool]:
        if self.sampler.draw_bool(0.3):
            self.borrowed_arrays += arrays
            return {"copy": False}
        self.copied_arrays += arrays
        return {}

    # Arrays

    def draw_array(self) -> GradientCase:
        operand = self.draw_operand(self.param.shape, self.scale)
        operand.array.flags.writeable = self.sampler.draw_bool(0.8)
        self.borrowed_arrays.append(operand.array)
        return make_dense_case(operand.array, str(operand))

    def draw_broadcast_array(self) -> GradientCase:
        shape = tuple(self.sampler.choice([1, length]) for length in self.param.shape)
        operand = self.draw_operand(shape, self.scale)
        return make_dense_case(
            np.broadcast_to(operand.array, self.param.shape), f"broadcast {operand}"
        )

    def alias_parameter(self) -> GradientCase:
        """Return a gradient that shares memory with the parameter."""
        return make_dense_case(
            np.flip(self.param) if self.param.ndim else self.param, "flip(param)"
        )

    def draw_nested_list(self) -> GradientCase:
        gradient = self.draw_array()
        return dataclasses.replace(
            gradient,
            argument=gradient.argument.tolist(),
            description=f"{gradient.description}.tolist()",
        )

    # Rows

    def draw_rows(self, lazy: bool = False) -> GradientCase:
        sampler, (row_count, *row_shape) = self.sampler, self.param.shape
        max_count = (
            max(2 * self.param.size, MEDIUM) // max(math.prod(row_shape), 1) if row_count else 0
        )
        index_count = min(sampler.choice(ROW_COUNTS), max_count)
        shape = sampler.choice(
            [(index_count,), (index_count,), (index_count // 2, 2), () if index_count else (0,)]
        )
        index_range = min(row_count, sampler.choice([row_count, row_count, 3]))
        row_indices = (
            row_count - 1 - np.asarray(sampler.value_rng.integers(max(index_range, 1), size=shape))
        )
        dtypes = ["i8", "i8", "i4", "u8", "u1" if row_count <= 256 else "u4"]
        indices = GuardedArray.with_random_layout(
            sampler, np.asarray(row_indices).astype(sampler.choice(dtypes))
        )
        values = self.draw_operand((*shape, *row_shape), self.scale)

        terms = to_double_precision(values.array)
        value, magnitude = np.zeros(self.param.shape, terms.dtype), np.zeros(self.param.shape)
        np.add.at(value, row_indices, terms)
        np.add.at(magnitude, row_indices, abs(terms))
        repeat_counts = np.bincount(np.ravel(row_indices), minlength=row_count)
        # The error of fastopt's sums does not grow with the term count, but that of `np.add.at`
        # does.
        eps = max(get_largest_eps(values.array), repeat_counts.max(initial=0) * DOUBLE_EPS / 8)

        keywords = self.draw_copy_keywords(indices.array, values.array)
        if lazy:
            keywords["lazy"] = True
        indices_argument = (
            indices.array.tolist() if row_indices.size and sampler.draw_bool(0.2) else indices.array
        )
        argument = fastopt.Rows(indices_argument, values.array, **keywords)
        description = f"Rows({type(indices_argument).__name__} {indices}, {values}, {keywords})"
        return GradientCase(
            argument, description, value, magnitude, 8, eps, repeat_counts > 0 if lazy else None
        )

    # Outer

    def draw_outer(self) -> GradientCase:
        batch_size = self.draw_batch_size()
        batch_shape = self.sampler.choice(
            [(batch_size,), (batch_size,), (batch_size,), (2, batch_size // 2), ()]
        )
        m, n = self.param.shape
        left = self.draw_operand((*batch_shape, m), 1.0)
        right = self.draw_operand((*batch_shape, n), self.scale)
        sample_count = math.prod(batch_shape)
        return self.build_outer(
            Factor(left.array, str(left), left.array.reshape(sample_count, m), left.array),
            Factor(right.array, str(right), right.array.reshape(sample_count, n), right.array),
        )

    def draw_sparse_outer(self) -> GradientCase:
        batch_size, factors = max(self.draw_batch_size(), 1), []
        sparse_flags = self.sampler.choose_weighted(
            {(True, False): 6, (False, True): 3, (True, True): 1}
        )
        for length, is_sparse in zip(self.param.shape, sparse_flags, strict=True):
            if is_sparse and length:
                factors.append(self.draw_sparse_factor(batch_size, length))
            else:
                operand = self.draw_operand((batch_size, length), self.scale)
                factors.append(Factor(operand.array, str(operand), operand.array, operand.array))
        return self.build_outer(*factors)

    def draw_batch_size(self) -> int:
        max_dimension = max(*self.param.shape, 1)
        max_batch_size = max(self.param.size, 10 * MEDIUM) // max_dimension + 1
        return min(self.sampler.choice(BATCH_SIZES), max_batch_size)

    def draw_sparse_factor(self, batch_size: int, length: int) -> Factor:
        sampler = self.sampler
        entry_count = min(sampler.choice([0, 1, 5, 50, 500, 3000]), batch_size * length)
        dtype = sampler.choice([self.param.dtype, "f4", "f8", "i8", "?"])
        coordinates = (
            sampler.value_rng.integers(batch_size, size=entry_count),
            sampler.value_rng.integers(length, size=entry_count),
        )
        # May contain duplicate coordinates.
        entries = draw_values(sampler, (entry_count,), dtype), coordinates
        matrix = sampler.choice(SPARSE_FORMATS)(entries, shape=(batch_size, length))
        description = f"<{type(matrix).__name__} {matrix.dtype} {matrix.shape} of {matrix.nnz}>"
        return Factor(matrix, description, (matrix.T @ np.eye(batch_size)).T, matrix.data)

    def build_outer(self, left: Factor, right: Factor) -> GradientCase:
        keywords = self.draw_copy_keywords(left.storage, right.storage)
        if self.sampler.draw_bool(0.15):
            argument = fastopt.Outer(right.argument, left.argument, **keywords).T
            description = f"Outer({right.description}, {left.description}, {keywords}).T"
        else:
            argument = fastopt.Outer(left.argument, right.argument, **keywords)
            description = f"Outer({left.description}, {right.description}, {keywords})"
        assert (argument.shape, argument.ndim) == (self.param.shape, 2)
        value = to_double_precision(left.matrix).T @ to_double_precision(right.matrix)
        magnitude = left.compute_magnitudes().T @ right.compute_magnitudes()
        return GradientCase(
            argument,
            description,
            value,
            magnitude,
            len(left.matrix) + 4,
            get_largest_eps(left.storage, right.storage),
        )

    # Arithmetic

    def draw_expression(self) -> GradientCase:
        generators = [self.draw_rows]
        if self.param.ndim == 2:
            generators += [self.draw_outer, self.draw_outer, self.draw_sparse_outer]
        generate = self.sampler.choice(generators)
        form = self.sampler.choice(["scaled", "same type", "same type", "mixed", "accumulated"])
        if form == "scaled":
            return self.apply_scaling(generate())
        if form == "same type":
            term_count = self.sampler.choice([2, 2, 3, 12 if self.param.size <= MEDIUM else 2])
            return self.sum_terms([generate() for _ in range(term_count)])
        if form == "mixed":
            terms = [
                generate(),
                self.sampler.choice([*generators, self.draw_array, self.draw_array])(),
            ]
            return self.sum_terms(self.sampler.draw_permutation(terms))
        buffer = GuardedArray.with_random_layout(
            self.sampler, draw_values(self.sampler, self.param.shape, self.param.dtype, self.scale)
        )
        accumulator = make_dense_case(buffer.array, str(buffer))
        result = self.apply_operator(
            accumulator, self.sampler.choice(["+=", "+=", "-="]), generate()
        )
        assert result.argument is buffer.array
        assert buffer.has_intact_guards(), result.description
        return result

    def draw_lazy_expression(self) -> GradientCase:
        terms = [self.draw_rows(lazy=True) for _ in range(self.sampler.choice([1, 1, 2, 3]))]
        return self.sum_terms(terms)

    def sum_terms(self, terms: list[GradientCase]) -> GradientCase:
        result = terms[0]
        # `sum()` starts from 0.
        if self.sampler.draw_bool(0.3) and not isinstance(result.argument, np.ndarray):
            result = dataclasses.replace(
                result, argument=0 + result.argument, description=f"0 + {result.description}"
            )
        for term in terms[1:]:
            symbols = ["+", "-"] if isinstance(result.argument, np.ndarray) else ["+", "+=", "-"]
            if self.sampler.draw_bool(0.2) and not isinstance(term.argument, np.ndarray):
                term = self.apply_scaling(term)
            result = self.apply_operator(result, self.sampler.choice(symbols), term)
        return self.apply_scaling(result) if self.sampler.draw_bool(0.3) else result

    def apply_operator(self, a: GradientCase, symbol: str, b: GradientCase) -> GradientCase:
        arrays = [term.argument for term in (a, b) if isinstance(term.argument, np.ndarray)]
        argument = OPERATORS[symbol](a.argument, b.argument)
        if type(a.argument) is type(b.argument):
            assert type(argument) is type(a.argument)
        return GradientCase(
            argument,
            f"({a.description} {symbol} {b.description})",
            a.value + b.value if "+" in symbol else a.value - b.value,
            a.magnitude + b.magnitude,
            a.rounding_count + b.rounding_count,
            max(a.eps, b.eps, *map(get_largest_eps, arrays)),
            None if a.lazy_rows is None else a.lazy_rows | b.lazy_rows,
        )

    def apply_scaling(self, a: GradientCase) -> GradientCase:
        description, scale = self.sampler.choice(list(SCALINGS.items()))
        argument = scale(a.argument)
        assert type(argument) is type(a.argument)
        return dataclasses.replace(
            a,
            argument=argument,
            description=description.format(a.description),
            value=scale(a.value),
            magnitude=abs(scale(a.magnitude)),
            rounding_count=a.rounding_count + 2,
        )


OPERATORS = {"+": operator.add, "-": operator.sub, "+=": operator.iadd, "-=": operator.isub}
SCALINGS = {
    "-{}": lambda g: -g,
    "0.3 * {}": lambda g: 0.3 * g,
    "{} * -2": lambda g: g * -2,
    "{} / 7": lambda g: g / 7,
    "float32(0.25) * {}": lambda g: np.float32(0.25) * g,
}


@dataclasses.dataclass
class Factor:
    argument: Any
    description: str
    matrix: Array  # dense, with one row per sample
    storage: Array  # the array that stores its values

    def compute_magnitudes(self) -> Array:
        if isinstance(self.argument, np.ndarray):
            return abs(to_double_precision(self.matrix))
        # Duplicate entries may cancel, so sum their absolute values.
        entries = self.argument.tocoo()
        magnitudes = np.zeros(entries.shape)
        np.add.at(magnitudes, (entries.row, entries.col), abs(to_double_precision(entries.data)))
        return magnitudes
