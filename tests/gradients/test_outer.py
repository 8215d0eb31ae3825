"""Outer(left, right) is left.T @ right, whether or not the product is ever stored."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GuardedView,
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    assert_unchanged,
    call_step_function,
    create_optimizer,
    create_state,
    every_variant,
    layouts,
)

import fastopt
from fastopt import Outer, Rows


def draw_integers(rng, shape, dtype="f8"):
    """Return small integers, whose products and sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


@every_variant
@pytest.mark.parametrize("batch", [1, 7, 100])
def test_outer_step_matches_dense_step(variant, batch, dtype, rng):
    actual, functional_actual, expected = np.ones((3, 173, 101), dtype)
    opt, dense_opt, state = (
        create_optimizer(variant),
        create_optimizer(variant),
        create_state(variant, actual),
    )
    for t in (1, 2, 3):
        x, dy = draw_integers(rng, (batch, 173), dtype), draw_integers(rng, (batch, 101), dtype)
        with assert_unchanged(x, dy):
            opt.step(actual, Outer(x, dy))
            call_step_function(fastopt, variant, functional_actual, Outer(x, dy), state, t)
        dense_opt.step(expected, x.T @ dy)
    assert_same_bits(actual, expected)
    assert_same_bits(functional_actual, expected)


LENGTHS = st.sampled_from([0, 1, 2, 5, 6, 7, 16, 47, 48, 49, 64, 97, 256, 700])


@given(
    st.data(),
    st.tuples(LENGTHS, LENGTHS) | st.sampled_from([(70, 8300), (8300, 70)]),
    st.sampled_from([(), (0,), (1,), (3,), (2, 4), (32,), (70,)]),
    st.sampled_from(["f4", "f8", "c8"]),
    st.sampled_from([{}, {"clip_value": 2}, {"clip_norm": 1}, {"on_nonfinite": "raise"}]),
    st.sampled_from([None, "bfloat16"]),
)
def test_outer_matches_dense_for_any_shape_layout_and_dtype(
    data, shape, leading, dtype, options, state_dtype
):
    rng, dtypes = np.random.default_rng(0), st.sampled_from([dtype, "f2", "f4", "f8", "i1", ">f4"])
    w, expected = GuardedView(np.ones(shape, dtype), data.draw(layouts(2))), np.ones(shape, dtype)
    left, right = (
        GuardedView(
            draw_integers(rng, (*leading, n), data.draw(dtypes)),
            data.draw(layouts(len(leading) + 1)),
        )
        for n in shape
    )
    axes = [list(range(len(leading)))] * 2
    product = np.tensordot(left.array.real.astype(float), right.array.real.astype(float), axes)
    opt, dense_opt = (fastopt.Momentum(state_dtype=state_dtype, **options) for _ in range(2))
    for _ in range(2):
        opt.step(w.array, Outer(left.array, right.array))
        dense_opt.step(expected, product)
    assert_close(w.extract_values(), expected, ulps=4 if "clip_norm" in options else 0)


@pytest.mark.parametrize("shape", [(32, 32), (300, 400)])
@pytest.mark.parametrize("left_dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csr_matrix])
def test_clip_norm_and_nonfinite_check_apply_to_batch_of_one(shape, left_dtype, kind, dtype):
    w, left = np.zeros(shape, dtype), np.zeros((1, shape[0]), left_dtype)
    left[0, :32] = 1
    opt = fastopt.SGD(1, clip_norm=1, on_nonfinite="raise")
    opt.step(w, Outer(kind(left), np.ones((1, shape[1]))))
    assert np.linalg.norm(w) == pytest.approx(1, rel=1e-5)
    with assert_raises_atomically("params", opt, w, error=FloatingPointError):
        opt.step(w, Outer(kind(left), np.full((1, shape[1]), np.nan)))


@pytest.mark.parametrize("shape", [(4, 1), (1, 4)])
@pytest.mark.parametrize("part", [np.s_[:, 0], np.s_[::-1, 1]])
def test_outer_updates_view_with_singleton_axis(shape, part):
    matrix, expected, g = np.zeros((4, 3)), np.zeros((4, 3)), np.array([1.0, 2, 3, 4])
    factors = (g, np.ones(1)) if shape == (4, 1) else (np.ones(1), g)
    fastopt.SGD(1).step(matrix[part].reshape(shape), Outer(*factors))
    expected[part] = -g
    np.testing.assert_array_equal(matrix, expected)


def test_outer_error_is_bounded_and_independent_of_thread_count(dtype, rng):
    x, dy = (rng.normal(size=(32, n)).astype(dtype) for n in (701, 1003))
    results = np.zeros((3, 701, 1003), dtype)
    for w, threads in zip(results, (1, 2, 5), strict=True):
        fastopt.set_num_threads(threads)
        fastopt.sgd_step(w, Outer(x, dy), lr=1)
        assert_same_bits(w, results[0])
    exact = x.T.astype(np.longdouble) @ dy
    assert (abs(results[0] + exact) <= 16 * np.finfo(dtype).eps * (abs(x.T) @ abs(dy))).all()


def test_float64_factors_are_multiplied_before_rounding():
    w = np.zeros((4, 4), "f4")
    fastopt.sgd_step(w, Outer(np.full(4, 1e60), np.full(4, 1e-60)), lr=1)
    assert (w == -1).all()


def test_outer_works_with_asarray_global_norm_and_ewma_step(rng):
    x, dy = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3, 5))
    product, average = np.einsum("abm,abn->mn", x, dy), np.zeros((4, 5))
    for outer in Outer(x, dy), pickle.loads(pickle.dumps(Outer(x.tolist(), dy))):
        assert_close(np.asarray(outer), product)
    assert_close(np.array(Outer(x[0, 0], dy[0, 0])), np.outer(x[0, 0], dy[0, 0]))
    assert np.asarray(Outer(*np.full((2, 3, 1), 100, "i1"))) == 30_000
    assert fastopt.global_norm([Outer(x, dy)]) == pytest.approx(np.linalg.norm(product))
    fastopt.ewma_step(average, Outer(x, dy), beta=0)
    assert_close(average, product)


