"""ScheduleFreeAdamW, compared with the reference implementation and the schedulefree package."""

import collections
import contextlib
import copy
import dataclasses
import pickle
import signal
import sys

import numpy as np
import pytest
from support import assert_close, assert_raises_atomically, assert_same_bits, assert_unchanged

import fastopt
from fastopt import ScheduleFreeAdamW, reference


def cyclic_schedule(steps):
    return 0.01 * (steps % 7)  # increases, decreases and is sometimes 0


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"warmup_steps": 5, "weight_decay": 0.1, "beta1": 0.5},
        {"weighting": "peak_lr", "eps_mode": "inside", "beta2": 0.9},
    ],
    ids=str,
)
def test_step_matches_reference_with_per_parameter_lr_sums(keywords, dtype, rng):
    params = [rng.normal(size=n).astype(dtype) for n in (1, 77, 70_001)]
    expected, opt = (
        [w.astype(float) for w in params],
        ScheduleFreeAdamW(cyclic_schedule, **keywords),
    )
    states = [(np.zeros(w.shape), np.zeros(w.shape), []) for w in params]
    for step in range(20):
        grads = [rng.normal(size=w.shape).astype(dtype) for w in params]
        # Two parameters then have equal step counts but different learning rate histories.
        grads[step % 2] = None
        opt.step(params, grads)
        for w, g, state in zip(expected, grads, states, strict=True):
            if g is not None:
                g = g.astype(float)
                reference.schedule_free_adamw_step(
                    w, g, *state, lr=cyclic_schedule(step), **keywords
                )
    for actual, average, w, state in zip(
        params, opt.averaged(params), expected, states, strict=True
    ):
        assert_close(actual, w.astype(dtype), ulps=100)
        assert_close(average, (w + (1 - 1 / opt.beta1) * state[0]).astype(dtype), ulps=100)


@pytest.mark.parametrize("keywords", [{}, {"warmup_steps": 9, "weight_decay": 0.05}], ids=str)
def test_torch_preset_matches_schedulefree_package(torch, keywords, rng):
    schedulefree = pytest.importorskip("schedulefree")
    w = rng.normal(size=40)
    tensor, opt = torch.tensor(w), ScheduleFreeAdamW.like("torch", **keywords)
    package_opt = schedulefree.AdamWScheduleFree([tensor], **keywords)
    assert opt.lr == package_opt.defaults["lr"]
    package_opt.train()
    for step in range(60):
        g = rng.normal(0.5, 1, 40) * np.logspace(-8, 1, 40)
        opt.lr = package_opt.param_groups[0]["lr"] = cyclic_schedule(step)
        tensor.grad = torch.tensor(g)
        opt.step(w, g)
        package_opt.step()
    np.testing.assert_allclose(w, tensor.numpy(), rtol=0, atol=1e-13)
    package_opt.eval()
    np.testing.assert_allclose(opt.averaged(w), tensor.numpy(), rtol=0, atol=1e-13)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_resumed_or_adapted_run_equals_uninterrupted_run(state_dtype, rng):
    w, opt = (
        np.ones((3, 2), "f4"),
        ScheduleFreeAdamW(cyclic_schedule, warmup_steps=6, state_dtype=state_dtype),
    )
    grads = rng.normal(size=(9, 3, 2))
    for g in grads[:4]:
        opt.step(w, g)
    loaded, adapted = ScheduleFreeAdamW(cyclic_schedule), pickle.loads(pickle.dumps(opt))
    loaded.load_state_dict(opt.state_dict())
    loaded_w, flipped_w = w.copy(), w[::-1].copy()
    adapted.adapt(flipped_w, rows=[2, 1, 0])
    for g in grads[4:]:
        opt.step(w, g)
        loaded.step(loaded_w, g)
        adapted.step(flipped_w, g[::-1])
    assert_same_bits(loaded_w, w)
    assert_same_bits(adapted.averaged(flipped_w)[::-1].copy(), opt.averaged(w))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_average_converges_with_constant_lr_and_noisy_gradients(state_dtype, rng):
    w, adam_w = np.zeros((2, 200), "f4")
    opt, adam = ScheduleFreeAdamW(0.1, state_dtype=state_dtype), fastopt.Adam(0.1)
    for noise in rng.normal(size=(5000, 200)):
        opt.step(w, w - 3 + noise)
        adam.step(adam_w, adam_w - 3 + noise)
    assert np.std(opt.averaged(w)) < 0.05 < 0.2 < np.std(adam_w)
    assert np.mean(opt.averaged(w)) == pytest.approx(3, abs=0.01)


