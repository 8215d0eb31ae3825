"""Schedules, scaling, clipping, decay, missing gradients and non-finite values."""

import itertools
import warnings

import numpy as np
import pytest
from support import (
    ReferenceOptimizer,
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    assert_unchanged,
    create_optimizer,
    every_class,
    every_variant,
)

import fastopt


def test_options_apply_in_order_scale_clip_value_clip_norm_decay():
    w = np.array([10.0, 20.0])
    options = {"lr": 0.5, "clip_value": 4, "clip_norm": 1, "weight_decay": 0.1}
    # Scaled to (3, -50), clipped by value to (3, -4), then clipped by norm to (0.6, -0.8).
    fastopt.SGD(**options).step(w, [-6, 100], grad_scale=-0.5)
    assert w == pytest.approx([9.5 - 0.3, 19 + 0.4])
    w = np.array([10.0, 20.0])
    fastopt.Momentum(beta=0.5, decay_mode="l2", **options).step(w, [-6, 100], grad_scale=-0.5)
    assert w == pytest.approx([10 - 0.25 * 1.6, 20 - 0.25 * 1.2])


@every_variant
@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1, "clip_norm": 3},
        {"weight_decay": 0.1, "decay_mode": "l2", "clip_value": 0.9},
    ],
)
def test_clipping_and_decay_match_reference_for_every_variant(variant, options, dtype, rng):
    params = [rng.uniform(1, 2, n).astype(dtype) for n in (1003, 5)]
    opt, reference_opt = (
        create_optimizer(variant, lr=0.01, **options),
        ReferenceOptimizer(variant, params, 0.01, **options),
    )
    for _ in range(4):
        grads = [rng.uniform(0.1, 1, w.shape) for w in params]
        opt.step(params, grads, grad_scale=1.5)
        reference_opt.step(grads, 1.5)
    assert_close(np.concatenate(params), np.concatenate(reference_opt.params), ulps=8)


def test_schedule_receives_count_of_applied_steps():
    schedule_calls, w = [], np.zeros(1)
    opt = fastopt.SGD(
        lambda steps: schedule_calls.append(steps) or np.float32(steps), on_nonfinite="skip"
    )
    for g in (1, 1, np.nan, 1, 1):
        opt.step(w, [g])
    assert schedule_calls == [0, 1, 2, 2, 3]
    assert (w[0], opt.steps) == (-6, 4)


def test_hyperparameter_assignment_takes_effect_on_next_step():
    w, g, opt = np.zeros(1), np.ones(1), fastopt.Momentum(lr=1, beta=0)
    step_sizes = []
    for name, value in [("lr", 1)] * 3 + [("lr", 2), ("clip_value", 0.5), ("beta", 0.5)]:
        setattr(opt, name, value)
        before = w[0]
        opt.step(w, g)
        step_sizes.append(before - w[0])
    assert step_sizes == [1, 1, 1, 2, 1, 1]
    opt.clip_value, opt.lr = None, lambda steps: 4
    opt.step(w, g)
    assert w[0] == -7 - 4 * 0.75


def test_momentum_can_be_enabled_after_first_step():
    w, opt = np.zeros(1), fastopt.RMSProp(lr=1, beta=0, eps=3)
    opt.step(w, [1])
    opt.momentum = 0.5
    opt.step(w, [1])
    assert w[0] == pytest.approx(-0.5 - 0.25)


def test_decay_mask_is_evaluated_once_per_parameter():
    mask_calls = []
    params = {"layer": {"W": np.ones((2, 2)), "b": np.ones(2)}, "list": [np.ones(1)]}
    grads = {"layer": {"W": np.zeros((2, 2)), "b": np.zeros(2)}, "list": [np.zeros(1)]}
    opt = fastopt.AdamW(
        1, weight_decay=0.5, decay_mask=lambda k, w: mask_calls.append(k) or w.ndim > 1
    )
    for _ in range(4):
        opt.step(params, grads)
        params["layer"]["b"] = params["layer"]["b"].copy()
    assert mask_calls == ["W", "b", 0]
    assert (params["layer"]["W"] == 1 / 16).all()
    assert (params["layer"]["b"] == 1).all()
    opt.decay_mask = None
    opt.step(params, grads)
    assert (params["layer"]["b"] == 0.5).all()


def test_none_gradient_skips_parameter_and_its_step_count(rng):
    params = [rng.normal(size=5) for _ in range(3)]
    opt, reference_opt = (
        fastopt.AdamW(0.1),
        ReferenceOptimizer(("Adam", {}), params, 0.1, weight_decay=0.01),
    )
    for has_gradient_flags in itertools.product([True, False], repeat=3):
        for _ in range(3):
            grads = [
                rng.normal(size=5) if has_gradient else None for has_gradient in has_gradient_flags
            ]
            opt.step(params, grads)
            reference_opt.step(grads)
    assert_close(np.array(params), np.array(reference_opt.params))


