"""The compiled epoch matches scikit-learn's training loop."""

import _thread
import cProfile
import signal
import threading
import time

import numpy as np
import pytest
import scipy.sparse
from sklearn import neural_network

import fastopt

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(83, 7))
SIGNALS = X @ np.random.default_rng(1).normal(size=(7, 5)) / 2
TARGETS = {
    "one number": SIGNALS[:, 0],
    "three numbers": SIGNALS[:, :3],
    "counts": np.exp(SIGNALS[:, 0]).astype(int),
    "two counts": np.exp(SIGNALS[:, :2]).astype(int),
    "two classes": np.where(SIGNALS[:, 0] > 0, 7, 3),
    "five classes": SIGNALS.argmax(axis=1),
    "labels": SIGNALS[:, :3] > 0,
}
every_target = pytest.mark.parametrize("target", TARGETS)
every_activation = pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])


def fit_both(target, x=X, weights=None, **keywords):
    """Return the compiled and stock estimators, checking that the first bypassed `_backprop`."""
    name = "MLPClassifier" if "classes" in target or target == "labels" else "MLPRegressor"
    defaults = dict(hidden_layer_sizes=(19, 6), batch_size=20, alpha=0.3, max_iter=4)
    keywords = {**defaults, "learning_rate_init": 0.01, "random_state": 0, **keywords}
    if "counts" in target:
        keywords["loss"] = "poisson"
    extra = {} if weights is None else {"sample_weight": weights}
    compiled, stock = (getattr(m, name)(**keywords) for m in (fastopt.sklearn, neural_network))
    y = TARGETS[target][np.arange(np.shape(x)[0]) % len(X)]
    with cProfile.Profile() as profile:
        compiled.fit(x, y, **extra)
    assert stock._backprop.__code__ not in {entry.code for entry in profile.getstats()}
    return compiled, stock.fit(x, y, **extra)


def assert_same_fit(compiled, stock, tolerance=1e-9):
    np.testing.assert_allclose(compiled.loss_curve_, stock.loss_curve_, rtol=tolerance)
    for actual, expected in zip(
        *(m.coefs_ + m.intercepts_ for m in (compiled, stock)), strict=True
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)
    assert vars(compiled).keys() == vars(stock).keys()
    assert (compiled.t_, compiled.n_iter_) == (stock.t_, stock.n_iter_)


@every_target
@every_activation
def test_fit_matches_stock_for_every_loss_and_activation(target, activation):
    assert_same_fit(*fit_both(target, activation=activation))


@every_target
@pytest.mark.parametrize("activation", ["logistic", "tanh"])  # smooth, unlike relu
def test_fit_matches_stock_in_float32(target, activation):
    x = X.astype("f4")
    assert_same_fit(*fit_both(target, x, activation=activation, solver="sgd"), tolerance=2e-5)


@every_target
@pytest.mark.parametrize("early_stopping", [False, True])
def test_fit_matches_stock_with_sample_weights(target, early_stopping, rng):
    weights = rng.random(len(X)) * (np.arange(len(X)) % 40 > 0)
    compiled, stock = fit_both(target, weights=weights, early_stopping=early_stopping)
    assert_same_fit(compiled, stock)
    assert compiled.validation_scores_ == pytest.approx(stock.validation_scores_)


def test_zero_weight_batch_raises_like_stock():
    weights = np.arange(len(X)) >= 20
    for module in fastopt.sklearn, neural_network:
        with pytest.raises(ZeroDivisionError, match="sum to zero"):
            module.MLPRegressor(batch_size=20, shuffle=False).fit(X, X[:, 0], weights)


@pytest.mark.parametrize("target", ["one number", "five classes"])
@pytest.mark.parametrize("batch_size", [1, 9, 41, "auto"])
@pytest.mark.parametrize("layers", [(), (1,), (5, 1, 3), (16, 33), (100, 57), (128, 130)], ids=str)
def test_fit_matches_stock_for_layer_and_batch_sizes(target, batch_size, layers):
    keywords = dict(hidden_layer_sizes=layers, batch_size=batch_size, activation="tanh")
    assert_same_fit(*fit_both(target, max_iter=1, solver="sgd", **keywords))


