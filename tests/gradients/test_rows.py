"""Rows(indices, values) gives the step of the equivalent dense gradient."""

from fractions import Fraction

import numpy as np
import pytest
from support import (
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    assert_unchanged,
    call_step_function,
    create_optimizer,
    create_state,
    every_variant,
)

import fastopt
from fastopt import Rows


@every_variant
@pytest.mark.parametrize(
    ("shape", "order"), [((50,), "C"), ((3000, 65), "C"), ((50, 3, 20), "F"), ((9, 5000), "C")]
)
def test_lazy_rows_update_only_indexed_rows(variant, shape, order, dtype, rng):
    table = np.array(rng.normal(size=shape), dtype, order=order)
    expected, functional_actual, opt = table.copy(), table.copy(), create_optimizer(variant)
    state, functional_state = create_state(variant, expected), create_state(variant, table)
    for t in (1, 2):
        indices = rng.integers(len(table), size=(2, len(table) // 4))
        values = rng.integers(-999, 999, indices.shape + shape[1:]) / 512  # so sums are exact
        with assert_unchanged(indices, values):
            opt.step(table, rows := Rows(indices, values, lazy=True))
            call_step_function(fastopt, variant, functional_actual, rows, functional_state, t)

        dense, unique_indices = np.zeros(shape, dtype), np.unique(indices)
        np.add.at(dense, indices, values.astype(dtype))
        w, row_state = (
            expected[unique_indices],
            {name: array[unique_indices] for name, array in state.items()},
        )
        call_step_function(fastopt, variant, w, dense[unique_indices], row_state, t)
        expected[unique_indices] = w
        for name, array in row_state.items():
            state[name][unique_indices] = array
    assert_same_bits(table, expected)
    assert_same_bits(functional_actual, expected)


@every_variant
@pytest.mark.parametrize(
    ("shape", "order"),
    [((9001,), "C"), ((3000, 65), "C"), ((300, 3, 20), "F"), ((9, 5000), "C"), ((70, 100), "F")],
)
@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decay_mode": "l2"}], ids=str
)
def test_rows_step_matches_dense_step(variant, shape, order, options, dtype, rng):
    table = np.array(rng.normal(size=shape), dtype, order=order)
    expected, opt, dense_opt = (
        table.copy(),
        create_optimizer(variant, **options),
        create_optimizer(variant, **options),
    )
    for count in 7, 7, 0, len(table):
        indices = rng.integers(len(table), size=count)
        values = rng.integers(-999, 999, (count, *shape[1:])) / 512  # so sums are exact
        dense = np.zeros(shape, dtype)
        np.add.at(dense, indices, values.astype(dtype))
        opt.step(table, Rows(indices, values))
        dense_opt.step(expected, dense)
    assert_same_bits(table, expected)


def test_enabling_weight_decay_updates_unindexed_rows():
    table, opt = np.ones((3, 1)), fastopt.SGD(1)
    for weight_decay in 0, 0.5, 0.75, 0:
        opt.weight_decay = weight_decay
        opt.step(table, Rows(0, [0.0]))
    assert (table == 0.125).all()


@pytest.mark.parametrize(("lazy", "expected_unindexed"), [(True, 10), (False, 9)])
def test_clipping_applies_after_duplicates_are_summed(lazy, expected_unindexed):
    table, bias = np.full((4, 1), 10.0), np.zeros(1)
    opt = fastopt.SGD(1, clip_value=3, clip_norm=2.5, weight_decay=0.1)
    rows = Rows(np.array([2, 0, 2], np.uint8), [[2], [0], [2]], lazy=lazy)
    opt.step([table, bias], [rows, None])
    assert table.ravel().tolist() == [9, expected_unindexed, 9 - 2.5, expected_unindexed]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("empty", [([], []), (np.zeros(0, int), np.zeros((0, 2)))])
def test_empty_rows_increment_step_count(empty, lazy):
    table, opt = np.ones((3, 2)), fastopt.Adam(clip_norm=1)
    with assert_unchanged(table):
        opt.step(table, Rows(*empty, lazy=lazy))
    assert opt.state_dict()["parameter_steps"].tolist() == [1]


def test_rows_accept_scalar_index_and_values_that_alias_table():
    table = np.array([[1.0], [2.0]])
    fastopt.sgd_step(table, Rows([1, 0], table), lr=1)
    fastopt.sgd_step(table, Rows(1, [5]), lr=1)
    assert table.ravel().tolist() == [-1, -4]


@pytest.mark.parametrize("count", [4096, 1_000_000])
@pytest.mark.parametrize("lazy", [False, True])
def test_duplicates_are_summed_within_error_bound(count, lazy, dtype):
    table, values = np.zeros((2, 11), dtype), np.full((count, 11), 0.1, dtype)
    rows = Rows(np.ones(count, int), values, lazy=lazy)
    fastopt.sgd_step(table, rows, lr=1)
    exact = Fraction(values.item(0)) * count
    assert_close(table[1], np.full(11, -float(exact), dtype), ulps=2)
    assert_close(fastopt.global_norm(rows), np.array(float(exact) * 11**0.5, dtype), ulps=4)


def test_sum_of_duplicates_preserves_infinity():
    table = np.zeros((1, 1))
    fastopt.SGD(1, clip_value=2).step(table, Rows([0] * 4, [[1], [np.inf], [1], [1]]))
    assert table.item() == -2


@pytest.mark.parametrize("index_dtype", ["i8", "u2", ">i4"])
def test_rows_convert_large_indices_and_values(index_dtype, rng):
    indices = rng.integers(30_000, size=(300, 400)).astype(index_dtype).T
    values = rng.integers(9, size=(3, 400, 300)).transpose(1, 2, 0)
    table, expected = np.zeros((2, 30_000, 3), "f4")
    fastopt.sgd_step(table, Rows(indices, values), lr=1)
    np.subtract.at(expected, indices, values)
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        (Rows([0, 3], np.ones((2, 2))), r"index 3 at position 1.*\[0, 3\)"),
        (Rows([-1], np.ones((1, 2))), "index -1"),
        (Rows(np.array([2**64 - 1], "u8"), np.ones((1, 2))), f"index {2**64 - 1}"),
        (Rows([0, 1.5], np.ones((2, 2))), "index 1.5.*integers"),
        (Rows([True, False, True], np.ones((3, 2))), "index True.*flatnonzero"),
        (Rows([[0], [1, 2]], np.ones((2, 2))), "do not form an array"),
        (Rows([0, 1], np.ones((2, 3))), r"\(2, 3\).*\(2, 2\)"),
        (Rows([0, 1], np.ones(2)), r"\(2,\).*\(2, 2\)"),
        (Rows([0], np.ones((1, 2), complex)), "complex"),
    ],
)
def test_invalid_rows_raise_atomically(rows, pattern):
    params, opt = {"b": np.ones(1), "E": np.ones((3, 2))}, fastopt.Adam()
    with assert_raises_atomically(rf"grads\['E'\].*{pattern}", opt, *params.values()):
        opt.step(params, {"b": np.ones(1), "E": rows})


