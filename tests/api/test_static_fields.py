"""Dataclass fields that contain no array are static fields, and are not trained."""

import dataclasses
import enum
import pathlib
from typing import Any

import numpy as np
import pytest
from support import assert_raises_atomically

import fastopt

pytestmark = pytest.mark.filterwarnings("error")


class Mode(enum.Enum):
    TRAIN = "train"


@dataclasses.dataclass
class Config:
    dropout: float = 0.1
    widths: tuple[int, ...] = (3, 4)


@dataclasses.dataclass
class Model:
    W: Any
    extra_field: Any = None


STATIC_VALUES = {
    "float": 0.1,
    "zero": 0.0,
    "NumPy float": np.float32(0.1),
    "complex": 1j,
    "tuple of ints": (3, 3),
    "tuple of floats": (0.9, 0.999),
    "empty tuple": (),
    "list of strings": ["relu", "tanh"],
    "dict": {"dropout": 0.1, "name": "dense"},
    "set": frozenset({1, 2}),
    "Enum": Mode.TRAIN,
    "Generator": np.random.default_rng(0),
    "dtype": np.dtype("f4"),
    "path": pathlib.PurePath("weights"),
    "dataclass": Config(),
}
every_static_value = pytest.mark.parametrize(
    "static_value", STATIC_VALUES.values(), ids=STATIC_VALUES
)
every_gradient_placeholder = pytest.mark.parametrize(
    "is_copied_to_grads", [False, True], ids=["None", "equal"]
)


@every_static_value
@every_gradient_placeholder
def test_step_ignores_static_field(static_value, is_copied_to_grads):
    model, opt = Model(np.zeros(1), static_value), fastopt.Momentum(1, 0.5, form="sum")
    grads = Model(np.ones(1), static_value if is_copied_to_grads else None)
    opt.step([model], [grads])
    resumed = fastopt.Momentum()
    resumed.load_state_dict(opt.state_dict())
    resumed.adapt([model])
    resumed.step([model], [grads])
    assert model.W == -1 - 1.5
    assert model.extra_field is static_value


@every_static_value
@every_gradient_placeholder
def test_ewma_step_ignores_static_field(static_value, is_copied_to_grads):
    average = Model(np.zeros(1), static_value)
    fastopt.ewma_step(
        average, Model(np.ones(1), static_value if is_copied_to_grads else None), beta=0.75
    )
    assert average.W == 0.25
    assert average.extra_field is static_value


def test_gradient_dataclass_may_keep_static_field_defaults():
    @dataclasses.dataclass
    class Dense:
        W: np.ndarray
        dropout: float = 0.1
        kernel: tuple[int, int] = (3, 3)
        mode: Mode = Mode.TRAIN
        config: Config = dataclasses.field(default_factory=Config)

    model = Dense(np.zeros(2))
    opt = fastopt.SGD(1, clip_norm=10)
    opt.step(model, Dense(np.array([3, 4])))
    assert (model.W.tolist(), opt.last_norm) == ([-3, -4], 5)


def test_static_field_may_change_between_steps():
    model, opt = Model(np.zeros(1), 0.5), fastopt.Adam(1)
    for dropout in 0.5, 0.25, 0.0:
        model.extra_field = dropout
        opt.step(model, dataclasses.replace(model, W=np.ones(1)))
    assert model.W.item() == pytest.approx(-3)


def test_static_field_gradient_may_alternate_between_none_and_equal_value():
    model, opt = Model(np.zeros(1), (0.1, 0.2)), fastopt.SGD(1)
    for placeholder in None, (0.1, 0.2), None:
        opt.step(model, Model(np.ones(1), placeholder))
    assert model.W == -3


def test_decay_mask_is_not_evaluated_for_static_field():
    mask_calls = []
    model, opt = (
        Model(np.zeros(1), 0.1),
        fastopt.AdamW(decay_mask=lambda key, _: mask_calls.append(key)),
    )
    opt.step(model, Model(np.ones(1), 0.1))
    assert mask_calls == ["W"]


@pytest.mark.parametrize("has_prior_step", [False, True])
@pytest.mark.parametrize(
    ("static_value", "gradient"),
    [(0.1, 0.3), (0.1, np.array(0.3)), (np.float32(0.5), np.float32(2)), ((0.1, 0.2), (0.1, 0.5))],
)
def test_static_field_with_different_gradient_value_raises(static_value, gradient, has_prior_step):
    model, opt = Model(np.zeros(1), static_value), fastopt.Adam()
    if has_prior_step:
        opt.step(model, Model(np.ones(1), static_value))
    with assert_raises_atomically("extra_field", opt, model.W):
        opt.step(model, Model(np.ones(1), gradient))
    with assert_raises_atomically("extra_field", model.W):
        fastopt.ewma_step(model, Model(np.ones(1), gradient))


@pytest.mark.parametrize("wrap", [lambda b: b, lambda b: (b,), lambda b: {"b": [b]}, Model])
def test_array_field_is_trained_when_gradient_equals_parameter(wrap):
    b = np.array(2.0)
    model = Model(np.zeros(1), wrap(b))
    fastopt.SGD(0.25).step(model, Model(np.ones(1), wrap(b.copy())))
    assert b == 1.5


def test_python_scalar_in_dict_raises():
    params = {"W": np.zeros(1), "b": 0.1}
    with assert_raises_atomically(r"params\['b'\] is a number", params["W"]):
        fastopt.SGD().step(params, {"W": np.ones(1), "b": 0.1})
