"""Saving, copying and restoring optimizers, and validation of checkpoints."""

import copy
import enum
import io
import json
import pickle

import joblib
import numpy as np
import pytest
from support import (
    ROOT,
    assert_raises_atomically,
    assert_same_bits,
    create_optimizer,
    every_class,
    every_variant,
    snapshot_state,
)

import fastopt

KEYS = ["W", "a/b.0", "", "naïve'\0", 0, "0", -7, (1, "W"), ((), (2, None)), 1.5, b"x", np.int64(9)]


def make_file_round_trip(save, load):
    def round_trip(opt, target):
        file = io.BytesIO()
        save(opt, file)
        file.seek(0)
        return load(file, target)

    return round_trip


def load_into(state, target):
    target.load_state_dict(state)
    return target


ROUND_TRIPS = {
    "state_dict": lambda opt, target: load_into(opt.state_dict(), target),
    "savez": make_file_round_trip(
        lambda opt, file: np.savez(file, **opt.state_dict()),
        lambda file, target: load_into(np.load(file, allow_pickle=False), target),
    ),
    "pickle": make_file_round_trip(pickle.dump, lambda file, _: pickle.load(file)),
    "joblib": make_file_round_trip(joblib.dump, lambda file, _: joblib.load(file)),
    "deepcopy": lambda opt, _: copy.deepcopy(opt),
    "copy": lambda opt, _: copy.copy(opt),
}


def is_matrix(key, w):
    return w.ndim == 2


def make_tree(seed, keys=KEYS):
    rng = np.random.default_rng(seed)
    tree = {
        key: rng.normal(size=(i + 1, 9)[: i % 3]).astype("fd"[i % 2]) for i, key in enumerate(keys)
    }
    return {**tree, "nested": [{}, [np.asfortranarray(rng.normal(size=(7, 5)))]]}


def run_steps(opt, params, seeds):
    for seed in seeds:
        grads = {**make_tree(seed), KEYS[seed % 4]: None}
        opt.step(params, grads)


@every_variant
@pytest.mark.parametrize("method", ROUND_TRIPS)
@pytest.mark.parametrize(
    ("checkpoint_step", "state_dtype"), [(0, None), (1, None), (4, None), (4, "bfloat16")]
)
def test_resumed_run_equals_uninterrupted_run(variant, method, checkpoint_step, state_dtype):
    opt = create_optimizer(
        variant,
        state_dtype=state_dtype,
        lr=0.02,
        clip_norm=3,
        weight_decay=0.1,
        decay_mask=is_matrix,
    )
    params = make_tree(0)
    run_steps(opt, params, range(1, checkpoint_step + 1))
    resumed = ROUND_TRIPS[method](opt, type(opt)(decay_mask=is_matrix))
    reordered = copy.deepcopy(dict(reversed(params.items())))
    run_steps(opt, params, range(5, 9))
    run_steps(resumed, reordered, range(5, 9))
    assert resumed.steps == checkpoint_step + 4
    for key in KEYS:
        assert_same_bits(reordered[key], params[key])
    assert_same_bits(reordered["nested"][1][0], params["nested"][1][0])


def test_state_dict_shares_no_memory_with_optimizer():
    w, opt, other = np.ones(3), fastopt.Adam(), fastopt.Adam()
    opt.step(w, w)
    state = opt.state_dict()
    other.load_state_dict(state)
    before = snapshot_state(opt)
    for array in state.values():
        assert type(array) is np.ndarray
        array[...] = 7
    assert snapshot_state(opt) == snapshot_state(other) == before


def test_load_state_dict_rolls_back_running_optimizer():
    w, g, opt = np.ones(3), np.ones(3), fastopt.Adam()
    opt.step(w, g)
    state, initial = opt.state_dict(), w.copy()
    final_weights = []
    for _ in range(2):
        for _ in range(4):
            opt.step(w, g)
            g = -g
        final_weights.append(w.copy())
        w[:] = initial
        opt.load_state_dict(state)
    assert_same_bits(*final_weights)


