"""A fastopt optimizer as the solver."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, train_test_split

import fastopt
from fastopt.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(90, 6))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
SMALL = dict(hidden_layer_sizes=(9, 5), batch_size=32, alpha=0.3, max_iter=5, random_state=0)


class TanhOptimizer(fastopt.Optimizer):
    def direction(self, w, g, state, t):
        return np.tanh(g), {}


class OverridingRegressor(MLPRegressor):
    def _backprop(self, *arguments):
        return super()._backprop(*arguments)


SOLVERS = [
    fastopt.Lion(1e-3, clip_norm=0.1),
    fastopt.Adam(lambda steps: 0.01 / (1 + steps), groups={"intercepts.*": {"lr_scale": 3}}),
    fastopt.Muon(0.01),
    fastopt.SOAP(0.01),
    fastopt.ScheduleFreeAdamW(0.01),
    fastopt.Adam("auto", total_steps=15),
    TanhOptimizer(0.01),
]


def get_class_name(instance):
    return type(instance).__name__


def flatten_weights(model):
    return np.concatenate([w.ravel() for w in model.coefs_ + model.intercepts_])


def train_reference(solver, x, y, epochs, alpha=0.3):
    """One hidden layer of tanh, on batches of 30 in order, from scikit-learn's initial weights."""
    start = neural_network.MLPRegressor(
        hidden_layer_sizes=7, activation="tanh", learning_rate_init=1e-300, random_state=0
    ).partial_fit(x, y)
    (w, v), (b, c) = start.coefs_, start.intercepts_
    params, opt = {"coefs": [w, v], "intercepts": [b, c]}, copy.deepcopy(solver)
    for first in list(range(0, len(x), 30)) * epochs:
        inputs, targets = x[first : first + 30], y[first : first + 30, None]
        hidden = np.tanh(inputs @ w + b)
        error = hidden @ v + c - targets
        delta = error @ v.T * (1 - hidden**2)
        coefs = [(inputs.T @ delta + alpha * w) / 30, (hidden.T @ error + alpha * v) / 30]
        opt.step(params, {"coefs": coefs, "intercepts": [delta.mean(0), error.mean(0)]})
    final = opt.averaged(params) if isinstance(opt, fastopt.ScheduleFreeAdamW) else params
    return np.concatenate([w.ravel() for w in final["coefs"] + final["intercepts"]])


# Not SOAP, whose first eigenbases depend on the rounding of the gradients.
@pytest.mark.parametrize(
    "solver", [s for s in SOLVERS if get_class_name(s) != "SOAP"], ids=get_class_name
)
@pytest.mark.parametrize("cls", [MLPRegressor, OverridingRegressor])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix])
def test_solver_matches_reference_loop(solver, cls, convert):
    keywords = {**SMALL, "hidden_layer_sizes": 7, "batch_size": 30, "max_iter": 2}
    model = cls(solver=solver, activation="tanh", shuffle=False, **keywords).fit(convert(X), Y)
    np.testing.assert_allclose(flatten_weights(model), train_reference(solver, X, Y, 2), atol=1e-9)
    assert model.solver is solver
    assert solver.steps == 0


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_sklearn_preset_matches_stock_adam(name, early_stopping, rng):
    keywords = dict(SMALL, early_stopping=early_stopping, warm_start=True)
    compiled = getattr(fastopt.sklearn, name)(solver=fastopt.Adam.like("sklearn"), **keywords)
    stock = getattr(neural_network, name)(**keywords)
    weights = rng.random(len(X))
    for model in compiled, stock, compiled, stock:
        model.fit(X, Y > 0, sample_weight=weights)
    np.testing.assert_allclose(compiled.loss_curve_, stock.loss_curve_, rtol=1e-9)
    np.testing.assert_allclose(flatten_weights(compiled), flatten_weights(stock), atol=1e-9)


def test_sklearn_preset_matches_stock_adam_on_wide_network(rng):
    x, y = rng.normal(size=(250, 450)), rng.normal(size=250)
    keywords = dict(alpha=0.3, max_iter=2, random_state=0)
    compiled = MLPRegressor(solver=fastopt.Adam.like("sklearn"), **keywords).fit(x, y)
    stock = neural_network.MLPRegressor(**keywords).fit(x, y)
    np.testing.assert_allclose(flatten_weights(compiled), flatten_weights(stock), atol=1e-9)


@pytest.mark.parametrize("solver", [s for s in SOLVERS if not callable(s.lr)], ids=get_class_name)
def test_partial_fits_match_single_fit_across_pickling(solver, dtype):
    x, single_fit = X.astype(dtype), MLPRegressor(solver=solver, shuffle=False, **SMALL)
    incremental = clone(single_fit)
    for _ in range(SMALL["max_iter"]):
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(x, Y)))
    np.testing.assert_array_equal(
        flatten_weights(incremental), flatten_weights(single_fit.fit(x, Y))
    )
    assert incremental.loss_curve_ == single_fit.loss_curve_


