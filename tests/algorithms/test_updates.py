"""Each optimizer against the reference implementation, hand-computed values and test problems."""

import inspect

import numpy as np
import pytest
from support import (
    ReferenceOptimizer,
    assert_close,
    assert_same_bits,
    call_step_function,
    create_optimizer,
    create_state,
    every_variant,
)

import fastopt
from fastopt import reference


@every_variant
def test_step_matches_reference_for_lengths_0_to_130(variant, dtype, rng):
    params = [rng.normal(size=n).astype(dtype) for n in range(131)]
    opt, reference_opt = create_optimizer(variant, lr=0.1), ReferenceOptimizer(variant, params, 0.1)
    for _ in range(3):
        grads = [rng.normal(size=w.shape).astype(dtype) for w in params]
        opt.step(params, grads)
        reference_opt.step(grads)
    assert_close(np.concatenate(params), np.concatenate(reference_opt.params))


@every_variant
def test_multithreaded_step_matches_reference_at_any_thread_count(variant, dtype, rng):
    initial = [rng.normal(size=n).astype(dtype) for n in (200_003, 7, 31_001)]
    grads = [rng.normal(size=w.shape).astype(dtype) for w in initial]
    reference_opt, results = ReferenceOptimizer(variant, initial, 0.1), []
    for thread_count in (1, 2, 5):
        fastopt.set_num_threads(thread_count)
        opt, params = create_optimizer(variant, lr=0.1), [w.copy() for w in initial]
        for _ in range(3):
            opt.step(params, grads)
        results.append(np.concatenate(params))
        reference_opt.step(grads)  # three reference steps over the whole loop
    assert_close(results[0], np.concatenate(reference_opt.params))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@every_variant
def test_step_functions_match_classes_for_any_length_and_alignment(variant, dtype, rng):
    initial, g = rng.normal(size=(2, 5000)).astype(dtype)
    expected, opt = initial.copy(), create_optimizer(variant)
    for _ in range(2):
        opt.step(expected, g)
    for n in [*range(131), 777, 4900]:
        index, w = slice(n % 17, n % 17 + n), initial.copy()
        state = create_state(variant, w[index])
        for t in (1, 2):
            call_step_function(fastopt, variant, w[index], g[index], state, t)
        assert_same_bits(w[index], expected[index])
        w[index] = initial[index]
        assert_same_bits(w, initial)


@pytest.mark.parametrize(
    ("opt", "expected_first", "expected_second"),
    [
        (fastopt.SGD(0.5), -1, -1 + 2),
        (fastopt.Momentum(1, 0.5), -1, -1 - (0.5 - 2)),
        (fastopt.Momentum(1, 0.5, form="sum"), -2, -2 - (1 - 4)),
        (fastopt.Momentum(2, 0.5, form="scaled"), -4, -4 - (2 - 8)),
        (fastopt.Momentum(1, 0.5, nesterov=True), -1.5, -1.5 - (-0.75 - 2)),
        (fastopt.RMSProp(1, 0.5, 7), -2 / 3, -2 / 3 + 4 / 4),
        (fastopt.RMSProp(1, 0.75, 1, eps_mode="outside"), -1, -1 + 4 / (4.75**0.5 + 1)),
        (fastopt.RMSProp(1, 0.5, 3, centered=True), -1, -1 + 4 / (9 - 2.25 + 3) ** 0.5),
        (fastopt.RMSProp(1, 0.5, 1, initial=12), -2 / 3, -2 / 3 + 4 / 13**0.5),
        (fastopt.Adam(1, 0.5, 0.5, 12), -0.5, -0.5 + 2 / 24**0.5),
        (fastopt.Adam(1, 0.5, 0.5, 2, eps_mode="outside"), -0.5, -0.5 + 2 / (12**0.5 + 2)),
        (fastopt.Adam(1, 0, 0.75, 1, eps_mode="hat"), -0.5, -0.5 + 7**0.5 / (4.75**0.5 + 1)),
        (fastopt.AdamW(1, 0.5, 0.5, 12), -0.5, -0.5 * 0.99 + 2 / 24**0.5),
        (fastopt.Adagrad(1, 5), -2 / 3, -2 / 3 + 4 / 5),
        (fastopt.Adagrad(1, 1, initial=4), -2 / 3, -2 / 3 + 4 / 5),
    ],
    ids=repr,
)
def test_two_steps_match_hand_computed_values(opt, expected_first, expected_second):
    w = np.array(0.0)
    assert opt.step(w, 2.0) is None
    assert w == pytest.approx(expected_first, rel=1e-14)
    opt.step(w, -4.0)
    assert w == pytest.approx(expected_second, rel=1e-14)