def test_frozen_parameter_allocates_no_state():
    opt, w = fastopt.Adam(), np.ones(2)
    opt.step([w, np.broadcast_to(1.0, 10**12)], [np.ones(2), None])
    assert "velocity.1" not in opt.state_dict()


def test_global_norm_is_independent_of_order_thread_count_and_alignment(rng):
    grads = [rng.normal(size=n).astype("f4") * n for n in (3, 70_000, 500, 200_001, 17)]
    expected = fastopt.global_norm(grads)
    assert expected == pytest.approx(fastopt.reference.global_norm(grads), rel=2e-7)
    for thread_count in (1, 2, 7):
        fastopt.set_num_threads(thread_count)
        misaligned = [
            np.append(grads[i][:thread_count], grads[i])[min(thread_count, len(grads[i])) :]
            for i in rng.permutation(5)
        ]
        assert fastopt.global_norm(misaligned) == expected


def test_global_norm_accepts_every_gradient_type():
    rows = fastopt.Rows([5, 5], np.array([[1], [3]], "f2"))
    grads = {"a": [None, 2, np.ones((4, 3), int)[:, :1]], "b": rows, "c": np.ones((5, 5), "f2").T}
    assert fastopt.global_norm(grads) == pytest.approx(7, rel=1e-7)
    assert fastopt.global_norm([]) == fastopt.global_norm(np.zeros(9)) == 0
    assert fastopt.global_norm([np.array([1e300]), np.array([1e300])]) == pytest.approx(
        2**0.5 * 1e300
    )
    assert np.isnan(fastopt.global_norm([np.ones(3), np.array([np.nan])]))
    assert fastopt.global_norm([np.ones(3), np.array([-np.inf])]) == np.inf


@pytest.mark.parametrize("clip_value", [None, 1e300])
def test_clip_norm_handles_gradients_near_dtype_maximum(dtype, clip_value):
    w, g = np.zeros(4, dtype), np.full(4, np.finfo(dtype).max / 4)
    fastopt.SGD(1, clip_norm=2e-3, clip_value=clip_value).step(w, g)
    assert_close(w, np.full(4, -1e-3, dtype), ulps=4)


def make_params_and_grads(special_value, dtype="f4", size=100_000):
    params = {"W1": np.ones(size, "f4"), "W2": np.ones(size, "f4")}
    grads = {key: np.ones(size, dtype) for key in params}
    grads["W2"][-7] = special_value
    return params, grads


@every_class
@pytest.mark.parametrize("special_value", [np.nan, np.inf])
def test_nonfinite_gradient_warning_names_parameter(cls, special_value):
    params, grads = make_params_and_grads(special_value)
    with pytest.warns(RuntimeWarning, match=r"update of params\['W2'\];") as caught:
        cls().step(params, grads)
    assert caught[0].filename == __file__
    assert set(np.flatnonzero(params["W2"] != params["W1"])) <= {100_000 - 7}


def test_warning_escalated_to_error_is_raised_after_complete_step():
    (params, grads), opt = make_params_and_grads(np.nan), fastopt.SGD(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning):
            opt.step(params, grads)
        assert opt.steps == 1
        assert not params["W1"].any()
        params["W2"][:] = 0
        opt.step(params, make_params_and_grads(1)[1])  # a following finite step must not warn


@pytest.mark.parametrize("prior_step_count", [0, 3])
@pytest.mark.parametrize(
    ("special_value", "dtype", "options", "grad_scale"),
    [
        (np.nan, "f4", {}, 1),
        (-np.inf, "f2", {}, 1),
        (np.inf, "f4", {"clip_value": 1}, 1),
        (np.inf, "f4", {"clip_value": 1, "clip_norm": 1}, 1),
        (1e30, "f4", {}, 1),  # only its square overflows
        (1e300, "f8", {}, 1),
        (1e38, "f4", {"clip_norm": 1}, 100),
    ],
)
def test_raise_and_skip_policies_leave_weights_and_state_unchanged(
    special_value, dtype, options, grad_scale, prior_step_count
):
    params, grads = make_params_and_grads(special_value, dtype)
    opt = fastopt.Adam(on_nonfinite="raise", **options)
    for _ in range(prior_step_count):
        opt.step(params, make_params_and_grads(1, dtype)[1])
    with assert_raises_atomically(
        r"params\['W2'\]", opt, *params.values(), error=FloatingPointError
    ):
        opt.step(params, grads, grad_scale=grad_scale)
    opt.on_nonfinite = "skip"
    with assert_unchanged(opt, *params.values()):
        opt.step(params, grads, grad_scale=grad_scale)