def test_skipped_step_leaves_state_unchanged():
    w, opt = np.ones(2), ScheduleFreeAdamW(on_nonfinite="skip")
    opt.step(w, w)
    with assert_unchanged(opt, w):
        opt.step(w, [np.nan, 1])


@dataclasses.dataclass(frozen=True)
class Model:
    layers: list
    frozen: np.ndarray
    dropout: float = 0.1
    name: str = "model"


def test_averaged_returns_new_arrays_in_same_container_types():
    Pair = collections.namedtuple("Pair", "w b")
    layers = [Pair(np.ones(1), np.ones(1)), collections.OrderedDict(w=(np.ones(()),))]
    model, opt = Model(layers, np.ones(1)), ScheduleFreeAdamW(0.5, groups={"*.b": {"beta1": 0.5}})
    assert opt.averaged(model) == model
    for _ in range(2):  # z becomes 0.5 and then 0 for any beta1
        opt.step(model, Model([Pair([1], [1]), {"w": [1]}], None))
    before, average = copy.deepcopy(model), opt.averaged(model)
    assert list(map(type, average.layers)) == list(map(type, layers))
    assert [*average.layers[0].w, *average.layers[0].b, *average.layers[1]["w"]] == (
        pytest.approx([0.25] * 3)
    )
    average.frozen[0] = average.layers[0].w[0] = 9
    assert (model, average.dropout, average.name) == (before, 0.1, "model")


def test_averaged_raises_on_mismatched_params():
    params, opt = [np.ones(2), np.ones(2)], ScheduleFreeAdamW()
    opt.step(params, params)
    for mismatched_params, pattern in [
        (params[::-1], "was stepped as"),
        (params[:1], "not both"),
        ([params[0], np.ones(3)], r"shape \(3,\)"),
    ]:
        with assert_raises_atomically(pattern):
            opt.averaged(mismatched_params)


@pytest.mark.parametrize("assignment_target", ["attribute", "group"])
def test_changing_beta1_preserves_z_and_x_sequences(assignment_target, rng):
    """The expected values come from tracking z and x explicitly."""
    w, opt = np.ones(5), ScheduleFreeAdamW(0.1, beta2=0, eps=1e-30)
    z, x = w.copy(), w.copy()
    for t, beta1 in enumerate([0.9, 0.9, 0.5, 0.5, 0.99, 0.2], 1):
        before = opt.averaged(w)
        if assignment_target == "group":
            opt.groups = {"": {"beta1": beta1}}
        else:
            opt.beta1 = beta1
        assert_same_bits(opt.averaged(w), before)
        opt.step(w, g := rng.normal(size=5))
        z -= 0.1 * np.sign(g)
        x += (z - x) / t
        np.testing.assert_allclose([w, opt.averaged(w)], [beta1 * x + (1 - beta1) * z, x])


def test_lazy_rows_gradient_raises():
    w, opt = np.ones((4, 2)), ScheduleFreeAdamW()
    opt.step(w, fastopt.Rows([1], [[1, 1]]))
    with assert_raises_atomically("remove lazy=True", opt, w):
        opt.step(w, fastopt.Rows([1], [[1, 1]], lazy=True))


def test_average_is_accurate_for_rows_added_by_adapt(rng):
    w, opt = np.zeros((50, 4)), ScheduleFreeAdamW(0.05)
    for step in range(3500):
        if step == 3000:
            opt.adapt(w := np.vstack([w, np.zeros((50, 4))]))
            assert_same_bits(opt.averaged(w), w)
        opt.step(w, w - 3 + rng.normal(size=w.shape))
    for rows in np.s_[:50], np.s_[50:]:
        assert np.std(opt.averaged(w)[rows]) < 1.2 * np.std(w[rows])
        assert np.sqrt(np.mean((opt.averaged(w)[rows] - 3) ** 2)) < 0.1


@pytest.mark.parametrize(("weighting", "is_moved"), [("lr", False), ("peak_lr", True)])
def test_zero_lr_moves_weights_only_with_peak_lr_weighting(weighting, is_moved):
    w, opt = np.zeros(2), ScheduleFreeAdamW(0.1, weighting=weighting)
    for _ in range(5):
        opt.step(w, [1, 1])
    opt.groups, before = {"": {"lr_scale": 0}}, w.copy()
    opt.step(w, [1, 1])
    assert (w != before).any() == is_moved


