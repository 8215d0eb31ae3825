"""Interactions between pairs of features that other modules test in isolation."""

import math

import numpy as np
import pytest
from support import assert_close, assert_raises_atomically, assert_same_bits, assert_unchanged

import fastopt


@pytest.mark.parametrize("array_count", [1023, 1024, 1025, 2048, 3000])
def test_global_norm_includes_each_of_thousands_of_arrays(array_count):
    grads = [np.full(2, float(i)) for i in range(array_count)]
    expected = math.sqrt(2 * sum(i * i for i in range(array_count)))
    assert fastopt.global_norm(grads) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    ("cls", "overrides"),
    [
        (fastopt.Adam, {"beta1": 0.5}),
        (fastopt.Adam, {"beta2": 0.5}),
        (fastopt.Adamax, {"beta1": 0.5}),
        (fastopt.NAdam, {"beta1": 0.5}),
        (fastopt.NAdam, {"beta2": 0.5}),
        (fastopt.NAdam, {"momentum_decay": 1.0}),
        (fastopt.RAdam, {"beta1": 0.5}),
        (fastopt.RAdam, {"beta2": 0.9}),
        (fastopt.RAdam, {"threshold": 8.0}),
    ],
)
def test_group_with_one_overridden_hyperparameter_has_separate_bias_correction(cls, overrides, rng):
    actual = {key: np.zeros(5) for key in ("before", "grouped", "after")}
    expected = {key: np.zeros(5) for key in actual}
    opt = cls(0.1, groups={"grouped": overrides})
    separate_opts = {"before": cls(0.1), "grouped": cls(0.1, **overrides), "after": cls(0.1)}
    for g in rng.normal(size=(12, 5)):
        opt.step(actual, dict.fromkeys(actual, g))
        for key, separate_opt in separate_opts.items():
            separate_opt.step(expected[key], g)
            assert_same_bits(actual[key], expected[key])
    assert (actual["grouped"] != actual["before"]).all()


@pytest.mark.parametrize("high_lr_key", ["first", "last"])
def test_overflow_check_uses_group_learning_rate(high_lr_key):
    params = {"first": np.zeros(2, "f4"), "last": np.zeros(2, "f4")}
    opt = fastopt.SGD(1, on_nonfinite="raise", groups={high_lr_key: {"lr_scale": 1e30}})
    grads = {key: np.full(2, 1e10, "f4") for key in params}
    with assert_raises_atomically(high_lr_key, opt, *params.values(), error=FloatingPointError):
        opt.step(params, grads)

    # The same gradient is safe on the other parameter.
    grads[high_lr_key] = np.ones(2, "f4")
    opt.step(params, grads)
    for key, w in params.items():
        assert_close(w, np.full(2, -1e30 if key == high_lr_key else -1e10, "f4"))


def test_step_is_skipped_when_one_group_would_overflow():
    params = [np.zeros(2, "f4"), np.zeros(2, "f4")]
    opt = fastopt.Momentum(1, on_nonfinite="skip", groups={"1": {"lr_scale": 1e30}})
    with assert_unchanged(opt, *params):
        opt.step(params, [np.ones(2, "f4"), np.full(2, 1e12, "f4")])


@pytest.mark.parametrize("cls", [fastopt.SGD, fastopt.Adam])
@pytest.mark.parametrize(
    "make_alias", [np.asarray, np.transpose, np.flip], ids=["same", "T", "flip"]
)
def test_tied_array_raises_on_its_first_gradient(cls, make_alias):
    w, g, opt = np.zeros((2, 2)), np.ones((2, 2)), cls()
    params = {"encoder": w, "decoder": make_alias(w)}
    for _ in range(2):
        opt.step(params, {"encoder": g, "decoder": None})
    with assert_raises_atomically("encoder.*decoder|decoder.*encoder", opt, w):
        opt.step(params, {"encoder": g, "decoder": g})


@pytest.mark.parametrize("placeholder", [None, 0])
def test_decay_mask_is_evaluated_for_parameter_added_later(placeholder):
    mask_calls = []

    def record_mask_call(key, param):
        mask_calls.append(key)
        return key != "b"

    params = {"W": np.ones(1), "b": placeholder}
    opt = fastopt.SGD(1, weight_decay=0.5, decay_mask=record_mask_call)
    for _ in range(2):
        opt.step(params, {"W": [0], "b": None})
    params["b"] = np.ones(1)
    for _ in range(2):
        opt.step(params, {"W": [0], "b": [0]})
    assert (params["W"], params["b"], mask_calls) == (1 / 16, 1, ["W", "b"])


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_new_rows_use_initial_value_of_their_group(state_dtype):
    opt = fastopt.Adagrad(initial=1, groups={"table": {"initial": 4}}, state_dtype=state_dtype)
    params = {"other": np.zeros(1), "table": np.zeros(1)}
    opt.step(params, {"other": [2], "table": [2]})
    opt.adapt({key: np.append(w, 0) for key, w in params.items()})
    assert opt.state_of("other")["square_sum"].tolist() == [5, 1]
    assert opt.state_of("table")["square_sum"].tolist() == [8, 4]
