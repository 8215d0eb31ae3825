"""`total_steps`, and the mechanics of lr="auto", apart from the quality of its results."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
from scipy import sparse
from support import CLASSES, Sign, assert_raises_atomically, assert_same_bits, assert_unchanged

import fastopt
from fastopt import Outer, Rows

pytestmark = pytest.mark.filterwarnings("error")

MAX_SEARCH_STEPS = 400


every_class = pytest.mark.parametrize(
    "cls", [*CLASSES, fastopt.ScheduleFreeAdamW, fastopt.Muon, fastopt.SOAP, Sign]
)


def collect_learning_rates(opt, step_count):
    """Return the learning rates that the updates of SGD show."""
    actual = []
    for _ in range(step_count):
        w, reported_lr = np.zeros(1), opt.current_lr
        opt.step(w, [-1])
        assert w == reported_lr
        actual.append(reported_lr)
    return actual


# total_steps


def test_total_steps_warms_up_and_decays_a_numeric_lr():
    actual = collect_learning_rates(fastopt.SGD(2, total_steps=100), 100)
    assert actual == pytest.approx([0.4, 0.8, 1.2, 1.6, 2, *np.linspace(2, 0, 96)[:-1]])


@pytest.mark.parametrize("total_steps", [1, 2, 19])
def test_total_steps_skips_warmup_in_a_short_run(total_steps):
    actual = collect_learning_rates(fastopt.SGD(1, total_steps=total_steps), total_steps)
    assert actual[0] == 1
    assert actual == sorted(actual, reverse=True)
    assert 0 < actual[-1] < 1.1 / total_steps


def test_total_steps_adds_no_warmup_beside_warmup_steps():
    opt = fastopt.ScheduleFreeAdamW(1, warmup_steps=10, total_steps=200)
    assert opt.current_lr == 1
    opt.warmup_steps = 0
    assert opt.current_lr == 0.1


def test_lr_is_constant_after_total_steps_with_one_warning():
    opt = fastopt.SGD(1, total_steps=40)
    last = collect_learning_rates(opt, 40)[-1]
    with pytest.warns(UserWarning, match="total_steps, 40") as caught:
        assert collect_learning_rates(opt, 3) == [last] * 3
    assert [warning.filename for warning in caught] == [__file__]
    opt.total_steps = 100
    assert collect_learning_rates(opt, 1) == pytest.approx([57 / 95])
    opt.total_steps = None
    assert collect_learning_rates(opt, 1) == [1]


def test_checkpoint_stores_total_steps():
    opt, resumed = fastopt.SGD(1, total_steps=40), fastopt.SGD()
    collect_learning_rates(opt, 7)
    resumed.load_state_dict(opt.state_dict())
    assert collect_learning_rates(resumed, 33) == collect_learning_rates(opt, 33)


def test_total_steps_raises_beside_a_schedule():
    with assert_raises_atomically("total_steps.*schedule"):
        fastopt.SGD(abs, total_steps=9)
    with assert_raises_atomically("total_steps.*schedule", opt := fastopt.SGD(total_steps=9)):
        opt.lr = abs
    with assert_raises_atomically("total_steps.*schedule", opt := fastopt.SGD(abs)):
        opt.total_steps = 9


@pytest.mark.parametrize("value", [0, -1, 2.5, np.inf, "9"])
def test_total_steps_must_be_a_positive_integer_outside_groups(value):
    with assert_raises_atomically("total_steps"):
        fastopt.SGD(total_steps=value)
    with assert_raises_atomically("cannot set 'total_steps'"):
        fastopt.SGD(groups={"*": {"total_steps": 9}})


@pytest.mark.parametrize("name", ["total_steps", "max_lr"])
def test_custom_class_cannot_redeclare_a_learning_rate_option(name):
    cls = dataclasses.make_dataclass("Custom", [(name, int, 4)], bases=(fastopt.Adam,))
    with pytest.raises(TypeError, match=f"field named '{name}'"):
        cls()


# lr="auto"


class NoisyQuadratic:
    """A noisy quadratic on a matrix and a vector, whose gradients depend only on the weights."""

    def __init__(self, dtype=float, shape=(30, 20)):
        rng = np.random.default_rng(0)
        self.params = [rng.normal(size=shape).astype(dtype), np.zeros(shape[1], dtype)]
        self.targets = [rng.normal(size=w.shape).astype(dtype) for w in self.params]

    def compute_gradients(self, t):
        noise = np.random.default_rng(t).normal
        pairs = zip(self.params, self.targets, strict=True)
        return [(w - target + 0.1 * noise(size=w.shape)).astype(w.dtype) for w, target in pairs]

    def train(self, opt, step_count, convert=list, **keywords):
        actual = []
        for _ in range(step_count):
            opt.step(self.params, convert(self.compute_gradients(opt.steps)), **keywords)
            actual.append(opt.current_lr)
        return actual


@every_class
def test_auto_step_equals_a_numeric_step_at_current_lr(cls):
    """With one array, as each array has its own learning rate."""
    w, opt = np.linspace(0.1, 1, 12).reshape(3, 4), cls("auto", total_steps=50)
    opt.groups = {"*": {"lr_scale": 0.5}}
    opt.step(w, w - 2)
    first = [opt.current_lr]
    fixed, fixed_w = pickle.loads(pickle.dumps((opt, w)))
    fixed.total_steps = None
    for _ in range(30):
        fixed.lr = opt.current_lr
        opt.step(w, w - 2)
        fixed.step(fixed_w, fixed_w - 2)
    assert_same_bits(w, fixed_w)
    assert opt.lr == "auto"
    assert opt.current_lr != pytest.approx(first[0] * 19 / 49)


@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.SGD, fastopt.SOAP, Sign])
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("step_count", [0, 1, 2, 20, MAX_SEARCH_STEPS])
def test_search_resumes_exactly_at_any_step(cls, dtype, step_count):
    model, opt, loaded = NoisyQuadratic(dtype), cls("auto"), cls()
    model.train(opt, step_count)
    np.savez(file := io.BytesIO(), **opt.state_dict())
    loaded.load_state_dict(np.load(io.BytesIO(file.getvalue())))
    runs = [(loaded, copy.deepcopy(model)), pickle.loads(pickle.dumps((opt, model)))]
    expected = model.train(opt, 15)
    for resumed, model_copy in runs:
        assert model_copy.train(resumed, 15) == expected
        assert_same_bits(model_copy.params[0], model.params[0])


CONVERSIONS = {
    "transposed": np.asfortranarray,
    "float64": lambda g: g.astype(np.promote_types(g.dtype, float)),
    "list": lambda g: g.tolist(),
    "strided": lambda g: g.repeat(2, axis=1)[:, ::2],
    "rows": lambda g: Rows(np.arange(len(g))[::-1], g[::-1]),
    "lazy rows": lambda g: Rows(np.arange(len(g)), g, lazy=True),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.SGD])
def test_search_is_independent_of_gradient_format_and_layout(cls, dtype, convert):
    model = NoisyQuadratic(dtype)
    model.params[0] = np.asfortranarray(model.params[0])
    actual = model.train(cls("auto"), 12, lambda grads: [convert(grads[0]), grads[1]])
    assert actual == pytest.approx(NoisyQuadratic(dtype).train(cls("auto"), 12), rel=1e-4)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", ["outer", "sparse", "few rows", "float16"])
@pytest.mark.parametrize("cls", [fastopt.Adam, fastopt.SGD])
def test_search_treats_structured_gradients_as_their_dense_arrays(cls, kind, order, rng):
    runs = [(cls("auto"), np.ones((1500, 200), order=order)) for _ in range(2)]
    x = rng.normal(size=(4, 1500)) * (rng.random((4, 1500)) < 0.1)
    for _ in range(6):
        dy = x @ runs[0][1] / 100 + rng.normal(size=(4, 200))
        g = {
            "outer": lambda dy=dy: Outer(x, dy),
            "sparse": lambda dy=dy: Outer(sparse.csr_matrix(x), dy),
            "few rows": lambda dy=dy: Rows(rng.integers(90, size=40), dy.repeat(10, axis=0)),
            "float16": lambda dy=dy: (x.T @ dy).astype("f2"),
        }[kind]()
        runs[0][0].step(runs[0][1], g)
        runs[1][0].step(runs[1][1], np.zeros((1500, 200)) + g)
        assert runs[0][0].current_lr == pytest.approx(runs[1][0].current_lr, rel=1e-9)


def test_search_reads_gradients_after_scaling_clipping_and_decay():
    options = {"clip_value": 1, "clip_norm": 9, "weight_decay": 0.5, "decay_mode": "l2"}
    model, reference_model = NoisyQuadratic(), NoisyQuadratic()

    def preprocess(grads):
        clipped = fastopt.reference.scale_and_clip(grads, grad_scale=3, clip_value=1, clip_norm=9)
        return [g + 0.5 * w for g, w in zip(clipped, reference_model.params, strict=True)]

    opt = fastopt.SGD("auto", **options)
    actual = model.train(opt, 20, lambda grads: [-g for g in grads], grad_scale=-3)
    assert actual == pytest.approx(
        reference_model.train(fastopt.SGD("auto"), 20, preprocess), rel=1e-9
    )


@pytest.mark.parametrize("step_count", [0, 1, 5])
def test_search_state_is_unchanged_by_skipped_or_failed_step(step_count):
    model, opt = NoisyQuadratic(), fastopt.Adam("auto", on_nonfinite="skip")
    actual = model.train(opt, step_count)
    with assert_unchanged(opt, *model.params):
        model.train(opt, 1, lambda grads: [grads[0], grads[1] * np.nan])
    with assert_raises_atomically("shape", opt, *model.params):
        model.train(opt, 1, lambda grads: grads[::-1])
    assert actual + model.train(opt, 9) == NoisyQuadratic().train(
        fastopt.Adam("auto"), step_count + 9
    )


def test_numeric_lr_ends_the_search_and_auto_or_reset_restarts_it():
    model, opt = NoisyQuadratic(), fastopt.Adam("auto")
    expected = model.train(opt, 9)
    opt.lr = "auto"
    assert opt.current_lr == expected[-1]
    opt.reset()
    assert NoisyQuadratic().train(opt, 9) == expected

    opt.lr = 0.5
    assert model.train(opt, 2) == [0.5, 0.5]
    assert "search" not in opt.state_dict()["parameters"].item()
    opt.lr = "auto"
    assert len(set(model.train(opt, 9))) > 2
    assert "search" in opt.state_dict()["parameters"].item()


def test_finished_search_stores_no_arrays():
    opt, fixed = fastopt.Adam("auto"), fastopt.Adam()
    NoisyQuadratic().train(opt, MAX_SEARCH_STEPS)
    NoisyQuadratic().train(fixed, 1)
    assert opt.state_dict().keys() == fixed.state_dict().keys()


def test_search_continues_after_adapt():
    model, opt = NoisyQuadratic(), fastopt.Adam("auto")
    before = model.train(opt, 5)[-1]
    model.params[0], model.targets[0] = model.params[0][:9].copy(), model.targets[0][:9]
    model.params += [np.ones(()), np.ones((0, 3))]
    model.targets += [np.zeros(()), np.ones((0, 3))]
    opt.adapt(model.params, rows={"0": range(9)})
    assert opt.current_lr == before
    assert len(set(model.train(opt, 9))) > 2


@pytest.mark.parametrize(
    ("key", "value"),
    [("search", '{"steps": 1}'), ("search", "[]")],
)
def test_load_state_dict_raises_on_a_corrupt_search(key, value):
    NoisyQuadratic().train(opt := fastopt.Adam("auto"), 3)
    with assert_raises_atomically(key, opt):
        opt.load_state_dict({**opt.state_dict(), key: np.array(value)})


def test_lr_raises_on_an_unknown_string():
    with assert_raises_atomically("\"auto\".*'automatic'"):
        fastopt.Adam("automatic")