def create_trained_optimizer():
    params, opt = {"w": np.ones((3, 2), "f4").T, "frozen": np.ones(2)}, ScheduleFreeAdamW(0.1)
    for _ in range(5):
        opt.step(params, {"w": params["w"] + np.arange(3), "frozen": None})
    return params, opt


def test_averaging_swaps_in_average_and_restores_weights():
    params, opt = create_trained_optimizer()
    expected = opt.averaged(params)["w"]
    assert (expected != params["w"]).all()
    with assert_unchanged(opt, *params.values()), opt.averaging(params):
        with opt.averaging(params):
            assert_same_bits(params["w"], expected)
        assert_same_bits(opt.averaged(params)["w"], expected)
        assert_same_bits(params["w"], expected)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda opt, params: opt.step(params, params),
        lambda opt, params: opt.adapt(params),
        lambda opt, params: opt.reset(),
        lambda opt, params: opt.load_state_dict(opt.state_dict()),
    ],
)
def test_mutation_inside_averaging_raises_and_restores_weights(mutate):
    params, opt = create_trained_optimizer()
    with (
        assert_raises_atomically("averaging", opt, params["w"], error=RuntimeError),
        opt.averaging(params),
    ):
        mutate(opt, params)
    opt.step(params, params)
    assert opt.steps == 6


def test_averaging_raises_atomically_on_read_only_param():
    params, opt = [np.ones(2), np.ones(2)], ScheduleFreeAdamW()
    for _ in range(3):
        opt.step(params, params)
    params[1].setflags(write=False)
    with assert_raises_atomically(r"params\[1\] is read-only", opt, *params), opt.averaging(params):
        pass


def train_toward_two(step_count, lr=0.03, project=None, w=None, **keywords):
    opt = fastopt.ScheduleFreeAdamW(lr, **keywords)
    w = np.zeros(4) if w is None else w
    for _ in range(step_count):
        opt.step(w, w - 2)
        if project is not None:
            project(w)
    return opt, w


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("weight_dtype", ["f4", "f8"])
def test_average_of_projected_weights_converges_to_bound(weight_dtype, state_dtype):
    def project(w):
        w.clip(0, 0.25, out=w)

    opt, w = train_toward_two(
        900, 0.02, project, np.zeros(4, weight_dtype), state_dtype=state_dtype
    )
    np.testing.assert_allclose(opt.averaged(w), 0.25, atol=1e-3)


def test_average_of_pruned_weights_is_zero():
    opt, w = train_toward_two(200, project=lambda w: w[:2].fill(0))
    np.testing.assert_allclose(opt.averaged(w)[:2], 0, atol=1e-12)


@pytest.mark.parametrize("edit", [-5, 5])
def test_large_weight_edit_does_not_increase_distance_to_average(edit):
    opt, w = train_toward_two(50)
    distance = np.abs(opt.averaged(w) - w)
    w += edit
    assert (np.abs(opt.averaged(w) - w) <= distance * (1 + 1e-9)).all()


@pytest.mark.parametrize("save", [copy.deepcopy, pickle.dumps, lambda opt: opt.state_dict()])
def test_saving_inside_averaging_raises(save):
    opt, w = train_toward_two(50)
    with opt.averaging(w), pytest.raises(RuntimeError, match="cannot save or copy"):
        save(opt)


def test_averaging_other_arrays_inside_averaging_raises():
    opt, w = train_toward_two(50)
    other, expected = w.copy(), opt.averaged(w)
    with opt.averaging(w):
        with pytest.raises(RuntimeError, match="another array"):
            opt.averaged(other)
        with pytest.raises(RuntimeError, match="another array"), opt.averaging(other):
            pass
        np.testing.assert_array_equal(opt.averaged(w[:]), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="uses an interval timer")
def test_interrupted_averaging_restores_every_array(rng):
    params, opt = [np.zeros(20_000) for _ in range(20)], fastopt.ScheduleFreeAdamW(0.1)
    for _ in range(3):
        opt.step(params, [w - 2 for w in params])
    expected = np.array(params)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in rng.uniform(1e-4, 1e-2, 60):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    with opt.averaging(params):
                        pass
            np.testing.assert_array_equal(params, expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    opt.step(params, params)


def test_averaged_preserves_frozendict_type():
    params, opt = frozendict(w=np.zeros(2)), fastopt.ScheduleFreeAdamW()
    opt.step(params, frozendict(w=np.ones(2)))
    average = opt.averaged(params)
    assert type(average) is frozendict
    np.testing.assert_allclose(average["w"], -0.0025)