def test_raise_policy_accepts_large_gradient_that_does_not_overflow():
    (actual, grads), (expected, _) = make_params_and_grads(1e20), make_params_and_grads(1e20)
    fastopt.Adam(on_nonfinite="raise").step(actual, grads)
    fastopt.Adam().step(expected, grads)
    assert_same_bits(actual["W2"], expected["W2"])
    assert actual["W2"][-7] < 1


def test_nonfinite_gradient_skips_whole_step_with_clip_norm():
    (params, grads), opt = make_params_and_grads(np.nan), fastopt.Adam(clip_norm=1)
    with assert_unchanged(opt, *params.values()), pytest.warns(RuntimeWarning, match=r"\['W2'\]"):
        opt.step(params, grads)


def test_skipped_step_warnings_are_rate_limited():
    w, opt = np.zeros(1), fastopt.Adam(clip_norm=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(1000):
            opt.step(w, [np.nan])
    counts = [int(str(warning.message).split()[-1].rstrip(")")) for warning in caught]
    assert counts == [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]


@pytest.mark.parametrize("g", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 1e39, "decay_mode": "l2"},
        {"weight_decay": 1e30, "decay_mode": "l2"},
        {"weight_decay": 1e42},
        {"lr": 1e42},
    ],
    ids=str,
)
def test_raise_policy_detects_overflow_caused_by_hyperparameter(options, g):
    w, opt = np.ones(3, "f4"), fastopt.Adam(on_nonfinite="raise", **options)
    with assert_raises_atomically("params", opt, w, error=FloatingPointError):
        opt.step(w, np.full(3, g, "f4"))


def test_infinite_threshold_disables_clipping():
    w = np.zeros(2)
    fastopt.SGD(1, clip_norm=np.inf, clip_value=np.inf).step(w, [1e300, -3])
    assert w.tolist() == [-1e300, 3]


def test_clip_value_clamps_infinity_and_warns_on_nan():
    w, opt = np.zeros(2), fastopt.SGD(1, clip_value=2)
    opt.step(w, [np.inf, -np.inf])
    with pytest.warns(RuntimeWarning):
        opt.step(w, [np.nan, 0])
    np.testing.assert_array_equal(w, [-2, 2])


def test_clip_by_each_clips_parameters_independently():
    params, opt = list(np.zeros((4, 2))), fastopt.SGD(1, clip_norm=5, clip_by="each")
    grads = [[3, 4], [30, 40], None, fastopt.Rows([1, 1], [6, 6])]
    opt.step(params, grads)
    assert np.ravel(params) == pytest.approx([-3, -4, -3, -4, 0, 0, 0, -5])
    assert opt.last_norm == pytest.approx((25 + 2500 + 144) ** 0.5)
    opt.clip_by = "all"
    opt.step(params, [[0, 6], [0, 8], None, None])
    assert np.ravel(params)[:4] == pytest.approx([-3, -7, -3, -8])


def test_last_norm_is_set_only_when_last_step_computed_norm():
    w, opt = np.zeros(2), fastopt.SGD(clip_norm=1, clip_value=8)
    norms = [opt.last_norm]
    for overrides in {}, {"clip_norm": None}, {"on_nonfinite": "skip"}:
        for name, value in overrides.items():
            setattr(opt, name, value)
        opt.step(w, [3, 100], grad_scale=2)
        norms.append(opt.last_norm)
    assert norms == [None, 10, None, 10]
    opt.step(w, [np.nan, 0])
    assert np.isnan(opt.last_norm)


def test_changing_numeric_hyperparameters_does_not_rebuild_plan():
    params = {key: np.ones(3) for key in "abc"}
    expected, grads = {key: np.ones(3) for key in "abc"}, dict.fromkeys("abc", np.arange(3.0))
    opt, saved = fastopt.AdamW(clip_norm=1, eps=1e-9, groups={"a": {"beta1": 0.5}}), None
    for step in range(1, 6):
        opt.groups = {"a": {"beta1": 0.5, "lr_scale": step}}
        for name in "beta1", "beta2", "weight_decay", "clip_norm", "eps":
            setattr(opt, name, np.float64(0.1 * step))
        saved = opt.state_dict()
        opt.step(params, grads)
        reloaded_opt = fastopt.AdamW()
        reloaded_opt.load_state_dict(saved)
        reloaded_opt.step(expected, grads)
        assert_same_bits(np.array([*params.values()]), np.array([*expected.values()]))
    assert opt._engine.plan_revision_count == 3
