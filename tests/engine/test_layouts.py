"""Every layout gives the same bits as a contiguous copy, and no other memory is written."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support import (
    VARIANTS,
    GuardedView,
    ReferenceOptimizer,
    assert_raises_atomically,
    assert_same_bits,
    call_step_function,
    create_optimizer,
    create_state,
    layouts,
    shapes,
)

import fastopt

ADAM = ("Adam", {})


FLOATS = st.sampled_from(["f4", "f8"])
GRADIENT_DTYPES = FLOATS | st.sampled_from(["f2", "i8", "u1", ">f4", ">f8"])


@given(st.data(), st.sampled_from(VARIANTS), shapes(), FLOATS, st.booleans())
def test_layout_may_change_between_steps(data, variant, shape, dtype, functional):
    rng = np.random.default_rng(0)
    expected = np.array(rng.normal(size=shape), dtype)
    actual, contiguous_opt, opt = (
        expected.copy(),
        create_optimizer(variant),
        create_optimizer(variant),
    )
    state = create_state(variant, expected)
    for t in (1, 2):
        values = np.array(rng.uniform(0, 9, shape), data.draw(GRADIENT_DTYPES))
        w, g = (GuardedView(x, data.draw(layouts(len(shape)))) for x in (actual, values))
        g.buffer.flags.writeable = g.array.flags.writeable = False
        if functional:
            views = {k: GuardedView(x, data.draw(layouts(len(shape)))) for k, x in state.items()}
            call_step_function(
                fastopt, variant, w.array, g.array, {k: v.array for k, v in views.items()}, t
            )
            state = {k: view.extract_values() for k, view in views.items()}
        else:
            opt.step(w.array, g.array)
        contiguous_opt.step(expected, np.array(values, dtype))
        actual = w.extract_values()
        assert_same_bits(actual, expected)
        assert_same_bits(g.array, values)


@given(
    st.data(),
    st.sampled_from(VARIANTS),
    st.lists(st.tuples(shapes(), FLOATS), min_size=1, max_size=4),
    st.fixed_dictionaries(
        {"lr": st.sampled_from([0.0, 0.001, 0.1])},
        optional={
            "clip_value": st.floats(0.1, 2),
            "clip_norm": st.floats(0.5, 100),
            "weight_decay": st.floats(0, 0.125, width=16),
            "decay_mode": st.sampled_from(["l2", "decoupled"]),
        },
    ),
    st.sampled_from(["warn", "raise"]),
)
def test_models_and_options_match_reference(data, variant, specs, options, on_nonfinite):
    rng = np.random.default_rng(0)

    def draw_view(shape, dtype):  # positive, so that L2 cancels nothing
        return GuardedView(
            np.array(rng.uniform(0.5, 2, shape), dtype), data.draw(layouts(len(shape)))
        )

    views = [draw_view(*spec) for spec in specs]
    params = [view.array for view in views]
    nest = data.draw(
        st.sampled_from([list, lambda x: dict(enumerate(x)), lambda x: {"a": (x, [])}])
    )
    opt, reference = (
        create_optimizer(variant, on_nonfinite=on_nonfinite, **options),
        ReferenceOptimizer(variant, params, **options),
    )
    for _ in range(2):
        grads = [draw_view(*spec).array if data.draw(st.integers(0, 4)) else None for spec in specs]
        with assert_raises_atomically("shape", opt, *(view.buffer for view in views)):
            opt.step(nest(params), nest([*grads[:-1], np.ones((1, *params[-1].shape))]))
        for grad_scale in (1, 1, 0.5):
            opt.step(nest(params), nest(grads), grad_scale=grad_scale)
            reference.step(grads, grad_scale)
    mixed = len({dtype for _, dtype in specs}) > 1 and "clip_norm" in options
    for view, expected in zip(views, reference.params, strict=True):
        # A parameter may end near 0, but its rounding error is relative to its initial value.
        size = np.abs(expected).max(initial=2)
        tolerance = 200 * np.finfo("f4" if mixed else expected.dtype).eps * size
        np.testing.assert_allclose(view.extract_values(), expected, rtol=0, atol=tolerance)


def assert_matches_contiguous_copy(w, g):
    """Assert that the class and the function both update `w` as they update a contiguous copy."""
    start = np.array(w)
    for step in (
        fastopt.Adam().step,
        lambda w, g: call_step_function(fastopt, ADAM, w, g, create_state(ADAM, start)),
    ):
        w[...] = start
        expected = start.copy()
        fastopt.Adam().step(expected, np.array(g, start.dtype, order="C"))
        step(w, g)
        assert_same_bits(np.array(w), expected)
        assert not expected.size or (expected != start).any()


def make_ramp(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape) * 1e-5


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "make_arrays",
    [
        lambda: (np.zeros((2, 3)), make_ramp(3, 2).T),
        lambda: (np.zeros((700, 2100), "f4"), make_ramp(2100, 700).T),
        lambda: (np.zeros((64, 32, 3, 3), "f4"), make_ramp(3, 3, 32, 64).transpose(3, 2, 0, 1)),
        lambda: (np.linalg.qr(make_ramp(5, 5) + np.eye(5))[0].T, make_ramp(5, 5)),
        lambda: (np.zeros((2, 1)), make_ramp(2)[:, None]),
        lambda: (np.zeros((3, 400)), np.broadcast_to(1.0, (3, 400))),
        lambda: (np.zeros((300, 4), "f4"), np.broadcast_to(make_ramp(300, 1), (300, 4))),
        lambda: (np.zeros((2, 2), "f4"), [[1, 2e-5], [3, 4]]),
        lambda: (np.zeros(2), (np.float32(1), True)),
        lambda: (np.zeros(3), np.array([True, False, True])),
        lambda: (np.zeros(3), make_ramp(3).astype(np.longdouble)),
        lambda: (np.array(1.0, "f4"), 0.5),
        lambda: (np.zeros((0, 3)), np.zeros((0, 3), int)),
        lambda: (np.matrix(make_ramp(2, 3)), np.matrix(make_ramp(3, 2)).T),
        lambda: (np.zeros(9, "i1,f8")["f1"], make_ramp(9)),
        lambda: (np.zeros((2,) * 16), make_ramp(*(2,) * 16).T),
        lambda: (as_strided(np.zeros(9), (3, 2), (16, 24)), make_ramp(3, 2)),
    ],
)
def test_common_layouts_match_contiguous_copy(make_arrays):
    assert_matches_contiguous_copy(*make_arrays())


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("step", [2, 3, 4, 7, 8])
def test_strided_update_leaves_other_elements_unchanged(dtype, step):
    for n in [*range(1, 36), 5000]:
        # Minimal buffers, so that AddressSanitizer detects a read past the end.
        w, g = (np.ones((n - 1) * step + 1, dtype) for _ in range(2))
        g[::step], expected = make_ramp(n), w.copy()
        expected[::step] -= g[::step]
        fastopt.sgd_step(w[::step], g[::step], lr=1)
        assert_same_bits(w, expected)


@pytest.mark.parametrize("n", [4, 400])
@pytest.mark.parametrize(
    "split",
    [
        lambda a: (a, a),
        lambda a: (a, a.T),
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a, a[::-1]),
        lambda a: (a[:, ::2], a[:, 1::2]),
    ],
)
def test_gradient_may_overlap_its_parameter(split, n):
    assert_matches_contiguous_copy(*split(make_ramp(n, n)))


def test_gradient_may_overlap_other_parameters_and_state():
    a, b, opt = np.full(3, 1.0), np.full(3, 2.0), fastopt.SGD(1)
    for _ in range(4):  # so that the plan is being reused when the gradients move
        opt.step([a, b], [np.zeros(3), np.zeros(3)])
    opt.step([a, b], [b, a])
    opt.step([a, b], [b, a])
    assert [*a, *b] == [-2] * 3 + [2] * 3

    w, v = np.zeros(50), np.arange(50.0)
    fastopt.momentum_step(w, v[::-1], v, lr=1, beta=0.5)
    assert (w == -24.5).all()


def test_memory_maps_are_updated_in_place(tmp_path):
    w, g = (np.memmap(tmp_path / name, "f4", "w+", shape=(40, 30)) for name in "wg")
    g[...] = make_ramp(40, 30)
    assert_matches_contiguous_copy(w, g)
    w.flush()
    assert_same_bits(np.fromfile(tmp_path / "w", "f4"), np.array(w).ravel())


@pytest.mark.parametrize("count", [2, 13, 1000, pytest.param(100_000, marks=pytest.mark.long)])
def test_interleaved_views_are_accepted_unless_they_overlap(count):
    matrix, opt = np.zeros((3, count)), fastopt.SGD(1)
    params, grads = list(matrix.T), list(make_ramp(count, 3))
    for _ in range(2):
        opt.step(params, grads)
    assert_same_bits(matrix, -2 * make_ramp(count, 3).T)
    with assert_raises_atomically(rf"params\[0\] and params\[{count - 1}\].*overlap", matrix):
        opt.step([*params[:-1], matrix[::-1, 0]], grads)


@given(st.data(), st.integers(2, 20))
def test_overlap_check_matches_shares_memory(data, count):
    buffer = np.zeros(4000, np.uint8)

    def draw_view():
        dtype, stride = data.draw(st.sampled_from([("f4", 400), ("f8", 400), ("f4", 402)]))
        return np.ndarray(3, dtype, buffer, data.draw(st.integers(0, 600)) * 2, (stride,))

    params = [draw_view() for _ in range(count)]
    if any(np.shares_memory(a, b) for i, a in enumerate(params) for b in params[:i]):
        with assert_raises_atomically("overlap", buffer):
            fastopt.SGD(1).step(params, [np.ones(3)] * count)
    else:
        fastopt.SGD(1).step(params, [np.ones(3)] * count)
        assert all((w == -1).all() for w in params)


def test_step_supports_more_than_2_to_the_31_elements(request):
    if not request.config.getoption("--huge"):
        pytest.skip("needs --huge")
    w = np.zeros(2**31 + 1001, np.float32)
    g = np.zeros_like(w)  # its pages are never written, so they take no memory
    indices = [0, 2**31 - 1, 2**31, w.size - 1]
    g[indices] = 3
    fastopt.SGD(1, clip_norm=2).step(w, g)
    fastopt.sgd_step(w[::-1], g[::-1], lr=1)
    fastopt.sgd_step(w, fastopt.Rows(indices, np.ones(4)), lr=1)
    assert w[indices].tolist() == [-5] * 4
    assert np.count_nonzero(w) == 4
