"""Custom optimizers: subclasses that define `direction`, and inherit all other features."""

import copy
import dataclasses
import functools
import json
import pickle
import re
import weakref

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from support import (
    ROOT,
    Sign,
    assert_close,
    assert_raises_atomically,
    assert_same_bits,
    assert_unchanged,
)

import fastopt
from fastopt import Outer, Rows


@dataclasses.dataclass
class CustomMomentum(fastopt.Optimizer):
    """Equivalent to `Momentum`, which is its oracle."""

    lr: float = 0.01
    beta: float = 0.9

    def initial_state(self, w):
        return {"velocity": np.zeros_like(w)}

    def direction(self, w, g, state, t):
        v = self.beta * state["velocity"] + (1 - self.beta) * g
        return v, {"velocity": v}


@dataclasses.dataclass
class Factored(fastopt.Optimizer):
    lr: float = 0.01
    betas: tuple = (0.5, 0.25)
    power: int = 2

    def initial_state(self, w):
        return {"rows": np.zeros(len(w)), "pairs": np.eye(len(w)), "calls": 0, "last": w}

    def direction(self, w, g, state, t):
        assert (type(self.betas), type(self.power), state["calls"] + 1) == (tuple, int, t)
        rows = self.betas[0] * state["rows"] + (g**self.power).sum(axis=1)
        new = {"rows": rows, "pairs": state["pairs"] + g @ g.T, "calls": t, "last": w}
        return g / (1 + rows[:, None]) + (w - state["last"]), new


def make_custom_optimizer(direction, **keywords):
    return type("Custom", (CustomMomentum,), {"direction": direction})(**keywords)


def make_gradient(kind, shape, rng):
    x, dy = (rng.normal(size=(3, n)) for n in shape)
    return {
        "array": x.T @ dy,
        "transposed float32": (dy.T @ x).astype("f4").T,
        "list": (x.T @ dy).tolist(),
        "outer": Outer(x, dy),
        "rows": Rows([1, 4, 1], dy),
        "lazy": Rows(rng.integers(shape[0], size=3), dy, lazy=True),
        "none": None,
    }[kind]


@pytest.mark.parametrize(
    "kind", ["array", "transposed float32", "list", "outer", "rows", "lazy", "none"]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": lambda steps: 0.1 / (1 + steps), "weight_decay": 0.1, "clip_norm": 2},
        {"weight_decay": 0.1, "decay_mode": "l2", "clip_value": 0.5, "on_nonfinite": "raise"},
        {"weight_decay": 0.1, "decay_mode": "l2"},
        {"clip_norm": 1, "clip_by": "each", "groups": {"a": {"beta": 0.5, "lr_scale": 3}}},
        {"weight_decay": 0.5, "decay_mask": lambda key, _: key == "b"},
    ],
)
def test_custom_optimizer_matches_fused_for_each_option_and_gradient_type(
    kind, options, dtype, rng
):
    params = {
        "a": rng.normal(size=(70, 50)).astype(dtype, order="F"),
        "b": np.ones((5, 2), complex),
    }
    expected, opt, fused_opt = (
        copy.deepcopy(params),
        CustomMomentum(**options),
        fastopt.Momentum(**options),
    )
    for step in range(4):
        grads = {
            "a": make_gradient(kind if step else "array", (70, 50), rng),
            "b": np.ones((5, 2)) + 2j,
        }
        opt.step(params, grads, grad_scale=1 if step % 2 else -0.5)
        fused_opt.step(expected, grads, grad_scale=1 if step % 2 else -0.5)
        assert opt.last_norm == fused_opt.last_norm
    for key in params:
        assert_close(params[key], expected[key], ulps=8)
        assert_close(opt.state_of(key)["velocity"], fused_opt.state_of(key)["velocity"], ulps=8)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_state_of_any_shape_resumes_exactly(state_dtype, is_pickled, rng):
    w, opt = np.ones((4, 3), "f4", order="F"), Factored(betas=(0.75, 0), state_dtype=state_dtype)
    grads = rng.normal(size=(6, 4, 3))
    for g in grads[:3]:
        opt.step(w, g)
    resumed, resumed_w = pickle.loads(pickle.dumps(opt)) if is_pickled else Factored(), w.copy()
    if not is_pickled:
        resumed.load_state_dict(opt.state_dict())
    for g in grads[3:]:
        opt.step(w, g)
        resumed.step(resumed_w, g)
    assert_same_bits(np.ascontiguousarray(w), resumed_w)
    assert opt.state_dict()["last.0"].itemsize == (2 if state_dtype else 4)
    assert opt.state_of()["calls"] == 6


