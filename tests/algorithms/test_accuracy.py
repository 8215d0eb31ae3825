"""Accuracy of one step against 60-digit decimal arithmetic, and at the limits of each dtype."""

import decimal
import math
import warnings
from decimal import Decimal

import numpy as np
import pytest
from support import (
    assert_close,
    assert_same_bits,
    call_step_function,
    create_optimizer,
    create_state,
    every_variant,
)

import fastopt
from fastopt import reference


def to_decimal(array):
    return np.array([Decimal(x) for x in np.ravel(array).tolist()])


def compute_exact_step(variant, w, g, state, t, lr):
    """Evaluate the documented formula in decimals. Return the new weights and the new state."""
    opt = create_optimizer(variant)
    h = {n: Decimal(getattr(opt, n, 0)) for n in ("beta", "beta1", "beta2", "eps", "momentum")}
    new_state = {}

    def compute_denominator(s):
        return np.sqrt(s + h["eps"]) if opt.eps_mode == "inside" else np.sqrt(s) + h["eps"]

    def apply_momentum(x, beta):
        gain = {"ewma": 1 - beta, "sum": 1, "scaled": lr}[opt.form]
        v = new_state["velocity"] = beta * state["velocity"] + gain * x
        v = beta * v + gain * x if getattr(opt, "nesterov", False) else v
        return v if opt.form == "scaled" else lr * v

    if variant[0] == "SGD":
        update = lr * g
    elif variant[0] == "Momentum":
        update = apply_momentum(g, h["beta"])
    elif variant[0] == "Adagrad":
        new_state["square_sum"] = state["square_sum"] + g * g
        update = lr * g / compute_denominator(new_state["square_sum"])
    elif variant[0] == "RMSProp":
        s = new_state["square_avg"] = h["beta"] * state["square_avg"] + (1 - h["beta"]) * g * g
        if opt.centered:
            new_state["grad_avg"] = h["beta"] * state["grad_avg"] + (1 - h["beta"]) * g
            s = s - new_state["grad_avg"] ** 2
        update = (
            apply_momentum(g / compute_denominator(s), h["momentum"])
            if opt.momentum
            else lr * g / compute_denominator(s)
        )
    elif variant[0] == "Adadelta":
        s = new_state["square_avg"] = h["beta"] * state["square_avg"] + (1 - h["beta"]) * g * g
        update = g * np.sqrt(state["step_square_avg"] + h["eps"]) / np.sqrt(s + h["eps"])
        new_state["step_square_avg"] = (
            h["beta"] * state["step_square_avg"] + (1 - h["beta"]) * update**2
        )
        update = lr * update
    elif variant[0] == "Lion":
        update = lr * np.sign(h["beta1"] * state["velocity"] + (1 - h["beta1"]) * g)
        new_state["velocity"] = h["beta2"] * state["velocity"] + (1 - h["beta2"]) * g
    elif variant[0] == "Adamax":
        inner_eps = h["eps"] * (opt.eps_mode == "inside")
        v = new_state["velocity"] = h["beta1"] * state["velocity"] + (1 - h["beta1"]) * g
        u = new_state["max_abs"] = np.maximum(h["beta2"] * state["max_abs"], abs(g) + inner_eps)
        update = lr * v / (1 - h["beta1"] ** t) / (u + h["eps"] - inner_eps)
    else:
        v = new_state["velocity"] = h["beta1"] * state["velocity"] + (1 - h["beta1"]) * g
        s = new_state["square_avg"] = h["beta2"] * state["square_avg"] + (1 - h["beta2"]) * g * g
        if getattr(opt, "amsgrad", False):
            s = new_state["max_square_avg"] = np.maximum(state["max_square_avg"], s)
        correction1, correction2 = 1 - h["beta1"] ** t, 1 - h["beta2"] ** t
        denominator = (
            compute_denominator(s) / correction2.sqrt()
            if opt.eps_mode == "hat"
            else compute_denominator(s / correction2)
        )
        update = lr * v / correction1 / denominator
        if variant[0] == "NAdam":

            def compute_mu(i):
                return h["beta1"] * (1 - Decimal("0.96") ** (i * Decimal(opt.momentum_decay)) / 2)

            # The product is negligible after 2000 factors.
            product = math.prod(map(compute_mu, range(1, min(t, 2000) + 1)))
            lookahead = compute_mu(t + 1) * v / (1 - product * compute_mu(t + 1)) + (
                1 - compute_mu(t)
            ) * g / (1 - product)
            update = lr * lookahead / denominator
        elif variant[0] == "RAdam":
            n = 2 / (1 - h["beta2"]) - 1
            p = n - 2 * t * (1 - correction2) / correction2
            rectifier_squared = (p - 4) * (p - 2) * n / ((n - 4) * (n - 2) * p)
            update = (
                update * rectifier_squared.sqrt() if p > opt.threshold else lr * v / correction1
            )
    return w - update, new_state


