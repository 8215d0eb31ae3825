"""Parameter containers: dataclasses, namedtuples, non-trainable leaves and temporary copies."""

import collections
import copy
import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import pytest
from support import assert_raises_atomically

import fastopt

ParamTuple, GradTuple = (
    collections.namedtuple("ParamTuple", "w b"),
    collections.namedtuple("GradTuple", "b w"),
)


@dataclasses.dataclass
class Layer:
    w: Any
    b: Any = None
    name: Any = "dense"
    width: Any = 1
    frozen: Any = False
    activation: Any = np.tanh

    def __call__(self, x):
        return self.activation(x * self.w)


@dataclasses.dataclass(frozen=True, slots=True)
class Grads:
    b: Any
    w: Any


CONTAINER_FACTORIES = {
    "dataclass": lambda w, b: Layer(w, b),
    "dataclass with None": lambda w, b: Layer(w, b, None, None, None, None),
    "other dataclass": lambda w, b: Grads(b, w),
    "namedtuple": lambda w, b: ParamTuple(w, b),
    "other namedtuple": lambda w, b: GradTuple(b, w),
    "dict": lambda w, b: {"b": b, "w": w},
}
PARAM_CONTAINERS = [kind for kind in CONTAINER_FACTORIES if kind != "dataclass with None"]


@pytest.mark.parametrize("first_type", PARAM_CONTAINERS)
@pytest.mark.parametrize("later_type", PARAM_CONTAINERS)
@pytest.mark.parametrize("grad_type", CONTAINER_FACTORIES)
def test_fields_are_matched_by_name_across_container_types(first_type, later_type, grad_type):
    w, b = np.ones((2, 1))
    opt = fastopt.Momentum(1, 0.5, weight_decay=0.5, decay_mask=lambda key, _: key != "b")
    opt.step([CONTAINER_FACTORIES[first_type](w, b)], [CONTAINER_FACTORIES[grad_type]([2], [4])])
    resumed = fastopt.Momentum()
    resumed.load_state_dict(opt.state_dict())
    for optimizer in opt, resumed:
        w[0], b[0] = -0.5, -1
        optimizer.step(
            [CONTAINER_FACTORIES[later_type](w, b)], [CONTAINER_FACTORIES[grad_type]([2], [4])]
        )
        assert (w, b) == (-0.25 - 1.5, -1 - 3)
    fastopt.ewma_step(
        CONTAINER_FACTORIES[first_type](w, b), CONTAINER_FACTORIES[grad_type]([3], [4]), beta=0
    )
    assert (w, b) == (3, 4)
    assert fastopt.global_norm(CONTAINER_FACTORIES[grad_type](w, b)) == 5


def test_namedtuple_is_matched_with_sequence_by_index():
    w, b = np.zeros((2, 1))
    opt = fastopt.Momentum(1, 0.5, form="sum")
    opt.step([w, b], GradTuple([1], [2]))
    opt.step(ParamTuple(w, b), GradTuple(b=[2], w=[1]))
    opt = copy.deepcopy(opt)
    opt.step(ParamTuple(w, b), ([1], [2]))
    opt.step((w, b), [[1], [2]])
    assert (w, b) == (-6.125, -12.25)


def test_gradient_mapping_may_include_static_fields():
    layer = Layer(np.zeros(1))
    fastopt.SGD(1).step(layer, dataclasses.asdict(Layer(np.ones(1))))
    assert layer.w == -1


def test_leaves_with_none_gradient_may_hold_any_value():
    params = {
        "w": np.zeros(1),
        "b": None,
        "counts": np.zeros(2, int),
        "dropout": 0.5,
        "rng": object(),
    }
    opt = fastopt.Adam(1, decay_mask=lambda key, w: w.ndim > 1, weight_decay=0.5)
    for step in range(3):
        opt.step(params, {**dict.fromkeys(params), "w": [1]})
        params.update(counts=np.zeros(step, "f4"), dropout="anything")
    opt, params["b"] = copy.deepcopy(opt), np.ones(1)
    opt.step(params, {**dict.fromkeys(params), "b": [1]})
    assert [*params["w"], *params["b"]] == pytest.approx([-3, 0])


