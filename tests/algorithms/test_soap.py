"""SOAP against its reference implementation, and the properties of Adam in an eigenbasis."""

import statistics

import numpy as np
import pytest
from support import run_steps_from_zero

import fastopt
from fastopt import reference

AS_MATRIX = {"": {"output_axis": 0}}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def make_orthonormal(rng, n):
    return np.linalg.qr(rng.normal(size=(n, n)))[0]


def compute_unrotated_velocity(state):
    rows, columns = state["velocity"].shape
    left, right = state.get("left_basis", np.eye(rows)), state.get("right_basis", np.eye(columns))
    return left @ state["velocity"] @ right.conj().T


# With more than one zero eigenvalue, the eigenbasis is not unique, so the reference could differ.
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((6, 6), {}),
        ((7, 6), {"nesterov": False, "beta1": 0.8, "beta2": 0.99}),
        ((5, 6), {"renew_every": 1, "eps": 0.1, "eps_mode": "outside"}),
        ((6, 6), {"renew_every": 18, "eps": 0.1, "eps_mode": "hat"}),
        ((30, 5), {"longest_axis": 5}),
        ((5, 30), {"longest_axis": 29}),
        ((2, 1), {}),
        ((6, 3, 2), {}),
    ],
)
def test_soap_matches_reference(shape, keywords, dtype, rng):
    grads = rng.normal(size=(150, *shape, 2)) @ ([1, 1j] if dtype is np.complex128 else [1, 0])
    expected, state = np.zeros_like(grads[0]), {}
    for t, g in enumerate(grads, 1):
        reference.soap_step(expected, g, state, t, **keywords)
    actual = run_steps_from_zero(fastopt.SOAP(**keywords, groups=AS_MATRIX), grads.astype(dtype))
    assert compute_relative_error(actual, expected) < (3e-3 if dtype is np.float32 else 1e-6)


@pytest.mark.parametrize("nesterov", [False, True])
def test_soap_matches_adam_without_eigenbases(nesterov, dtype, rng):
    grads = rng.normal(size=(20, 4, 5)).astype(dtype)
    keywords = {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "eps_mode": "outside"}
    adam = fastopt.NAdam.like("optax", **keywords) if nesterov else fastopt.Adam(**keywords)
    actual = run_steps_from_zero(fastopt.SOAP(**keywords, nesterov=nesterov, longest_axis=0), grads)
    assert (
        compute_relative_error(actual, run_steps_from_zero(adam, grads)) < 10 * np.finfo(dtype).eps
    )


def test_soap_first_update_is_nearest_orthogonal_matrix(dtype, rng):
    """In its eigenbases a gradient is diagonal, and Adam's first step is its sign."""
    g = rng.normal(size=(9, 5))
    u, _, vt = np.linalg.svd(g, full_matrices=False)
    actual = run_steps_from_zero(fastopt.SOAP(lr=1, nesterov=False), [g.astype(dtype)])
    assert compute_relative_error(actual, -u @ vt) < (0.05 if dtype is np.float32 else 1e-5)


def test_soap_is_equivariant_under_rotation(rng):
    grads, left, right = (
        rng.normal(size=(60, 6, 6)),
        make_orthonormal(rng, 6),
        make_orthonormal(rng, 6),
    )
    expected = left @ run_steps_from_zero(fastopt.SOAP(), grads) @ right
    assert (
        compute_relative_error(run_steps_from_zero(fastopt.SOAP(), left @ grads @ right), expected)
        < 1e-6
    )


def test_eigenbases_track_changing_gradient_covariance(rng):
    opt, w, sizes = fastopt.SOAP(beta2=0.995), np.zeros((4, 50)), np.diag([64, 16, 4, 1])
    for _ in range(2):
        axes = make_orthonormal(rng, 4)
        for _ in range(3000):
            opt.step(w, axes @ sizes @ rng.normal(size=w.shape))
        overlaps = np.abs(opt.state_of()["left_basis"].T @ axes)
        np.testing.assert_allclose(overlaps, np.eye(4), atol=0.05)


@pytest.mark.parametrize("order", [8, 200])
def test_soap_does_not_amplify_rounding_error_for_rank_one_gradient(order, rng):
    g = np.outer(*rng.normal(size=(2, order))).astype(np.float32)
    largest, second, *_ = np.linalg.svd(
        run_steps_from_zero(fastopt.SOAP(), [g] * 20), compute_uv=False
    )
    assert second < 0.1 * largest