@every_variant
@pytest.mark.parametrize("t", [1, 6, 7, 1500, 2**24 + 1])
def test_step_is_within_8_epsilons_of_decimal_result(variant, t, dtype, rng):
    n, lr = 300, 0.003

    def sample_values(scale):
        return (scale * rng.uniform(0.1, 1, n) * rng.choice([-1, 1], n)).astype(dtype)

    magnitude = 10 ** rng.uniform(-10, 10, n)
    # Half of the weights are 0, so that their rounding cannot mask an error in the update.
    w, g = sample_values(np.arange(n) % 2), sample_values(magnitude)
    state = {
        name: abs(sample_values(magnitude**2)) if "square" in name else sample_values(magnitude / 4)
        for name in create_state(variant, w)
    }
    state.update({name: abs(state[name]) for name in state.keys() & {"max_abs"}})
    with decimal.localcontext(decimal.Context(prec=60)):
        exact_w, exact_g = to_decimal(w), to_decimal(g)
        exact_state = {name: to_decimal(array) for name, array in state.items()}
        expected_weights, expected_state = compute_exact_step(
            variant, exact_w, exact_g, exact_state, t, Decimal(lr)
        )
        # With signs chosen to avoid cancellation, the same formula gives the magnitude of the
        # operands.
        positive_state = {
            k: abs(v) if k != "grad_avg" else v * np.sign(exact_g) for k, v in exact_state.items()
        }
        weight_magnitudes, state_magnitudes = compute_exact_step(
            variant, -abs(exact_w), abs(exact_g), positive_state, t, Decimal(lr)
        )
        condition_number = 1
        if "grad_avg" in state:
            condition_number = expected_state["square_avg"] / (
                expected_state["square_avg"] - expected_state["grad_avg"] ** 2
            )
            state_magnitudes["grad_avg"] = abs(exact_state["grad_avg"]) + abs(exact_g)

        call_step_function(fastopt, variant, w, g, state, t, lr=lr)
        bound = 8 * Decimal(float(np.finfo(dtype).eps)) * condition_number
        assert (abs(to_decimal(w) - expected_weights) <= bound * abs(weight_magnitudes)).all()
        for name, array in state.items():
            assert (
                abs(to_decimal(array) - expected_state[name]) <= bound * state_magnitudes[name]
            ).all(), name


@every_variant
@pytest.mark.parametrize("special", ["zero", "nan", "inf", "-inf", "overflow"])
def test_special_gradient_value_matches_reference_or_skips_only_its_element(
    variant, special, dtype
):
    values = {"zero": 0, "overflow": np.finfo(dtype).max ** 0.75}
    for n, index in [(1, 0), (7, 6), (1000, 0), (1000, 500), (1003, 1002)]:
        g = np.ones(n, dtype)
        baseline, actual, expected = np.ones((3, n), dtype)
        call_step_function(fastopt, variant, baseline, g, create_state(variant, g))
        g[index] = values[special] if special in values else float(special)
        states = create_state(variant, g)
        with np.errstate(all="ignore"):
            call_step_function(reference, variant, expected, g, states)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call_step_function(fastopt, variant, actual, g, create_state(variant, g))

        is_skipped = not np.isfinite([expected, *states.values()]).all()
        assert len(caught) == is_skipped
        assert_same_bits(np.delete(actual, index), np.delete(baseline, index))
        assert actual[index] == pytest.approx(1 if is_skipped else expected[index], rel=1e-5)


@pytest.mark.parametrize("eps_mode", ["inside", "outside", "hat"])
def test_float32_adam_is_accurate_with_huge_gradient_or_beta2_near_1(eps_mode):
    for g, beta2 in (1e20, 0.999), (1e3, 0.99999999):
        # Large enough for a false positive in the kernel's overflow check.
        w = np.full(100, 100, np.float32)
        fastopt.Adam(1, beta2=beta2, eps_mode=eps_mode).step(w, np.full_like(w, g))
        assert_close(w, np.full_like(w, 99), ulps=1)


@pytest.mark.parametrize("lr", [1e-4, 4e-4, 1e-3])
def test_weight_decay_below_one_ulp_per_step_accumulates_in_float32(lr, rng):
    initial = rng.uniform(1.1, 1.3, 20_000).astype("f4")
    decayed, undecayed = initial.copy(), initial.copy()
    with_decay, without_decay = (
        fastopt.AdamW.like("optax", lr=lr, weight_decay=x) for x in (1e-4, 0)
    )
    for g in rng.normal(size=(300, initial.size)).astype("f4"):
        with_decay.step(decayed, g)
        without_decay.step(undecayed, g)
    assert np.mean(undecayed - decayed) == pytest.approx(300 * lr * 1e-4 * 1.2, rel=0.03)