def test_fit_resets_optimizer_state():
    used = fastopt.Adam(0.01)
    w = np.zeros(3)
    used.step(w, w + 1)
    model = MLPRegressor(solver=used, **SMALL).fit(X, Y).fit(X, Y)
    fresh = MLPRegressor(solver=fastopt.Adam(0.01), **SMALL).fit(X, Y)
    assert model.loss_curve_ == fresh.loss_curve_
    assert used.steps == 1


def test_early_stopping_uses_averaged_weights():
    solver, keywords = fastopt.ScheduleFreeAdamW(0.02), dict(SMALL, shuffle=False)
    model = MLPRegressor(solver=solver, early_stopping=True, **keywords).fit(X, Y)
    random = np.random.RandomState(0)
    random.uniform(size=len(flatten_weights(model)))  # the split is drawn after the weights
    x, x_validation, y, y_validation = train_test_split(X, Y, test_size=0.1, random_state=random)
    stepwise = MLPRegressor(solver=solver, **keywords)
    scores = [stepwise.partial_fit(x, y).score(x_validation, y_validation) for _ in range(5)]
    assert model.validation_scores_ == pytest.approx(scores, rel=1e-12)
    assert model.score(x_validation, y_validation) == pytest.approx(max(scores), rel=1e-12)


def test_schedule_free_keeps_weight_assigned_between_fits():
    model = MLPRegressor(solver=fastopt.ScheduleFreeAdamW(1e-4), **SMALL).partial_fit(X, Y)
    model.intercepts_[-1][:] = 100
    assert model.partial_fit(X, Y).intercepts_[-1] == pytest.approx(100, abs=0.01)


def test_grid_search_selects_among_solvers():
    solvers = [fastopt.SGD(1e-9), fastopt.SOAP(0.03), "adam"]
    model = MLPClassifier(**{**SMALL, "max_iter": 20})
    search = GridSearchCV(model, {"solver": solvers}, cv=2, error_score="raise").fit(X, X[:, 0] > 0)
    assert search.best_params_["solver"] is solvers[1]


def test_failed_fit_leaves_solver_unchanged():
    model = MLPRegressor(solver=(solver := fastopt.Adam()))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X * np.nan, Y)
    assert model.solver is solver
    assert vars(model).keys() <= vars(MLPRegressor()).keys() | {"n_features_in_"}
    with pytest.raises(ValueError, match=r"'solver'.*instance of.*Optimizer"):
        MLPRegressor(solver=fastopt.Adam).fit(X, Y)
    with pytest.raises(ValueError, match="'solver'"):
        neural_network.MLPRegressor(solver=solver).fit(X, Y)


def test_fit_raises_if_custom_loop_ignores_solver():
    class CustomLoop(MLPRegressor):
        def _fit_stochastic(self, *arguments):
            neural_network.MLPRegressor._fit_stochastic(self, *arguments)

    with pytest.raises(TypeError, match=r"must call super\(\)._fit_stochastic"):
        CustomLoop(solver=fastopt.SOAP(), **SMALL).fit(X, Y)


def test_grid_search_sets_the_hyperparameters_of_a_copy_of_the_solver():
    def run_search(grid, solver):
        model = fastopt.sklearn.MLPRegressor(solver=solver, max_iter=5, random_state=0)
        return GridSearchCV(model, grid, cv=2).fit(X, Y).cv_results_["mean_test_score"]

    solver, learning_rates = fastopt.Lion(), [1e-3, 1e-2]
    expected = run_search({"solver": [fastopt.Lion(lr) for lr in learning_rates]}, "adam")
    np.testing.assert_array_equal(run_search({"solver__lr": learning_rates}, solver), expected)
    assert expected[0] != expected[1]
    assert solver.lr == 1e-4


def test_solver_parameters_round_trip_and_are_validated():
    solver = fastopt.Adam()
    model = fastopt.sklearn.MLPRegressor(solver=solver)
    model.set_params(**model.get_params() | {"solver__eps_mode": "outside"})
    assert (model.solver.eps, solver.eps_mode) == (1e-8, "inside")
    with pytest.raises(ValueError, match="Invalid parameter 'beta'"):
        model.set_params(solver__beta=0.5)
    with pytest.raises(ValueError, match="needs a fastopt optimizer"):
        model.set_params(solver="sgd", solver__lr=0.5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("solver", ["sgd", fastopt.SGD(1e3), fastopt.Momentum(1e3)], ids=repr)
def test_diverging_fit_raises_the_stock_error(solver, dtype):
    model = fastopt.sklearn.MLPRegressor(
        solver=solver, learning_rate_init=1e3, activation="identity", batch_size=4, max_iter=20
    )
    with pytest.raises(ValueError, match="non-finite parameter weights"):
        model.fit(X.astype(dtype), Y.astype(dtype))
