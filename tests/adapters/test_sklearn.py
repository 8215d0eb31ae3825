import copy
import cProfile
import functools
import inspect
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import _base, _multilayer_perceptron
from sklearn.utils.estimator_checks import check_estimator
from support import run_python

import fastopt

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
both_estimators = pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])

X, Y = (array[:300] for array in load_digits(return_X_y=True))
X = X / 16


def make_estimators(name, **keywords):
    keywords = {"hidden_layer_sizes": (16, 8), "max_iter": 20, "random_state": 0, **keywords}
    return [getattr(module, name)(**keywords) for module in (fastopt.sklearn, neural_network)]


def assert_same_fit(compiled, stock):
    np.testing.assert_allclose(compiled.loss_curve_, stock.loss_curve_, rtol=1e-9)
    np.testing.assert_allclose(compiled.coefs_[0], stock.coefs_[0], atol=1e-9)


@both_estimators
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-4},
        {"early_stopping": True, "n_iter_no_change": 2},
        {"solver": "sgd"},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5},
        {"solver": "sgd", "momentum": 1},
        {"solver": "sgd", "learning_rate": "invscaling"},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 1},
    ],
    ids=str,
)
def test_fit_matches_stock_with_warm_start(name, keywords):
    compiled, stock = make_estimators(name, warm_start=True, **keywords)
    for _ in range(2):
        assert_same_fit(compiled.fit(X, Y), stock.fit(X, Y))
    assert compiled._optimizer.learning_rate == pytest.approx(stock._optimizer.learning_rate)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("sparse", [False, True])
def test_fit_bypasses_stock_update_and_gradient(solver, sparse):
    x = scipy.sparse.csr_matrix(X) if sparse else X
    compiled, stock = make_estimators(
        "MLPClassifier", solver=solver, alpha=0.5, batch_size=8, max_iter=3
    )

    def profile_fit(model):
        with cProfile.Profile() as profile:
            model.fit(x, Y)
        return {entry.code for entry in profile.getstats()}

    stock_calls = profile_fit(stock)
    replaced = {stock._optimizer._get_updates.__code__, stock._compute_loss_grad.__code__}
    assert replaced <= stock_calls
    assert not replaced & profile_fit(compiled)
    assert_same_fit(compiled, stock)


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_fit_matches_stock_with_sample_weights(solver, rng):
    compiled, stock = make_estimators("MLPClassifier", solver=solver, alpha=0.5, batch_size=16)
    if "sample_weight" not in inspect.signature(stock.fit).parameters:
        pytest.skip("needs scikit-learn 1.7")
    weights = rng.integers(4, size=len(Y))
    for model in compiled, stock:
        model.fit(X, Y, sample_weight=weights)
    np.testing.assert_allclose(compiled.coefs_[0], stock.coefs_[0], atol=1e-9)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("starts_with_stock", [False, True])
def test_partial_fit_resumes_from_other_estimators_attributes(solver, starts_with_stock):
    (compiled, stock), (_, uninterrupted) = (
        make_estimators("MLPRegressor", solver=solver) for _ in range(2)
    )
    first, second = (stock, compiled) if starts_with_stock else (compiled, stock)
    for name, value in vars(copy.deepcopy(first.fit(X, Y))).items():
        setattr(second, name, value)
    uninterrupted.fit(X, Y)
    for _ in range(3):
        assert_same_fit(second.partial_fit(X, Y), uninterrupted.partial_fit(X, Y))


@pytest.mark.parametrize(
    ("keywords", "dtypes"),
    [
        ({"epsilon": 1e-20}, "ff"),
        ({"beta_1": 0, "beta_2": 0}, "dd"),
        ({}, "fdf"),
        ({}, "dfd"),
        ({"solver": "sgd"}, "dfd"),
    ],
    ids=str,
)
def test_partial_fit_matches_stock_for_extreme_values_and_dtype_changes(keywords, dtypes):
    models = make_estimators("MLPRegressor", **keywords)
    for model in models:
        for dtype in dtypes:
            if hasattr(model, "coefs_"):
                model.coefs_ = [w.astype(dtype) for w in model.coefs_]
            model.partial_fit(X.astype(dtype), Y)
    np.testing.assert_allclose(*(model.loss_curve_ for model in models), rtol=1e-5)


def wrap_with_freezing(compute_loss_grad):
    @functools.wraps(compute_loss_grad)
    def wrapper(*arguments):
        compute_loss_grad(*arguments)
        arguments[-2][-1][::2] = 0

    return wrapper


