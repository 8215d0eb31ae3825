"""Each preset against the real library: 60 steps in float64 with a varying learning rate."""

import os
import pickle

import numpy as np
import pytest
from support import assert_raises_atomically

import fastopt

STEP_COUNT = 60
INITIAL_WEIGHTS = np.linspace(-1, 1, 40) * 1e-3


def cyclic_schedule(steps):
    return 2.0**-6 * (1 + steps % 7)  # exact in float32, the dtype Keras stores it in


def make_gradients():
    rng = np.random.default_rng(0)
    magnitudes = np.logspace(-8, 1, INITIAL_WEIGHTS.size)
    return [magnitudes * rng.normal(0.5, 1, INITIAL_WEIGHTS.size) for _ in range(STEP_COUNT)]


def assert_final_weights_match(opt, expected, tolerance=1e-11):
    w, path_length = INITIAL_WEIGHTS.copy(), 0
    opt.lr = cyclic_schedule
    for g in make_gradients():
        before = w.copy()
        opt.step(w, g)
        path_length += abs(w - before)
    assert (abs(w - expected) / path_length).max() < tolerance


DECAY = {"weight_decay": 0.05}


@pytest.mark.parametrize(
    ("name", "keywords", "library_name", "library_keywords"),
    [
        ("SGD", DECAY, "SGD", {}),
        ("Momentum", {}, "SGD", {"momentum": 0.9}),
        ("Momentum", {"nesterov": True, **DECAY}, "SGD", {"momentum": 0.9}),
        ("RMSProp", {}, "RMSprop", {}),
        ("RMSProp", {"centered": True, "momentum": 0.8, **DECAY}, "RMSprop", {}),
        ("Adam", {}, "Adam", {}),
        ("Adam", {"amsgrad": True, **DECAY}, "Adam", {}),
        ("AdamW", {}, "AdamW", {}),
        ("Adagrad", {}, "Adagrad", {}),
        ("Adagrad", DECAY, "Adagrad", {}),
        *[(n, k, n, {}) for n in ("Adadelta", "Adamax", "NAdam", "RAdam") for k in ({}, DECAY)],
    ],
)
def test_torch_preset_matches_torch(torch, name, keywords, library_name, library_keywords):
    w, opt = torch.tensor(INITIAL_WEIGHTS), getattr(fastopt, name).like("torch", **keywords)
    library_opt = getattr(torch.optim, library_name)([w], **keywords, **library_keywords)
    assert opt.lr == library_opt.defaults["lr"]
    for steps, g in enumerate(make_gradients()):
        w.grad, library_opt.param_groups[0]["lr"] = torch.tensor(g), cyclic_schedule(steps)
        library_opt.step()
    assert_final_weights_match(opt, w.numpy())


@pytest.mark.parametrize(
    ("name", "keywords", "library_name", "library_keywords"),
    [
        ("SGD", {}, "sgd", {}),
        ("Momentum", {}, "sgd", {"momentum": 0.9}),
        ("Momentum", {"nesterov": True}, "sgd", {"momentum": 0.9}),
        ("RMSProp", {}, "rmsprop", {}),
        ("RMSProp", {"centered": True, "momentum": 0.8}, "rmsprop", {}),
        ("Adam", {}, "adam", {}),
        ("AdamW", {}, "adamw", {}),
        ("Adagrad", {}, "adagrad", {}),
        ("Adadelta", DECAY, "adadelta", {}),
        *[(name, {}, name.lower(), {}) for name in ("Adadelta", "Adamax", "NAdam", "RAdam")],
        ("Lion", {}, "lion", {}),
    ],
)
def test_optax_preset_matches_optax(name, keywords, library_name, library_keywords):
    optax = pytest.importorskip("optax")
    pytest.importorskip("jax").config.update("jax_enable_x64", True)
    library_opt = getattr(optax, library_name)(cyclic_schedule, **keywords, **library_keywords)
    w, state = INITIAL_WEIGHTS, library_opt.init(INITIAL_WEIGHTS)
    for g in make_gradients():
        updates, state = library_opt.update(g, state, w)
        w = optax.apply_updates(w, updates)
    assert_final_weights_match(getattr(fastopt, name).like("optax", **keywords), np.asarray(w))


