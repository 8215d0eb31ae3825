"""Stored learning rate searches, structured gradients and solvers resume as when written.

Run as a script, this file adds the missing files to the archive of the installed format version.
"""

import pickle
import warnings

import numpy as np
import pytest
from stored_files import add_stored_files, open_stored_file, serialize_arrays

import fastopt

every_version = pytest.mark.parametrize("version", [4, 5])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RESUMED_STEP_COUNT = 20

# The class, its keywords and the step count at the checkpoint.
FINISHED_SEARCHES = {
    "adam_finished": (fastopt.Adam, {"total_steps": 100}, 70),
    "adam_unbounded_finished": (fastopt.Adam, {}, 420),
    "schedule_free_finished": (fastopt.ScheduleFreeAdamW, {}, 420),
    "muon_finished": (fastopt.Muon, {"total_steps": 100}, 70),
    "sgd_finished": (fastopt.SGD, {"total_steps": 500}, 350),
    "momentum_unbounded_finished": (fastopt.Momentum, {}, 350),
}
RUNNING_SEARCHES = {
    "adam_running": (fastopt.Adam, {"total_steps": 100}, 12),
    "nadam_unbounded_running": (fastopt.NAdam, {"state_dtype": "bfloat16"}, 12),
    "sgd_running": (fastopt.SGD, {"total_steps": 500}, 12),
    "momentum_unbounded_running": (fastopt.Momentum, {}, 12),
}


def train_on_noisy_quadratic(optimizer, params, step_count):
    """Train, and return the value of `current_lr` before each step."""
    learning_rates = []
    for _ in range(step_count):
        rng = np.random.default_rng(optimizer.steps)
        grads = {key: w - 1 + rng.normal(0, 0.1, w.shape) for key, w in params.items()}
        learning_rates.append(optimizer.current_lr)
        optimizer.step(params, grads)
    return np.array(learning_rates)


def load_search(version, name, cls, file_format):
    record = dict(np.load(open_stored_file(version, f"search/{name}.record.npz")))
    params = {key: record[f"before.{key}"] for key in ("W", "b")}
    if file_format == "pickle":
        return pickle.load(open_stored_file(version, f"search/{name}.pickle")), params, record
    optimizer = cls()
    optimizer.load_state_dict(np.load(open_stored_file(version, f"search/{name}.npz")))
    return optimizer, params, record


