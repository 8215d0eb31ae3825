"""A callback that runs during a step causes an error or a correct result, never a crash."""

import contextlib
import gc
import sys

import numpy as np
import pytest
from support import assert_close, assert_raises_atomically

import fastopt
from fastopt._engine.fastopt_core import get_planned_call_count

SIZE = 100_000  # large enough that freed memory is unmapped, so accessing it crashes


def shrink_array(array):
    array.resize(1, refcheck=False)


class CallbackValue:
    """Calls `action` when it is converted to a float or an array."""

    def __init__(self, action, value):
        self.action, self.value = action, value

    def __call__(self, *_):
        self.action()
        return self.value

    __float__ = __call__

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self())


class CallbackMapping(dict):
    def items(self):
        self.action()
        return super().items()


def step_with_callback(hook, action, params, grads):
    """Run a step in which the callback named by `hook` calls `action` as late as possible."""
    ones, options, scale = np.ones(SIZE), {}, 1
    if hook == "schedule":
        options["lr"] = CallbackValue(action, 1.0)
    elif hook == "mask":
        options["decay_mask"] = lambda key, w: key == 1 and action()
    elif hook == "grad_scale":
        scale = CallbackValue(action, 1.0)
    elif hook == "mapping":
        params[1], grads[1] = {"w": params[1]}, CallbackMapping(w=ones)
        grads[1].action = action
    else:
        lazy_value = CallbackValue(action, np.arange(SIZE) if hook == "indices" else ones)
        grads[1] = {
            "gradient": lazy_value,
            "indices": fastopt.Rows(lazy_value, ones, copy=False),
            "values": fastopt.Rows(np.arange(SIZE), lazy_value, copy=False),
        }[hook]
    fastopt.Momentum(**{"lr": 1, "beta": 0, **options}).step(params, grads, grad_scale=scale)


