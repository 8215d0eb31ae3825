import numpy as np
import pytest
from scipy.optimize import Bounds, minimize
from support import assert_unchanged

import fastopt

CENTER = np.array([1.0, -2.0])


def compute_loss(x, center=CENTER):
    return np.sum((x - center) ** 2)


def compute_gradient(x, center=CENTER):
    return 2 * (x - center)


def solve(fun=compute_loss, x0=(0, 0), jac=compute_gradient, opt=None, **keywords):
    method = fastopt.scipy.method(opt or fastopt.SGD(0.25))
    return minimize(fun, x0, jac=jac, method=method, **keywords)


def test_minimize_converges_without_modifying_x0_or_optimizer():
    x0, opt = np.zeros(2), fastopt.Adam(0.1)
    with assert_unchanged(x0, opt):
        result = solve(x0=x0, opt=opt, args=(3 * CENTER,), tol=1e-8)
    assert result.success
    assert result.status == 0
    np.testing.assert_allclose(result.x, 3 * CENTER, atol=5e-9)
    assert result.fun == compute_loss(result.x, 3 * CENTER)
    assert (result.jac == compute_gradient(result.x, 3 * CENTER)).all()
    assert (result.nfev, result.njev) == (1, result.nit + 1)


def test_maxiter_stops_run_with_jac_true():
    result = solve(
        lambda x: (compute_loss(x), compute_gradient(x)), jac=True, options={"maxiter": 2}
    )
    assert (result.success, result.status, result.nit) == (False, 1, 2)
    assert (result.x == 0.75 * CENTER).all()
    assert result.nfev == result.njev == 3


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (-1, None)],
        Bounds(-1, 0.5),
        [(np.array([-1.0]), np.array([0.5])), (-1, np.array(0.5))],
    ],
)
def test_bounds_hold_at_every_evaluation(bounds):
    evaluated_points = []
    result = solve(
        x0=(9, 0), jac=lambda x: evaluated_points.append(x) or compute_gradient(x), bounds=bounds
    )
    assert result.success
    assert result.x.tolist() == [0.5, -1]
    assert all(x[0] <= 0.5 and x[1] >= -1 for x in evaluated_points)


@pytest.mark.parametrize(
    ("opt", "penalty"),
    [
        (fastopt.Adam(0.05, weight_decay=0.1, decay_mode="l2"), 0.1),
        (fastopt.SGD(0.25, weight_decay=0.1), 0.1),
        (fastopt.Momentum(0.25, weight_decay=0.1), 0.1),
        (fastopt.Momentum(0.05, 0.5, form="sum", weight_decay=0.1), 0.05),
        (fastopt.Momentum(0.05, 0.5, form="scaled", nesterov=True, weight_decay=0.1), 0.05),
        (fastopt.Momentum(0.05, form="sum", groups={"*": {"weight_decay": 1, "beta": 0.5}}), 0.5),
        (fastopt.SGD(0.25, weight_decay=0.1, decay_mask=lambda key, x: x.ndim > 1), 0),
    ],
)
@pytest.mark.parametrize("x0", [(0, 0), CENTER])
@pytest.mark.parametrize("bounds", [None, [(None, 0.99), (-1, None)]])
def test_convergence_includes_l2_penalty(opt, penalty, x0, bounds):
    result = solve(x0=x0, opt=opt, bounds=bounds)
    expected = minimize(
        lambda x: compute_loss(x) + penalty * x @ x / 2, x0, bounds=bounds, tol=1e-12
    )
    assert result.success
    np.testing.assert_allclose(result.x, expected.x, atol=1e-5)
    assert result.fun == compute_loss(result.x)


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)])
def test_minimize_accepts_2d_gradient_and_none_tol(shape):
    result = solve(jac=lambda x: compute_gradient(x).reshape(shape), options={"tol": None})
    assert result.jac.shape == (2,)
    assert (result.x == solve().x).all()


def test_callback_supports_both_signatures():
    path = []
    solve(callback=path.append, options={"maxiter": 2})
    assert np.array_equal(path, [0.5 * CENTER, 0.75 * CENTER])

    def stop(intermediate_result):
        if intermediate_result.fun < 0.5:
            raise StopIteration

    result = solve(callback=stop)
    assert (result.success, result.status, result.nit) == (False, 99, 2)


def test_callback_supports_unresolvable_annotation():
    def stop(intermediate_result: OnlyForTypeCheckers):  # noqa: F821
        raise StopIteration

    assert solve(callback=stop).status == 99


@pytest.mark.parametrize(
    "convert",
    [list, lambda g: g.astype("f4"), lambda g: g.astype(">f8"), lambda g: g.repeat(2)[::2]],
)
def test_minimize_accepts_other_gradient_dtypes_and_layouts(convert):
    result = solve(jac=lambda x: convert(compute_gradient(x)))
    assert (result.success, result.nit) == (True, solve().nit)


@pytest.mark.parametrize(
    ("value", "status"), [(np.inf, 3), (-np.inf, 3), (np.nan, 3), (-np.finfo(float).max, 1)]
)
@pytest.mark.parametrize("index", [0, 5, 10])
def test_status_reports_nonfinite_gradient_at_any_index(value, status, index):
    gradient = np.zeros(11)
    gradient[index] = value
    assert solve(np.sum, np.zeros(11), lambda x: gradient, options={"maxiter": 0}).status == status


def test_nonfinite_value_or_gradient_fails():
    assert solve(jac=lambda x: x * np.nan).status == 3
    assert solve(fun=lambda x: np.nan).status == 3


@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({"jac": None}, "needs the gradient"),
        ({"jac": "2-point"}, "needs the gradient"),
        ({"jac": lambda x: np.ones(3)}, r"\(3,\).*\(2,\)"),
        ({"hess": np.eye}, "does not support hess"),
        ({"constraints": {"type": "eq", "fun": sum}}, "does not support constraints"),
        ({"options": {"ftol": 1e-3}}, "does not support ftol"),
        ({"bounds": [(0, 1)] * 3}, "3 bounds for 2"),
        ({"bounds": [(1, 0)] * 2}, "lower bound"),
        ({"tol": -1}, "tol must be"),
    ],
)
def test_unsupported_arguments_raise(keywords, pattern):
    with pytest.raises(ValueError, match=pattern):
        solve(**keywords)


@pytest.mark.parametrize("cls", [fastopt.Muon, fastopt.SOAP])
def test_matrix_optimizer_requires_shape(cls, rng):
    with pytest.raises(ValueError, match="shape="):
        fastopt.scipy.method(cls())
    target, expected, opt = rng.normal(size=12), np.zeros((3, 4)), cls()
    for _ in range(5):
        opt.step(expected, expected - target.reshape(3, 4))
    result = minimize(
        lambda x: (((x - target) ** 2).sum() / 2, x - target),
        np.zeros(12),
        jac=True,
        method=fastopt.scipy.method(cls(), shape=(3, 4)),
        options={"maxiter": 5},
    )
    np.testing.assert_array_equal(result.x, expected.ravel())


@pytest.mark.parametrize("total_steps", [30, 1200])
@pytest.mark.filterwarnings("error::UserWarning")
def test_maxiter_defaults_to_total_steps(total_steps):
    adam = fastopt.scipy.method(fastopt.Adam(1e-4, total_steps=total_steps))
    assert minimize(lambda x: x @ x, [5, 5], jac=lambda x: 2 * x, method=adam).nit == total_steps