def test_nonfinite_rows_raise_atomically():
    table, opt = np.ones((3, 2), "f4"), fastopt.Adam(on_nonfinite="raise")
    for bad_value in (np.nan, 1e30):
        with assert_raises_atomically("params", opt, table, error=FloatingPointError):
            opt.step(table, Rows([2], [[1, bad_value]]))


@every_variant
@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 2, 20)])
@pytest.mark.parametrize("lazy", [False, True])
def test_single_row_step_function_matches_optimizer(variant, shape, lazy, dtype, rng):
    actual, expected = np.ones((2, *shape), dtype)
    opt, state = create_optimizer(variant), create_state(variant, actual)
    for t, row in enumerate([4, np.int32(0), np.array([4]), 2], 1):
        values = rng.normal(size=np.shape(row) + shape[1:]).astype(dtype)
        call_step_function(fastopt, variant, actual, Rows(row, values, lazy=lazy), state, t)
        opt.step(expected, Rows(row, values, lazy=lazy))
    assert_same_bits(actual, expected)
    for row in -1, 5:
        with assert_raises_atomically(f"index {row}", actual):
            call_step_function(fastopt, variant, actual, Rows(row, values, lazy=lazy), state)


class DelayedSGD(fastopt.Optimizer):
    """Keeps each gradient as state, so it would see a reused buffer change."""

    def initial_state(self, w):
        return {"previous": np.zeros_like(w)}

    def direction(self, w, g, state, t):
        return state["previous"] + 0, {"previous": g}


@pytest.mark.parametrize("optimizer_class", [fastopt.Momentum, DelayedSGD])
@pytest.mark.parametrize("shape", [(300,), (300, 3)])
def test_narrow_rows_match_dense_steps_when_count_and_dtype_vary(optimizer_class, shape, rng):
    actual, expected = np.zeros((2, *shape), np.float32)
    opt, dense_opt = optimizer_class(0.5), optimizer_class(0.5)
    for count, dtype in (200, "f4"), (200, "f4"), (5, "f4"), (200, "f8"), (200, "f4"), (1, "f4"):
        indices = rng.integers(shape[0], size=count)
        values = rng.integers(-9, 9, (count, *shape[1:])).astype(dtype)  # their sums are exact
        gradient = np.zeros_like(expected)
        np.add.at(gradient, indices, values)
        opt.step(actual, Rows(indices, values))
        dense_opt.step(expected, gradient)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