@pytest.mark.parametrize(
    "hook", ["schedule", "mask", "grad_scale", "mapping", "gradient", "indices", "values"]
)
@pytest.mark.parametrize("array_index", range(3))
@pytest.mark.parametrize(
    "modify", [shrink_array, lambda a: a.setflags(write=False), lambda a: a.resize((2, SIZE // 2))]
)
def test_callback_that_modifies_array_raises_or_is_harmless(hook, array_index, modify):
    w, last, g = np.zeros(SIZE), np.zeros(SIZE), np.ones(SIZE)
    try:
        step_with_callback(
            hook, lambda: modify([w, last, g][array_index]), [w, last], [g, np.ones(SIZE)]
        )
    except ValueError:
        assert not w.any()
        assert not last.any()
    else:  # only a read-only gradient is harmless
        assert (array_index, g.flags.writeable) == (2, False)
        assert (w == -1).all()
        assert (last == -1).all()


def test_decay_mask_that_clears_containers_raises():
    params, grads = [np.zeros(SIZE), np.zeros(SIZE)], [np.ones(SIZE), np.ones(SIZE)]
    last = params[1]
    with pytest.raises(ValueError, match="params has 0 entries"):
        step_with_callback("mask", params.clear, params, grads)
    assert not last.any()


@pytest.mark.parametrize("hook", ["gradient", "values"])
def test_step_completes_if_callback_clears_containers(hook):
    params, grads = [np.zeros(SIZE), np.zeros(SIZE)], [np.ones(SIZE), np.ones(SIZE)]
    last = params[1]
    step_with_callback(hook, lambda: (params.clear(), grads.clear()), params, grads)
    assert (last == -1).all()


def test_mapping_that_clears_parent_list_raises():
    w = np.zeros(3)
    params, grads = [{"w": w}, np.zeros(3)], [CallbackMapping(w=np.ones(3)), np.ones(3)]
    grads[0].action = grads.clear
    with assert_raises_atomically("grads has 0 entries", w):
        fastopt.SGD().step(params, grads)


@pytest.mark.parametrize("delay", range(0, 60, 3))
def test_step_is_atomic_if_array_is_resized_during_planning(delay):
    """A trace function simulates a finalizer or a signal handler, which can run at any line."""
    matrix, w, g, lines = np.zeros((SIZE, 2)), np.zeros(SIZE), np.ones(SIZE), iter(range(999))

    def trace(frame, event, argument):
        if next(lines, None) == delay:
            shrink_array(w)
        return trace

    opt, before = fastopt.SGD(1), sys.gettrace()
    with contextlib.suppress(ValueError):
        sys.settrace(trace)
        try:
            opt.step([w, *matrix.T], [g, g, g])  # columns need the overlap test, in Python
        finally:
            sys.settrace(before)
    gc.collect()
    assert opt.steps == (w[0] == -1) == (matrix == -1).all()
    assert w.size == 1 or opt.steps == 1


def test_layout_attributes_of_ndarray_subclass_are_ignored():
    class MisreportingArray(np.ndarray):
        shape, strides, ndim, size = (1,), (8,), 1, 1

    w, g, v = (np.full((SIZE, 2), x).view(MisreportingArray) for x in (0.0, 1.0, 0.0))
    fastopt.Momentum(1, 0).step(w, g)
    fastopt.momentum_step(w, g, v, lr=1, beta=0)
    fastopt.Momentum(1, 0).step(w, fastopt.Rows(np.arange(SIZE).view(MisreportingArray), g))
    assert (np.asarray(w) == -3).all()


def test_hyperparameter_is_read_only_as_float():
    class Falsy(CallbackValue):
        def __bool__(self):
            return False

    momentum = Falsy(lambda: None, 0.5)
    w, g, s, v = np.zeros(3), np.ones(3), np.zeros(3), np.zeros(3)
    with assert_raises_atomically("needs more state", w, s):
        fastopt.rmsprop_step(w, g, s, momentum=momentum)
    fastopt.rmsprop_step(w, g, s, lr=1, beta=0, momentum=momentum, velocity=v)
    assert_close(w, np.full(3, -0.5))


@pytest.mark.parametrize(
    "reenter",
    [
        lambda opt, w: opt.step(w, w),
        lambda opt, w: opt.load_state_dict(opt.state_dict()),
        lambda opt, w: setattr(opt, "decay_mask", None),
    ],
)
def test_callback_cannot_modify_optimizer_state(reenter):
    w, opt = np.ones(3), fastopt.Adam(lambda steps: steps and reenter(opt, w))
    opt.step(w, w)
    with assert_raises_atomically("middle of a step", opt, w, error=RuntimeError):
        opt.step(w, w)


def test_callback_may_read_state_set_hyperparameters_and_call_functions():
    def schedule(steps):
        opt.beta = 0.5
        fastopt.ewma_step(
            [average], [CallbackValue(lambda: fastopt.ewma_step([inner], [w]), w)], beta=0
        )
        return 1 + int(opt.state_dict()["steps"])

    w, average, inner, opt = np.zeros(1), np.ones(1), np.zeros(1), fastopt.Momentum(schedule)
    for _ in range(2):
        opt.step(w, [1])
    assert (w, average) == (-0.5 - 2 * 0.75, -0.5)
    assert inner == pytest.approx(-0.05)


def test_plan_is_reused_until_array_changes():
    params, opt = (
        [np.zeros(3) for _ in range(5)],
        fastopt.AdamW(lambda t: 0.1 / (1 + t), clip_norm=1),
    )

    def count_revisions(*changed):
        before = opt._engine.plan_revision_count
        opt.step(params, [*changed, *(np.ones(3) for _ in params[len(changed) :])])
        return opt._engine.plan_revision_count - before

    assert [count_revisions(), count_revisions(), count_revisions()] == [5, 0, 0]
    assert [count_revisions(None), count_revisions(None), count_revisions()] == [1, 0, 1]
    assert [count_revisions(fastopt.Rows([0], [1])), count_revisions()] == [1, 1]
    params[2] = params[2].copy()
    assert [count_revisions(), count_revisions()] == [1, 0]


@pytest.mark.parametrize(
    ("size", "step", "expected_plan_count"), [(100, 1, 0), (3000, 1, 0), (100, 2, 2), (SIZE, 1, 2)]
)
def test_functions_use_fast_path_for_small_contiguous_arrays(size, step, expected_plan_count):
    (w, g, v, s), before = np.ones((4, size)), get_planned_call_count()
    fastopt.adam_step(w[::step], g[::step], v[::step], s[::step], 1)
    fastopt.ewma_step(w[::step], g[::step])
    assert get_planned_call_count() - before == expected_plan_count