@pytest.mark.parametrize("module", [fastopt, reference])
@pytest.mark.parametrize("beta", [0, 0.6, 0.999, 0.99999, 1])
def test_ewma_does_not_drift_when_average_equals_value(module, beta):
    value = np.linspace(1.9, 3.8, 37, dtype="f4")
    average = value.copy()
    for _ in range(50_000 if module is fastopt else 1000):
        module.ewma_step(average, value, beta=beta)
    assert_close(average, value, ulps=0 if module is fastopt or beta > 0.999 else 500)


@pytest.mark.parametrize(
    "variant",
    [
        ("Momentum", {"beta": 0.99999}),
        ("Momentum", {"beta": 0.99999, "form": "sum"}),
        ("RMSProp", {"beta": 0.99999, "centered": True}),
        ("Adam", {"beta1": 0.99999, "beta2": 0.99999}),
    ],
    ids=str,
)
def test_float32_moments_match_float64_with_beta_near_1(variant, rng):
    grads, states = rng.uniform(0.5, 1.5, (30_000, 64)).astype("f4"), []
    for dtype in ("f4", "f8"):
        w = np.zeros(64, dtype)
        states.append({name: x + 1 for name, x in create_state(variant, w).items()})
        for g in grads:
            call_step_function(fastopt, variant, w, g, states[-1])
    # Rounding beta to float32 would give an error of 2e-4.
    for name, float64_average in states[1].items():
        assert abs(np.mean(states[0][name] / float64_average) - 1) < 1e-5, name


def test_infinite_square_avg_skips_update_with_warning():
    """A checkpoint written by an earlier release may contain an infinite `square_avg`."""
    for beta2 in 0.999, 0.99999:
        w, velocity, square_avg = np.ones(3, "f4"), np.zeros(3, "f4"), np.full(3, np.inf, "f4")
        with pytest.warns(RuntimeWarning):
            fastopt.adam_step(w, np.ones(3, "f4"), velocity, square_avg, 1, beta2=beta2)
        assert (w == 1).all()


def test_negative_square_avg_skips_update_with_warning(dtype):
    for eps_mode in ("inside", "outside"):
        w = np.ones(20, dtype)
        with pytest.warns(RuntimeWarning, match="param"):
            fastopt.rmsprop_step(w, w / 2, -w / 2, eps_mode=eps_mode)
        assert (w == 1).all()


def test_centered_rmsprop_clamps_negative_variance_to_zero(dtype):
    w, g, s, mean = np.array([[0], [3], [9], [3.1]], dtype)
    fastopt.rmsprop_step(w, g, s, lr=1, eps=4, centered=True, grad_avg=mean)
    assert_close(w, np.array([-1.5], dtype))


@pytest.mark.parametrize("size", [5, 100_000])
def test_step_flushes_subnormal_state_and_restores_floating_point_mode(size, dtype):
    tiny = np.finfo(dtype).tiny
    w, g = np.zeros((2, size), dtype)
    v, s = np.full((2, size), tiny, dtype)
    fastopt.adam_step(w, g, v, s, 5)
    assert not v.view(np.uint8).any()
    assert not s.view(np.uint8).any()
    assert (np.full(4, tiny) / 4 * 4 == tiny).all()


def test_float16_and_subnormal_float32_gradients_convert_exactly(dtype):
    float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for g in float16_values[np.isfinite(float16_values)], np.full(9, 1e-42, np.float32):
        actual, expected = np.zeros((2, g.size), dtype)
        fastopt.sgd_step(actual, g, lr=1)
        fastopt.sgd_step(expected, g.astype(dtype), lr=1)
        assert_same_bits(actual, expected)
    w = np.zeros(3, dtype)
    with pytest.warns(RuntimeWarning):
        fastopt.sgd_step(w, np.array([np.inf, -np.inf, np.nan], np.float16))
    assert not w.any()


@pytest.mark.parametrize("n", [1, 3, 130, 4097, 300_001])
@pytest.mark.parametrize("power", [-0.9, -0.5, 0, 0.5, 0.9])
def test_global_norm_matches_reference_over_full_exponent_range(n, power, dtype, rng):
    scale = float(np.finfo(dtype).max) ** power
    for g in (rng.uniform(0.5, 1, n) * scale).astype(dtype), np.full(n, 0.3 * scale, dtype):
        expected = reference.global_norm(g)
        assert abs(fastopt.global_norm(g) - expected) <= 4 * float(np.finfo(dtype).eps) * expected
