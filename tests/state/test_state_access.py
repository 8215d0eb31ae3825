"""Public access to optimizer state: `current_lr`, `state_of`, `reset`, `adapt` and prefixes."""

import collections
import copy
import io
import pickle

import numpy as np
import pytest
from support import assert_raises_atomically, assert_unchanged, snapshot_state

import fastopt


def test_current_lr_is_learning_rate_of_next_step():
    w, opt = np.zeros(1), fastopt.SGD(lambda steps: np.float32(1 + steps))
    for lr in (1, 2):
        assert (opt.current_lr, type(opt.current_lr)) == (lr, float)
        opt.step(w, [1])
    opt.lr = 5
    assert (opt.current_lr, w) == (5, -3)


def test_state_of_returns_copies_keyed_by_step_function_argument_names():
    params = {"layers": [{"W": np.zeros(2, "f4"), "b": np.zeros(1)}]}
    opt = fastopt.Adam(1, 0.5, 0.75)
    with assert_raises_atomically("before a step"):
        opt.state_of("layers", 0, "W")
    opt.step(params, {"layers": [{"W": [2, 4], "b": None}]})
    with assert_unchanged(opt):
        state = opt.state_of("layers", 0, "W")
        assert {k: np.asarray(v).tolist() for k, v in state.items()} == {
            "velocity": [1, 2],
            "square_avg": [1, 4],
            "steps": 1,
        }
        state["velocity"][...] = 0
    assert opt.state_of("layers.0.b") == {"steps": 0}
    with assert_raises_atomically(
        r"params\['layers'\]\[0\] is not a parameter.*\('layers', 0, 'W'\)"
    ):
        opt.state_of("layers", 0)


def test_reset_restores_initial_state():
    opt, w = fastopt.RMSProp(0.5, form="sum"), np.ones(3)
    opt.step(w, w)
    opt.reset()
    assert snapshot_state(opt) == snapshot_state(fastopt.RMSProp(0.5, form="sum"))
    opt.initial = 1
    opt.step([w], [w])
    assert opt.steps == 1


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_adapt_handles_added_removed_resized_and_cast_parameters(state_dtype):
    opt = fastopt.Adagrad(initial=1, state_dtype=state_dtype)
    old_params = {
        key: np.zeros((2, 1)) for key in ("same", "grown", "cast", "wider", "shrunk", "removed")
    }
    old_params["pair"] = [np.zeros(()), np.zeros(())]
    opt.step(old_params, {**{key: [[1], [2]] for key in old_params}, "pair": [1, 2]})
    new_params = {
        "added": np.zeros(1),
        "pair": collections.namedtuple("Pair", "b a")(np.zeros((), "f4"), np.zeros(())),
        "grown": np.zeros((3, 1), "f4"),
        "cast": np.zeros((2, 1), "c8"),
        "wider": np.zeros((2, 2)),
        "shrunk": np.zeros((1, 1)),
        "same": np.zeros((2, 1)),
    }
    with assert_raises_atomically("adapt", opt):
        opt.step(new_params, new_params)
    with pytest.warns(UserWarning, match=r"params\['wider'\] has grown"):
        opt.adapt(new_params)
    opt = pickle.loads(pickle.dumps(opt))
    opt.step(new_params, copy.deepcopy(new_params))
    paths = [*new_params.keys() - {"pair"}, "pair.b", "pair.a"]
    states = {path: opt.state_of(path) for path in paths}
    assert {k: (s["steps"], s["square_sum"].ravel().tolist()) for k, s in states.items()} == {
        "added": (1, [1]),
        "pair.b": (2, [2]),
        "pair.a": (2, [5]),
        "grown": (2, [2, 5, 1]),
        "cast": (2, [2 + 1j, 5 + 1j]),
        "wider": (1, [1] * 4),
        "shrunk": (1, [1]),
        "same": (2, [2, 5]),
    }
    assert opt.steps == 2


@pytest.mark.parametrize(
    ("params", "pattern"),
    [({}, "no arrays"), ({"w": np.ones(3, "f2")}, r"params\['w'\].*float16"), (None, "None")],
)
def test_adapt_raises_on_invalid_params(params, pattern):
    opt, w = fastopt.Adam(), np.ones(3)
    opt.step({"w": w}, {"w": w})
    with assert_raises_atomically(pattern, opt):
        opt.adapt(params)


def test_state_dict_prefix_lets_two_optimizers_share_a_file():
    w, file, opts = np.ones(3), io.BytesIO(), {"g/": fastopt.Adam(1), "d/": fastopt.Adam(2)}
    opts["d/"].step(w, w)
    np.savez(file, w=w, **opts["g/"].state_dict("g/"), **opts["d/"].state_dict(prefix="d/"))
    file.seek(0)
    saved, target = np.load(file), fastopt.Adam()
    with assert_raises_atomically(r"prefixes \['g/', 'd/'\]", target):
        target.load_state_dict(saved)
    for prefix, opt in opts.items():
        target.load_state_dict(saved, prefix=prefix)
        assert snapshot_state(target) == snapshot_state(opt)
