"""bfloat16 state: stochastic rounding is unbiased, and training matches full precision."""

import numpy as np
import pytest
from differential.hyperparameters import CustomOptimizer
from models import train_autoencoder, train_classifier
from support import (
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    assert_unchanged,
    create_optimizer,
    every_variant,
)

import fastopt

ULP = 2.0**-7


@every_variant
def test_first_step_is_exact_and_state_is_within_one_ulp(variant, dtype, rng):
    g = (rng.normal(size=1003) * np.logspace(-6, 6, 1003)).astype(dtype)
    actual, expected = np.ones((2, 1003), dtype)
    opt, full_precision_opt = create_optimizer(variant), create_optimizer(variant)
    opt.state_dtype = "bfloat16"
    opt.step(actual, g)
    full_precision_opt.step(expected, g)
    assert_same_bits(actual, expected)
    for name, array in full_precision_opt.state_of().items():
        np.testing.assert_allclose(opt.state_of()[name], array, rtol=ULP)
        expected_itemsize = g.itemsize if variant[1].get("centered") else 2
        assert name == "steps" or opt.state_dict()[f"{name}.0"].itemsize == expected_itemsize


@every_variant
def test_result_is_bitwise_independent_of_thread_count_layout_and_length(variant, dtype, rng):
    initial, *grads = rng.normal(size=(4, 301, 333)).astype(dtype)

    def run_steps(w, index, thread_count, options):
        fastopt.set_num_threads(thread_count)
        opt = create_optimizer(variant, state_dtype="bfloat16", **options)
        for g in grads:
            opt.step(w, g[index])
        return np.ascontiguousarray(w)

    for options in (
        {},
        {"weight_decay": 0.1},
        {"clip_value": 1, "on_nonfinite": "raise", "lr": 1e14},
    ):
        expected = run_steps(initial.copy(), ..., 1, options)
        assert_same_bits(run_steps(initial.copy("F"), ..., 3, options), expected)
        for index in np.s_[0, :3], np.s_[1, 1:30], np.s_[:, ::2]:
            assert_same_bits(
                run_steps(initial.copy()[index], index, 2, options), expected[index].copy()
            )


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (fastopt.Adam, {}),
        (fastopt.Adam, {"beta1": 0.999, "beta2": 0.9999}),
        (fastopt.Adagrad, {}),
    ],
)
def test_moments_neither_stall_nor_drift(cls, keywords, dtype, rng):
    magnitudes = np.logspace(-3, 1, 512).astype(dtype)
    w, opts = (
        np.zeros_like(magnitudes),
        [cls(state_dtype=x, **keywords) for x in ("bfloat16", None)],
    )
    for scale in 1, 0.01, 0:  # stationary, then smaller, then zero gradients
        for _ in range(3000):
            g = scale * magnitudes * rng.normal(1, 1, magnitudes.size)
            for opt in opts:
                opt.step(w, g)
        rounded, full_precision = (opt.state_of() for opt in opts)
        for name in full_precision.keys() - {"steps"}:
            if name == "velocity" and not (scale or keywords):
                assert abs(rounded[name]).max() < 1e-37
                continue
            ratio = rounded[name] / full_precision[name]
            assert abs(ratio.mean() - 1) < 0.02, (name, scale)
            assert ratio.std() < 0.15, (name, scale)


@pytest.mark.parametrize("train", [train_autoencoder, train_classifier])
def test_training_reaches_same_loss_as_full_precision(train):
    assert train(fastopt.Adam(state_dtype="bfloat16")) == pytest.approx(
        train(fastopt.Adam()), rel=0.03
    )


def test_rows_gradient_uses_initial_accumulator_value():
    table, opt = np.zeros((4, 2)), fastopt.Adagrad(1, 1e-9, initial=5, state_dtype="bfloat16")
    opt.step(table, fastopt.Rows([2], [[2, 2]]))
    assert opt.state_of()["square_sum"][:, 0].tolist() == [5, 5, 9, 5]
    assert_close(table[2], np.full(2, -2 / 3), ulps=1e6)


