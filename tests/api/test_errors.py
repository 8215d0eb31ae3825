"""Invalid input raises an error that names the cause, and leaves weights and state unchanged."""

import collections
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import (
    ReferenceOptimizer,
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    every_class,
)

import fastopt

ONES = np.ones(3)


def make_read_only(array):
    array.flags.writeable = False
    return array


INVALID_PARAM_GRAD_PAIRS = [
    (np.ones((3, 1)), ONES, r"shape \(3,?( 1)?\).*shape \(3,?( 1)?\)"),
    (np.ones(3), np.ones(4), r"shape \(4,\).*shape \(3,\)"),
    (np.ones(3), 0.5, r"shape \(\).*shape \(3,\)"),
    (1.0, 1.0, r"cannot change in place.*np.array\(0.0\)"),
    (np.float64(1), 1.0, "cannot change in place"),
    (np.ones(3, int), ONES, "int.*float32 and float64"),
    (np.ones(3, "f2"), ONES, "float16.*float32 and float64"),
    (np.ones(3, ">c8"), ONES, r"native byte order.*astype\(complex\)"),
    (np.ones(3, ">f8"), ONES, "native byte order"),
    (make_read_only(np.ones(3)), ONES, "read-only"),
    (np.ma.ones(3), ONES, "masked"),
    (as_strided(np.ones(3), (3,), (0,)), ONES, "overlap"),
    (as_strided(np.ones(5), (3, 3), (8, 8)), np.ones((3, 3)), "overlap"),
    ((x for x in [ONES]), ONES, "generator"),
    (None, ONES, "None"),
    (np.ones(3), np.ones(3, complex), r"complex, but.*is real.*\.real"),
    (np.ones(3), np.ma.ones(3), "masked"),
    (np.ones((1, 3)), [np.ma.ones(3)], "masked"),
    (np.ones(3), ["1", "2", "3"], "real"),
    (np.ones(3), np.ones(3, object), "real"),
    (np.ones(3), np.ones(3, "m8[s]"), "real"),
    (np.ones(3), [1, [2, 3], 4], "real"),
    (np.ones(3), {"a": ONES}, "dict"),
]


@pytest.mark.parametrize(("w", "g", "pattern"), INVALID_PARAM_GRAD_PAIRS)
def test_step_raises_atomically_when_last_array_is_invalid(w, g, pattern):
    valid_params, opt = [np.ones(3) for _ in range(50)], fastopt.Adam()
    with assert_raises_atomically(rf"(?=.*(params|grads)\['W2'\]).*{pattern}", opt, *valid_params):
        opt.step({"first": valid_params, "W2": w}, {"first": [ONES] * 50, "W2": g})
    opt.step(valid_params[0], ONES)  # the failed step must not have recorded the tree structure
    assert opt.steps == 1


@pytest.mark.parametrize(("w", "g", "pattern"), INVALID_PARAM_GRAD_PAIRS)
def test_step_function_raises_on_invalid_param_or_grad(w, g, pattern):
    v = np.ones(np.shape(w) if isinstance(w, np.ndarray) else 3)
    with assert_raises_atomically(rf"(?=.*(param|grad)).*{pattern}", v):
        fastopt.momentum_step(w, g, v)
    with assert_raises_atomically(rf"(?=.*(average|value)).*{pattern}"):
        fastopt.ewma_step(w, g)


def test_step_function_raises_on_invalid_state_argument():
    w, v = np.ones((2, 3))
    for state, pattern in [
        (np.ones(4), r"square_avg has shape \(4,\).*\(3,\)"),
        (np.ones(3, "f4"), "square_avg has dtype float32"),
        (make_read_only(np.ones(3)), "square_avg is read-only"),
        (0.0, "square_avg is a number"),
        (v, "square_avg and velocity.*overlap"),
        (w[::-1], "param and square_avg.*overlap"),
    ]:
        with assert_raises_atomically(pattern, w, v):
            fastopt.adam_step(w, ONES, v, state, 1)
    for keywords, pattern in [
        ({"centered": True}, "grad_avg="),
        ({"momentum": 0.5}, "velocity="),
        ({"grad_avg": np.ones(3)}, "only with centered=True"),
    ]:
        with assert_raises_atomically(pattern, w, v):
            fastopt.rmsprop_step(w, ONES, v, **keywords)


