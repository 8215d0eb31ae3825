"""How `load_state_dict` changes the target optimizer's configuration, and when it warns."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_raises_atomically, assert_same_bits, assert_unchanged, snapshot_state

import fastopt

pytestmark = pytest.mark.filterwarnings("error")


def make_tree():
    return {"body": np.ones((2, 2)), "head": np.ones(2)}


def train_optimizer(opt, step_count=1):
    params = make_tree()
    for _ in range(step_count):
        opt.step(params, make_tree())
    return opt


# Hyperparameters that are overridden


@pytest.mark.parametrize(
    ("name", "explicit_value", "saved_value"),
    [
        ("groups", {"body": {"lr_scale": 0.0}}, None),
        ("state_dtype", "bfloat16", None),
        ("clip_norm", 2.0, None),
        ("clip_norm", 2.0, 3.0),
        ("weight_decay", 0.25, 0.0),
        ("beta1", 0.5, 0.9),
        ("eps", 0.001, 0.25),
        ("eps_mode", "hat", "inside"),
        ("amsgrad", True, False),
        ("on_nonfinite", "raise", "warn"),
    ],
)
def test_load_warns_when_overriding_explicit_hyperparameter(name, explicit_value, saved_value):
    opt = fastopt.Adam(**{name: explicit_value})
    with pytest.warns(UserWarning, match=name) as caught:
        opt.load_state_dict(train_optimizer(fastopt.Adam(**{name: saved_value})).state_dict())
    (warning,) = caught
    for fragment in repr(explicit_value), repr(saved_value), "assign":
        assert fragment in str(warning.message)
    assert warning.filename == __file__
    assert getattr(opt, name) == saved_value


def test_load_warning_names_every_overridden_hyperparameter():
    opt = fastopt.Adam(groups={"body": {"lr_scale": 0}})
    opt.state_dtype = "bfloat16"
    with pytest.warns(UserWarning, match="groups|state_dtype") as caught:
        opt.load_state_dict(train_optimizer(fastopt.Adam()).state_dict())
    messages = " ".join(str(warning.message) for warning in caught)
    assert "groups" in messages
    assert "state_dtype" in messages

    opt.groups, opt.state_dtype = {"body": {"lr_scale": 0}}, "bfloat16"
    opt.step(params := make_tree(), make_tree())
    assert (params["body"] == 1).all()
    assert (params["head"] < 1).all()


@pytest.mark.parametrize(
    ("cls", "target_keywords", "saved_keywords"),
    [
        (fastopt.Adam, {}, {"beta1": 0.5, "clip_norm": 1, "state_dtype": "bfloat16"}),
        (fastopt.Adam, {"lr": 0.5}, {"lr": 0.25}),
        (fastopt.Adam, {"beta1": 0.9}, {"beta1": 0.5}),
        (fastopt.Adam, {}, {"eps": 0.5}),
        (fastopt.Adam, {}, {"eps_mode": "outside"}),
        (fastopt.Adam, {"eps_mode": "outside"}, {"eps_mode": "outside"}),
        (fastopt.Adam, {"eps_mode": "outside"}, {"eps_mode": "outside", "eps": 0.5}),
        (fastopt.Adam, {"groups": {"head": {"eps": 1}}}, {"groups": {"head": {"eps": 1}}}),
        (fastopt.AdamW, {}, {"weight_decay": 0}),
    ],
)
def test_load_does_not_warn_for_defaults_equal_values_or_lr(cls, target_keywords, saved_keywords):
    original, opt = train_optimizer(cls(**saved_keywords)), cls(**target_keywords)
    opt.load_state_dict(original.state_dict())
    assert snapshot_state(opt) == snapshot_state(original)


def test_load_is_atomic_when_warning_is_escalated_to_error():
    opt = fastopt.Adam(clip_norm=1)
    with assert_raises_atomically("clip_norm", opt, error=UserWarning):
        opt.load_state_dict(train_optimizer(fastopt.Adam()).state_dict())


# Schedules


def step_decay_schedule(steps):
    return 1e-3 if steps < 2 else 1e-6


@pytest.mark.parametrize("target_keywords", [{}, {"lr": 0.5}])
@pytest.mark.parametrize("groups", [None, {"*": {"lr_scale": 0.5}}])
@pytest.mark.parametrize(
    "round_trip", [lambda opt: opt, copy.deepcopy], ids=["original", "deepcopy"]
)
def test_load_without_schedule_continues_at_last_lr(target_keywords, groups, round_trip):
    original, opt = (
        train_optimizer(fastopt.Adam(step_decay_schedule, groups=groups), 5),
        fastopt.Adam(**target_keywords),
    )
    with pytest.warns(UserWarning, match="schedule.*1e-06"):
        opt.load_state_dict(round_trip(original).state_dict())
    assert opt.lr == 1e-6
    actual, expected = make_tree(), make_tree()
    opt.step(actual, make_tree())
    original.step(expected, make_tree())
    assert_same_bits(actual["head"], expected["head"])


def test_last_lr_is_preserved_by_load_and_save_without_step():
    intermediate, opt = fastopt.Adam(step_decay_schedule), fastopt.Adam()
    intermediate.load_state_dict(train_optimizer(fastopt.Adam(step_decay_schedule), 5).state_dict())
    assert intermediate.lr is step_decay_schedule
    with pytest.warns(UserWarning, match="schedule"):
        opt.load_state_dict(intermediate.state_dict())
    assert opt.lr == 1e-6


def test_state_dict_succeeds_when_schedule_is_exhausted():
    saved = train_optimizer(fastopt.Adam([0.5, 0.25].__getitem__), 2).state_dict()
    opt = fastopt.Adam()
    with pytest.warns(UserWarning, match="schedule"):
        opt.load_state_dict(saved)
    assert opt.lr == 0.25


# Decay masks


def is_matrix(key, param):
    return param.ndim > 1


def load_without_decay_mask(params):
    original = fastopt.SGD(1, weight_decay=0.5, decay_mask=is_matrix)
    params_copy = copy.deepcopy(params)
    original.step(params_copy, dict.fromkeys(params) | {"head": [0, 0]})
    opt = fastopt.SGD()
    opt.load_state_dict(original.state_dict())
    return opt


def save_and_load(opt):
    resumed = type(opt)()
    resumed.load_state_dict(opt.state_dict())
    return resumed


every_round_trip = pytest.mark.parametrize(
    "round_trip",
    [lambda opt: opt, lambda opt: pickle.loads(pickle.dumps(opt)), save_and_load],
    ids=["original", "pickled", "reloaded"],
)


@every_round_trip
def test_stored_mask_results_apply_without_warning(round_trip):
    params = make_tree()
    opt = round_trip(load_without_decay_mask(params))
    opt.adapt(params)
    opt.step(params, {"body": np.zeros((2, 2)), "head": np.zeros(2)})
    assert (params["body"][0, 0], params["head"][0]) == (0.5, 1)


@every_round_trip
def test_adapt_warns_on_parameter_without_stored_mask_result(round_trip):
    opt = round_trip(load_without_decay_mask(make_tree()))
    with pytest.warns(UserWarning, match="decay_mask"):
        opt.adapt({**make_tree(), "bias": np.ones(2)})


@every_round_trip
def test_reset_warns_when_discarding_stored_mask_results(round_trip):
    opt = round_trip(load_without_decay_mask(make_tree()))
    with pytest.warns(UserWarning, match="decay_mask"):
        opt.reset()


def test_step_warns_on_parameter_without_stored_mask_result():
    params = {**make_tree(), "bias": None}
    opt = load_without_decay_mask(params)
    opt.step(params, {"body": None, "head": [0, 0], "bias": None})
    params["bias"] = np.ones(2)
    with pytest.warns(UserWarning, match="decay_mask"):
        opt.step(params, {"body": None, "head": [0, 0], "bias": [0, 0]})


@pytest.mark.parametrize(("mask", "expected_bias"), [(is_matrix, 1), (None, 0.5)])
def test_assigning_decay_mask_clears_missing_mask_warning(mask, expected_bias):
    opt, params = load_without_decay_mask(make_tree()), {**make_tree(), "bias": np.ones(1)}
    opt.decay_mask = mask
    opt.adapt(params)
    opt.reset()
    opt.step(params, {"body": None, "head": None, "bias": [0]})
    assert params["bias"] == expected_bias


def test_loading_checkpoint_without_mask_clears_missing_mask_warning():
    opt = load_without_decay_mask(make_tree())
    opt.load_state_dict(train_optimizer(fastopt.SGD(weight_decay=0.5)).state_dict())
    opt.reset()
    assert snapshot_state(opt) == snapshot_state(fastopt.SGD(weight_decay=0.5))


# Assigning state_dtype


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.Adadelta, fastopt.Lion])
def test_assigning_state_dtype_converts_existing_state(cls, dtype, rng):
    w, opt = np.zeros((5, 3), dtype, "F"), cls()
    opt.step(w, rng.normal(size=w.shape) * (1 + 2j if w.dtype.kind == "c" else 1))
    full_precision = opt.state_of()
    names = full_precision.keys() - {"steps"}

    opt.state_dtype = "bfloat16"
    rounded = opt.state_of()
    for name in names:
        assert opt.state_dict()[f"{name}.0"].dtype == ("u4" if w.dtype.kind == "c" else "u2")
        np.testing.assert_allclose(rounded[name], full_precision[name], rtol=2**-7)

    opt.state_dtype = None
    for name in names:
        assert_same_bits(opt.state_dict()[f"{name}.0"], rounded[name])
    assert opt.state_of()["steps"] == opt.steps == 1


@pytest.mark.parametrize(("before", "after"), [(None, "bfloat16"), ("bfloat16", None)])
def test_run_with_converted_state_equals_run_resumed_from_it(before, after, rng):
    w, opt = np.zeros(50), fastopt.Adam(state_dtype=before)
    opt.step(w, rng.normal(size=50))
    opt.state_dtype = after
    resumed, resumed_w = save_and_load(opt), w.copy()
    for g in rng.normal(size=(3, 50)):
        opt.step(w, g)
        resumed.step(resumed_w, g)
    assert_same_bits(w, resumed_w)
    assert snapshot_state(opt) == snapshot_state(resumed)


def test_assigning_same_or_invalid_state_dtype_leaves_state_unchanged():
    opt = train_optimizer(fastopt.Adam(state_dtype="bfloat16"))
    with assert_unchanged(opt):
        opt.state_dtype = "bfloat16"
    with assert_raises_atomically("state_dtype", opt):
        opt.state_dtype = "float16"
