"""By default, a non-finite or overflowing gradient element leaves weights and state finite."""

import dataclasses
import warnings

import numpy as np
import pytest
import scipy.sparse
from support import CLASSES, assert_same_bits, create_optimizer, every_variant

import fastopt


@dataclasses.dataclass
class CustomRMSProp(fastopt.Optimizer):
    lr: float = 0.01

    def initial_state(self, w):
        return {"square_avg": np.zeros_like(w), "unused_minimum": np.inf}

    def direction(self, w, g, state, t):
        with np.errstate(over="ignore"):
            square_avg = 0.99 * state["square_avg"] + 0.01 * g * g
        return g / (np.sqrt(square_avg) + 1e-8), state | {"square_avg": square_avg}


ALL_CLASSES = [*CLASSES, fastopt.ScheduleFreeAdamW, fastopt.Muon, fastopt.SOAP, CustomRMSProp]
every_bad_value = pytest.mark.parametrize("bad_value", [np.nan, np.inf, -np.inf, 1e23])


@every_bad_value
@pytest.mark.parametrize("cls", [fastopt.RMSProp, fastopt.Adam, CustomRMSProp])
def test_training_recovers_from_one_nonfinite_or_overflowing_gradient(cls, bad_value):
    w, opt = np.zeros(4, "f4"), cls(0.01)
    with pytest.warns(RuntimeWarning, match="update of params;"):
        opt.step(w, np.full(4, bad_value, "f4"))
    assert not w.any()
    for _ in range(1000):
        opt.step(w, w - 2)
    np.testing.assert_allclose(w, 2, atol=0.02)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, 1e21, 3.4e38, 1e200])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("cls", ALL_CLASSES)
def test_weights_and_state_stay_finite_with_bad_gradient_elements(
    cls, state_dtype, bad_value, dtype, rng
):
    w, opt = np.zeros((5, 7), dtype), cls(state_dtype=state_dtype)
    for step, g in enumerate(rng.normal(size=(6, 5, 7)).astype(dtype)):
        if step in (0, 3, 4):
            g[1, 2] = g[4, 6] = (
                min(bad_value, np.finfo(dtype).max.item()) if np.isfinite(bad_value) else bad_value
            )
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            opt.step(w, g)
        state = opt.state_of()
        state.pop("unused_minimum", None)
        assert all(np.isfinite(array).all() for array in (w, *state.values()))


@every_variant
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"state_dtype": "bfloat16"}])
def test_nan_gradient_element_is_skipped_without_affecting_other_elements(
    variant, options, dtype, rng
):
    size, bad_indices = 3001, [0, 9, 10, 1500, 3000]
    actual, expected = np.ones(size + 1, dtype)[1:], np.ones(size, dtype)
    opt, clean_opt = create_optimizer(variant, **options), create_optimizer(variant, **options)
    first_grad, second_grad = rng.normal(size=(2, size)).astype(dtype)
    opt.step(actual, first_grad)
    clean_opt.step(expected, first_grad)
    before = opt.state_of() | {"w": actual.copy()}
    clean_opt.step(expected, second_grad)
    second_grad[bad_indices] = np.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step(actual, second_grad)

    after, expected_after = opt.state_of() | {"w": actual}, clean_opt.state_of() | {"w": expected}
    for name in after.keys() - {"steps"}:
        expected_after[name][bad_indices] = before[name][bad_indices]
        assert_same_bits(after[name], expected_after[name])


def test_weight_that_would_overflow_is_skipped():
    w = np.array([3e38, 1], "f4")
    with pytest.warns(RuntimeWarning):
        fastopt.SGD(1).step(w, np.array([-3e38, 1], "f4"))
    assert_same_bits(w, np.array([3e38, 0], "f4"))


def test_sparse_outer_with_nan_skips_element_with_warning():
    w, right = np.zeros((300, 40)), np.ones((2, 40))
    right[0, 5] = np.nan
    with pytest.warns(RuntimeWarning, match="params"):
        fastopt.SGD(1).step(w, fastopt.Outer(scipy.sparse.eye_array(2, 300, format="csr"), right))
    assert (w[0, 4], w[0, 5]) == (-1, 0)


def test_adding_outer_to_array_propagates_nan():
    total = np.zeros((2, 2))
    total += fastopt.Outer([np.nan, 1], [1, np.inf])
    np.testing.assert_array_equal(total, [[np.nan, np.nan], [1, np.inf]])
