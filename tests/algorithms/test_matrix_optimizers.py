"""Behavior that Muon and SOAP share: matricization, options, state, memory and error handling."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
from support import assert_raises_atomically, run_steps_from_zero

import fastopt
from fastopt import reference

pytestmark = pytest.mark.parametrize("cls", [fastopt.Muon, fastopt.SOAP])
STACKED = {"": {"stacked": True}}


def make_reference_step(cls, w, **keywords):
    """Return a function that applies one reference step to `w`, given a gradient."""
    state, velocity, steps = {}, np.zeros_like(w), iter(range(1, 10**6))
    if cls is fastopt.Muon:
        return lambda g: reference.muon_step(w, g, velocity, **keywords)
    return lambda g: reference.soap_step(w, g, state, next(steps), **keywords)


def matricize(array, axis):
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def assert_output_axis(axis, opt, shape, rng):
    """The gradients have full rank, so the eigenbases are unique."""
    grads = rng.normal(size=(4, *shape))
    flat = type(opt)(groups={"": {"output_axis": 0}})
    expected = run_steps_from_zero(flat, [matricize(g, axis) for g in grads])
    actual = matricize(run_steps_from_zero(opt, grads), axis)
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((8, 2, 2, 2), 0),
        ((3, 64, 9, 9), 0),
        ((7, 7, 96, 1), 3),
        ((160, 3, 3, 64), 0),
        ((3, 3, 2, 18), 3),
        ((18, 18, 7, 7), 0),
        ((7, 7, 18, 18), 3),
        ((3, 3, 3, 27), 3),
        ((2, 15, 15, 15), 0),
        ((1, 1, 6, 6), 3),
        ((6, 1, 6), 0),
        ((1, 6, 1, 6, 1), 1),
    ],
    ids=str,
)
def test_output_axis_is_inferred_from_shape(cls, shape, axis, rng):
    assert_output_axis(axis, cls(), shape, rng)


@pytest.mark.parametrize(
    "shape", [(100, 1), (1, 100), (1, 1, 7, 1), (8, 32, 15), (2, 3, 4, 5), (2,) * 5], ids=str
)
def test_ambiguous_shape_gets_adam(cls, shape, rng):
    grads, opt = rng.normal(size=(3, *shape)), cls()
    expected = run_steps_from_zero(fastopt.Adam(opt.lr, opt.beta1, opt.beta2), grads)
    np.testing.assert_array_equal(run_steps_from_zero(opt, grads), expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 2, 3), 0), ((2, 6, 3), 1), ((2, 6, 3), -2), ((2, 3, 6), -1)], ids=str
)
def test_group_selects_output_axis(cls, shape, axis, state_dtype, order, rng):
    grads, w = rng.normal(size=(5, *shape)), np.ones(shape, order=order)
    options = {"weight_decay": 0.1, "decay_mode": "l2", "state_dtype": state_dtype}
    opt, flat = cls(groups={"": {"output_axis": axis}}, **options), cls(**options)
    expected = np.ones((6, 6))
    for g in grads:
        opt = pickle.loads(pickle.dumps(opt))
        opt.step(w, g)
        flat.step(expected, matricize(g, axis))
    np.testing.assert_allclose(matricize(w, axis), expected, atol=1e-4 if state_dtype else 1e-8)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_stacked_matrices_match_separate_matrices(cls, state_dtype, dtype, rng):
    sizes = np.array([[1, 0.01], [0, 1e3]])[..., None, None]
    grads = (sizes * rng.normal(size=(9, 2, 2, 5, 4))).astype(dtype)
    opt = cls(groups=STACKED, state_dtype=state_dtype)
    actual = run_steps_from_zero(opt, grads)
    for i, j in np.ndindex(2, 2):
        expected = run_steps_from_zero(cls(state_dtype=state_dtype), grads[:, i, j])
        np.testing.assert_array_equal(actual[i, j], expected)


def test_adapt_preserves_state_of_stacked_matrices(cls, rng):
    grads, opt = rng.normal(size=(12, 3, 4, 4)), cls(groups=STACKED)
    w = run_steps_from_zero(opt, grads[:6])[[2, 0, 0]]
    opt.adapt(w, rows=[2, 0, -1])
    for g in grads[6:]:
        opt.step(w, g[[2, 0, 1]])
    np.testing.assert_array_equal(w[0], run_steps_from_zero(cls(), grads[:, 2]))
    np.testing.assert_array_equal(w[1], run_steps_from_zero(cls(), grads[:, 0]))
    assert 0 < np.abs(w[2] - run_steps_from_zero(cls(), grads[:6, 0])).max() < 10 * 6 * opt.lr


@pytest.mark.parametrize(
    ("group", "pattern"),
    [
        ({"output_axis": 3}, r"params\[0\] the output_axis 3.*\(2, 3, 4\)"),
        ({"output_axis": -4}, "output_axis -4"),
        ({"output_axis": 0.5}, "output_axis must be an axis"),
        ({"output_axis": 0, "stacked": True}, "both"),
    ],
)
def test_invalid_matrix_group_raises(cls, group, pattern):
    w, opt = np.ones((2, 3, 4)), cls()
    with assert_raises_atomically(pattern, w):
        cls(groups={"0": group}).step([w], [w])
    opt.step([w], [w])
    with assert_raises_atomically(pattern, opt):
        opt.groups = {"0": group}


def test_state_resets_only_when_matricization_changes(cls, rng):
    opt = cls()
    run_steps_from_zero(opt, rng.normal(size=(3, 4, 2, 3, 3)))
    opt.groups = {"": {"output_axis": 0}}
    assert opt.state_of()["steps"] == 3
    opt.groups = {"": {"output_axis": 1}}
    assert opt.state_of() == {"steps": 0}


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
@pytest.mark.parametrize("later_scale", [0, 1e-30])
def test_update_decays_to_zero_after_gradient_vanishes(cls, scale, later_scale, dtype, rng):
    g, opt = (scale * rng.normal(size=(12, 9))).astype(dtype), cls(1)
    w = run_steps_from_zero(opt, [g, *[later_scale * g] * 600])
    assert np.sqrt(np.mean(w**2)) < 20
    before = w.copy()
    opt.step(w, later_scale * g)
    np.testing.assert_allclose(w, before, atol=1e-4)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("steps", [0, 3, 5])
@pytest.mark.parametrize("failure", ["nan", "overflow", "shape"])
def test_failed_step_changes_nothing(cls, failure, steps, state_dtype, rng):
    """The second matrix causes the failure, so a non-atomic step would have updated the first."""
    params = [np.ones((4, 5), "f4"), np.ones((5, 3), "f4")]
    opt = cls(on_nonfinite="raise", state_dtype=state_dtype)
    for _ in range(steps):
        opt.step(params, [rng.normal(size=w.shape) for w in params])
    grads = [rng.normal(size=w.shape) for w in params]
    if failure == "overflow":
        opt.groups = {"1": {"lr_scale": 1e44}}
    else:
        grads[1] = grads[1] * np.nan if failure == "nan" else grads[1].T
    with assert_raises_atomically(r"\[1\]", opt, *params, error=(FloatingPointError, ValueError)):
        opt.step(params, grads)


def test_dry_run_does_not_advance_state(cls, rng):
    grads = 1e20 * rng.normal(size=(6, 4, 5))
    np.testing.assert_array_equal(
        run_steps_from_zero(cls(on_nonfinite="skip"), grads), run_steps_from_zero(cls(), grads)
    )


@pytest.mark.limits_memory
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_peak_memory_is_state_plus_one_workspace_per_thread(cls, thread_count, state_dtype, rng):
    fastopt.set_num_threads(thread_count)
    params, opt = list(np.zeros((60, 96, 96), "f4")), cls(state_dtype=state_dtype, clip_norm=1)
    grads = list(rng.random((60, 96, 96), "f4"))
    tracemalloc.start()
    for _ in range(4):
        opt.step(params, grads)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    state = sum(array.nbytes for array in opt.state_dict().values() if array.ndim == 2)
    assert peak < state + (30 + 12 * (thread_count - 1)) * params[0].nbytes


def test_transposed_gradients_give_transposed_updates(cls, rng):
    grads = rng.normal(size=(10, 6, 7))
    expected = run_steps_from_zero(cls(), grads).T
    np.testing.assert_allclose(
        run_steps_from_zero(cls(), grads.transpose(0, 2, 1)), expected, atol=1e-8
    )


def test_non_matrix_parameters_get_adam(cls, rng):
    shapes = {"W": (4, 4), "embedding": (9, 4), "b": (4,), "gain": (), "empty": (0, 3)}
    params, expected = ({key: np.ones(shape) for key, shape in shapes.items()} for _ in range(2))
    opt = cls(0.01, groups={"embedding": {"as_adam": True}})
    adam = fastopt.Adam(0.01, opt.beta1, opt.beta2)
    for _ in range(3):
        grads = {key: rng.normal(size=shape) for key, shape in shapes.items()}
        opt.step(params, grads)
        adam.step(expected, grads)
    assert [key for key in shapes if not np.array_equal(params[key], expected[key])] == ["W"]


def test_clipping_decay_and_groups_match_reference(cls, rng):
    beta = "beta" if cls is fastopt.Muon else "beta1"
    params = {"a": rng.normal(size=(5, 5)), "b": rng.normal(size=(6, 6))}
    expected = {key: w.copy() for key, w in params.items()}
    groups = {"b": {"lr_scale": 0.5, beta: 0.5}}
    opt = cls(0.02, clip_value=2, clip_norm=5, weight_decay=0.1, groups=groups)
    learning_rates = {"a": 0.02, "b": 0.01}
    reference_steps = {
        "a": make_reference_step(cls, expected["a"], lr=0.02),
        "b": make_reference_step(cls, expected["b"], lr=0.01, **{beta: 0.5}),
    }
    for scale in 0.1, 3, 1, 0.5:
        grads = {key: rng.normal(size=w.shape) for key, w in params.items()}
        opt.step(params, grads, grad_scale=scale)
        clipped = reference.scale_and_clip(
            grads.values(), grad_scale=scale, clip_value=2, clip_norm=5
        )
        for key, g in zip(params, clipped, strict=True):
            reference_steps[key](
                reference.decay(expected[key], g, lr=learning_rates[key], weight_decay=0.1)
            )
    for key, w in params.items():
        np.testing.assert_allclose(w, expected[key], atol=1e-8)


@pytest.mark.parametrize("view", [np.s_[::2, :5], np.s_[5::-1, ::-2]], ids=["strided", "reversed"])
def test_noncontiguous_parameter_matches_contiguous(cls, view, dtype, rng):
    grads, opt = rng.normal(size=(3, 6, 5)).astype(dtype), cls()
    base, expected = np.zeros((12, 10), dtype, order="F"), np.zeros((12, 10), dtype)
    for g in grads:
        opt.step(base[view], np.asfortranarray(g))
    expected[view] = run_steps_from_zero(cls(), grads)
    np.testing.assert_array_equal(base, expected)


def test_outer_and_rows_match_dense_gradients(cls, rng):
    x, delta, rows = rng.normal(size=(9, 5)), rng.normal(size=(9, 6)), rng.normal(size=(3, 6))
    table = np.zeros((5, 6))
    np.add.at(table, [4, 0, 4], rows)
    w, opt = np.zeros((5, 6)), cls()
    opt.step(w, fastopt.Outer(x, delta))
    opt.step(w, fastopt.Rows([4, 0, 4], rows))
    np.testing.assert_allclose(w, run_steps_from_zero(cls(), [x.T @ delta, table]), atol=1e-8)


def test_lazy_rows_update_only_listed_rows(cls, rng):
    w, opt = np.zeros((6, 5)), cls()
    opt.step(w, rng.normal(size=w.shape))
    before = w.copy()
    opt.step(w, fastopt.Rows([1, 4], rng.normal(size=(2, 5)), lazy=True))
    assert np.flatnonzero((w != before).any(axis=1)).tolist() == [1, 4]


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("serialization", ["npz", "pickle"])
def test_resume_is_exact(cls, serialization, state_dtype, dtype, rng):
    params = [rng.normal(size=shape).astype(dtype) for shape in [(7, 3), (3,), (2, 2, 2, 5)]]
    grads = [[rng.normal(size=w.shape).astype(dtype) for w in params] for _ in range(40)]
    opt = cls(state_dtype=state_dtype)
    for g in grads[:19]:
        opt.step(params, g)
    if serialization == "pickle":
        resumed = pickle.loads(pickle.dumps(opt))
    else:
        np.savez(file := io.BytesIO(), **opt.state_dict())
        resumed = cls()
        resumed.load_state_dict(np.load(io.BytesIO(file.getvalue())))
    copies = [w.copy() for w in params]
    for g in grads[19:]:
        opt.step(params, g)
        resumed.step(copies, g)
    for w, copy in zip(params, copies, strict=True):
        np.testing.assert_array_equal(w, copy)


def test_bfloat16_state_approximates_float32_state(cls, rng):
    grads = rng.normal(size=(30, 12, 12)).astype(np.float32)
    float32_result, bfloat16_result = (
        run_steps_from_zero(cls(), grads),
        run_steps_from_zero(cls(state_dtype="bfloat16"), grads),
    )
    assert (
        0 < np.linalg.norm(bfloat16_result - float32_result) < 0.03 * np.linalg.norm(float32_result)
    )


def test_adapt_preserves_state_of_permuted_rows(cls, rng):
    grads, order = rng.normal(size=(14, 6, 6)), rng.permutation(6)
    params, opt = {"w": np.zeros((6, 6))}, cls()
    for g in grads[:9]:
        opt.step(params, {"w": g})
    params = {"w": params["w"][order]}
    opt.adapt(params, rows={"w": order})
    for g in grads[9:]:
        opt.step(params, {"w": g[order]})
    np.testing.assert_allclose(params["w"], run_steps_from_zero(cls(), grads)[order], atol=1e-9)


@pytest.mark.parametrize("shape", [(9, 9), (40, 3), (1, 6), (500, 2)])
@pytest.mark.parametrize("kind", ["zero", "rank one", "one element", "full"])
def test_update_is_finite_and_bounded_for_finite_gradient(cls, kind, shape, dtype, rng):
    g = {
        "zero": np.zeros(shape),
        "rank one": np.outer(rng.uniform(-1, 1, shape[0]), rng.uniform(-1, 1, shape[1])),
        "one element": np.eye(1, np.prod(shape)).reshape(shape),
        "full": rng.uniform(-1, 1, shape),
    }[kind].astype(dtype)
    info = np.finfo(dtype)
    scales = [info.smallest_subnormal, info.tiny, np.sqrt(info.tiny), 1, info.max / 100]
    for order in scales, scales[::-1]:
        w, opt = np.zeros(shape, dtype), cls(1, on_nonfinite="raise", groups=STACKED)
        for scale in np.repeat(np.array(order, dtype), 4):
            w[...] = 0
            with np.errstate(under="ignore"):
                scaled = scale * g
            with np.errstate(all="raise"):
                opt.step(w, scaled)
            assert np.sqrt(np.mean(w**2)) < 2
            assert g.any() or not w.any()


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
@pytest.mark.parametrize("finite_step_count", [0, 3])
def test_nonfinite_gradient_element_counts_as_zero(cls, finite_step_count, nonfinite_value, rng):
    actual, expected = np.zeros((2, 5, 4))
    opt, clean_opt = cls(), cls()
    for step, g in enumerate(rng.normal(size=(finite_step_count + 2, 5, 4))):
        g[2, 1] = 0
        clean_opt.step(expected, g)
        if step == finite_step_count:
            g[2, 1] = nonfinite_value
            with pytest.warns(RuntimeWarning, match="params"):
                opt.step(actual, g)
        else:
            opt.step(actual, g)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.limits_memory
@pytest.mark.parametrize("shape", [(100_000, 16), (16, 100_000)])
def test_embedding_memory_is_proportional_to_size(cls, shape, rng):
    grads = rng.random((3, *shape), np.float32)
    tracemalloc.start()
    w = run_steps_from_zero(cls(), grads)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert w.any()
    assert peak < 12 * w.nbytes


@pytest.mark.parametrize("library", ["torch", "optax", "keras", "sklearn"])
def test_like_raises_for_every_library(cls, library):
    with pytest.raises(ValueError, match=cls.__name__):
        cls.like(library)


@pytest.mark.parametrize("beta2", [0.95, 0.9995])
def test_grad_scale_is_applied_once_in_each_kernel_loop(cls, beta2, rng):
    scaled, prescaled = cls(beta2=beta2), cls(beta2=beta2)
    actual, expected = np.zeros((2, 6, 9))
    for grad_scale in 1, 4, 0.5:
        gradient = rng.normal(size=(6, 9))
        scaled.step(actual, gradient, grad_scale=grad_scale)
        prescaled.step(expected, grad_scale * gradient)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
