"""lr="auto" converges and does not diverge. benchmarks/learning measures its speed."""

import dataclasses
import functools
from itertools import pairwise

import numpy as np
import pytest
from support import CLASSES, Sign

import fastopt
from fastopt import SGD, SOAP, Adam, Momentum, Muon, NAdam, RMSProp, Rows, ScheduleFreeAdamW

pytestmark = pytest.mark.filterwarnings("error")

STEPS = 300


@dataclasses.dataclass
class CustomSGD(fastopt.Optimizer):
    lr: float = 0.01

    def direction(self, w, g, state, t):
        return g, {}


MAIN_CLASSES = [Adam, NAdam, ScheduleFreeAdamW, Muon, SOAP, RMSProp, SGD, Momentum]
BUILTIN_CLASSES = [*CLASSES, ScheduleFreeAdamW, Muon, SOAP]
ALL_CLASSES = [*BUILTIN_CLASSES, Sign, CustomSGD]


def create_auto_optimizer(cls, steps=STEPS):
    return cls("auto") if cls is ScheduleFreeAdamW else cls("auto", total_steps=steps)


class Network:
    """Fits a smooth function of variance 1. Its weights are `unit` times those that it uses."""

    x = np.random.default_rng(0).uniform(-1, 1, (512, 4))
    y = np.sin(x @ [[2], [1], [0], [-1]]) + np.cos(2 * x[:, 2:3])
    y = (y - y.mean()) / y.std()

    def __init__(self, unit=1.0, seed=1):
        self.unit, self.rng = unit, np.random.default_rng(seed)
        shapes = pairwise([4, 24, 1])
        (v, a), (w, b) = ((self.rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in shapes)
        self.params = [unit * array for array in (v, a, w, b)]

    def compute_errors(self, params, rows=slice(None)):
        v, a, w, b = (array / self.unit for array in params)
        hidden = np.tanh(self.x[rows] @ v + a)
        return hidden, hidden @ w + b - self.y[rows]

    def compute_gradients(self):
        rows = self.rng.integers(len(self.x), size=64)
        hidden, error = self.compute_errors(self.params, rows)
        outer = error / (len(rows) * self.unit)
        inner = outer @ (self.params[2].T / self.unit) * (1 - hidden**2)
        return [self.x[rows].T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)]

    def compute_loss(self, params):
        return np.mean(self.compute_errors(params)[1] ** 2)


