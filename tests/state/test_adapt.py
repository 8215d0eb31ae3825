"""`adapt` keeps state attached to weights that are moved, renamed or reindexed by row."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
from support import assert_raises_atomically, assert_same_bits

import fastopt

pytestmark = pytest.mark.filterwarnings("error")

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Layer:
    W: np.ndarray


def make_separate_arrays():
    return np.zeros(3), np.zeros(3)


def make_adjacent_slices():
    flat = np.zeros(6)
    return flat[:3], flat[3:]


def make_interleaved_columns():
    return tuple(np.zeros((3, 2)).T)


every_memory_arrangement = pytest.mark.parametrize(
    "make_arrays", [make_separate_arrays, make_adjacent_slices, make_interleaved_columns]
)


def create_trained_optimizer(a, b, cls=fastopt.Adam, **options):
    """Return an optimizer of [a, b] whose momentum decreases `a` and increases `b`."""
    opt = cls(0.01, **options)
    for _ in range(100):
        opt.step([a, b], [np.ones(3), np.full(3, -0.001)])
    return opt


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(np.asarray(actual[name]), np.asarray(expected[name]))


# Arrays that move to another path


@every_memory_arrangement
def test_adapt_keeps_state_of_remaining_array_after_removal(make_arrays):
    a, b = make_arrays()
    opt = create_trained_optimizer(a, b)
    opt.adapt([b])
    b[...] = 0
    opt.step([b], [np.full(3, -0.001)])
    assert b == pytest.approx([0.01] * 3)


@every_memory_arrangement
def test_adapt_gives_initial_state_to_prepended_array(make_arrays):
    a, b = make_arrays()
    opt, new = create_trained_optimizer(a, b), np.zeros(3)
    opt.adapt([new, a, b])
    a[...] = b[...] = 0
    opt.step([new, a, b], [np.zeros(3), np.ones(3), np.full(3, -0.001)])
    assert [*new, *a, *b] == pytest.approx([0] * 3 + [-0.01] * 3 + [0.01] * 3)
    assert [opt.state_of(i)["steps"] for i in range(3)] == [1, 101, 101]


@every_memory_arrangement
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("arrange", "path_a", "path_b"),
    [
        (lambda a, b: [b, a], "1", "0"),
        (lambda a, b: [b[:], a[...]], "1", "0"),
        (lambda a, b: {"x": a, "y": b}, "x", "y"),
        (lambda a, b: Pair(b, a), "second", "first"),
        (lambda a, b: {"body": [Layer(b)], "head": Layer(a)}, "head.W", "body.0.W"),
    ],
    ids=["swapped", "new views", "dict", "namedtuple", "nested"],
)
def test_adapt_moves_state_to_new_path_of_array(make_arrays, state_dtype, arrange, path_a, path_b):
    a, b = make_arrays()
    opt = create_trained_optimizer(a, b, state_dtype=state_dtype)
    state_a, state_b = opt.state_of(0), opt.state_of(1)
    opt.adapt(arrange(a, b))
    assert_same_state(opt.state_of(path_a), state_a)
    assert_same_state(opt.state_of(path_b), state_b)
    opt.step(arrange(a, b), arrange(np.ones(3), np.ones(3)))
    assert opt.state_of(path_a)["steps"] == 101


def test_adapt_tracks_array_across_consecutive_calls():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    state_b = opt.state_of(1)
    for params in [b, a], {"old": b}, {"new": b}, b:
        opt.adapt(params)
    assert_same_state(opt.state_of(), state_b)


def test_adapt_tracks_array_whose_last_gradient_was_none():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    opt.step([a, b], [np.ones(3), None])
    state_b = opt.state_of(1)
    opt.adapt([b])
    assert_same_state(opt.state_of(0), state_b)


@pytest.mark.parametrize(
    "reconfigure",
    [
        lambda opt: setattr(opt, "decay_mask", lambda key, param: True),
        lambda opt: setattr(opt, "state_dtype", "bfloat16"),
        lambda opt: setattr(opt, "amsgrad", True),
        lambda opt: opt.load_state_dict(opt.state_dict()),
    ],
    ids=["decay_mask", "state_dtype", "amsgrad", "load_state_dict"],
)
def test_adapt_tracks_array_after_reconfiguration(reconfigure):
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    reconfigure(opt)
    state_b = opt.state_of(1)
    opt.adapt([b])
    assert_same_state(opt.state_of(0), state_b)


def test_adapt_gives_replaced_array_state_of_its_path_unless_original_moved():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    state_a, state_b = opt.state_of(0), opt.state_of(1)
    opt.adapt([a.copy(), b.copy(), a])
    assert opt.state_of(0) == {"steps": 0}
    assert_same_state(opt.state_of(1), state_b)
    assert_same_state(opt.state_of(2), state_a)


def test_adapt_gives_initial_state_to_new_array_at_reused_address():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    state_a = opt.state_of(0)
    del b
    new_arrays = [np.zeros(3) for _ in range(8)]  # NumPy reuses b's memory for one of these
    opt.adapt([a, None, *new_arrays])
    assert_same_state(opt.state_of(0), state_a)
    assert [opt.state_of(i) for i in range(2, 10)] == [{"steps": 0}] * 8


def test_moved_parameter_uses_group_of_new_path():
    w, opt = np.zeros(1), fastopt.Momentum(1, 0.5, form="sum")
    opt.step({"head": w}, {"head": [4]})
    opt.adapt({"body": w})
    opt.groups = {"body": {"lr_scale": 0.25}}
    opt.step({"body": w}, {"body": [2]})
    assert w == -4 - 0.25 * (2 + 2)


@pytest.mark.parametrize("params", [{"other": np.zeros(3)}, [np.zeros((3, 2)), None]])
def test_adapt_warns_when_all_state_is_discarded(params):
    opt = create_trained_optimizer(*make_separate_arrays())
    with pytest.warns(UserWarning, match="state"):
        opt.adapt(params)
    opt.step(params, copy.deepcopy(params))
    assert opt.steps == 101


def test_adapt_does_not_warn_when_optimizer_has_no_state():
    for opt in create_trained_optimizer(*make_separate_arrays(), fastopt.SGD), fastopt.Adam():
        opt.adapt({"other": np.zeros(3)})
        assert opt.state_of("other") == {"steps": 0}


@every_memory_arrangement
@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.Momentum, fastopt.Adagrad])
@pytest.mark.parametrize(
    "arrange",
    [lambda a, b: [b, a], lambda a, b: [b[:], a[:]], lambda a, b: [b, np.zeros(3)]],
    ids=["swapped", "new views", "shifted"],
)
def test_step_raises_when_array_moves_to_another_path(make_arrays, cls, arrange):
    a, b = make_arrays()
    opt = create_trained_optimizer(a, b, cls)
    params = arrange(a, b)
    with assert_raises_atomically(r"params\[[01]\].*adapt", opt, a, b):
        opt.step(params, [np.ones(3), np.ones(3)])
    opt.step([a, b], [np.ones(3), np.ones(3)])
    assert opt.steps == 101


def test_step_raises_when_array_moves_to_path_without_state():
    a, b = make_separate_arrays()
    opt = fastopt.Adam()
    opt.step([a, b], [np.ones(3), None])
    with assert_raises_atomically("adapt", opt, a, b):
        opt.step([b, a], [None, np.ones(3)])


def test_stateless_optimizer_accepts_reordered_arrays():
    a, b = make_separate_arrays()
    opt = fastopt.SGD(1)
    opt.step([a, b], [np.ones(3), np.zeros(3)])
    opt.step([b, a], [np.full(3, 2), np.zeros(3)])
    assert (a[0], b[0]) == (-1, -2)


def test_unpickled_optimizer_accepts_unpickled_params():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    params, unpickled_opt = pickle.loads(pickle.dumps(([a, b], opt)))
    unpickled_opt.step(params, [np.ones(3), np.ones(3)])
    opt.step([a, b], [np.ones(3), np.ones(3)])
    assert_same_bits(np.array(params), np.array([a, b]))


# Reindexed rows


INDICES = {
    "pruned": [0, 3],
    "cloned": [0, 1, 2, 3, 1, 1],
    "permuted": [3, 1, 0, 2],
    "one row repeated": [1, 1, 1],
    "with new rows": [-1, 2, -1, 0],
    "all new": [-1, -1],
    "empty": [],
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("order", "CF")
def test_adapt_rows_copies_state_from_indexed_rows(index, state_dtype, dtype, order):
    opt = fastopt.RMSProp(momentum=0.5, initial=2, state_dtype=state_dtype)
    params = {"scene": {"points": np.zeros((4, 2), dtype, order)}, "sky": np.zeros(4)}
    opt.step(params, {"scene": {"points": np.arange(8).reshape(4, 2)}, "sky": np.arange(4)})
    points, sky = opt.state_of("scene.points"), opt.state_of("sky")

    params["scene"]["points"] = params["scene"]["points"][index]
    opt.adapt(params, rows={"scene.points": index})
    for name, initial_value in {
        "velocity": 0,
        "square_avg": 2 + 2j if dtype == "c8" else 2,
    }.items():
        padded_state = np.vstack([points[name], np.full((1, 2), initial_value, dtype)])
        points[name] = padded_state[index]
    assert_same_state(opt.state_of("scene.points"), points)
    assert_same_state(opt.state_of("sky"), sky)


def test_adapt_rows_duplicates_state_for_single_array():
    w, g, opt = np.zeros(2), np.array([1, -0.001]), fastopt.Adam(0.01)
    for _ in range(100):
        opt.step(w, g)
    w = np.zeros(3)
    opt.adapt(w, rows={"": np.array([1, 1, 1])})
    opt.step(w, g[[1, 1, 1]])
    assert w == pytest.approx([0.01] * 3)


def test_adapt_rows_permutes_state_of_moved_array():
    a, b = make_separate_arrays()
    opt = fastopt.Momentum(1, 0.0)
    opt.step([a, b], [[1, 2, 3], [4, 5, 6]])
    b[...] = b[::-1]
    opt.adapt([b, a], rows={"0": [2, 1, 0]})
    assert [opt.state_of(i)["velocity"].tolist() for i in (0, 1)] == [[6, 5, 4], [1, 2, 3]]


def test_adapt_rows_supports_simultaneous_dtype_change():
    opt = fastopt.Momentum(1, 0.0)
    opt.step(w := np.zeros(3), [1, 2, 3])
    opt.adapt(w[[2, 0]].astype("f4"), rows={"": [2, 0]})
    assert_same_bits(opt.state_of()["velocity"], np.array([3, 1], "f4"))


def test_adapt_rows_accepts_parameter_without_state():
    params, opt = [np.zeros(3), np.zeros(3)], fastopt.Adam()
    opt.step(params, [np.ones(3), None])
    opt.adapt([params[0], np.zeros(2)], rows={"1": [0, 2]})
    assert opt.state_of(1) == {"steps": 0}


@pytest.mark.parametrize("length", [2, 5])
def test_changed_row_count_error_suggests_adapt_rows(length):
    opt = fastopt.Adam()
    opt.step(w := np.zeros((3, 2)), w)
    with assert_raises_atomically("adapt.*rows=", opt):
        opt.step(w := np.zeros((length, 2)), w)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ((2, 2), {"other": [0, 1]}),
        ((2, 2), {"w": [0]}),
        ((2, 2), {"w": [0, 1, 2]}),
        ((2, 2), {"w": [0, 3]}),
        ((2, 2), {"w": [0, -2]}),
        ((2, 2), {"w": [0.5, 1]}),
        ((2, 2), {"w": [[0], [1]]}),
        ((2, 2), {"w": [True, False]}),
        ((2, 2), {"w": None}),
        ((2, 2), [0, 1]),
        ((2, 5), {"w": [0, 1]}),
        ((), {"w": [0]}),
    ],
)
def test_adapt_raises_on_invalid_rows(shape, rows):
    opt, params = fastopt.Adam(), {"w": np.zeros((3, 2))}
    opt.step(params, {"w": np.ones((3, 2))})
    with assert_raises_atomically("rows", opt):
        opt.adapt({"w": np.zeros(shape)}, rows=rows)


# Lists whose length changes


def copy_to_untracked_arrays(opt, params, copy_method):
    if copy_method == "views":
        return list(np.array(params)), opt
    return (copy.deepcopy if copy_method == "deepcopy" else pickle_round_trip)((params, opt))


def pickle_round_trip(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("copy_method", ["deepcopy", "pickle", "views"])
@pytest.mark.parametrize("resize_list", [lambda p: p[1:], lambda p: [np.zeros(3), *p]])
def test_adapt_raises_when_list_of_untracked_arrays_changes_length(copy_method, resize_list):
    originals = list(make_separate_arrays())
    params, opt = copy_to_untracked_arrays(
        create_trained_optimizer(*originals), originals, copy_method
    )
    last_state = opt.state_of(1)
    with assert_raises_atomically("another array's state", opt):
        opt.adapt(resize_list(params))
    opt.adapt(params)
    opt.adapt(params := resize_list(params))
    assert_same_state(opt.state_of(len(params) - 1), last_state)


def test_adapt_raises_when_layer_removal_from_copy_resembles_growth():
    params, opt = [{"W": np.ones((n, 2))} for n in (3, 5)], fastopt.Adam()
    opt.step(params, params)
    params, opt = copy.deepcopy((params, opt))
    with assert_raises_atomically(r"params\[0\]\['W'\].*another array", opt):
        opt.adapt(params[1:])


def test_adapt_accepts_appended_array_with_unique_shape_after_copy():
    originals = list(make_separate_arrays())
    params, opt = copy.deepcopy((originals, create_trained_optimizer(*originals)))
    opt.adapt([*params, np.zeros(4)])
    assert [opt.state_of(i)["steps"] for i in range(3)] == [100, 100, 0]


@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.SOAP])
def test_adapt_warns_when_matrix_gains_columns_unless_rows_is_given(cls):
    params, opt = {"W": np.ones((3, 2)), "b": np.ones(2)}, cls()
    opt.step(params, params)
    wider = {"W": np.ones((3, 4)), "b": np.ones(4)}
    with pytest.warns(UserWarning, match=r"params\['W'\] has grown") as caught:
        copy.deepcopy(opt).adapt(wider)
    assert caught[0].filename == __file__
    opt.adapt(wider, rows={"W": [-1] * 3})
    assert [opt.state_of(key)["steps"] for key in wider] == [0, 1]


def test_adapt_gives_independent_state_to_each_path_of_shared_array():
    a, b = make_separate_arrays()
    opt = create_trained_optimizer(a, b)
    opt.adapt([a, a, b])
    second_state = opt.state_of(1)
    for _ in range(2):
        opt.step([a, a, b], [np.full(3, 5), None, None])
    assert_same_state(opt.state_of(1), second_state)


def test_path_lookup_makes_linear_number_of_key_comparisons():
    class Key(str):
        comparison_count = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Key.comparison_count += 1
            return str.__eq__(self, other)

    params, opt = {Key(i): np.ones(2) for i in range(300)}, fastopt.Adam()
    opt.step(params, params)
    opt.adapt(params, rows={key: [1, 0] for key in params})
    assert all(opt.state_of(key)["steps"] == 1 for key in params)
    assert Key.comparison_count < 10 * len(params)


def test_adapt_reevaluates_decay_mask_after_shape_change():
    opt = fastopt.Adam(1, weight_decay=0.5, decay_mask=lambda _, w: w.ndim > 1)
    params = {"w": np.ones(2), "b": np.ones(2)}
    opt.step(params, {"w": np.zeros(2), "b": np.zeros(2)})
    params["w"] = np.ones((2, 2))
    opt.adapt(params)
    opt.step(params, {"w": np.zeros((2, 2)), "b": None})
    assert (params["w"] == 0.5).all()