def make_cyclic_list():
    items = [np.ones(3)]
    items += [items, items]
    return items


def nest_in_lists(depth, leaf):
    return leaf if depth == 0 else [nest_in_lists(depth - 1, leaf)]


@pytest.mark.parametrize(
    ("make_params", "grads", "pattern"),
    [
        (lambda w: [w, w + 1], [ONES], r"1 entries.*has 2.*missing \[1\]"),
        (lambda w: {"a": w}, {"b": ONES}, r"missing \['a'\], extra \['b'\]"),
        (lambda w: {"a": w}, {"a": ONES, "b": ONES}, r"extra \['b'\]"),
        (lambda w: {"a": w}, collections.defaultdict(ONES.copy, b=ONES), r"missing \['a'\]"),
        (lambda w: {"W1": w}, {"dW1": ONES, "dA": 0}, r"\{k: grads\['d' \+ k\] for k in params\}"),
        (lambda w: {0: w}, [ONES], "grads is of type list.*mapping"),
        (lambda w: [w], None, "grads is None"),
        (lambda w: [w], np.ones((1, 3)), "grads is of type ndarray"),
        (lambda w: [w], iter([ONES]), "grads is of type list_iterator"),
        (lambda w: [1.0, 2.0], np.ones(2), r"params\[0\] is a number.*np.array\(0.0\)"),
        (lambda w: {"a": w}.values(), [ONES], "dict_values"),
        (lambda w: [], [], "no arrays"),
        (lambda w: {"a": [[]]}, {"a": [[]]}, "no arrays"),
        (lambda w: make_cyclic_list(), [], "is cyclic"),
        (lambda w: nest_in_lists(65, w), [], "over 64 deep"),
        (lambda w: {"a": w, "b": w}, {"a": ONES, "b": ONES}, r"\['a'\] and params\['b'\].*sum"),
        (lambda w: [w[:2], w[1:]], [ONES[:2]] * 2, "overlap"),
    ],
)
def test_step_raises_on_invalid_container(make_params, grads, pattern):
    w, opt = np.ones(3), fastopt.Adam()
    with assert_raises_atomically(pattern, opt, w):
        opt.step(make_params(w), grads)


def test_mapping_that_returns_copies_is_valid_only_for_grads(tmp_path):
    np.savez(tmp_path / "w.npz", W=ONES)
    with np.load(tmp_path / "w.npz") as file:
        with assert_raises_atomically(r"params\['W'\] is a new copy"):
            fastopt.SGD().step(file, {"W": ONES})
        w = np.zeros(3)
        fastopt.SGD(1).step({"W": w}, file)
    assert (w == -1).all()


def test_containers_are_matched_by_key_and_index():
    a, b, c = np.zeros((3, 1))
    Pair = collections.namedtuple("Pair", "x y")
    opt = fastopt.SGD(1)
    opt.step({"x": [a, b], 7: nest_in_lists(63, c)}, {7: nest_in_lists(63, [4]), "x": ([1], [2])})
    opt.step(
        collections.OrderedDict([(7, nest_in_lists(63, c)), ("x", Pair(a, b))]),
        types.MappingProxyType({"x": [[10], None], np.int64(7): None}),
    )
    assert [*a, *b, *c] == [-11, -2, -4]


def reshape_in_place(array):
    array.resize((2, 2), refcheck=False)