def test_load_state_dict_raises_on_mismatched_states():
    w, opt = np.ones((4, 3)), Factored()
    opt.step(w, w)
    with assert_raises_atomically(r"rows.0.*\(4,\).*\(1,\)"):
        Factored().load_state_dict({**opt.state_dict(), "rows.0": np.ones(1)})
    with assert_raises_atomically("for the optimizer Factored.*CustomMomentum"):
        CustomMomentum().load_state_dict(opt.state_dict())
    modified_class = type("Factored", (Factored,), {"initial_state": CustomMomentum.initial_state})
    with assert_raises_atomically(r"states \['rows'.*keeps \['velocity'\]"):
        modified_class().load_state_dict(opt.state_dict())


def test_adapt_reindexes_each_state_axis_that_follows_rows(rng):
    w, opt = np.ones((3, 3)), Factored()
    opt.step(w, rng.normal(size=(3, 3)))
    old, w = opt.state_of(), np.full((4, 3), 7, "f4")
    opt.adapt(w, rows=[2, 0, -1, 2])
    new, retained = opt.state_of(), [0, 1, 3]
    assert new["rows"].tolist() == [*old["rows"][[2, 0]], 0, old["rows"][2]]
    assert (
        new["pairs"][np.ix_(retained, retained)] == old["pairs"][np.ix_([2, 0, 2], [2, 0, 2])]
    ).all()
    assert new["pairs"][2].tolist() == [0, 0, 1, 0]
    assert (new["last"].dtype, new["last"][:, 0].tolist(), new["calls"]) == ("f4", [1, 1, 7, 1], 1)


def raise_zero_division(self, w, g, state, t):
    raise ZeroDivisionError("raised by direction")


@pytest.mark.parametrize(
    ("faulty_direction", "error", "pattern"),
    [
        (raise_zero_division, ZeroDivisionError, "raised by direction"),
        (lambda s, w, g, state, t: (g[:1], state), ValueError, r"\(1,\).*params\[1\].*\(2,\)"),
        (lambda s, w, g, state, t: (g, {}), ValueError, r"states \[\].*\['velocity'\]"),
        (lambda s, w, g, state, t: (g, {**state, "x": g}), ValueError, "'x'"),
        (lambda s, w, g, state, t: (g, {"velocity": 0.0}), ValueError, r"'velocity' of shape \(\)"),
        (lambda s, w, g, state, t: (g * 1j, state), TypeError, "complex"),
        (lambda s, w, g, state, t: (None, state), TypeError, "object"),
        (lambda s, w, g, state, t: g, TypeError, "the direction and a dict"),
        (lambda s, w, g, state, t: w.fill(0), ValueError, "read-only"),
        (lambda s, w, g, state, t: g.fill(0), ValueError, "read-only"),
        (lambda s, w, g, state, t: state["velocity"].fill(0), ValueError, "read-only"),
        (lambda s, w, g, state, t: s.step([w], [g]), RuntimeError, "middle of a step"),
    ],
)
@pytest.mark.parametrize("failing_step", [1, 3])
def test_step_raises_atomically_when_direction_is_invalid(
    faulty_direction, error, pattern, failing_step
):
    def direction(self, w, g, state, t):
        return (faulty_direction if (t, len(w)) == (failing_step, 2) else CustomMomentum.direction)(
            self, w, g, state, t
        )

    params, grads, opt = (
        [np.ones(3), np.ones(2)],
        [np.ones(3), np.ones(2)],
        make_custom_optimizer(direction),
    )
    for _ in range(failing_step - 1):
        opt.step(params, grads)
    with assert_raises_atomically(pattern, opt, *params, *grads, error=error):
        opt.step(params, grads)


