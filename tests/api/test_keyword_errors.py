"""Error hints for other libraries' keywords. Following a hint reproduces that library's result."""

import dataclasses

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor

import fastopt
from fastopt import SGD, Adadelta, Adagrad, Adam, Momentum, RMSProp

GRADIENTS = np.random.default_rng(0).normal(size=(10, 4))


def get_error_hint(cls, library, name):
    with pytest.raises(TypeError, match=f"{cls.__name__} has no hyperparameter '{name}'") as caught:
        cls.like(library, **{name: 0.5}) if library else cls(**{name: 0.5})
    return str(caught.value).split("; ", 1)[1]


def train_weights(opt):
    w = np.ones(4)
    for g in GRADIENTS:
        opt.step(w, g)
    return w


@pytest.mark.parametrize(
    ("cls", "library", "name", "expected_text", "unexpected_text"),
    [
        (Momentum, "sklearn", "alpha", "L2 penalty", "beta"),
        (Adam, "textbook", "alpha", "learning rate", "L2"),
        (RMSProp, "torch", "alpha", "beta", "learning rate"),
        (Momentum, "keras", "decay", "decay the learning rate", "beta"),
        (RMSProp, "keras", "decay", "decay the learning rate", "beta"),
        (RMSProp, "optax", "decay", "beta", "decay the learning rate"),
        (Momentum, None, "alpha", "in scikit-learn", "beta"),
        (Momentum, None, "decay", "Keras", "beta"),
        (Momentum, None, "momentum", 'form="sum"', "use Momentum"),
        (Adam, None, "epsilon", "like(library)", "it has"),
        (Adam, "keras", "clipnorm", 'clip_by="each"', "calls it"),
        (Adam, "keras", "global_clipnorm", "clip_norm", "each"),
        (Adam, "optax", "eps_root", "single eps", "calls it"),
    ],
)
def test_hint_explains_keyword_as_defined_by_library(
    cls, library, name, expected_text, unexpected_text
):
    assert expected_text in get_error_hint(cls, library, name)
    assert unexpected_text not in get_error_hint(cls, library, name)


@pytest.mark.parametrize(
    ("cls", "library", "name"),
    [
        (Adadelta, None, "momentum"),
        (Momentum, None, "rho"),
        (Momentum, "torch", "decay"),
        (RMSProp, "keras", "alpha"),
        (RMSProp, "optax", "nesterov"),
        (RMSProp, None, "beta_1"),
    ],
)
def test_hint_lists_all_hyperparameters_when_keyword_has_no_equivalent(cls, library, name):
    names = [field.name for field in dataclasses.fields(cls)]
    assert get_error_hint(cls, library, name) == f"it has {', '.join(names)}"


def test_hint_names_each_library_when_none_is_specified():
    optax_hint, keras_hint = get_error_hint(RMSProp, None, "decay").split("; ")
    assert optax_hint.startswith("in optax")
    assert keras_hint.startswith("Keras")


def test_preset_passes_foreign_keyword_to_subclass_that_accepts_it():
    class PenalizedAdam(Adam):
        def __init__(self, alpha, **keywords):
            self.alpha = alpha
            super().__init__(**keywords)

    assert PenalizedAdam.like("sklearn", alpha=0.5).alpha == 0.5


def test_hint_for_alpha_reproduces_sklearn(rng):
    x, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 2))
    estimator = MLPRegressor(hidden_layer_sizes=(), solver="sgd", alpha=0.5, momentum=0)
    estimator.partial_fit(x, y)
    w, b = estimator.coefs_[0].copy(), estimator.intercepts_[0].copy()
    dy = (x @ w + b - y) / len(x)
    SGD.like("sklearn").step([w, b], [x.T @ dy + 0.5 * w / len(x), dy.sum(axis=0)])
    estimator.partial_fit(x, y)
    np.testing.assert_allclose(w, estimator.coefs_[0], rtol=1e-12)
    np.testing.assert_allclose(b, estimator.intercepts_[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "library_keywords", "cls", "fastopt_keywords"),
    [
        ("RMSprop", {"alpha": 0.5}, RMSProp, {"beta": 0.5}),
        ("Adadelta", {"rho": 0.5}, Adadelta, {"beta": 0.5}),
        ("Adagrad", {"lr_decay": 0.5}, Adagrad, {"lr": lambda steps: 0.01 / (1 + 0.5 * steps)}),
        (
            "Adam",
            {"weight_decay": 0.5, "decoupled_weight_decay": True},
            Adam,
            {"weight_decay": 0.5, "decay_mode": "decoupled"},
        ),
    ],
)
def test_hinted_keywords_reproduce_torch(name, library_keywords, cls, fastopt_keywords, torch):
    w = torch.ones(4)
    library_opt = getattr(torch.optim, name)([w], **library_keywords)
    for g in GRADIENTS:
        w.grad = torch.tensor(g)
        library_opt.step()
    np.testing.assert_allclose(
        train_weights(cls.like("torch", **fastopt_keywords)), w.numpy(), rtol=1e-12
    )


@pytest.mark.parametrize(
    ("name", "library_keywords", "cls", "fastopt_keywords"),
    [
        ("rmsprop", {"decay": 0.5}, RMSProp, {"beta": 0.5}),
        ("rmsprop", {"eps": 1, "eps_in_sqrt": False}, RMSProp, {"eps": 1, "eps_mode": "outside"}),
        ("adam", {"eps": 0, "eps_root": 0.5}, Adam, {"eps": 0.5, "eps_mode": "inside"}),
        ("adam", {"nesterov": True}, fastopt.NAdam, {}),
    ],
)
def test_hinted_keywords_reproduce_optax(name, library_keywords, cls, fastopt_keywords):
    library_opt, w = (
        getattr(pytest.importorskip("optax"), name)(0.01, **library_keywords),
        np.ones(4, np.float32),
    )
    state = library_opt.init(w)
    for g in GRADIENTS.astype(np.float32):
        update, state = library_opt.update(g, state)
        w = w + update
    np.testing.assert_allclose(
        train_weights(cls.like("optax", lr=0.01, **fastopt_keywords)), w, rtol=1e-5
    )