def test_soap_outperforms_adam_on_ill_conditioned_quadratic(rng):
    def compute_error(cls, left, right):
        w, opt = np.ones((8, 8)), cls(lambda steps: 0.1 * (1 - steps / 300))
        for _ in range(300):
            opt.step(w, left @ left.T @ w @ right @ right.T)
        return np.linalg.norm(left.T @ w @ right)

    sides = [make_orthonormal(rng, 8) * np.geomspace(1, 0.03, 8) for _ in range(24)]
    problems = zip(sides[::2], sides[1::2], strict=True)
    error_ratios = [
        compute_error(fastopt.Adam, *problem) / compute_error(fastopt.SOAP, *problem)
        for problem in problems
    ]
    assert statistics.geometric_mean(error_ratios) > 10


@pytest.mark.parametrize(
    "index",
    [
        [4, 0, 2, 1, 3],
        [4, 0, 2],
        [0, 0, 1, 2, 3, 4],
        [3, -1, 1, 0, 2],
        [0, 1, 2, 3, 4, -1, -1, -1],
        [2],
    ],
)
@pytest.mark.parametrize("longest_axis", [3, 4, 5, 6])
def test_adapt_preserves_velocity_of_selected_rows(index, longest_axis, rng):
    """The rows' axis has a basis before, after, both or neither."""
    opt = fastopt.SOAP(longest_axis=longest_axis, groups=AS_MATRIX)
    run_steps_from_zero(opt, rng.normal(size=(9, 5, 3)))
    before, w = opt.state_of(), np.zeros((len(index), 3))
    opt.adapt(w, rows={"": index})
    after = opt.state_of()

    expected = np.vstack([compute_unrotated_velocity(before), np.zeros(3)])[index]
    np.testing.assert_allclose(compute_unrotated_velocity(after), expected, atol=1e-12)
    assert ("left_basis" in after) == (1 < len(index) <= longest_axis)
    assert after["steps"] == 9
    opt.step(w, rng.normal(size=w.shape))
    assert 0 < np.abs(w).max() < 3 * opt.lr


def test_adapt_keeps_convolution_state_for_channels_and_resets_it_for_kernel(rng):
    params, opt = {"first": np.zeros((6, 2, 3, 3)), "last": np.zeros((3, 3, 2, 6))}, fastopt.SOAP()
    opt.step(params, {key: rng.normal(size=w.shape) for key, w in params.items()})
    pruned = {"first": params["first"][:4], "last": params["last"][:2]}
    opt.adapt(pruned, rows={"first": range(4), "last": range(2)})
    assert opt.state_of("first")["velocity"].shape == (4, 2, 3, 3)
    assert opt.state_of("last") == {"steps": 0}


def test_lazy_rows_update_velocity_like_dense_rows(rng):
    lazy, dense, w = fastopt.SOAP(longest_axis=4), fastopt.SOAP(longest_axis=4), np.zeros((9, 4))
    for _ in range(12):
        rows, values = rng.permutation(9)[:4], rng.normal(size=(4, 4))
        lazy.step(w, fastopt.Rows(rows, values, lazy=True))
        dense.step(w, fastopt.Rows(rows, values))
    np.testing.assert_array_equal(lazy.state_of()["velocity"], dense.state_of()["velocity"])


def test_group_eps_none_selects_default(rng):
    grads = 1e-8 * rng.normal(size=(3, 4, 4))
    actual = run_steps_from_zero(fastopt.SOAP(eps=1, groups={"*": {"eps": None}}), grads)
    np.testing.assert_array_equal(actual, run_steps_from_zero(fastopt.SOAP(), grads))


def test_longest_axis_assignment_raises_after_first_step():
    opt = fastopt.SOAP()
    opt.step(w := np.zeros((3, 3)), w + 1)
    opt.renew_every = 5
    with pytest.raises(ValueError, match="longest_axis cannot become 2"):
        opt.longest_axis = 2