def test_constructors_have_documented_defaults():
    assert repr(fastopt.SGD()) == "SGD(lr=0.01)"
    assert repr(fastopt.Momentum()) == "Momentum(lr=0.01, beta=0.9)"
    assert repr(fastopt.RMSProp()) == "RMSProp(lr=0.001, beta=0.99, eps=1e-16)"
    assert repr(fastopt.Adam()) == "Adam(lr=0.001, beta1=0.9, beta2=0.999, eps=1e-16)"
    assert repr(fastopt.Adagrad()) == "Adagrad(lr=0.01, eps=1e-20)"
    assert fastopt.AdamW().weight_decay == 0.01
    assert repr(fastopt.SGD(clip_norm=np.float32(2))) == "SGD(lr=0.01, clip_norm=2.0)"


@pytest.mark.parametrize("name", [n for n in fastopt.__all__ if n.endswith(("_step", "_norm"))])
def test_function_signature_matches_reference(name):
    def get_signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert get_signature(fastopt) == get_signature(reference)


def test_ewma_step_matches_reference_for_arrays_and_containers(dtype, rng):
    def sample_tree():
        return {"a": [rng.normal(size=n).astype(dtype) for n in (3, 50_000)]}

    average, value = sample_tree(), sample_tree()
    expected = {"a": [array.copy() for array in average["a"]]}
    for module, target in (fastopt, average), (reference, expected):
        module.ewma_step(target, value, beta=0.75)
        module.ewma_step(target["a"][0], value["a"][0])
        module.ewma_step(target, {"a": [None, value["a"][1]]})
    for actual, expected_array in zip(average["a"], expected["a"], strict=True):
        assert_close(actual, expected_array, ulps=4)


def test_ewma_step_with_zero_beta_discards_huge_average():
    average = np.full(3, 1e30, np.float32)
    fastopt.ewma_step(average, [1, 2, 3], beta=0)
    assert average.tolist() == [1, 2, 3]


def compute_quadratic_gradient(w):
    return np.array([1, 100]) * (w - 1)


def compute_rosenbrock_gradient(w):
    x, y = w
    return np.array([2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)])


@pytest.mark.parametrize(
    ("compute_gradient", "cls", "lr", "step_count"),
    [
        (compute_quadratic_gradient, fastopt.SGD, 0.015, 2000),
        (compute_quadratic_gradient, fastopt.Momentum, 0.1, 500),
        (compute_quadratic_gradient, fastopt.RMSProp, 0.02, 1000),
        (compute_quadratic_gradient, fastopt.Adam, 0.05, 1000),
        (compute_quadratic_gradient, fastopt.Adagrad, 1, 500),
        (compute_rosenbrock_gradient, fastopt.SGD, 0.0018, 20_000),
        (compute_rosenbrock_gradient, fastopt.Momentum, 0.01, 5000),
        (compute_rosenbrock_gradient, fastopt.RMSProp, 0.003, 20_000),
        (compute_rosenbrock_gradient, fastopt.Adam, 0.05, 5000),
    ],
)
def test_optimizer_converges_on_quadratic_and_rosenbrock(
    compute_gradient, cls, lr, step_count, dtype
):
    w, opt = np.array([-1.2, 1.5], dtype), cls(lambda n: lr * (1 - n / step_count))
    for _ in range(step_count):
        opt.step(w, compute_gradient(w))
    np.testing.assert_allclose(w, 1, atol=5e-3)