@pytest.mark.parametrize("target", ["direction", "state"])
def test_on_nonfinite_applies_to_returned_direction_and_state(target):
    def direction(self, w, g, state, t):
        infinite = g * np.inf
        return (infinite, state) if target == "direction" else (g, {"velocity": infinite})

    w, opt = np.ones(3), make_custom_optimizer(direction, on_nonfinite="raise")
    with assert_raises_atomically("params", opt, w, error=FloatingPointError):
        opt.step(w, w)
    opt.on_nonfinite = "skip"
    with assert_unchanged(opt, w):
        opt.step(w, w)


def test_direction_may_return_argument_or_reused_buffer():
    buffer = np.zeros(2)

    def direction(self, w, g, state, t):
        np.add(g, state["velocity"], out=buffer)
        return buffer, {"velocity": g}

    params, grads, opt = (
        list(np.zeros((2, 2))),
        np.array([[1.0, 1], [2, 2]]),
        make_custom_optimizer(direction, lr=1),
    )
    for _ in range(2):
        opt.step(params, list(grads))
        grads *= 10
    assert [w[0] for w in params] == [-1 - 11, -2 - 22]


def test_custom_optimizer_may_be_stateless_and_override_post_init():
    @dataclasses.dataclass
    class Sign(fastopt.Optimizer):
        lr: float = 1.0
        size: float = 2.0

        def __post_init__(self):
            self.unit = 10

        def direction(self, w, g, state, t):
            return np.sign(g) * self.size * self.unit, {}

    table, opt = np.zeros((2, 1)), Sign(groups={"": {"size": 3}})
    for row in 0, 1, 0:
        opt.step(table[row], [0.1])
    opt.groups, opt.size = None, np.float64(5)
    opt.step(table[1], [-0.1])
    assert table.ravel().tolist() == [-60, 20]


def test_constructor_raises_without_direction():
    with assert_raises_atomically("Bare has no update rule.*direction"):
        type("Bare", (fastopt.Optimizer,), {})(lr=1)


def test_documented_lamb_matches_optax(rng):
    optax = pytest.importorskip("optax")
    pytest.importorskip("jax").config.update("jax_enable_x64", True)
    page, namespace = (
        (ROOT / "docs" / "custom-optimizers.md").read_text("utf-8"),
        {"__name__": __name__},
    )
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    params = [rng.normal(size=(5, 4)), np.zeros(4)]
    optax_lamb, opt = optax.lamb(0.01, weight_decay=0.1), namespace["LAMB"](0.01, decay=0.1)
    expected, state = copy.deepcopy(params), optax_lamb.init(params)
    for _ in range(30):
        grads = [rng.normal(size=w.shape) for w in params]
        updates, state = optax_lamb.update(grads, state, expected)
        expected = optax.apply_updates(expected, updates)
        opt.step(params, grads)
    for actual, expected_param in zip(params, expected, strict=True):
        np.testing.assert_allclose(actual, expected_param, rtol=1e-10)


def double_gradient(self, w, g, state, t):
    return 2 * g, {}


class CallableDirection:
    def __call__(self, w, g, state, t):
        return 2 * g, {}


@pytest.mark.parametrize("base", [fastopt.Adam, fastopt.Muon, fastopt.Optimizer])
@pytest.mark.parametrize(
    "direction",
    [
        classmethod(double_gradient),
        functools.partialmethod(double_gradient),
        CallableDirection(),
        "assigned later",
    ],
)
def test_direction_may_be_any_callable(base, direction):
    cls, w = type("Custom", (base,), {}), np.zeros((2, 2))
    cls.direction = double_gradient if direction == "assigned later" else direction
    cls(lr=1).step(w, np.full((2, 2), 3))
    assert (w == -6).all()


def test_direction_may_be_jitted():
    jax = pytest.importorskip("jax")

    class Jitted(fastopt.Adam):
        direction = jax.jit(double_gradient, static_argnums=0)

    Jitted(1).step(w := np.zeros(2, "f4"), [3, 3])
    assert (w == -6).all()


def test_constructor_raises_for_initial_state_without_direction():
    with assert_raises_atomically("initial_state but no direction"):
        type("Custom", (fastopt.Adam,), {"initial_state": CustomMomentum.initial_state})()


@pytest.mark.parametrize("name", ["steps", "lr_scale", "current_lr", "last_norm", "step", "reset"])
def test_constructor_raises_for_reserved_field_name(name):
    with assert_raises_atomically(f"field named '{name}'"):
        dataclasses.make_dataclass("Custom", [(name, int, 5)], bases=(CustomMomentum,))()