def test_load_state_dict_keeps_schedule_of_target_optimizer():
    def schedule(steps):
        return float(steps)

    w, opt = np.zeros(1), fastopt.SGD(schedule)
    for _ in range(3):
        opt.step(w, [1])
    load_into(opt.state_dict(), fastopt.SGD(schedule)).step(w, [1])
    copy.deepcopy(opt).step(w, [1])
    assert w[0] == -(1 + 2 + 3 + 3)
    assert load_into(fastopt.SGD(0.1).state_dict(), fastopt.SGD(schedule)).lr is schedule
    with pytest.warns(UserWarning, match="schedule"):
        assert load_into(opt.state_dict(), fastopt.SGD(0.5)).lr == 2


def test_state_dict_stores_decay_mask_results():
    params = [np.ones(1), np.ones((1, 1))]
    opt = fastopt.SGD(1, weight_decay=0.5, decay_mask=is_matrix)
    grads = [[0], [[0]]]
    opt.step(params, grads)
    load_into(opt.state_dict(), fastopt.SGD()).step(params, grads)
    assert [w.item() for w in params] == [1, 0.25]


def test_state_dict_stores_decay_mask_result_for_parameter_without_gradient():
    params = [np.ones(1), np.ones((1, 1))]
    opt = fastopt.SGD(1, weight_decay=0.5, decay_mask=is_matrix)
    with pytest.warns(UserWarning, match="decay_mask"):
        load_into(opt.state_dict(), fastopt.SGD())
    opt.step(params, [None, [[0]]])
    resumed = load_into(opt.state_dict(), fastopt.SGD())
    resumed.step(params, [[0], None])
    assert params[0] == 1
    resumed.decay_mask = None
    resumed.step(params, [[0], None])
    assert params[0] == 0.5


class TrueOnFirstCall(list):
    def __call__(self, key, w):
        self.append(key)
        return len(self) == 1


@pytest.mark.parametrize("method", ["pickle", "deepcopy", "copy"])
def test_copy_does_not_reevaluate_decay_mask(method):
    w, opt = np.ones(1), fastopt.SGD(1, weight_decay=0.5, decay_mask=TrueOnFirstCall())
    opt.step(w, [0])
    ROUND_TRIPS[method](opt, None).step(w, [0])
    assert w == 0.25


@pytest.mark.filterwarnings("ignore:.*override this optimizer's")
@pytest.mark.parametrize("method", ROUND_TRIPS)
def test_default_eps_depends_on_eps_mode_after_round_trip(method):
    for keywords, expected in ({}, 1e-8), ({"eps": 1e-16}, 1e-16):
        opt = ROUND_TRIPS[method](fastopt.Adam(**keywords), fastopt.Adam(eps=1))
        assert opt.eps == 1e-16
        opt.eps_mode = "outside"
        assert opt.eps == expected


def test_stored_eps_overrides_current_default():
    state = {**create_stepped_optimizer().state_dict(), **override_hyperparameters(eps=1e-5)}
    assert load_into(state, fastopt.Adam()).eps == 1e-5


def test_checkpoint_loads_without_state_enabled_after_last_step():
    opt = create_stepped_optimizer()
    opt.amsgrad = True
    assert load_into(opt.state_dict(), fastopt.Adam()).amsgrad


class SlottedSGD(fastopt.SGD):
    __slots__ = ("never_set", "note")


def test_copy_preserves_subclass_slots():
    opt = SlottedSGD()
    opt.note = "kept"
    assert copy.deepcopy(opt).note == pickle.loads(pickle.dumps(opt)).note == "kept"


class Layer(enum.Enum):
    FIRST = 1


class CountingAdam(fastopt.Adam):
    def step(self, params, grads):
        self.call_count = getattr(self, "call_count", 0) + 1
        super().step(params, grads)


def test_pickle_supports_subclasses_and_keys_that_state_dict_rejects():
    params, opt = {Layer.FIRST: np.ones(1)}, CountingAdam()
    opt.step(params, params)
    with assert_raises_atomically("cannot store the key <Layer.FIRST: 1>.*pickle"):
        opt.state_dict()
    opt = pickle.loads(pickle.dumps(opt))
    opt.step(params, params)
    assert (type(opt), opt.call_count, opt.steps) == (CountingAdam, 2, 2)


def create_stepped_optimizer(shape=3, key="W", cls=fastopt.Adam, **keywords):
    opt, params = cls(**keywords), {key: np.ones(shape)}
    opt.step(params, params)
    return opt