@every_version
@pytest.mark.parametrize("file_format", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", FINISHED_SEARCHES)
def test_finished_search_resumes_with_the_same_learning_rates(version, name, file_format):
    optimizer, params, record = load_search(version, name, FINISHED_SEARCHES[name][0], file_format)
    learning_rates = train_on_noisy_quadratic(optimizer, params, RESUMED_STEP_COUNT)
    np.testing.assert_allclose(learning_rates, record["learning_rates"], rtol=1e-15)
    for key, w in params.items():
        np.testing.assert_allclose(w, record[f"after.{key}"], rtol=1e-10)


@every_version
@pytest.mark.parametrize("file_format", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", RUNNING_SEARCHES)
def test_running_search_keeps_its_state_and_learning_rate(version, name, file_format):
    cls, _, step_count = RUNNING_SEARCHES[name]
    optimizer, params, record = load_search(version, name, cls, file_format)
    assert (optimizer.lr, optimizer.steps) == ("auto", step_count)
    assert optimizer.current_lr == pytest.approx(record["learning_rates"][0], rel=1e-15)
    for state_name, array in optimizer.state_of("W").items():
        np.testing.assert_array_equal(array, record[f"state.{state_name}"])
    train_on_noisy_quadratic(optimizer, params, 88)
    assert np.abs(params["W"] - 1).mean() < 0.2


def make_structured_gradients():
    rng = np.random.default_rng(0)
    outer = fastopt.Outer(rng.normal(size=(2, 4)), rng.normal(size=(2, 3)))
    outer_float32 = fastopt.Outer(*(rng.normal(size=(2, n)).astype(np.float32) for n in (4, 3)))
    rows = fastopt.Rows([3, 0, 3], rng.normal(size=(3, 3)))
    lazy_rows = fastopt.Rows([1], rng.normal(size=(1, 3)), lazy=True)
    return {
        "outer": outer,
        "outer_sum": 0.5 * outer - outer_float32,
        "outer_float32": outer_float32,
        "rows": rows,
        "rows_sum": rows + 2 * rows,
        "lazy_rows": lazy_rows,
    }


def step_with_decay(gradient):
    """Weight decay distinguishes lazy rows from ordinary ones."""
    w = np.ones((4, 3))
    fastopt.SGD(0.5, weight_decay=0.1).step(w, gradient)
    return w


@every_version
@pytest.mark.parametrize("name", make_structured_gradients())
def test_pickled_gradient_gives_the_same_step(version, name):
    gradient = pickle.load(open_stored_file(version, "gradients.pickle"))[name]
    expected = np.load(open_stored_file(version, "gradients.npz"))[name]
    assert type(gradient) is (fastopt.Outer if name.startswith("outer") else fastopt.Rows)
    np.testing.assert_allclose(step_with_decay(gradient), expected, rtol=1e-5)


SOLVERS = {
    "lion": lambda: fastopt.Lion(0.01, groups={"intercepts.*": {"lr_scale": 0.5}}),
    "schedule_free": lambda: fastopt.ScheduleFreeAdamW(0.05),
    "soap": lambda: fastopt.SOAP(0.01),
}


def fit_incrementally(estimator):
    x = np.random.default_rng(0).normal(size=(20, 3))
    for _ in range(3):
        estimator.partial_fit(x, np.sin(x).sum(axis=1))
    return {"losses": np.array(estimator.loss_curve_), "predictions": estimator.predict(x)}


@every_version
@pytest.mark.parametrize("name", SOLVERS)
def test_pickled_estimator_continues_with_its_solver(version, name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to unpickle estimator")  # from another version
        estimator = pickle.load(open_stored_file(version, f"solver/{name}.pickle"))
    expected = np.load(open_stored_file(version, f"solver/{name}.npz"))
    assert repr(estimator.solver) == repr(SOLVERS[name]())
    for key, actual in fit_incrementally(estimator).items():
        np.testing.assert_allclose(actual, expected[key], rtol=1e-7)


def generate_search_files(name, cls, keywords, step_count):
    rng = np.random.default_rng(0)
    params = {"W": rng.normal(0, 0.3, (5, 4)), "b": np.zeros(4)}
    optimizer = cls("auto", **keywords)
    train_on_noisy_quadratic(optimizer, params, step_count)
    yield f"search/{name}.npz", serialize_arrays(optimizer.state_dict())
    yield f"search/{name}.pickle", pickle.dumps(optimizer, 4)
    record = {f"before.{key}": w.copy() for key, w in params.items()}
    record |= {f"state.{key}": array for key, array in optimizer.state_of("W").items()}
    record["learning_rates"] = train_on_noisy_quadratic(optimizer, params, RESUMED_STEP_COUNT)
    record |= {f"after.{key}": w for key, w in params.items()}
    yield f"search/{name}.record.npz", serialize_arrays(record)


def generate_files():
    for name, case in (FINISHED_SEARCHES | RUNNING_SEARCHES).items():
        yield from generate_search_files(name, *case)

    gradients = make_structured_gradients()
    yield "gradients.pickle", pickle.dumps(gradients, 4)
    yield "gradients.npz", serialize_arrays({n: step_with_decay(g) for n, g in gradients.items()})

    for name, make_solver in SOLVERS.items():
        estimator = fastopt.sklearn.MLPRegressor(
            hidden_layer_sizes=(3,), solver=make_solver(), activation="tanh", random_state=0
        )
        fit_incrementally(estimator)
        yield f"solver/{name}.pickle", pickle.dumps(estimator, 4)
        yield f"solver/{name}.npz", serialize_arrays(fit_incrementally(estimator))


if __name__ == "__main__":
    add_stored_files(dict(generate_files()))
