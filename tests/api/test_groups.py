"""Parameter groups, which are selected by path patterns."""

import collections
import copy
import json

import numpy as np
import pytest
from support import assert_close, assert_raises_atomically, assert_same_bits

import fastopt

Layer = collections.namedtuple("Layer", "W b")


def make_tree(make_leaf):
    return {"embed": make_leaf(), "layers": [Layer(make_leaf(), make_leaf()) for _ in range(2)]}


def get_leaves(tree):
    return [tree["embed"], *tree["layers"][0], *tree["layers"][1]]


def test_grouped_parameters_match_separate_optimizers(rng):
    groups = {
        "layers.*": {"lr_scale": 0.5, "beta1": 0.5},
        "*.b": {"weight_decay": 0, "clip_value": 0.1},
        "layers.1.?": {"lr_scale": 2, "eps": 1e-3},
    }
    keywords_per_param = [
        {},
        {"lr": 0.125, "beta1": 0.5},
        {"lr": 0.125, "beta1": 0.5, "weight_decay": 0, "clip_value": 0.1},
        {"lr": 0.5, "beta1": 0.5, "eps": 1e-3},
        {"lr": 0.5, "beta1": 0.5, "eps": 1e-3, "weight_decay": 0, "clip_value": 0.1},
    ]
    params = make_tree(lambda: rng.normal(size=9))
    expected, opt = get_leaves(copy.deepcopy(params)), fastopt.AdamW(lambda t: 0.25, groups=groups)
    separate_opts = [fastopt.AdamW(**{"lr": 0.25, **keywords}) for keywords in keywords_per_param]
    for step in range(4):
        grads = make_tree(lambda: rng.normal(size=9))
        opt.step(params, grads)
        for separate_opt, w, g in zip(separate_opts, expected, get_leaves(grads), strict=True):
            separate_opt.step(w, g)
        if step == 1:
            state, opt = opt.state_dict(), fastopt.AdamW(opt.lr)
            opt.load_state_dict(state)
    assert_same_bits(np.array(get_leaves(params)), np.array(expected))
    assert list(opt.groups.items()) == list(groups.items())


def test_clip_norm_spans_groups_and_decay_mask_overrides_group_decay():
    params = {"a": np.ones(1), "b": np.ones(1)}
    groups = {"a": {"lr_scale": 0.5, "clip_value": 3}, "*": {"weight_decay": 0.5}}
    opt = fastopt.SGD(1, clip_norm=1, groups=groups, decay_mask=lambda key, _: key == "a")
    opt.step(params, {"a": [30], "b": [4]})
    assert_close(np.ravel(list(params.values())), np.array([0.75 - 0.3, 1 - 0.8]))


def test_group_can_enable_additional_state():
    params, opt = list(np.zeros((2, 1))), fastopt.RMSProp(groups={"1": {"momentum": 0.5}})
    opt.step(params, [[1], [1]])
    opt = copy.deepcopy(opt)
    assert ["velocity" in opt.state_of(i) for i in (0, 1)] == [False, True]


def test_groups_are_immutable_but_assignable():
    source_groups = {"w": {"lr_scale": np.float32(2)}}
    params, opt = {"w": np.zeros(1)}, fastopt.SGD(1, groups=source_groups)
    source_groups["w"]["lr_scale"] = 100
    for mutate in (
        lambda: opt.groups["w"].update(lr_scale=3),
        lambda: opt.groups["w"].__setitem__("lr_scale", 3),
        lambda: opt.groups.pop("w"),
        lambda: copy.deepcopy(opt).groups.clear(),
    ):
        with assert_raises_atomically("assign new ones", opt):
            mutate()
    for groups in opt.groups, {**opt.groups, "*": {"lr_scale": 10}}, None:
        opt.groups = json.loads(json.dumps(groups))
        opt.step(params, {"w": [1]})
    assert params["w"] == -13


@pytest.mark.parametrize(
    ("groups", "pattern"),
    [
        ({"Embed": {}}, "'Embed'.*matches no parameter.*'embed', 'layers.0.W'"),
        ({"layers": {}}, "'layers'.*whole path"),
        ({"*": {"lr": 0.1}}, r"groups\['\*'\] cannot set 'lr'.*lr_scale"),
        ({"*": {"clip_norm": 1}}, "cannot set 'clip_norm'"),
        ({"*": {"eps_mode": "hat"}}, "cannot set 'eps_mode'.*beta1, beta2, eps"),
        ({"*": {"beta1": 1}}, r"groups\['\*'\], beta1 must be in"),
        ({"*": {"lr_scale": -1}}, "lr_scale must be"),
        ({"*": 0.1}, "mapping such as"),
        ({0: {}}, "mapping such as"),
        ([{"params": []}], "mapping such as"),
    ],
)
def test_invalid_groups_raise(groups, pattern):
    params, opt = make_tree(lambda: np.ones(1)), fastopt.Adam()
    with assert_raises_atomically(pattern, *get_leaves(params)):
        fastopt.Adam(groups=groups).step(params, params)
    opt.step(params, params)
    with assert_raises_atomically(pattern, opt):
        opt.groups = groups


def test_group_initial_is_immutable_after_first_step():
    params, opt = list(np.zeros((2, 1))), fastopt.Adagrad(groups={"0": {"initial": 3}})
    opt.step(params, [[1], [1]])
    assert [opt.state_of(i)["square_sum"] for i in (0, 1)] == [4, 1]
    with assert_raises_atomically("initial cannot become 5", opt):
        opt.groups = {"0": {"initial": 5}}


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        ("W[1]", ["W[1]"]),
        ("W[12]", ["W1"]),
        ("h[0].W", ["h[0].W"]),
        ("*.b", ["b", "h[0].b"]),
        ("*", ["*"]),
        ("?", ["b", "*"]),
    ],
)
def test_pattern_prefers_exact_path_and_leading_wildcard_matches_top_level(pattern, expected_paths):
    param_by_path = {path: np.zeros(1) for path in ("W[1]", "W1", "b", "*", "h[0].W", "h[0].b")}
    params = {
        **dict(list(param_by_path.items())[:4]),
        "h[0]": {"W": param_by_path["h[0].W"], "b": param_by_path["h[0].b"]},
    }
    grads = {**dict.fromkeys(params, (1,)), "h[0]": {"W": [1], "b": [1]}}
    fastopt.SGD(1, groups={pattern: {"lr_scale": 0}}).step(params, grads)
    assert [path for path, w in param_by_path.items() if not w] == expected_paths