def test_constructor_raises_when_class_attribute_shadows_steps():
    with assert_raises_atomically("'steps'"):
        type("Custom", (CustomMomentum,), {"steps": 0})()


@pytest.mark.parametrize("name", ["weight_decay", "clip_value", "clip_norm"])
def test_step_raises_when_direction_reads_applied_option(name):
    w, opt = (
        np.ones(2),
        make_custom_optimizer(lambda s, w, g, state, t: (g * (getattr(s, name) or 1), state)),
    )
    opt.step(w, w)
    setattr(opt, name, 0.5)
    with assert_raises_atomically(f"self.{name}.*twice", opt, w):
        opt.step(w, w)


def test_direction_may_call_repr_with_applied_option():
    def direction(self, w, g, state, t):
        assert "weight_decay=0.5" in repr(self)
        return 0 * g, state

    make_custom_optimizer(direction, lr=1, weight_decay=0.5).step(w := np.ones(1), w)
    assert w == 0.5


@pytest.mark.parametrize("groups", [None, {"0": {"beta": 0.5, "lr_scale": 2}}])
def test_attributes_assigned_in_direction_persist(groups):
    def direction(self, w, g, state, t):
        self.calls, self.beta = getattr(self, "calls", 0) + 1, 0.25
        return g, state

    params, opt = [np.ones(1)], make_custom_optimizer(direction, groups=groups)
    for _ in range(3):
        opt.step(params, params)
    assert (opt.calls, opt.beta) == (3, 0.25)


@pytest.mark.parametrize(
    "options",
    [{"groups": {"": {"lr_scale": 0.1}}}, {"lr": lambda steps: 0.3}, {"total_steps": 900}],
    ids=["lr_scale", "schedule", "total_steps"],
)
def test_current_lr_in_direction_is_lr_of_current_step(options):
    opt = make_custom_optimizer(
        lambda self, w, g, state, t: (g / self.current_lr, state), **options
    )
    initial = opt.current_lr
    opt.step(w := np.zeros(1), [1])
    assert w == pytest.approx(-1)
    assert opt.current_lr in (initial, pytest.approx(2 * initial))


class NonDataclass(fastopt.Optimizer):
    def __init__(self, lr=1.0, size=1.0):
        super().__init__(lr)
        self.size = size

    def direction(self, w, g, state, t):
        return self.size * g, {}


def test_state_dict_stores_attributes_of_non_dataclass():
    resumed = NonDataclass()
    resumed.load_state_dict(NonDataclass(0.5, size=6).state_dict())
    resumed.step(w := np.zeros(1), [1])
    assert w == -3
    with pytest.warns(UserWarning, match=r"omits.*'size'"):
        NonDataclass(size=np.ones(3)).state_dict()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "value", [{1: 0.5, (2, "a"): None}, ((1, 2), [3, (4,)]), {"()": [1]}, (np.inf, 1e-300)], ids=str
)
def test_state_dict_round_trips_container_hyperparameter(value):
    keywords = {"betas": value, "groups": {"*": {"betas": value}}}
    for resumed in Factored(), Factored(**keywords):
        resumed.load_state_dict(Factored(**keywords).state_dict())
        assert repr((resumed.betas, resumed.groups)) == repr(tuple(keywords.values()))


def test_gradient_may_become_read_only():
    w, g, opt = np.zeros(2), np.ones(2), CustomMomentum(lr=1, beta=0, clip_value=0.5)
    opt.step(w, g)
    g.setflags(write=False)
    opt.step(w, g)
    assert (w == -1).all()


def test_custom_optimizer_may_have_slots_and_required_fields():
    @dataclasses.dataclass(slots=True)
    class Scaled(fastopt.Optimizer):
        lr: float
        sizes: list = dataclasses.field(default_factory=lambda: [2])

        def direction(self, w, g, state, t):
            return self.sizes[0] * g, {}

    w, opt = np.zeros(1), Scaled(1)
    opt.step(w, [1])
    opt.sizes = [5]
    opt.step(w, [1])
    assert w == -7