def wrap_with_pruning(backprop):
    @functools.wraps(backprop)
    def wrapper(*arguments):
        loss, coef_grads, intercept_grads = backprop(*arguments)
        coef_grads[0][::2] = 0
        return loss, coef_grads, intercept_grads

    return wrapper


def wrap_with_clipping(update):
    @functools.wraps(update)
    def wrapper(*arguments):
        return update(*arguments[:-1], [g.clip(-0.01, 0.01) for g in arguments[-1]])

    return wrapper


@pytest.mark.parametrize(
    "location", ["subclass", "earlier base", "later base", "stock class", "instance"]
)
@pytest.mark.parametrize(
    ("name", "wrap"), [("_compute_loss_grad", wrap_with_freezing), ("_backprop", wrap_with_pruning)]
)
def test_overridden_method_is_called_in_every_location(location, name, wrap, monkeypatch):
    compiled, stock = make_estimators("MLPRegressor", max_iter=3)
    wrapper = wrap(getattr(type(stock), name))
    if location == "instance":
        for model in compiled, stock:
            setattr(model, name, wrap(getattr(model, name)))
    elif location == "stock class":
        monkeypatch.setattr(type(stock), name, wrapper, raising=False)
    else:
        custom = type("Custom", (type(stock),), {name: wrapper})
        fast = {
            "subclass": type(
                "Fast", (type(compiled),), {name: wrap(getattr(type(compiled), name))}
            ),
            "earlier base": type("Fast", (custom, type(compiled)), {}),
            "later base": type("Fast", (type(compiled), custom), {}),
        }[location]
        compiled, stock = fast(**stock.get_params()), custom(**stock.get_params())
    assert_same_fit(compiled.fit(X, Y), stock.fit(X, Y))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("name", ["update_params", "_get_updates"])
@pytest.mark.parametrize("on_the_class", [False, True])
def test_wrapped_update_is_called(solver, name, on_the_class, monkeypatch):
    compiled, stock = (
        model.partial_fit(X, Y) for model in make_estimators("MLPRegressor", solver=solver)
    )
    for owner in (
        [type(stock._optimizer)] if on_the_class else [compiled._optimizer, stock._optimizer]
    ):
        monkeypatch.setattr(owner, name, wrap_with_clipping(getattr(owner, name)))
    assert_same_fit(compiled.partial_fit(X, Y), stock.partial_fit(X, Y))


def test_custom_forward_pass_is_called():
    def wrap_with_halving(forward_pass):
        return lambda activations: forward_pass([activations[0] / 2, *activations[1:]])

    compiled, stock = make_estimators("MLPRegressor", max_iter=3)
    for model in compiled, stock:
        model._forward_pass = wrap_with_halving(model._forward_pass)
    assert_same_fit(compiled.fit(X, Y), stock.fit(X, Y))


@pytest.mark.parametrize(
    ("namespace", "name", "function"),
    [
        (_base.ACTIVATIONS, "relu", lambda z: np.maximum(z, z / 10, out=z)),
        (_base.ACTIVATIONS, "relu", _base.inplace_tanh),
        (_base.ACTIVATIONS, "identity", _base.inplace_relu),
        (_base.DERIVATIVES, "relu", lambda z, delta: None),
        (_base.LOSS_FUNCTIONS, "squared_error", lambda y, z, *weights: abs(y - z).mean()),
        (vars(_multilayer_perceptron), "shuffle", lambda order, random_state: order[::-1]),
    ],
)
def test_monkeypatched_function_is_called(namespace, name, function, monkeypatch):
    monkeypatch.setitem(namespace, name, function)
    assert_same_fit(*(model.fit(X, Y) for model in make_estimators("MLPRegressor", max_iter=3)))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "out_activation_", "relu"),
        lambda model: setattr(model, "coefs_", [np.asfortranarray(w) for w in model.coefs_]),
        lambda model: setattr(model, "coefs_", [w / 2 for w in model.coefs_]),
        lambda model: setattr(model._optimizer, "learning_rate_init", -1e-3),
        lambda model: setattr(model._optimizer, "beta_1", 0.5),
        lambda model: model.set_params(activation="tanh", alpha=2, batch_size=7),
    ],
)
def test_attribute_change_takes_effect_between_fits(change):
    models = make_estimators("MLPRegressor")
    for model in models:
        change(model.partial_fit(X, Y))
    assert_same_fit(*(model.partial_fit(X, Y) for model in models))


def test_mismatched_weight_shapes_raise_stock_error():
    for model in make_estimators("MLPRegressor"):
        model.partial_fit(X, Y).coefs_[1] = np.ones((15, 8))
        with pytest.raises(ValueError, match="matmul"):
            model.partial_fit(X, Y)