class LeastSquares:
    """Starts from zeros, with a loss of 1, and has a solution of about this size."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(200, 12)) * np.geomspace(0.5, 2, 12)
        self.curvature, self.solution = x.T @ x / 200, rng.normal(0, size, (12, 4))
        self.params = [np.zeros((12, 4))]

    def compute_gradients(self):
        return [self.curvature @ (self.params[0] - self.solution)]

    def compute_loss(self, params):
        error, start = params[0] - self.solution, self.solution
        return np.vdot(error, self.curvature @ error) / np.vdot(start, self.curvature @ start)


class NoisyLinear:
    """Has far more weights than a batch has examples, so its gradients are mostly noise."""

    def __init__(self, weights, bias):
        self.rng = np.random.default_rng(0)
        self.solution = self.rng.normal(0, 0.1, 200)
        self.params = [self.rng.normal(0, weights, 200), np.full(1, bias)]

    def compute_gradients(self):
        x = self.rng.normal(size=(16, 200))
        error = x @ (self.params[0] - self.solution) + self.params[1]
        return [error @ x / 16, error.mean(keepdims=True)]

    def compute_loss(self, params):
        return np.sum((params[0] - self.solution) ** 2) + params[1][0] ** 2


def train(model, opt, steps=STEPS):
    for _ in range(steps):
        opt.step(model.params, model.compute_gradients())
    is_averaging = isinstance(opt, ScheduleFreeAdamW)
    return model.compute_loss(opt.averaged(model.params) if is_averaging else model.params)


@functools.cache
def get_trained_weights():
    model = Network()
    assert train(model, Adam(0.03, total_steps=2000), 2000) < 0.01
    return model.params


@pytest.mark.parametrize("cls", [Adam, ScheduleFreeAdamW, Muon, SOAP])
def test_auto_loss_is_closer_to_the_best_lr_than_to_the_default(cls):
    schedule_options = {"warmup_steps": 15} if cls is ScheduleFreeAdamW else {"total_steps": STEPS}
    best = min(train(Network(), cls(lr, **schedule_options)) for lr in (0.01, 0.03, 0.1, 0.3))
    default = train(Network(), cls())
    assert train(Network(), create_auto_optimizer(cls)) < np.sqrt(best * default) < default / 2


@pytest.mark.parametrize("cls", BUILTIN_CLASSES)
@pytest.mark.parametrize("total_steps", [None, STEPS])
def test_auto_loss_is_not_above_that_of_the_default_lr(cls, total_steps):
    actual = train(Network(), cls("auto", total_steps=total_steps))
    assert actual < 1.1 * train(Network(), cls())


@pytest.mark.parametrize("cls", [*MAIN_CLASSES, Sign])
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_auto_trains_weights_of_any_magnitude(cls, unit):
    baseline = cls(0.001) if cls is Sign else cls()
    assert train(Network(unit), create_auto_optimizer(cls)) < 1.1 * train(Network(), baseline)


@pytest.mark.parametrize("cls", [*MAIN_CLASSES, CustomSGD])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_auto_finds_a_solution_of_any_magnitude_from_zeros(cls, size):
    assert train(LeastSquares(size), create_auto_optimizer(cls)) < 1e-3


@pytest.mark.parametrize("cls", [SGD, Momentum, CustomSGD])
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_hypergradient_search_handles_any_loss_scale(cls, factor):
    model = LeastSquares(1)
    model.params = [np.ones((12, 4), np.float32)]
    model.curvature *= factor
    assert train(model, create_auto_optimizer(cls)) < 1e-3


@pytest.mark.parametrize("cls", MAIN_CLASSES)
@pytest.mark.parametrize("total_steps", [None, 200])
def test_auto_preserves_the_loss_of_a_trained_model(cls, total_steps):
    model, opt = Network(), cls("auto", total_steps=total_steps)
    model.params = [w.copy() for w in get_trained_weights()]
    before = model.compute_loss(model.params)
    losses = [train(model, opt, 5) for _ in range(40)]
    assert max(losses) < 2 * before
    assert np.median(losses[20:]) < 1.1 * before


@pytest.mark.parametrize("cls", [Adam, NAdam, ScheduleFreeAdamW, Muon, SOAP])
def test_auto_trains_a_network_initialized_near_zero(cls):
    """A median, as about one run in 14 of Adam stays on the plateau of the linear fit."""
    ratios = []
    for seed in range(5):
        model = Network(seed=seed)
        model.params = [w / 100 for w in model.params]
        ratios.append(train(model, create_auto_optimizer(cls)) / train(Network(seed=seed), cls()))
    assert np.median(ratios) < 0.5


@pytest.mark.parametrize("cls", [Adam, NAdam, ScheduleFreeAdamW])
@pytest.mark.parametrize("start", [(0, 0.0), (0, 0.01), (1e-4, 0.0)], ids=["zeros", "bias", "tiny"])
@pytest.mark.parametrize("total_steps", [None, 1000, 100_000])
def test_auto_leaves_zero_under_noise_and_long_runs(cls, start, total_steps):
    model, opt = NoisyLinear(*start), cls("auto", total_steps=total_steps)
    before = model.compute_loss(model.params)
    assert min(train(model, opt, 100) for _ in range(10)) < before / 10


@pytest.mark.parametrize("cls", [Adam, NAdam])
def test_auto_keeps_the_weights_of_a_sine_network_small(cls, rng):
    x = np.linspace(-1, 1, 64)[:, None]
    y, features = np.sign(np.sin(5 * x)), np.sin(30 * x @ rng.uniform(-1, 1, (1, 96)))
    start = [rng.uniform(-1, 1, (96, n)) / 120 for n in (96, 1)]
    v, w = params = [array.copy() for array in start]
    opt = create_auto_optimizer(cls)
    for _ in range(STEPS):
        phases = 30 * features @ v
        error = (np.sin(phases) @ w - y) / len(x)
        inner = 30 * error @ w.T * np.cos(phases)
        opt.step(params, [features.T @ inner, np.sin(phases).T @ error])
    assert np.mean((np.sin(phases) @ w - y) ** 2) < 0.05
    assert v.std() < 3 * start[0].std()


def test_auto_lr_depends_little_on_table_size():
    def get_lr(rows):
        rng, table, opt = (
            np.random.default_rng(0),
            np.zeros((rows, 8)),
            create_auto_optimizer(Adam, 100),
        )
        for _ in range(50):
            indices = rng.integers(rows, size=400)
            opt.step(table, Rows(indices, table[indices] - 0.1))
        return opt.current_lr

    assert get_lr(100_000) > get_lr(4000) / 2


def test_displacement_search_does_not_cancel_a_shared_lr_scale():
    learning_rates = []
    for scale in 1, 0.05:
        opt = Adam("auto", total_steps=STEPS, groups={"*": {"lr_scale": scale}})
        train(Network(), opt, STEPS // 2)
        learning_rates.append(opt.current_lr)
    assert learning_rates[1] < 1.5 * learning_rates[0]


def test_auto_escapes_the_saddle_of_a_factorization(rng):
    target = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 200))
    tables, opt = (
        [rng.normal(0, 0.01, (200, 4)) for _ in range(2)],
        create_auto_optimizer(Adam, 800),
    )
    for _ in range(800):
        i, j = rng.integers(200, size=(2, 48))
        left, right = tables[0][i], tables[1][j]
        errors = ((left * right).sum(axis=1) - target[i, j])[:, None]
        opt.step(tables, [Rows(i, errors * right), Rows(j, errors * left)])
    assert np.var(tables[0] @ tables[1].T - target) < 0.2 * target.var()


@pytest.mark.parametrize("cls", ALL_CLASSES)
def test_zero_gradients_do_not_advance_the_search(cls):
    model, opt = Network(), cls("auto")
    zeros = [np.zeros_like(w) for w in model.params]
    for _ in range(2):
        lr = opt.current_lr
        for _ in range(STEPS):
            opt.step(model.params, zeros)
        assert opt.current_lr == lr
        train(model, opt, 10)
        assert opt.current_lr != lr


@pytest.mark.parametrize("cls", ALL_CLASSES)
@pytest.mark.parametrize("shape", [(1,), (30, 20)])
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("total_steps", [None, STEPS])
def test_auto_lr_stays_bounded_on_pure_noise(cls, shape, start, total_steps, rng):
    w, opt, max_step = np.full(shape, float(start)), cls("auto", total_steps=total_steps), 0
    for _ in range(STEPS):
        before = w.copy()
        opt.step(w, rng.normal(size=shape))
        max_step = max(max_step, np.abs(w - before).mean())
    assert 0 < max_step < 2


@pytest.mark.parametrize("cls", MAIN_CLASSES)
def test_auto_lr_stays_bounded_on_separable_classes(cls, rng):
    x = rng.normal(size=(100, 10))
    x *= np.sign(x[:, :1])
    w, opt = np.zeros((10, 2)), cls("auto")
    for _ in range(STEPS):
        error_probabilities = (1 - np.tanh(x @ w / 2)) / 2
        opt.step(w, -x.T @ error_probabilities / 100)
    assert np.mean(x @ w > 0) > 0.95
    assert np.abs(w).max() < 1000


@pytest.mark.parametrize("cls", MAIN_CLASSES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_skipped_nonfinite_gradients_do_not_change_the_lr(cls, bad):
    model, opt = Network(), cls("auto", on_nonfinite="skip")
    train(model, opt, 5)
    lr = opt.current_lr
    for _ in range(20):
        opt.step(model.params, [g * bad for g in model.compute_gradients()])
    assert opt.current_lr == lr
    assert train(model, opt) < 1.1 * train(Network(), cls())


def test_auto_lr_decays_without_total_steps():
    model, opt = Network(), Adam("auto")
    train(model, opt, 100)
    actual = opt.current_lr
    train(model, opt, 1900)
    assert actual / 30 < opt.current_lr < actual / 5


@pytest.mark.parametrize("cls", [Adam, SGD])
def test_auto_lr_is_independent_of_dict_order(cls):
    learning_rates = []
    for order in [0, 1, 2, 3], [3, 1, 0, 2]:
        model, opt = Network(), cls("auto")
        for _ in range(30):
            opt.step(
                {i: model.params[i] for i in order}, dict(enumerate(model.compute_gradients()))
            )
        learning_rates.append(opt.current_lr)
    assert learning_rates[0] == learning_rates[1]