@pytest.mark.filterwarnings("error")
def test_format_3_restores_tuples_and_keys_from_loading_optimizer():
    opt = Factored(betas={1: (2,)}, groups={"*": {"betas": (3, 4)}})
    initial, saved = repr(opt), opt.state_dict()
    as_plain_json = {**dataclasses.asdict(opt), "groups": dict(opt.groups)}
    saved |= {"format_version": np.array(3), "hyperparameters": np.array(json.dumps(as_plain_json))}
    opt.load_state_dict(saved)
    assert repr(opt) == initial


def test_state_dict_stores_frozendict_field():
    @dataclasses.dataclass
    class Weighted(Sign):
        weights: frozendict = frozendict()

    resumed = Weighted()
    resumed.load_state_dict(Weighted(weights=frozendict(w=2.0)).state_dict())
    assert (type(resumed.weights), resumed.weights) == (frozendict, {"w": 2.0})


@pytest.mark.parametrize(
    "retain",
    [
        lambda result: lambda: result[0],
        lambda result: lambda: result[1]["velocity"],
        lambda result: (lambda view: lambda: view)(result[1]["velocity"][:]),
        lambda result: weakref.ref(result[1]["velocity"]),
    ],
    ids=["result", "state", "view", "weakref"],
)
def test_step_is_unaffected_by_later_writes_to_returned_arrays(retain):
    getters = []

    def direction(self, w, g, state, t):
        for get_array in getters:
            if (array := get_array()) is not None:
                array[...] = 1000
        result = CustomMomentum.direction(self, w, g, state, t)
        getters.append(retain(result))
        return result

    params, opt = [np.zeros(2), np.zeros(2)], make_custom_optimizer(direction, lr=1, beta=0.5)
    for _ in range(2):
        opt.step(params, [np.full(2, 4.0)] * 2)
    assert np.array_equal(params, np.full((2, 2), -2 - 3))


def test_step_is_unaffected_by_later_edits_to_returned_dict():
    shared = {}

    def direction(self, w, g, state, t):
        shared["velocity"] = state["velocity"] + g
        return 1 * g, shared

    params, opt = [np.zeros(1), np.zeros(1)], make_custom_optimizer(direction)
    opt.step(params, [[1.0], [2.0]])
    assert [opt.state_of(i)["velocity"].item() for i in range(2)] == [1, 2]


def test_initial_state_is_called_once_empty_parameter_has_grown():
    opt = CustomMomentum(lr=1, beta=0.5)
    opt.step(np.zeros((0, 2)), np.zeros((0, 2)))
    opt.adapt(w := np.zeros((1, 2)))
    opt.step(w, np.full((1, 2), 4.0))
    assert w.tolist() == [[-2, -2]]


@pytest.mark.parametrize("size", [5, 300_000])
@pytest.mark.parametrize("target", ["gradient", "state"])
def test_nonfinite_last_element_is_detected_at_any_size(size, target):
    def direction(self, w, g, state, t):
        velocity = state["velocity"] + g
        if t == 2 and target == "state":
            velocity[-1] = np.inf
        return np.sign(velocity), {"velocity": velocity}

    w, g, opt = np.zeros(size), np.ones(size), make_custom_optimizer(direction, lr=1)
    opt.step(w, g)
    g[-1] = np.nan if target == "gradient" else 1
    with pytest.warns(RuntimeWarning, match="NaN, infinity"):
        opt.step(w, g)
    expected = [2, 1] if target == "gradient" else [1, 1]
    assert opt.state_of()["velocity"][[0, -1]].tolist() == expected
    assert (w == -expected[0]).all()


def test_arrays_created_in_direction_stay_valid_with_caching_allocator():
    size, retained = 10_000, []

    def direction(self, w, g, state, t):
        assert get_handler_name() != "default_allocator"
        assert not np.zeros(size).any()
        grown = np.full(size, float(t))
        grown.resize(2 * size, refcheck=False)
        retained.append(grown)
        if t == 4:
            raise ZeroDivisionError
        return CustomMomentum.direction(self, w, g, state, t)

    w, opt = np.zeros(size), make_custom_optimizer(direction, lr=1, beta=0.5)
    for _ in range(3):
        opt.step(w, np.full(size, 8.0))
    with pytest.raises(ZeroDivisionError):
        opt.step(w, w)
    del opt
    assert get_handler_name() == "default_allocator"
    assert (w == -4 - 6 - 7).all()
    for t, array in enumerate(retained, 1):
        assert np.array_equal(array, np.repeat([t, 0], size))