@pytest.mark.parametrize(
    "keywords", [{"renew_every": 0}, {"renew_every": 2.5}, {"longest_axis": -1}, {"beta2": 1}]
)
def test_soap_raises_for_invalid_hyperparameter(keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        fastopt.SOAP(**keywords)


def test_soap_update_is_bounded_for_real_then_complex_gradient():
    """A complex change of basis must move both moments into the imaginary components."""
    grads = np.array([[[2], [0]], [[1j], [2]]])
    assert np.abs(run_steps_from_zero(fastopt.SOAP(groups=AS_MATRIX), grads)).max() < 0.01


@pytest.mark.parametrize("shape", [(2, 2), (5, 3), (3, 40)])
def test_soap_update_is_bounded_for_mixed_real_and_complex_gradients(shape, rng):
    w, opt = np.zeros(shape, complex), fastopt.SOAP(1, renew_every=1)
    for phase in [1] * 3 + [1j, 1, 1 + 1j, 0, 1j]:
        w[...] = 0
        opt.step(w, phase * rng.normal(size=shape) + rng.normal(size=shape) * (phase != 1))
        assert np.sqrt(np.mean(np.abs(w) ** 2)) < 3


def test_soap_does_not_amplify_earlier_rounding_error_for_zero_gradient(rng):
    g, norms = 100 * np.outer(*rng.normal(size=(2, 50))), []
    for dtype in np.float32, np.float64:
        opt = fastopt.SOAP(1)
        run_steps_from_zero(opt, [g.astype(dtype)] * 5)
        norms.append(np.linalg.norm(run_steps_from_zero(opt, [np.zeros_like(g, dtype)])))
    assert norms[0] == pytest.approx(norms[1], rel=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("kind", ["ones", "one element", "rank two", "graded", "dead units"])
def test_eigenbases_stay_orthonormal_for_rank_deficient_gradients(kind, dtype, rng):
    def make_gradient():
        x, dy = rng.normal(size=(40, 70)), rng.normal(size=(40, 37))
        return {
            "ones": np.ones((70, 37)),
            "one element": np.eye(1, 70 * 37, rng.integers(99)).reshape(70, 37),
            "rank two": x[:2].T @ dy[:2],
            "graded": (x * np.geomspace(1, 1e-9, 70)).T @ (dy * np.geomspace(1e-9, 1, 37)),
            "dead units": (x * (np.arange(70) % 3 > 0)).T @ dy,
        }[kind].astype(dtype) * (1j ** rng.random() if dtype is np.complex64 else 1)

    w, opt = np.zeros((70, 37), dtype), fastopt.SOAP(renew_every=1)
    for _ in range(12):
        opt.step(w, make_gradient())
        for basis in map(opt.state_of().get, ["left_basis", "right_basis"]):
            orthonormality_error = np.abs(basis.conj().T @ basis - np.eye(len(basis))).max()
            assert orthonormality_error < 50 * np.finfo(dtype).eps


def test_adapt_resets_state_when_complex_matrix_becomes_real(rng):
    params, opt = [np.zeros((4, 4), complex), np.zeros(2)], fastopt.SOAP()
    opt.step(params, [rng.normal(size=(4, 4, 2)) @ [1, 1j], np.ones(2)])
    opt.adapt([params[0].real.copy(), params[1]])
    assert opt.state_of(0) == {"steps": 0}


def test_adapt_preserves_covariance_and_velocity_of_complex_rows(rng):
    opt, index = fastopt.SOAP(), [3, 0, 2]
    run_steps_from_zero(opt, rng.normal(size=(9, 5, 4, 2)) @ [1, 1j])
    before = opt.state_of()
    opt.adapt(np.zeros((3, 4), complex), rows=index)
    after = opt.state_of()
    np.testing.assert_array_equal(after["left_avg"], before["left_avg"][np.ix_(index, index)])
    np.testing.assert_allclose(
        compute_unrotated_velocity(after), compute_unrotated_velocity(before)[index], atol=1e-12
    )
    change = after["left_basis"].conj().T @ before["left_basis"][index]
    real, imag = before["square_avg"].real, before["square_avg"].imag
    expected = change.real**2 @ imag + change.imag**2 @ real
    np.testing.assert_allclose(after["square_avg"].imag, expected, atol=1e-12)


def test_adapt_conserves_total_second_moment_of_complex_rows(rng):
    opt, index = fastopt.SOAP(), [3, 0, 2, 4, 1, -1]
    run_steps_from_zero(opt, rng.normal(size=(9, 5, 4, 2)) @ [1, 1j])
    before = opt.state_of()["square_avg"]
    opt.adapt(np.zeros((6, 4), complex), rows=index)
    after = opt.state_of()["square_avg"]
    np.testing.assert_allclose((after.real + after.imag).sum(0), (before.real + before.imag).sum(0))


def test_eigenbasis_initialization_ignores_numpy_errstate():
    g = np.diag([1, 1e-30]).astype("f4")
    with np.errstate(all="raise"):
        actual = run_steps_from_zero(fastopt.SOAP(1, nesterov=False), [g])
    assert abs(actual[0, 0]) == pytest.approx(1, rel=1e-3)