def test_fit_matches_stock_for_every_tile_remainder(dtype):
    for width in range(1, 70):
        keywords = dict(hidden_layer_sizes=(width, 70 - width), batch_size=8 + width % 16)
        fits = fit_both(
            "labels", X.astype(dtype), activation="tanh", solver="sgd", max_iter=1, **keywords
        )
        assert_same_fit(*fits, tolerance=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("batch_size", [16, 83])
def test_fit_matches_stock_for_blas_layers(batch_size):
    keywords = dict(hidden_layer_sizes=(400, 350), batch_size=batch_size, solver="sgd")
    assert_same_fit(*fit_both("three numbers", max_iter=1, **keywords))


@every_target
@pytest.mark.parametrize("batch_size", [200, 300, 900])
def test_sharded_batch_matches_stock_for_any_thread_count(target, batch_size, rng):
    x = rng.normal(size=(1001, 30))
    weights = rng.random(len(x))
    keywords = dict(hidden_layer_sizes=(50, 30), batch_size=batch_size, max_iter=2)
    compiled, stock = fit_both(target, x, weights, **keywords)
    assert_same_fit(compiled, stock)
    fastopt.set_num_threads(1)
    assert fit_both(target, x, weights, **keywords)[0].loss_curve_ == compiled.loss_curve_


@pytest.mark.parametrize("target", ["one number", "five classes"])
@pytest.mark.parametrize(
    ("feature_count", "layers", "batch_size"),
    [(431, (101,), 200), (300, (150, 3), 97), (1100, (41, 1, 20), 450), (42_001, (1,), 130)],
    ids=str,
)
def test_wide_network_matches_stock_for_any_thread_count(
    target, feature_count, layers, batch_size, dtype, rng
):
    x = rng.normal(size=(batch_size + 61, feature_count)).astype(dtype)  # the last batch is short
    keywords = dict(hidden_layer_sizes=layers, batch_size=batch_size, max_iter=2)
    keywords |= dict(activation="tanh", solver="sgd")
    compiled, stock = fit_both(target, x, **keywords)
    assert_same_fit(compiled, stock, tolerance=500 * np.finfo(dtype).eps)
    fastopt.set_num_threads(1)
    np.testing.assert_equal(fit_both(target, x, **keywords)[0].coefs_, compiled.coefs_)


def make_unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[::-1, ::-2],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        lambda x: x[:, :1],
        lambda x: x.round().astype(int),
        lambda x: x.astype(">f8"),
        lambda x: x.tolist(),
        make_unaligned,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
    ],
)
def test_fit_matches_stock_for_input_layouts_and_types(convert, shuffle):
    assert_same_fit(*fit_both("five classes", convert(X), shuffle=shuffle))


@pytest.mark.parametrize("layers", [(), (1,), (40,)], ids=str)
def test_fit_matches_stock_for_wide_sparse_input(layers):
    x = scipy.sparse.random(len(X), 3000, 0.01, "csr", random_state=0)
    assert_same_fit(*fit_both("two classes", x, hidden_layer_sizes=layers, early_stopping=True))


@pytest.mark.parametrize("target", ["two classes", "five classes"])
@every_activation
@pytest.mark.parametrize("scale", [1e-8, 30, 1e4])
def test_fit_matches_stock_for_tiny_inputs_and_saturated_units(target, activation, scale):
    keywords = dict(activation=activation, solver="sgd", learning_rate_init=1e-12, max_iter=1)
    assert_same_fit(*fit_both(target, X * scale, **keywords), tolerance=1e-5)


@pytest.mark.parametrize("activation", ["logistic", "tanh"])
def test_activations_are_accurate_to_6_ulps(activation, dtype):
    """With one sample and a target of 0, a step of SGD moves each output weight by its input."""
    sizes = np.geomspace(1e-30, 80, 2000)
    z = np.concatenate([-sizes, [0], sizes, np.linspace(-20, 20, 999)]).astype(dtype)
    model = fastopt.sklearn.MLPRegressor(
        hidden_layer_sizes=len(z), activation=activation, solver="sgd", momentum=0, alpha=0
    )
    model.set_params(learning_rate_init=1).partial_fit(np.zeros((1, 1), dtype), [0])
    model.intercepts_[0][:], model.coefs_[1][:], model.intercepts_[1][:] = z, 0, -1
    model.partial_fit(np.zeros((1, 1), dtype), [0])
    z = z.astype(float)
    expected = np.tanh(z) if activation == "tanh" else 1 / (1 + np.exp(-z))
    np.testing.assert_allclose(model.coefs_[1][:, 0], expected, rtol=6 * np.finfo(dtype).eps)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_activation
def test_divergence_raises_stock_error(activation):
    model = fastopt.sklearn.MLPRegressor(activation=activation, solver="sgd", max_iter=50)
    with pytest.raises(ValueError, match="non-finite parameter weights"):
        model.set_params(learning_rate_init=1e9, n_iter_no_change=50).fit(X, SIGNALS)


def test_warnings_and_verbose_output_match_stock(capsys):
    with pytest.warns(UserWarning, match="clipped") as caught:
        assert_same_fit(*fit_both("one number", batch_size=1000, verbose=True))
    assert sum("clipped" in str(warning.message) for warning in caught) == 2
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 8
    assert lines[:4] == lines[4:]


@pytest.fixture
def default_sigint_handler():
    """A shell's background job starts with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_stops_between_batches(rng):
    x, y = rng.normal(size=(1_000_000, 1)), rng.normal(size=1_000_000)
    keywords = dict(hidden_layer_sizes=9000, batch_size=1, shuffle=False, random_state=0)
    model = fastopt.sklearn.MLPRegressor(max_iter=1, **keywords).partial_fit(x[:1], y[:1])

    def interrupt_after_first_update(before):
        while model.intercepts_[1][0] == before:
            time.sleep(0.001)
        _thread.interrupt_main()

    thread = threading.Thread(target=interrupt_after_first_update, args=[model.intercepts_[1][0]])
    thread.start()
    with pytest.warns(UserWarning, match="interrupted by user"):
        model.partial_fit(x[1:], y[1:])
    thread.join()
    steps = model._optimizer.t
    assert 1 < steps < len(x)
    uninterrupted = fastopt.sklearn.MLPRegressor(**keywords).partial_fit(x[:steps], y[:steps])
    np.testing.assert_array_equal(model.coefs_[0], uninterrupted.coefs_[0])