def test_later_base_class_keeps_parameter_constraints():
    class Custom(neural_network.MLPRegressor):
        _parameter_constraints = neural_network.MLPRegressor._parameter_constraints | {
            "alpha": "no_validation"
        }

    class Fast(fastopt.sklearn.MLPRegressor, Custom):
        pass

    models = (cls(alpha=-0.5, max_iter=3, random_state=0) for cls in (Fast, Custom))
    assert_same_fit(*(model.fit(X, Y) for model in models))


def test_later_base_class_keeps_custom_loop_and_pickling():
    class Custom(neural_network.MLPRegressor):
        def _fit_stochastic(self, *arguments):
            self._backprop = wrap_with_pruning(super()._backprop)
            super()._fit_stochastic(*arguments)

        def __getstate__(self):
            return {k: v for k, v in super().__getstate__().items() if k != "_backprop"}

        def __setstate__(self, state):
            super().__setstate__({**state, "restored": True})

    class Fast(fastopt.sklearn.MLPRegressor, Custom):
        pass

    compiled, stock = (
        copy.copy(cls(max_iter=3, random_state=0).fit(X, Y)) for cls in (Fast, Custom)
    )
    assert_same_fit(compiled, stock)
    assert vars(compiled).keys() == vars(stock).keys()


def test_unpickling_warns_for_different_sklearn_version(monkeypatch):
    stored = pickle.dumps(fastopt.sklearn.MLPRegressor())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "_sklearn_version" not in vars(pickle.loads(stored))
    monkeypatch.setattr("sklearn.base.__version__", "0.1")
    with pytest.warns(InconsistentVersionWarning, match="MLPRegressor"):
        pickle.loads(stored)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_matches_stock_across_pickling(solver):
    compiled, stock = make_estimators("MLPClassifier", solver=solver)
    for _ in range(5):
        compiled = pickle.loads(pickle.dumps(compiled.partial_fit(X, Y, classes=range(10))))
        stock.partial_fit(X, Y, classes=range(10))
    assert_same_fit(compiled, stock)


def test_fit_matches_stock_for_float32_and_lbfgs():
    compiled, stock = (model.fit(X.astype("f4"), Y) for model in make_estimators("MLPClassifier"))
    assert compiled.coefs_[0].dtype == np.float32
    np.testing.assert_allclose(compiled.loss_curve_, stock.loss_curve_, rtol=1e-3)
    compiled, stock = (
        model.fit(X, Y) for model in make_estimators("MLPClassifier", solver="lbfgs")
    )
    assert compiled.loss_ == stock.loss_


@pytest.mark.long
def test_grid_search_matches_stock_in_two_processes():
    compiled, stock = (
        GridSearchCV(model, {"alpha": [1e-4, 1]}, cv=2, n_jobs=2).fit(X, Y).cv_results_
        for model in make_estimators("MLPRegressor")
    )
    np.testing.assert_allclose(compiled["mean_test_score"], stock["mean_test_score"])


@both_estimators
def test_signature_matches_stock_and_stock_class_is_unpatched(name):
    compiled, stock = make_estimators(name)
    assert inspect.signature(type(compiled)) == inspect.signature(type(stock))
    assert type(stock.fit(X, Y)._optimizer).__module__.startswith("sklearn.")


@both_estimators
@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_check_estimator_results_match_stock(name):
    if "on_fail" not in inspect.signature(check_estimator).parameters:
        pytest.skip("needs scikit-learn 1.6")
    compiled, stock = (
        [
            (result["check_name"], result["status"])
            for result in check_estimator(model, on_fail=None)
        ]
        for model in make_estimators(name, max_iter=100, hidden_layer_sizes=(100,))
    )
    assert compiled == stock


def test_first_fit_checks_hooks_on_untested_version(monkeypatch):
    monkeypatch.setattr(fastopt.sklearn, "_needs_hook_check", True)
    with mock.patch("fastopt.sklearn.check_hooks", wraps=fastopt.sklearn.check_hooks) as check:
        for _ in range(2):
            fastopt.sklearn.MLPRegressor().partial_fit([[0.0], [1.0]], [0.0, 1.0])
    check.assert_called_once()


@pytest.mark.long
def test_missing_hook_raises_import_error():
    code = """
from sklearn.neural_network._multilayer_perceptron import BaseMultilayerPerceptron
BaseMultilayerPerceptron._fit_stochastic = lambda *args, **keywords: None
import fastopt.sklearn
fastopt.sklearn.check_hooks()
"""
    assert "ImportError: fastopt.sklearn relies on" in run_python("-c", code, check=False).stderr