@pytest.mark.parametrize(
    "kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array]
)
@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)])
def test_sparse_factors_match_dense(kind, sides, dtype, rng):
    w, opt, expected = np.zeros((300, 50), dtype), fastopt.SGD(1), 0
    for _ in range(3):
        factors = [draw_integers(rng, (9, n)) * (rng.random((9, n)) < 0.1) for n in w.shape]
        opt.step(w, Outer(*(kind(x) if i in sides else x for i, x in enumerate(factors))))
        expected -= factors[0].T @ factors[1]
    np.testing.assert_array_equal(w, expected)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("shape", [(3001, 53), (40, 9001)])
@pytest.mark.parametrize("factor_dtype", ["f4", "f8", "i1"])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e9}, {"on_nonfinite": "raise"}])
@pytest.mark.parametrize("order", "CF")
def test_very_sparse_factor_matches_dense(kind, shape, factor_dtype, options, order, dtype, rng):
    w, expected = np.ones(shape, dtype, order), np.ones(shape, dtype)
    opt, dense_opt = fastopt.Adam(**options), fastopt.Adam()
    for side in 0, 1, 0:
        factors = [draw_integers(rng, (20, n), factor_dtype) for n in shape]
        factors[side] *= rng.random(factors[side].shape) < 100 / shape[side] / 20
        dense_opt.step(expected, factors[0].T.astype(float) @ factors[1])
        factors[side] = kind(factors[side])
        opt.step(w, Outer(*factors))
    assert_same_bits(np.array(w, order="C"), expected)


def test_gradient_type_may_change_between_steps(rng):
    w, expected, opt = np.zeros((70, 50), "f4"), np.zeros((70, 50), "f4"), fastopt.SGD(1)
    for _ in range(400):
        batch, dtype = rng.choice([1, 1, 3, 99]), rng.choice(["f4", "f4", "f8"])
        x, dy = (draw_integers(rng, (batch, n), dtype) for n in w.shape)
        if rng.random() < 0.1:
            w = w.copy(rng.choice(["C", "F"]))
        gradient = [None, x.T @ dy, Rows(range(70), x.T @ dy), *[Outer(x, dy)] * 5][rng.integers(8)]
        opt.step(w, gradient)
        expected -= 0 if gradient is None else x.T @ dy
        np.testing.assert_array_equal(w, expected)


@pytest.mark.parametrize("batch", [3, 99])
def test_plan_is_reused_for_factors_of_same_shape(batch):
    w, opt = np.zeros((70, 50)), fastopt.SGD(1)
    for t in range(9):
        opt.step(w, Outer(np.full((batch, 70), float(t)), np.ones((batch, 50))))
    assert (w == -36 * batch).all()
    assert opt._engine.plan_revision_count == 1


@pytest.mark.parametrize("size", [2, 64])
def test_factor_may_alias_parameter(size, rng):
    a, b = draw_integers(rng, (8, size)), draw_integers(rng, (size, size))
    expected = a - 1, b - a.T @ a
    fastopt.SGD(1).step([a, b], [np.ones_like(a), Outer(a, a)])
    np.testing.assert_array_equal(a, expected[0])
    np.testing.assert_array_equal(b, expected[1])


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("bad_value", [np.nan, 1e30])
def test_nonfinite_product_follows_on_nonfinite(batch, bad_value):
    w, x = np.ones((9, 9), "f4"), np.ones((batch, 9), "f4")
    opt = fastopt.Adam(on_nonfinite="raise")
    opt.step(w, Outer(x, x))
    x[0, 3] = bad_value
    with assert_raises_atomically("params", opt, w, error=FloatingPointError):
        opt.step(w, Outer(x, x))
    opt.on_nonfinite = "warn"
    before = w.copy()
    with pytest.warns(RuntimeWarning):
        opt.step(w, Outer(x, x))
    assert w[3, 3] == before[3, 3]
    assert (w[:3, :3] < before[:3, :3]).all()