@pytest.mark.parametrize(
    ("name", "keywords", "library_name", "library_keywords"),
    [
        ("SGD", DECAY, "SGD", {}),
        ("Momentum", {}, "SGD", {"momentum": 0.9}),
        ("Momentum", {"nesterov": True}, "SGD", {"momentum": 0.9}),
        ("RMSProp", {}, "RMSprop", {}),
        ("RMSProp", {"centered": True, "momentum": 0.8, **DECAY}, "RMSprop", {}),
        ("Adam", {}, "Adam", {}),
        ("Adam", {"amsgrad": True, **DECAY}, "Adam", {}),
        ("AdamW", {}, "AdamW", {}),
        ("Adagrad", {}, "Adagrad", {}),
        ("Adadelta", DECAY, "Adadelta", {}),
        ("Adamax", {}, "Adamax", {}),
        ("NAdam", {}, "Nadam", {}),
        ("Lion", DECAY, "Lion", {}),
    ],
)
def test_keras_preset_matches_keras(name, keywords, library_name, library_keywords):
    os.environ["KERAS_BACKEND"] = "torch"
    pytest.importorskip("torch")
    keras = pytest.importorskip("keras")
    w = keras.Variable(INITIAL_WEIGHTS, dtype="float64")
    opt = getattr(fastopt, name).like("keras", **keywords)
    library_opt = getattr(keras.optimizers, library_name)(**keywords, **library_keywords)
    assert opt.lr == pytest.approx(library_opt.learning_rate.value.item())
    for steps, g in enumerate(make_gradients()):
        library_opt.learning_rate = cyclic_schedule(steps)
        library_opt.apply([keras.ops.convert_to_tensor(g, "float64")], [w])
    # Keras rounds to float32 in each of the 60 steps; the largest error is in 1 − β₂ᵗ.
    assert_final_weights_match(opt, w.value.detach().numpy(), 1e-4 if "Adam" in name else 1e-5)


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam"])
def test_sklearn_preset_matches_sklearn(name):
    from sklearn.neural_network import MLPRegressor
    from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

    w, opt = INITIAL_WEIGHTS.copy(), getattr(fastopt, name).like("sklearn")
    library_opt = (
        AdamOptimizer([w]) if name == "Adam" else SGDOptimizer([w], momentum=0.9 * (name != "SGD"))
    )
    assert opt.lr == MLPRegressor().learning_rate_init
    for steps, g in enumerate(make_gradients()):
        library_opt.learning_rate = library_opt.learning_rate_init = cyclic_schedule(steps)
        library_opt.update_params([w], [g])
    assert_final_weights_match(opt, w)


def test_lazy_rows_match_torch_sparse_adam(rng):
    torch = pytest.importorskip("torch")
    table = rng.normal(size=(200, 8))
    tensor = torch.tensor(table)
    opt, library_opt = fastopt.Adam(0.01, eps_mode="hat"), torch.optim.SparseAdam([tensor], 0.01)
    for _ in range(STEP_COUNT):
        indices = rng.integers(200, size=50)
        values = rng.normal(size=(50, 8)) * np.logspace(-8, 1, 8)
        opt.step(table, fastopt.Rows(indices, values, lazy=True))
        tensor.grad = torch.sparse_coo_tensor(
            indices[None], values, (200, 8), check_invariants=True
        )
        library_opt.step()
    np.testing.assert_allclose(table, tensor.numpy(), rtol=0, atol=1e-13)


def test_keywords_override_preset():
    opt = fastopt.RMSProp.like("torch", beta=0.5)
    assert (opt.lr, opt.beta, opt.eps_mode) == (0.01, 0.5, "outside")


@pytest.mark.parametrize(
    ("cls", "library", "keywords", "pattern"),
    [
        (fastopt.Adam, "pytorch", {}, "'pytorch'.*textbook, torch, optax, keras, sklearn"),
        (fastopt.RMSProp, "sklearn", {}, "no RMSProp.*torch, optax, keras"),
        (fastopt.Lion, "torch", {}, "no Lion.*optax, keras"),
        (fastopt.RAdam, "keras", {}, "no RAdam.*torch, optax"),
        (fastopt.Adam, "optax", {"amsgrad": True}, "amsgrad.*bias correction"),
        (fastopt.Adam, "sklearn", {"weight_decay": 0.1}, "alpha"),
    ],
)
def test_unsupported_preset_raises(cls, library, keywords, pattern):
    with pytest.raises(ValueError, match=pattern):
        cls.like(library, **keywords)


@pytest.mark.parametrize("library", ["optax", "keras", "sklearn"])
def test_complex_parameter_raises_when_library_uses_different_formula(library):
    w, opt = np.zeros(1, complex), fastopt.Adam.like(library, lr=1)
    for optimizer in opt, pickle.loads(pickle.dumps(opt)):
        with assert_raises_atomically("complex.*allow_complex=True", optimizer, w):
            optimizer.step(w, [3 + 4j])
    opt.allow_complex = True
    opt.step(w, [3 + 4j])
    assert w == pytest.approx(-1 - 1j, rel=1e-5)


@pytest.mark.parametrize(("library", "reason"), [("optax", "next step"), ("keras", "equally")])
def test_unsupported_schedule_free_preset_error_states_reason(library, reason):
    with pytest.raises(ValueError, match=reason):
        fastopt.ScheduleFreeAdamW.like(library)
