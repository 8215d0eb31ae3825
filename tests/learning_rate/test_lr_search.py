"""`lr="auto"` under projections, sparse and late gradients, outliers and changed options."""

import copy
import json

import numpy as np
import pytest

import fastopt

TARGET = np.linspace(-2, 2, 30)


def descend(optimizer, w, step_count, target=2.0):
    for _ in range(step_count):
        optimizer.step(w, w - target)
    return w


@pytest.mark.parametrize("is_dense", [False, True])
def test_few_active_rows_of_a_large_table_are_found(is_dense):
    table, rows = np.zeros((20_000, 4)), np.arange(7, 17)
    optimizer = fastopt.Adam("auto", total_steps=500)
    for _ in range(500):
        gradient = fastopt.Rows(rows, table[rows] - 2)
        optimizer.step(table, np.zeros_like(table) + gradient if is_dense else gradient)
    np.testing.assert_allclose(table[rows], 2, atol=0.01)


@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.NAdam, fastopt.RMSProp])
def test_reverted_updates_do_not_count_as_progress(cls):
    clipped, normalized = np.zeros(30), np.ones(30)
    optimizers = cls("auto"), cls("auto")
    for _ in range(400):
        descend(optimizers[0], clipped, 1, TARGET).clip(-1, 1, out=clipped)
        descend(optimizers[1], normalized, 1, TARGET)
        normalized /= np.linalg.norm(normalized)
    np.testing.assert_allclose(clipped, TARGET.clip(-1, 1), atol=0.02)
    assert max(optimizer.current_lr for optimizer in optimizers) < 10


@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.ScheduleFreeAdamW])
def test_search_converges_under_scipy_bounds(cls):
    result = pytest.importorskip("scipy.optimize").minimize(
        lambda x: (((x - TARGET) ** 2).sum() / 2, x - TARGET),
        np.zeros(30),
        jac=True,
        bounds=[(-1, 1)] * 30,
        method=fastopt.scipy.method(cls("auto")),
    )
    np.testing.assert_allclose(result.x, TARGET.clip(-1, 1), atol=0.02)


def test_late_parameter_warms_up_on_its_own():
    a, b, optimizer = np.zeros(10), np.full(10, 0.1), fastopt.Adam("auto")
    for _ in range(200):
        optimizer.step([a, b], [a - 2, None])
    optimizer.step([a, b], [a - 2, b - 0.101])
    assert 0 < b[0] - 0.1 < optimizer.current_lr / 10


def test_frozen_group_does_not_affect_the_search():
    def train(b_gradient, **keywords):
        params = {"a": np.full(40, 0.05), "b": np.full(9000, 50.0)}
        optimizer = fastopt.Adam("auto", **keywords)
        for _ in range(30):
            optimizer.step(params, {"a": params["a"] - 1, "b": b_gradient})
        return params["a"]

    frozen = train(np.ones(9000), groups={"b": {"lr_scale": 0}})
    np.testing.assert_array_equal(frozen, train(None))


@pytest.mark.parametrize("total_steps", [None, 500])
def test_assigning_total_steps_raises_the_learning_rate_gradually(total_steps):
    w, optimizer = np.zeros(5), fastopt.Adam("auto", total_steps=total_steps)
    descend(optimizer, w, 450)
    before, optimizer.total_steps = optimizer.current_lr, 3000
    assert optimizer.current_lr == pytest.approx(before)
    descend(optimizer, w, 100)
    assert before < optimizer.current_lr < 3 * before


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_gradient_does_not_overflow():
    w, optimizer = np.ones(5, np.float32), fastopt.Adam("auto")
    for _ in range(500):
        optimizer.step(w, np.ones(5, np.float32))
    assert optimizer.current_lr < 1e7


def test_small_sensitive_weight_limits_the_learning_rate():
    w, optimizer = np.array([250, 60, 120, 0.02]), fastopt.Adam("auto", total_steps=500)
    for _ in range(200):
        optimizer.step(w, (w - [251, 61, 121, 0.021]) * [1, 1, 1, 1e8])
        assert abs(w[3] - 0.021) < 0.02


def test_huge_gradient_leaves_a_checkpoint_that_loads():
    w, optimizer = np.ones(2), fastopt.Momentum("auto")
    optimizer.step(w, np.full(2, 1e200))
    assert copy.deepcopy(optimizer).current_lr == optimizer.current_lr > 0


def test_sgd_recovers_from_an_outlier_in_its_first_gradient():
    w, optimizer = np.zeros(3), fastopt.SGD("auto")
    optimizer.step(w, np.full(3, 1e8))
    np.testing.assert_allclose(descend(optimizer, w, 3000), 2, atol=1e-3)