@pytest.mark.parametrize(
    ("left", "right", "pattern"),
    [
        (np.ones((1, 2)), np.ones((1, 3)), r"\(2, 3\).*\(3, 2\).*swap"),
        (np.ones((4, 3)), np.ones((4, 1)), r"\(3, 1\).*\(3, 2\)"),
        (np.ones((3, 4)), np.ones((4, 2)), r"\(3, 4\) and \(4, 2\).*leading axes"),
        (np.ones((2, 3, 3)), np.ones((3, 2, 2)), "leading axes"),
        (np.ones(3), 1.0, "leading axes"),
        (np.ones(3), None, "None"),
        (np.ma.ones(3), np.ones(2), "masked"),
        (np.ones(3, complex), np.ones(2), "complex"),
    ],
)
def test_invalid_factors_raise_atomically(left, right, pattern):
    params, opt = {"b": np.ones(1), "W": np.ones((3, 2))}, fastopt.Adam()
    with assert_raises_atomically(rf"grads\['W'\].*{pattern}", opt, *params.values()):
        opt.step(params, {"b": np.ones(1), "W": Outer(left, right)})


def make_term(kind, rng):
    """Return a gradient of type `kind` for a (5, 3) parameter, and its dense equivalent."""
    if kind is np.ndarray:
        return (array := draw_integers(rng, (5, 3))), array.copy()
    leading = [(), (2,), (2, 4)][rng.integers(3)]
    values = draw_integers(rng, (*leading, 3), "f4")
    if kind is Outer:
        left = draw_integers(rng, (*leading, 5))
        return Outer(left, values), left.reshape(-1, 5).T @ values.reshape(-1, 3)
    indices, dense = (
        rng.integers(5, size=leading).astype(rng.choice(["u8", "i2"])),
        np.zeros((5, 3)),
    )
    np.add.at(dense, indices, values)
    return Rows(indices, values), dense


def densify_with_sgd(gradient):
    w = np.zeros((5, 3))
    fastopt.sgd_step(w, gradient, lr=1)
    return -w


@given(st.lists(st.sampled_from([Rows, Outer, np.ndarray]), min_size=1, max_size=5), st.randoms())
def test_sum_of_gradients_is_independent_of_order(kinds, random):
    rng = np.random.default_rng(random.getrandbits(32))
    terms, arrays = zip(*(make_term(kind, rng) for kind in kinds), strict=True)
    reversed_sum, in_place = terms[-1], copy.deepcopy(terms[0])
    for addend in terms[-2::-1]:
        reversed_sum = addend + reversed_sum
    for addend in terms[1:]:
        in_place += addend
    for total in sum(terms), reversed_sum, in_place:
        assert type(total) is (kinds[0] if len(set(kinds)) == 1 else np.ndarray)
        np.testing.assert_array_equal(densify_with_sgd(total), sum(arrays))
    for addend, array in zip(terms, arrays, strict=True):
        np.testing.assert_array_equal(densify_with_sgd(addend), array)


@pytest.mark.parametrize("kind", [Rows, Outer])
def test_inplace_add_modifies_array(kind, rng):
    (gradient, expected), total = make_term(kind, rng), np.ones((5, 3), "f4")
    alias = total
    alias += gradient
    np.testing.assert_array_equal(total, expected + 1)


def test_sum_is_unaffected_by_later_writes_to_terms():
    indices, x, values, rows, outer = np.zeros(1, int), np.ones(5), np.ones((1, 3)), 0, 0
    for i in range(20_000):
        indices[0], values[0] = i % 5, i % 2
        rows, outer = rows + Rows(indices, values), Outer(x, values[0]) + outer
    assert (densify_with_sgd(rows + Rows([], [])) == 2000).all()
    assert (densify_with_sgd(copy.deepcopy(outer)) == 10_000).all()


@pytest.mark.parametrize(
    ("first", "second", "pattern"),
    [
        (Rows([0], np.ones((1, 3))), Rows([0], np.ones((1, 2))), "other shapes"),
        (Rows([0], np.ones((1, 3))), Rows([0, 1], np.ones((1, 3))), "begin with"),
        (Rows([0.5], np.ones((1, 3))), Rows([0], np.ones((1, 3))), "integers"),
        (Outer([1, 2], [1]), Outer([1], [1, 2]), "other shapes"),
        (Outer([1, 2], [1]), np.ones((2, 2)), r"\(2, 1\).*\(2, 2\)"),
        (Rows([5], np.ones((1, 3))), np.ones((5, 3)), "index 5"),
        (Rows([0], np.ones((1, 3))), 1, "0-d"),
    ],
)
def test_add_raises_for_incompatible_gradients(first, second, pattern):
    for a, b in (first, second), (second, first):
        with assert_raises_atomically(pattern):
            a + b