@pytest.mark.parametrize(
    ("mutate", "pattern"),
    [
        (lambda p, g: [x.pop("b") for x in (p, g)], r"first step.*missing \['b'\].*one call"),
        (
            lambda p, g: [x.update(c=np.ones(4)) for x in (p, g)],
            r"extra \['c'\]; call opt.adapt[^;]*$",
        ),
        (lambda p, g: [x.update(b=[np.ones(4)]) for x in (p, g)], r"params\['b'\].*first step"),
        (
            lambda p, g: [x.update(b=np.ones(5)) for x in (p, g)],
            r"\['b'\].*\(5,\).*\(4,\).*old rows",
        ),
        (lambda p, g: p.update(b=np.ones(4, "f4")), r"params\['b'\].*float32.*float64.*astype"),
        (lambda p, g: p.update(b=p["b"].view("i8")), r"params\['b'\].*int64"),
        (lambda p, g: p.update(b=p["b"].view(">f8")), r"params\['b'\].*byte order"),
        (lambda p, g: p.update(b=np.ma.array(p["b"])), r"params\['b'\].*masked"),
        (lambda p, g: [reshape_in_place(x["b"]) for x in (p, g)], r"\['b'\].*\(2, 2\)"),
        (lambda p, g: reshape_in_place(g["b"]), r"grads\['b'\].*\(2, 2\)"),
        (lambda p, g: make_read_only(p["b"]), r"params\['b'\] is read-only"),
        (lambda p, g: p.update(b=p["a"]), "overlap"),
    ],
)
def test_step_raises_on_invalid_change_after_valid_steps(mutate, pattern):
    params, grads = ({"a": np.ones(4), "b": np.ones(4)} for _ in range(2))
    opt = fastopt.Adam()
    for _ in range(4):
        opt.step(params, grads)
    mutate(params, grads)
    for _ in range(2):
        with assert_raises_atomically(pattern, opt, params["a"]):
            opt.step(params, grads)


@pytest.mark.parametrize("make_view", [lambda a: a, lambda a: a[...]])
@pytest.mark.parametrize("array_count", [2, 3])
def test_step_raises_when_live_arrays_alternate_at_one_path(make_view, array_count):
    arrays, opt = [np.ones(3) for _ in range(array_count)], fastopt.Adam()
    for w in arrays:
        opt.step(make_view(w), ONES)
    with assert_raises_atomically("passed alternately as params.*one optimizer", opt, *arrays):
        opt.step(make_view(arrays[0]), ONES)
    opt.step(make_view(arrays[-1]), ONES)


def test_replaced_parameter_keeps_state_and_old_array_is_not_written(rng):
    params = [rng.normal(size=(30, 20))]
    opt, reference_opt, replaced = (
        fastopt.Adam(0.1),
        ReferenceOptimizer(("Adam", {}), params, 0.1),
        [],
    )
    for i in range(40):
        if i % 5 == 0:
            replaced.append((params[0], params[0].copy()))
        if i % 10 < 7:
            params[0] = params[0].copy("CF"[i % 3 == 0])
        else:
            replaced = [entry for entry in replaced if entry[0] is not params[0]]
        grads = [rng.normal(size=(30, 20))]
        opt.step(params, grads)
        reference_opt.step(grads)
    assert_close(params[0], reference_opt.params[0])
    for array, values in replaced:
        assert_same_bits(array, values)


INVALID_HYPERPARAMETERS = [
    *[("lr", x, "finite and >= 0") for x in (-1, np.nan, np.inf, 10**400)],
    *[("lr", x, "real number") for x in ("0.1", None, np.complex64(1), [0.1], np.ones(2))],
    *[(n, x, r"\[0, 1\)") for n in ("beta", "beta1", "beta2", "momentum") for x in (1, -0.1)],
    *[(n, x, "> 0") for n in ("eps", "clip_value", "clip_norm") for x in (0, -1, np.nan, -np.inf)],
    *[(n, -1, ">= 0") for n in ("weight_decay", "initial", "momentum_decay")],
    ("threshold", 3, ">= 4"),
    *[(n, "other", "one of '") for n in ("eps_mode", "form", "decay_mode", "on_nonfinite")],
    *[(n, "no", "True or False") for n in ("nesterov", "centered", "amsgrad")],
    ("decay_mask", [True], "function"),
]


@every_class
def test_invalid_hyperparameter_raises_on_construction_and_assignment(cls):
    opt = cls()
    for name, value, constraint in INVALID_HYPERPARAMETERS:
        if hasattr(opt, name):
            with assert_raises_atomically(f"{name} must be.*{constraint}.*, not "):
                cls(**{name: value})
            with assert_raises_atomically(f"{name} must be.*{constraint}", opt):
                setattr(opt, name, value)