@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.SGD])
def test_max_lr_bounds_every_array_and_is_stored(cls):
    params, optimizer = [np.full(9, 0.01), np.full(2, 50.0)], cls("auto", max_lr=0.002)
    for step in range(60):
        if step == 50:
            optimizer.max_lr = 0.001
        before = params[1].copy()
        optimizer.step(params, [np.ones_like(w) for w in params])
        assert 0 < (before - params[1]).max() < optimizer.max_lr * 1.001
    loaded = cls()
    loaded.load_state_dict(optimizer.state_dict())
    assert (loaded.max_lr, loaded.current_lr) == (0.001, optimizer.current_lr)


def test_max_lr_needs_auto():
    with pytest.raises(ValueError, match=r"max_lr=1 bounds"):
        fastopt.Adam(0.1, max_lr=1)


@pytest.mark.parametrize("index", [-1, 5])
def test_load_state_dict_raises_on_a_sample_index_out_of_range(index):
    descend(optimizer := fastopt.Adam("auto"), np.zeros(5), 3)
    saved = optimizer.state_dict()
    (record,) = json.loads(saved["parameters"].item())
    record["search"]["indices"][0] = index
    with pytest.raises(ValueError, match=r"indices in \[0, 5\)"):
        optimizer.load_state_dict(saved | {"parameters": np.array(json.dumps([record]))})


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_warm_start_continues_the_search():
    x, y = pytest.importorskip("sklearn.datasets").make_friedman1(600, random_state=0)
    estimator = fastopt.sklearn.MLPRegressor(
        solver=fastopt.Adam("auto"), max_iter=1, warm_start=True, random_state=0
    )
    for _ in range(60):
        estimator.fit(x, y)
    assert estimator.score(x, y) > 0.65


def test_gradient_spike_shortens_the_same_step_of_sgd():
    w, optimizer = np.ones(4), fastopt.SGD("auto")
    optimizer.step(w, np.full(4, 1e-3))
    first_step = 1 - w[0]
    before = w[0]
    optimizer.step(w, np.full(4, -1e3))
    assert 0 < w[0] - before < 4 * first_step


def test_lr_is_damped_during_an_overshoot_and_then_recovers():
    optimizer, learning_rates = fastopt.Adam("auto", total_steps=10**6), []
    for position, gradient in [(1, -1), (1.2, -1), (3, 1), (1.2, -1)]:
        for _ in range(60):
            optimizer.step(w := np.full(4, float(position)), np.full_like(w, gradient))
        learning_rates.append(optimizer.current_lr)
    _, before, during, after = learning_rates
    assert during == pytest.approx(before / 4, rel=0.1)
    assert after == pytest.approx(before, rel=0.1)


def generate_documented_learning_rates(w0, measurements, n):
    """The displacement-based search of docs/auto-rate.md, for one fully sampled array."""
    s = np.sqrt(abs(w0)).mean() ** 2
    candidate = 0.055 * np.quantile(abs(w0), 0.1, method="lower")
    length_factor = (500 / n) ** 0.4
    last_w, mean_descent, alignment, max_size, d, bound, m = w0, 0, 0, 0, 0, 0, 0
    for t, (w, g) in enumerate(measurements):
        if t < 0.6 * n and (t < 16 or t % 4 == 0):
            descent, update_descent = g @ (w0 - w), g @ (last_w - w)
            update_size = abs(g) @ abs(last_w - w)
            weight = max(0.27, 1 / (m + 1))
            mean_descent += weight * (descent - mean_descent)
            alignment += weight * (update_descent / (update_size or 1) - alignment)
            max_size = max(max_size, abs(g).sum())
            d = max(d, mean_descent / max_size)
            scale = max(s, min(20 * d, 0.85)) if d > s else s

            vote = 1 if descent >= 0 else -0.63 if update_descent < 0 else 0
            candidate *= np.exp(vote * 0.53 / (1 + (m / 9.5) ** 1.7))
            warmup = np.sqrt(min((t + 2) / min(0.21 * n, 400), 1))
            from_distance = 1.2 * d * max(length_factor, 1) * (1 + 1.1 * max(alignment, 0) ** 2)
            bound = max(bound, 0.4 * warmup * scale * length_factor, from_distance)
            overshoot = max(-mean_descent / max_size, 0)
            damping = min(1 + overshoot / (0.5 * d + 0.05 * scale), 4)
            lr = min(max(candidate, 9 * d), bound) / damping
            last_w, m = w, m + 1
        yield lr * (1 - (t + 1) / n)


@pytest.mark.parametrize("initial_scale", [0.001, 1])
@pytest.mark.parametrize("noise", [0, 3])
def test_search_follows_its_documentation(initial_scale, noise, rng):
    w, optimizer = rng.normal(0, initial_scale, 30), fastopt.Adam("auto", total_steps=200)
    initial, measurements, actual = w.copy(), [], []
    for _ in range(150):
        gradient = w - TARGET + noise * rng.normal(size=30)
        measurements.append((w.copy(), gradient))
        optimizer.step(w, gradient)
        actual.append(optimizer.current_lr)
    expected = list(generate_documented_learning_rates(initial, measurements, 200))
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