@pytest.mark.parametrize("size", [3, 1000])
def test_state_has_float32_range_with_float64_weights(size):
    w, g = np.zeros(size), np.full(size, 1e25)
    opt = fastopt.Adam(state_dtype="bfloat16", on_nonfinite="raise")
    with assert_raises_atomically("params", opt, w, error=FloatingPointError):
        opt.step(w, g)
    with pytest.warns(RuntimeWarning, match="overflow"):
        fastopt.Adam(state_dtype="bfloat16").step(w, g)
    with assert_raises_atomically("eps=1e-50 is too small.*float32", w):
        fastopt.Adam(eps=1e-50, state_dtype="bfloat16").step(w, g)


def test_unsupported_state_dtype_raises():
    with assert_raises_atomically("state_dtype must be one of None, 'bfloat16', not 'float16'"):
        fastopt.Adam(state_dtype="float16")


@pytest.mark.parametrize("is_enabled_later", [False, True])
def test_centered_rmsprop_matches_full_precision(is_enabled_later, rng):
    weights = np.zeros((2, 200), "f4")
    opts = [
        fastopt.RMSProp(centered=not is_enabled_later, state_dtype=x) for x in ("bfloat16", None)
    ]
    for step, g in enumerate(rng.normal(1, 0.1, (1000, 200))):
        for opt, w in zip(opts, weights, strict=True):
            opt.centered = opt.centered or step == 10
            opt.step(w, g)
    np.testing.assert_allclose(*weights, rtol=0.01)


@pytest.mark.parametrize("period", [13, 64, 233, 377, 610, 987])
@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.Adagrad])
def test_stochastic_rounding_is_unbiased_for_periodically_updated_row(period, cls, rng):
    table, empty_rows = np.zeros((1, 64), "f4"), fastopt.Rows([], [], lazy=True)
    rounded, full_precision = cls(state_dtype="bfloat16"), cls()
    for g in rng.normal(size=(1000, 64)) * np.logspace(0, 0.3, 64):
        full_precision.step(table, g[None])
        rounded.step(table, fastopt.Rows(0, g, lazy=True))
        for _ in range(period - 1):
            rounded.step(table, empty_rows)
    name = "square_avg" if cls is fastopt.Adam else "square_sum"
    assert np.mean(rounded.state_of()[name] / full_precision.state_of()[name]) == pytest.approx(
        1, abs=0.08
    )


@pytest.mark.parametrize(
    ("cls", "beta"), [(CustomOptimizer, "beta"), (fastopt.Muon, "beta"), (fastopt.SOAP, "beta1")]
)
def test_moment_of_custom_or_matrix_optimizer_does_not_stall(cls, beta, dtype, rng):
    """With round-to-nearest, the moment would stall once (1 − β)(g − m) is below half an ulp."""
    g = rng.normal(size=(6, 6)).astype(dtype)
    w, opt = np.zeros_like(g), cls(state_dtype="bfloat16", **{beta: 0.999})
    for _ in range(1500):
        opt.step(w, g)
    norm_ratio = np.linalg.norm(opt.state_of()["velocity"]) / np.linalg.norm(g)
    assert norm_ratio == pytest.approx(1 - 0.999**1500, rel=0.2)


@pytest.mark.parametrize("cls", [fastopt.Momentum, fastopt.Lion])
@pytest.mark.parametrize("lane_count", [2, 4])
def test_overflow_is_detected_when_adjacent_vectors_have_opposite_signs(cls, lane_count):
    g = np.tile(np.repeat([1e100, -1e100], lane_count), 16)
    w, opt = np.zeros_like(g), cls(state_dtype="bfloat16")
    with assert_unchanged(w), pytest.warns(RuntimeWarning, match="overflow"):
        opt.step(w, g)
    assert not opt.state_of()["velocity"].any()
