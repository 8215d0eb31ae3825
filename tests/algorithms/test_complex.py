"""A complex parameter is updated as a pair of real parameters."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    VARIANTS,
    GuardedView,
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    call_step_function,
    create_optimizer,
    create_state,
    layouts,
    shapes,
)

import fastopt


def to_real_pairs(array):
    return np.stack([array.real, array.imag], axis=-1)


def sample_array(rng, shape, dtype):
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return np.array(values if np.dtype(dtype).kind == "c" else 9 * values.real, dtype)


@given(
    st.data(),
    st.sampled_from(VARIANTS),
    shapes(),
    st.sampled_from(["c8", "c16"]),
    st.sampled_from(
        [None, {}, {"state_dtype": "bfloat16"}, {"clip_value": 1, "weight_decay": 0.1}]
    ),
)
def test_complex_step_is_bitwise_equal_to_real_pairs_in_any_layout(
    data, variant, shape, dtype, options
):
    rng = np.random.default_rng(0)
    values = sample_array(rng, shape, dtype)
    expected, state = to_real_pairs(values), create_state(variant, values)
    opt, real_opt = (create_optimizer(variant, **options or {}) for _ in range(2))
    for t in (1, 2):
        g = sample_array(
            rng, shape, data.draw(st.sampled_from(["c8", "c16", "f2", "f4", "f8", "i2", ">c8"]))
        )
        w, grad_view = (GuardedView(x, data.draw(layouts(len(shape)))) for x in (values, g))
        if options is None:
            call_step_function(fastopt, variant, w.array, grad_view.array, state, t)
        else:
            opt.step(w.array, grad_view.array)
            opt = pickle.loads(pickle.dumps(opt))
        real_opt.step(expected, to_real_pairs(g.astype(dtype)))
        values = w.extract_values()
        assert_same_bits(to_real_pairs(values), expected)
    for name, array in (state if options is None else opt.state_of()).items():
        assert (
            name == "steps" or to_real_pairs(array).tobytes() == real_opt.state_of()[name].tobytes()
        )


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_rows_global_norm_ewma_and_initial_support_complex_values(dtype, rng):
    table, values = sample_array(rng, (9, 5), dtype), sample_array(rng, (4, 5), dtype)
    expected, indices = to_real_pairs(table), [1, 7, 1, 0]
    opt, real_opt = (fastopt.Adagrad(initial=2, clip_norm=1) for _ in range(2))
    for g in values, values.real:
        opt.step(table, fastopt.Rows(indices, g))
        real_opt.step(expected, fastopt.Rows(indices, to_real_pairs(g)))
    assert_close(to_real_pairs(table), expected, ulps=2)
    assert fastopt.global_norm([values.T, 0j]) == pytest.approx(np.linalg.norm(values), rel=1e-6)
    assert fastopt.global_norm(fastopt.Rows([0, 0], [3j, 4])) == 5
    fastopt.ewma_step(table[:4], values, beta=0)
    assert_same_bits(table[:4], values)


def test_outer_does_not_conjugate_factors():
    w = np.zeros((1, 1), "c8")
    fastopt.sgd_step(w, fastopt.Outer([1j], [2j]), lr=1)
    assert w == 2


def test_load_state_dict_raises_on_negative_imaginary_square_avg():
    w, opt = np.ones(1, complex), fastopt.Adam()
    opt.step(w, w)
    with assert_raises_atomically("negative", opt):
        opt.load_state_dict({**opt.state_dict(), "square_avg.0": np.array([1 - 1j])})


@pytest.mark.parametrize(
    "name", ["Adam", "AdamW", "RMSProp", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"]
)
def test_complex_step_matches_torch(torch, name, rng):
    w, target = sample_array(rng, 20, "c16"), torch.tensor(sample_array(rng, 20, "c16"))
    tensor = torch.tensor(w, requires_grad=True)
    opt = getattr(fastopt, name).like("torch", lr=0.05)
    torch_opt = getattr(torch.optim, name.replace("Prop", "prop"))([tensor], lr=0.05)
    for _ in range(30):
        torch_opt.zero_grad()
        ((tensor**2 - target).abs() ** 2).sum().backward()
        opt.step(w, tensor.grad.numpy())
        torch_opt.step()
    np.testing.assert_allclose(w, tensor.detach().numpy(), atol=1e-12)