def test_step_raises_on_invalid_scalar_argument():
    w, v, s = np.ones((3, 3), np.float32)
    opt = fastopt.Adam(lambda steps: -0.5)
    with assert_raises_atomically(r"lr from the schedule.*>= 0, not -0.5", opt, w):
        opt.step(w, ONES)
    with assert_raises_atomically("grad_scale must be finite", w):
        fastopt.SGD().step(w, ONES, grad_scale=np.inf)
    with assert_raises_atomically(r"eps=1e-50 is too small for params\[1\].*float32.*above", w):
        fastopt.Adam(eps=1e-50).step([ONES, w], [ONES, ONES])
    with assert_raises_atomically(r"initial=1e\+39 is too large for params.*float32", w):
        fastopt.Adagrad(initial=1e39).step(w, ONES)
    for keywords, pattern in [
        ({"t": 0}, "t must be an integer >= 1"),
        ({"t": 1.5}, "t must be an integer"),
        ({"t": 1, "lr": -1}, "lr must"),
        ({"t": 1, "eps": 1e-30, "eps_mode": "outside"}, "too small"),
    ]:
        with assert_raises_atomically(pattern, w, v, s):
            fastopt.adam_step(w, ONES.astype("f4"), v, s, **keywords)
    with assert_raises_atomically("'inside', 'outside', not 'hat'"):
        fastopt.RMSProp(eps_mode="hat")


@pytest.mark.parametrize(
    ("name", "initial_value", "new_value"), [("form", "sum", "ewma"), ("initial", 1, 5)]
)
def test_form_and_initial_are_immutable_after_first_step(name, initial_value, new_value):
    opt, w = fastopt.RMSProp(), np.ones(3)
    setattr(opt, name, initial_value)
    opt.step(w, ONES)
    setattr(opt, name, initial_value)
    with assert_raises_atomically(f"{name} cannot become '?{new_value}", opt):
        setattr(opt, name, new_value)


@pytest.mark.parametrize(
    ("cls", "name", "hint"),
    [
        (fastopt.SGD, "momentum", r"Momentum\(lr, beta="),
        (fastopt.Momentum, "momentum", "calls it beta"),
        (fastopt.Adam, "betas", "calls it beta1 and beta2"),
        (fastopt.AdamW, "learning_rate", "calls it lr"),
        (fastopt.RMSProp, "rho", "calls it beta"),
        (fastopt.Adagrad, "epsilon", "calls it eps"),
        (fastopt.Adam, "weight_decya", "it has weight_decay"),
    ],
)
def test_unknown_keyword_error_suggests_fastopt_name(cls, name, hint):
    for create in cls, lambda **keywords: cls.like("torch", **keywords):
        with pytest.raises(TypeError, match=f"no hyperparameter '{name}'.*{hint}"):
            create(**{name: 0.9})
    with pytest.raises(AttributeError, match=hint):
        setattr(cls(), name, 0.9)
    with pytest.raises(AttributeError, match="calls it RMSProp"):
        fastopt.RMSprop()


def test_stateless_optimizer_accepts_different_row_views():
    table, opt = np.zeros((3, 3)), fastopt.SGD(1)
    for i in (0, 1, 2, 0, 1, 0):
        opt.step(table[i], ONES)
    assert table[:, 0].tolist() == [-3, -2, -1]


def test_error_message_suggests_fix_for_common_mistakes():
    table, opt = np.zeros((3, 3)), fastopt.Adam()
    for i in 0, 1:
        opt.step(table[i], ONES)
    with assert_raises_atomically(r"fastopt.Rows\(i, gradient\)", opt, table):
        opt.step(table[0], ONES)
    with assert_raises_atomically(r"extra \['b'\]; drop the extra ones$"):
        fastopt.SGD().step({"a": table}, {"a": table, "b": table})
    for params in table, [table], {"a": table}, iter([table]), {"a": table}.values():
        with assert_raises_atomically(r"no parameters; pass those to step\(params, grads\)"):
            fastopt.Adam(params, lr=0.1)
