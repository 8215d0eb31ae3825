"""An optimizer declaration that is inconsistent with its kernel raises at class definition."""

import dataclasses
from typing import Literal

import numpy as np
import pytest

import fastopt
from fastopt._spec import SQUARE_AVG, VELOCITY, Fraction, StateSpec, fused

BETAS = [("beta1", Fraction, 0.9), ("beta2", Fraction, 0.99)]


def declare_optimizer(kernel, states, fields):
    cls = dataclasses.make_dataclass("Declared", fields, bases=(fastopt.Optimizer,))
    return fused(kernel, *states)(cls)


def test_declaration_consistent_with_kernel_matches_builtin_optimizer():
    actual, expected = np.ones((2, 3))
    declare_optimizer("lion", [VELOCITY], BETAS[::-1])(lr=0.5).step(actual, [1, 0, -1])
    fastopt.Lion(lr=0.5).step(expected, [1, 0, -1])
    assert actual.tolist() == expected.tolist() == [0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("kernel", "states", "fields", "pattern"),
    [
        ("tiger", [], [], "no kernel 'tiger'"),
        ("lion", [], BETAS, "has 'velocity' always"),
        ("lion", [StateSpec("velocity", when="beta1")], BETAS, "has 'velocity' always"),
        ("lion", [VELOCITY, SQUARE_AVG], BETAS, r"has the states \('velocity',\)"),
        ("lion", [VELOCITY, StateSpec("count", is_per_weight=False)], BETAS, "has the states"),
        ("lion", [StateSpec("velocity", initial_value_name="first")], BETAS, r"name \['first'\]"),
        ("lion", [VELOCITY], BETAS[:1], "reads the hyperparameter 'beta2'"),
        ("lion", [VELOCITY], [*BETAS, ("beta3", Fraction, 0)], r"\['beta3'\].*does not read"),
        (
            "momentum",
            [VELOCITY],
            [("beta", Fraction, 0), ("form", Literal["sum"], "sum"), ("nesterov", bool, False)],
            "choices of 'form'",
        ),
    ],
)
def test_declaration_inconsistent_with_kernel_raises(kernel, states, fields, pattern):
    with pytest.raises(TypeError, match=pattern):
        declare_optimizer(kernel, states, fields)