@every_class
def test_load_state_dict_raises_on_any_missing_key(cls):
    state, opt = (
        create_stepped_optimizer(cls=cls, lr=0.5).state_dict(),
        create_stepped_optimizer(cls=cls),
    )
    for key in state:
        with assert_raises_atomically(f"missing the key '{key}'", opt):
            opt.load_state_dict({name: array for name, array in state.items() if name != key})


def override_hyperparameters(**overrides):
    values = json.loads(create_stepped_optimizer().state_dict()["hyperparameters"].item())
    return {"hyperparameters": np.array(json.dumps({**values, **overrides}))}


def make_checkpoint_without_state(name, **keywords):
    state = create_stepped_optimizer(**keywords).state_dict()
    (record,) = json.loads(state["parameters"].item())
    record["state"].remove(name)
    return {**state, "parameters": np.array(json.dumps([record]))}


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"format_version": np.array(99)}, "version 99.*newer"),
        ({"rule": np.array("RMSProp")}, "RMSProp.*Adam"),
        ({"velocity.0": np.ones(4)}, r"velocity.0.*\(3,\).*\(4,\)"),
        ({"velocity.0": np.ones(3, "f4")}, "velocity.0.*float32"),
        ({"steps": np.array(-1)}, "steps"),
        ({"parameter_steps": np.array([1.5])}, "parameter_steps"),
        ({"parameter_steps": np.array([1, 1])}, "disagree"),
        ({"structure": np.array("print(1)")}, "structure"),
        ({"parameters": np.array("[{}]")}, "parameters"),
        (make_checkpoint_without_state("square_avg"), "lacks the square_avg"),
        (
            {**make_checkpoint_without_state("velocity"), "format_version": np.array(1)},
            "lacks the velocity",
        ),
        (make_checkpoint_without_state("max_square_avg", amsgrad=True), "lacks the max_square_avg"),
        ({"square_avg.0": np.array([1.0, -1e-9, 1])}, "square_avg.0.*negative"),
        *[
            ({key: np.array(text * 100_000 + "1")}, key)
            for key in ("structure", "parameters", "hyperparameters")
            for text in ("[", "-", "1+", '{"a":', "()")
        ],
        (override_hyperparameters(beta1=2), "beta1"),
        (override_hyperparameters(other=2), "other"),
        (create_stepped_optimizer(4).state_dict(), r"params\['W'\].*\(4,\).*\(3,\)"),
        (create_stepped_optimizer(key="V").state_dict(), r"params\['W'\] is missing"),
    ],
)
def test_load_state_dict_raises_atomically_on_invalid_checkpoint(overrides, pattern):
    opt = create_stepped_optimizer()
    with assert_raises_atomically(pattern, opt):
        opt.load_state_dict({**create_stepped_optimizer(lr=0.5).state_dict(), **overrides})


def test_first_step_after_load_raises_on_shape_mismatch():
    w, opt = np.ones(4), load_into(create_stepped_optimizer().state_dict(), fastopt.Adam())
    with assert_raises_atomically(r"params\['W'\].*\(4,\).*checkpoint.*\(3,\)", opt, w):
        opt.step({"W": w}, {"W": w})


def test_step_count_is_exact_above_float32_precision():
    state = {**create_stepped_optimizer().state_dict(), "parameter_steps": np.array([2**40])}
    opt = load_into(state, fastopt.Adam())
    params = {"W": np.ones(3)}
    opt.step(params, params)
    assert opt.state_dict()["parameter_steps"].tolist() == [2**40 + 1]


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_version_1_checkpoint_loads_and_resumes(suffix):
    """Both files store Adam(1, 0.5, 0.5, 12) after one step with gradients of 2.

    The gradient of the last array was None.
    """
    path = ROOT / "tests" / "data" / f"adam_version_1.{suffix}"
    if suffix == "npz":
        with np.load(path) as file:
            opt = load_into(file, fastopt.Adam())
    else:
        opt = pickle.loads(path.read_bytes())
    params = {"W": np.zeros((1, 2), "f4"), (1, "b"): [np.zeros(()), np.zeros(1)]}
    opt.step(params, {"W": [[-4, -4]], (1, "b"): [-4, [2]]})
    assert opt.steps == 2
    assert [*params["W"][0], params[1, "b"][0]] == pytest.approx([2 / 24**0.5] * 3)
    assert params[1, "b"][1] == pytest.approx(-0.5)
