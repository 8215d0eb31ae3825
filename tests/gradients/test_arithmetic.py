"""Arithmetic on Outer and Rows matches arithmetic on the equivalent dense arrays."""

import operator
import pickle
from copy import deepcopy

import numpy as np
import pytest
import scipy.sparse
from support import assert_raises_atomically, assert_same_bits, assert_unchanged

import fastopt
from fastopt import Outer, Rows

SHAPE = 150, 120  # large enough that Outer keeps the factors of a small batch
KINDS = ["vectors", "small batch", "large batch", "sparse", "integers", "rows", "narrow rows"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def make_gradient(kind, rng, **keywords):
    """Return a gradient, its dense equivalent and its input arrays. Integer values sum exactly."""
    leading = {"vectors": (), "large batch": (3, 100)}.get(kind, (4,))
    left, right = (rng.integers(-4, 5, (*leading, n)).astype(float) for n in SHAPE)
    if kind.endswith("rows"):
        indices, dense = np.array([3, 80, 3, 0]), np.zeros(SHAPE)
        right = abs(right).astype("u1") if kind == "narrow rows" else right
        np.add.at(dense, indices, right)
        return Rows(indices, right, **keywords), dense, (indices, right)
    dense = left.reshape(-1, SHAPE[0]).T @ right.reshape(-1, SHAPE[1])
    if kind == "sparse":
        left = scipy.sparse.csr_matrix(left)
        return Outer(left, right, **keywords), dense, (left.data, right)
    if kind == "integers":
        left, right = left.astype("i1"), right.astype("i1")
    return Outer(left, right, **keywords), dense, (left, right)


def densify_with_sgd(gradient, shape=SHAPE):
    w = np.zeros(shape)
    fastopt.SGD(1).step(w, gradient)
    return -w


@every_kind
@pytest.mark.parametrize("copy", [True, False])
def test_writes_to_inputs_change_gradient_only_without_copy(kind, copy, rng):
    g, dense, sources = make_gradient(kind, rng, copy=copy)
    derived = [g * 1, 0 - g / -1, 0 + g, g.copy(), pickle.loads(pickle.dumps(g))]
    for source in sources:
        source[...] = 0
    np.testing.assert_array_equal(densify_with_sgd(g), dense if copy else 0)
    for gradient in derived:
        np.testing.assert_array_equal(densify_with_sgd(gradient), dense)


@every_kind
@pytest.mark.parametrize(
    "expression",
    [
        "a / 4",
        "0.5 * a",
        "a * np.float32(2)",
        "np.float64(2) * a",
        "a / np.array(2)",
        "np.int64(3) * a",
        "-a",
        "+a",
        "a - b",
        "0 - a",
        "(a + b) / 2 - 3 * a",
        "np.negative(np.add(a, b))",
    ],
)
def test_linear_arithmetic_preserves_gradient_type(kind, expression, rng):
    (a, dense_a, _), (b, dense_b, _) = make_gradient(kind, rng), make_gradient(kind, rng)
    result = eval(expression, {"np": np, "a": a, "b": b})
    assert type(result) is type(a)
    expected = eval(expression, {"np": np, "a": dense_a, "b": dense_b})
    np.testing.assert_array_equal(densify_with_sgd(result), expected)
    np.testing.assert_array_equal(densify_with_sgd(a), dense_a)


@every_kind
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16", "f2"])
@pytest.mark.parametrize("view", [np.s_[:150, :120], np.s_[::-2, ::2]])
def test_arithmetic_with_array_matches_dense(kind, dtype, view, rng):
    (g, dense, _), buffer = make_gradient(kind, rng), np.ones((300, 240), dtype)
    for array in buffer[view], buffer[view].copy():
        for actual, expected in (
            (array + g, 1 + dense),
            (array - g, 1 - dense),
            (g - array, dense - 1),
        ):
            np.testing.assert_array_equal(actual, expected)
        alias = array
        alias += g
        alias -= g / 2
        np.testing.assert_array_equal(array, 1 + dense / 2)
        array[...] = 1
    assert (buffer == 1).all()


@every_kind
def test_inplace_add_matches_numpy_for_nan_and_subnormals(kind, rng):
    (g, dense, sources), array = make_gradient(kind, rng), np.full(SHAPE, 1e-320)
    array[0, 0] = np.nan
    expected = array.copy()
    if isinstance(g, Rows):
        np.add.at(expected, *sources)
    else:
        expected += dense
    array += g
    np.testing.assert_array_equal(array, expected)


@every_kind
def test_inplace_add_raises_atomically_for_incompatible_array(kind, rng):
    g, read_only = make_gradient(kind, rng)[0], np.zeros(SHAPE)
    read_only.flags.writeable = False
    for array, term in [
        (np.zeros(SHAPE, int), g),
        (np.zeros(SHAPE), g * 1j),
        (np.zeros((50, 120)), g),
        (read_only, g),
    ]:
        with assert_raises_atomically("cast|complex|shape|out of range|read-only", array):
            array += term


@pytest.mark.parametrize("kind", KINDS[:5])
@pytest.mark.parametrize("copy", [True, False])
def test_outer_attributes_and_operations_match_dense(kind, copy, rng):
    g, dense, _ = make_gradient(kind, rng, copy=copy)
    assert (g.shape, g.ndim, g.dtype, np.zeros_like(g).shape) == (SHAPE, 2, "f8", SHAPE)
    assert type(g.T) is Outer
    np.testing.assert_array_equal(densify_with_sgd(g.T, SHAPE[::-1]), dense.T)
    np.testing.assert_array_equal(np.asarray(Outer(g.left, g.right)), dense)
    for operation in (
        lambda x: x**2,
        lambda x: x * dense,
        lambda x: dense * x + 1,
        lambda x: x + 0.5,
        lambda x: (x > 0) | (x <= -2),
        lambda x: x @ dense.T,
        lambda x: np.clip(abs(x), 1, 2),
        np.sum,
    ):
        np.testing.assert_array_equal(operation(g), operation(dense))
    np.asarray(g)[...] = 0
    np.testing.assert_array_equal(densify_with_sgd(g), dense)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
OPERATORS = [*ARITHMETIC, "lt", "le", "eq", "ne", "gt", "ge"]
every_operator = pytest.mark.parametrize(
    "operation", [divmod, *(getattr(operator, name) for name in OPERATORS)]
)


def evaluate_as_arrays(operation, *operands):
    """Return the results of `operation` as a list of arrays, or None if it raises."""
    try:
        result = operation(*operands)
    except TypeError, ValueError, NotImplementedError:
        return None
    parts = result if isinstance(result, tuple) else [result]
    return [np.asarray(x.toarray() if scipy.sparse.issparse(x) else x) for x in parts]


@every_operator
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # from np.matrix
@pytest.mark.parametrize(
    "make_operand",
    [
        lambda array: 2,
        lambda array: np.float64(2),
        np.array,
        np.ndarray.tolist,
        np.asmatrix,
        scipy.sparse.csr_matrix,
        scipy.sparse.csr_array,
        lambda array: Outer(np.eye(len(array)), array),
    ],
)
def test_outer_operators_match_dense(operation, make_operand, rng):
    x, dy, other = (rng.integers(1, 3, (n, 6)).astype(float) for n in (1, 1, 6))
    g, dense, other = Outer(x, dy, copy=False), x.T @ dy, make_operand(other)
    dense_other = np.asarray(other) if isinstance(other, Outer) else other
    orders = [((g, other), (dense, dense_other)), ((other, g), (dense_other, dense))]
    for operands, arrays in orders:
        expected = evaluate_as_arrays(operation, *arrays)
        if expected is not None:
            np.testing.assert_equal(evaluate_as_arrays(operation, *operands), expected)


@every_operator
@pytest.mark.parametrize("kind", ["vectors", "rows"])
def test_operators_defer_to_operand_that_opts_out_of_ufuncs(operation, kind, rng):
    names = [f"__{side}{name}__" for name in [*OPERATORS, "divmod"] for side in ("", "r")]
    methods = dict.fromkeys(names, lambda self, other: other)
    operand = type("Operand", (), {"__array_ufunc__": None, **methods})()
    g = make_gradient(kind, rng)[0]
    assert operation(g, operand) is g


@every_kind
def test_gradient_is_hashable_and_comparable_to_none(kind, rng):
    g = make_gradient(kind, rng)[0]
    assert None not in [g]
    assert {g: 1}[g] == 1


@pytest.mark.parametrize(
    ("action", "pattern"),
    [
        (lambda rows, outer: np.zeros_like(rows), r"np.zeros_like\(table\) \+ rows"),
        (lambda rows, outer: rows != 0, r"np.zeros_like\(table\) \+ rows"),
        (lambda rows, outer: 2**rows, r"np.zeros_like\(table\) \+ rows"),
        (lambda rows, outer: rows.shape, r"np.zeros_like\(table\) \+ rows"),
        (lambda rows, outer: rows * np.ones(SHAPE), r"np.zeros_like\(table\) \+ rows"),
        (lambda rows, outer: rows + Rows([], [], lazy=True), "lazy=True to both or to neither"),
        (lambda rows, outer: outer.reshape(-1), r"np.asarray\(outer\)"),
        (lambda rows, outer: outer[0], r"np.asarray\(outer\)"),
        (lambda rows, outer: np.clip(outer, 0, 1, out=outer), "changed in place"),
        (lambda rows, outer: len(outer), "'fastopt.Outer'"),
    ],
)
def test_unsupported_operation_raises_with_alternative(action, pattern, rng):
    with pytest.raises((TypeError, ValueError, AttributeError), match=pattern):
        action(make_gradient("rows", rng)[0], make_gradient("vectors", rng)[0])


def test_lazy_flag_survives_arithmetic_and_pickling():
    rows = sum(Rows(0, [1.0], lazy=True) for _ in range(1000))
    assert all(gradient.lazy for gradient in (rows, -rows / 2, pickle.loads(pickle.dumps(rows))))


@every_kind
def test_long_sum_is_exact_and_bounded_in_size(kind, rng):
    total, expected = 0, 0
    for _ in range(300):
        g, dense, _ = make_gradient(kind, rng)
        total, expected = total + g, expected + dense
    assert type(total) is type(g)
    np.testing.assert_array_equal(densify_with_sgd(total), expected)
    assert len(pickle.dumps(total)) < 2 * expected.nbytes
    assert fastopt.global_norm(total) == pytest.approx(np.linalg.norm(expected))


@pytest.mark.parametrize("kind", ["small batch", "rows"])
@pytest.mark.parametrize(
    "transform", [lambda g: 0.9 * g, lambda g: g / 2, lambda g: -g, lambda g: g - g / 2, deepcopy]
)
def test_running_sum_is_bounded_in_size(kind, transform, rng):
    total, expected, _ = make_gradient(kind, rng)
    for _ in range(300):
        g, dense, _ = make_gradient(kind, rng)
        total, expected = transform(total) + g, transform(expected) + dense
    np.testing.assert_allclose(densify_with_sgd(total), expected, atol=1e-10)
    assert len(pickle.dumps(total)) < 2 * expected.nbytes


def test_float16_is_multiplied_and_summed_as_float32():
    x = np.full((4, 3), 200, "f2")
    assert fastopt.global_norm(Outer(x, x)) == 3 * 160_000
    assert_same_bits(np.zeros((3, 3), "f4") + Outer(x, x), np.full((3, 3), 160_000, "f4"))
    assert (densify_with_sgd(Rows([0] * 4, x) * 200, (1, 3)) == 160_000).all()


@pytest.mark.parametrize("shape", [(5, 3), (3000, 60)])
@pytest.mark.parametrize("value", [True, np.int8(100)])
@pytest.mark.parametrize("copy", [True, False])
def test_duplicate_entries_of_sparse_factor_are_summed(shape, value, copy):
    x = scipy.sparse.coo_matrix((np.array([value] * 2), ([0, 0], [1, 1])), (2, shape[0]))
    dy = np.ones((2, shape[1]))
    with assert_unchanged(x.data):
        assert densify_with_sgd(Outer(x, dy, copy=copy), shape)[1, 0] == 2 * int(value)


@pytest.mark.parametrize("shape", [(64, 1), (70, 50), (300, 300)])
@pytest.mark.parametrize("batch", [1, 20, 200])
@pytest.mark.parametrize("copy", [True, False])
def test_outer_gives_same_bits_on_first_and_later_steps(shape, batch, copy, rng):
    x, dy = rng.normal(size=(batch, shape[0] + 1))[:, :-1], rng.normal(size=(batch, shape[1]))
    x[0], dy[0] = 1e-200, 1e-200  # whose product underflows
    opt, results = fastopt.SGD(1), np.zeros((3, *shape))
    with np.errstate(all="raise"):
        for w in results:
            opt.step(w, Outer(x, dy, copy=copy))
            assert_same_bits(w, results[0])