@pytest.mark.parametrize(
    ("make_params", "grads", "pattern"),
    [
        (lambda w: Layer(w, 0.5), Layer([1], 0.1), r"params\['b'\] is a number.*np.array"),
        (lambda w: Layer(w), Layer([1], [1]), r"params\['b'\] is None.*give None"),
        (lambda w: Layer(w, 0), Layer([1], 0.1), r"extra \['b'\].*static field.*array"),
        (lambda w: Layer(w), {"w": [1]}, r"missing \['b'\].*give None"),
        (lambda w: Layer(w), [[1], None], "grads is of type list.*dataclass"),
        (lambda w: ParamTuple(w, None), [[1]], r"missing \[1\]"),
        (lambda w: [w, w.sum], [[1], [1]], r"params\[1\] is of type builtin"),
    ],
)
def test_mismatched_params_and_grads_raise(make_params, grads, pattern):
    w, opt = np.zeros(1), fastopt.Adam()
    with assert_raises_atomically(pattern, opt, w):
        opt.step(make_params(w), grads)


def test_static_field_replaced_by_array_raises():
    layer, opt = Layer(np.zeros(1)), fastopt.Adam()
    opt.step(layer, Layer([1]))
    layer.width = np.zeros(1)
    with assert_raises_atomically(r"extra \['width'\].*adapt", opt, layer.w):
        opt.step(layer, Layer([1], width=[1]))


def test_trained_parameter_is_validated_when_gradient_is_none():
    params, opt = [np.zeros(1), np.zeros(1)], fastopt.Adam()
    opt.step(params, [[1], [1]])
    with assert_raises_atomically(r"params\[1\] has shape \(2,\)", opt):
        opt.step([params[0], np.zeros(2)], [[1], None])


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "step",
    [
        lambda w, g: fastopt.Adam().step(w[[1, 3]], g[:2]),
        lambda w, g: fastopt.SGD().step(w.T.ravel(), g.ravel()),
        lambda w, g: fastopt.Adam().step(params=w[[1, 3]].T[0], grads=g[0]),
        lambda w, g: fastopt.Adam().step(dataclasses.asdict(Grads(w, w)), Grads(None, g)),
        lambda w, g: fastopt.Adam().step([w, {"copy": w.astype("f4")}], [g, {"copy": g}]),
        lambda w, g: fastopt.sgd_step(w[[1, 3]], g[:2]),
        lambda w, g: fastopt.adagrad_step(w.T.ravel(), g.ravel(), np.zeros(w.size)),
        lambda w, g: fastopt.ewma_step(w.copy(), g),
        lambda w, g: fastopt.ewma_step([w.copy()], [g]),
    ],
)
def test_step_on_temporary_copy_warns(step, size):
    with pytest.warns(UserWarning, match="temporary copy.*pass the array") as caught:
        step(*np.ones((2, size, 2)))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("step", [fastopt.sgd_step, fastopt.ewma_step, "Adam", "SGD"])
def test_step_on_referenced_array_does_not_warn(step):
    def create_step_function():
        return getattr(fastopt, step)().step if isinstance(step, str) else step

    w, g, reused_step = np.ones((4, 2)), np.ones((4, 2)), create_step_function()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            w = w.copy()
            reused_step(w, g)
            create_step_function()(w.T[::-1], g.T)
            create_step_function()(np.frombuffer(w), g.ravel())
            arguments = w.copy(), g
            create_step_function()(*arguments)
            partial_step = functools.partial(create_step_function(), w.copy())
            partial_step(g)
            if step is not fastopt.sgd_step:
                layers = [w.copy()]
                create_step_function()([layers], [[g]])
    assert not caught


def test_array_can_be_resized_after_stateless_step():
    w = np.zeros(3)
    opt = fastopt.SGD()
    opt.step(w, np.ones(3))
    fastopt.sgd_step(w, np.ones(3))
    w.resize(8, refcheck=False)
    assert (w.size, opt.steps) == (8, 1)
