"""Default hyperparameters train real models on which the textbook constants fail."""

import copy
import dataclasses
from statistics import geometric_mean

import numpy as np
import pytest
from models import train_autoencoder, train_deep_network
from support import assert_same_bits, call_step_function, create_state

import fastopt
from fastopt import reference


@pytest.mark.parametrize(
    ("train", "cls"), [(train_autoencoder, fastopt.Adam), (train_deep_network, fastopt.RMSProp)]
)
def test_defaults_train_as_well_as_torch_preset_and_better_than_textbook_preset(train, cls):
    """The loss ratio to the torch preset varies by up to 6% for one seed, and under 2% for ten."""

    def compute_mean_loss(create, *library):
        return geometric_mean(train(create(*library, lr=1e-3), seed) for seed in range(10))

    threshold = 1.1 * compute_mean_loss(cls.like, "torch")
    assert compute_mean_loss(cls) <= threshold < compute_mean_loss(cls.like, "textbook")


def test_adam_converges_with_tiny_gradients():
    w, opt = np.zeros(1), fastopt.Adam(0.01)
    for _ in range(1000):
        opt.step(w, 1e-6 * (w - 1))
    assert w == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "eps_mode", "eps"),
    [
        *[(name, "inside", 1e-16) for name in ("RMSProp", "Adam")],
        *[(name, "outside", 1e-8) for name in ("RMSProp", "Adam")],
        ("Adam", "hat", 1e-8),
        ("Adagrad", "inside", 1e-20),
        ("Adagrad", "outside", 1e-10),
    ],
)
def test_default_eps_depends_on_eps_mode_in_classes_and_functions(name, eps_mode, eps):
    g, cls = np.logspace(-12, -6, 7), getattr(fastopt, name)
    assigned = cls()
    assigned.eps_mode = eps_mode
    assert cls(eps_mode=eps_mode).eps == assigned.eps == eps
    for module in fastopt, reference:
        actual, expected = np.zeros((2, 7))
        variant = name, {"eps_mode": eps_mode}
        call_step_function(module, variant, actual, g, create_state(variant, g))
        call_step_function(module, variant, expected, g, create_state(variant, g), eps=eps)
        assert_same_bits(actual, expected)


def test_textbook_preset_has_expected_hyperparameters():
    assert repr(fastopt.RMSProp.like("textbook")) == "RMSProp(lr=0.001, beta=0.999, eps=1e-08)"
    assert fastopt.Adam.like("textbook").eps == fastopt.AdamW.like("textbook").eps == 1e-8
    assert fastopt.Adagrad.like("textbook").eps == 1e-10
    assert fastopt.Momentum.like("textbook").form == "ewma"


@pytest.mark.parametrize("replace", [copy.replace, dataclasses.replace])
@pytest.mark.parametrize(("cls", "expected"), [(fastopt.Adagrad, 1e-10), (fastopt.Adam, 1e-8)])
def test_replace_recomputes_default_eps_and_keeps_explicit_eps(replace, cls, expected):
    assert replace(cls(), eps_mode="outside").eps == expected
    assert replace(cls(eps=1e-16), eps_mode="outside").eps == 1e-16


def test_default_eps_passed_to_another_optimizer_is_explicit():
    assert fastopt.Adam(eps=fastopt.Adagrad().eps).eps == 1e-20
