"""The tests that `test_mpi.py` runs: `mpiexec -n 2 python -m mpi4py rank_checks.py same-rounding`.

The oracle is a single-process optimizer that steps on the mean of dense gradients. Every rank can
compute it, because the gradients are seeded.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import os
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
from mpi4py import MPI
from support import assert_raises_atomically, assert_unchanged, snapshot_state

import fastopt
from fastopt import Outer, Rows
from fastopt.mpi import DataParallel, _channel
from fastopt.mpi._channel import get_channel

WORLD = MPI.COMM_WORLD
RANK, SIZE, LAST = WORLD.rank, WORLD.size, WORLD.size - 1
IS_LAST = RANK == LAST
HAS_SAME_ROUNDING = sys.argv[1] == "same-rounding"
NAME_FILTER = "".join(sys.argv[2:])
SHAPES = {"W": (300, 200), "b": (200,), "table": (4000, 16), "small": (3, 2), "scalar": ()}

CHECKS = []
if "SIMULATE_SEPARATE_HOSTS" in os.environ:
    _channel._is_on_one_host = lambda comm: False


def register(function):
    if NAME_FILTER in function.__name__:
        CHECKS.append(function)
    return function


class RecordingComm(MPI.Intracomm):
    """Records the sizes of the buffers that are summed and broadcast."""

    def __init__(self, comm):
        self.summed, self.broadcast = [], []

    def Allreduce(self, send, receive):
        self.summed.append(receive.size)
        super().Allreduce(send, receive)

    def Bcast(self, buffer, root):
        self.broadcast.append(buffer.size)
        super().Bcast(buffer, root)


@dataclasses.dataclass
class NoisyOptimizer(fastopt.Optimizer):
    lr: float = 0.01
    noise: float = 0.0
    fails = False

    def initial_state(self, w):
        return {"total": np.zeros_like(w)}

    def direction(self, w, g, state, t):
        if self.fails:
            raise ZeroDivisionError("no direction")
        total = state["total"] + g
        return total + self.noise * np.random.default_rng().normal(size=g.shape), {"total": total}


class Key(enum.Enum):
    ONLY = 1


def make_params(seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return {key: rng.normal(size=shape).astype(dtype) for key, shape in SHAPES.items()}


def make_gradient(kind, shape, batch, rng):
    """Return a gradient of this kind, and its dense equivalent."""
    array = rng.normal(size=shape)
    if kind == "none":
        return None, np.zeros(shape)
    if kind in ("outer", "sparse"):
        x, dy = (rng.normal(size=(batch, n)) for n in shape)
        x[x < 1] = 0
        return Outer(scipy.sparse.csr_matrix(x) if kind == "sparse" else x, dy), x.T @ dy
    if kind in ("rows", "lazy"):
        indices, values = rng.integers(3, size=batch), rng.normal(size=(batch, *shape[1:]))
        array[...] = 0
        np.add.at(array, indices, values)
        return Rows(indices, values, lazy=kind == "lazy"), array
    if kind == "half":
        return array.astype(np.float16), array.astype(np.float16).astype(float)
    return {"array": array, "list": array.tolist(), "fortran": array.copy("F")}[kind], array


def make_gradients(step, kinds=None, comm=WORLD, batch=2):
    """Return this rank's gradients and the mean. The kinds of a key cycle over the ranks."""
    local, mean = {}, {}
    for n, (key, shape) in enumerate(SHAPES.items()):
        rank_kinds = (kinds or {}).get(key, "array").split()
        rank_gradients, arrays = zip(
            *(
                make_gradient(
                    rank_kinds[r % len(rank_kinds)],
                    shape,
                    batch + r,
                    np.random.default_rng([step, n, r]),
                )
                for r in range(comm.size)
            ),
            strict=True,
        )
        local[key] = rank_gradients[comm.rank]
        mean[key] = None if all(g is None for g in rank_gradients) else np.mean(arrays, axis=0)
    return local, mean


def assert_same_on_all_ranks(value):
    assert all(other == value for other in WORLD.allgather(value))


def assert_params_close(params, expected, tolerance=1e-11):
    assert_same_on_all_ranks([w.tobytes() for w in params.values()])
    for key in params:
        np.testing.assert_allclose(params[key], expected[key], rtol=0, atol=tolerance, err_msg=key)


def train_and_compare(optimizer, *arguments, **keywords):
    """Compare with a single process, with and without the exchange of small gradients.

    Return how many elements the last step allreduced in the second case.
    """
    compare_with_single_process(copy.deepcopy(optimizer), *arguments, **keywords)
    with mock.patch.object(get_channel(WORLD), "max_payload_bytes", 0):
        return compare_with_single_process(optimizer, *arguments, **keywords)


def compare_with_single_process(
    optimizer, kinds=None, steps=3, dtype=np.float64, tolerance=1e-11, batch=2, **keywords
):
    params, expected = make_params(RANK, dtype), make_params(0, dtype)
    reference, comm = copy.deepcopy(optimizer), RecordingComm(WORLD)
    parallel = DataParallel(optimizer, params, comm, **keywords)
    comm.broadcast.clear()
    for step in range(steps):
        comm.summed.clear()
        local, mean = make_gradients(step, kinds(step) if callable(kinds) else kinds, batch=batch)
        parallel.step(params, local, grad_scale=0.5)
        reference.step(expected, mean, grad_scale=0.5)
        assert_params_close(params, expected, tolerance)
    assert parallel.optimizer is optimizer
    assert optimizer.last_norm == (reference.last_norm and pytest.approx(reference.last_norm))
    assert optimizer.state_of("W")["steps"] == reference.state_of("W")["steps"]
    assert bool(comm.broadcast) != HAS_SAME_ROUNDING
    return sum(comm.summed)


@register
def test_optimizers_and_options_match_single_process():
    groups = {"b": {"lr_scale": 0.1, "weight_decay": 0}, "W": {"beta1": 0.5}}
    train_and_compare(fastopt.AdamW(lambda steps: 0.1 / (1 + steps), clip_norm=1.0, groups=groups))
    train_and_compare(fastopt.Momentum(clip_norm=3.0, clip_by="each", clip_value=0.2))
    train_and_compare(
        fastopt.Adam(0.1, decay_mask=lambda key, w: w.ndim > 1), dtype="f4", tolerance=1e-3
    )
    train_and_compare(NoisyOptimizer(), {"W": "outer"})
    train_and_compare(fastopt.ScheduleFreeAdamW(warmup_steps=2), {"table": "rows"})
    train_and_compare(fastopt.Muon(clip_norm=1.0), {"W": "outer array"}, tolerance=1e-9)
    train_and_compare(fastopt.SOAP(), {"W": "none", "small": "none"}, tolerance=1e-6)


@register
def test_soap_matches_single_process_on_rank_0():
    """Uses exact sums, because rounding determines the eigenbasis of a rank-deficient matrix."""
    w, expected = np.zeros((2, 30, 20))
    parallel, reference = DataParallel(fastopt.SOAP(), w), fastopt.SOAP()
    for step in range(12):
        grads = np.random.default_rng(step).integers(-9, 10, (SIZE, *w.shape)).astype(float)
        parallel.step(w, grads[RANK])
        reference.step(expected, grads.sum(axis=0), grad_scale=1 / SIZE)
    assert abs(w).max() > 1e-3
    assert_params_close({0: w}, {0: WORLD.bcast(expected)})


@register
def test_structured_gradients_are_gathered_when_cheaper():
    sizes = {key: np.prod(shape, dtype=int) for key, shape in SHAPES.items()}
    total_size = sum(sizes.values())
    for key, kinds, is_gathered in [
        ("W", "outer", True),
        ("W", "sparse outer none", True),
        ("table", "rows", True),
        ("table", "none rows", True),
        ("W", "none", True),
        ("small", "outer", False),
        ("W", "outer array", False),
        ("W", "rows outer none", False),
        ("W", "none fortran", False),
        ("b", "list half rows", False),
    ]:
        summed = train_and_compare(fastopt.Adam(0.1, clip_norm=5.0), {key: kinds}, steps=2)
        assert summed == total_size - is_gathered * sizes[key], (key, kinds)
    assert train_and_compare(fastopt.SGD(), {"W": "outer"}, steps=1, batch=500) == total_size
    fast, slow = (
        train_and_compare(fastopt.SGD(), {"W": "outer"}, 1, batch=20, link_gbps=g) for g in (400, 1)
    )
    assert (fast, slow) == (total_size, total_size - sizes["W"])


@register
def test_gradient_kinds_may_change_between_steps():
    kinds = ["array", "outer", "none", "none array", "rows", "outer none", "array"]
    train_and_compare(
        fastopt.Adam(0.1), lambda step: {"W": kinds[step], "table": kinds[-step]}, len(kinds)
    )


@register
def test_small_gradients_are_summed_in_rank_order_by_cached_and_full_steps():
    def make_arrays(seed):
        rng = np.random.default_rng(seed)
        return [rng.normal(size=37).astype(dtype) for dtype in ("f4", "f8", "c8", "f4")]

    params, expected, reference = make_arrays(0), make_arrays(0), fastopt.SGD(1)
    comm = RecordingComm(WORLD)
    parallel = DataParallel(fastopt.SGD(1), params, comm)
    with mock.patch.object(parallel, "_take_full_step", wraps=parallel._take_full_step) as spy:
        for step in range(5):
            parallel.optimizer.lr = reference.lr = 2.0**-step
            grads_by_rank = [make_arrays([step, rank]) for rank in range(SIZE)]
            parallel.step(params, grads_by_rank[RANK], grad_scale=SIZE)
            reference.step(expected, [sum(terms) for terms in zip(*grads_by_rank, strict=True)])
            np.testing.assert_equal(params, expected)
    assert spy.call_count == (1 if HAS_SAME_ROUNDING else 5)
    assert not comm.summed


@register
def test_repeated_steps_match_single_process_for_converted_gradients():
    kinds = {"W": "outer array", "b": "half rows none", "small": "outer", "table": "fortran"}
    train_and_compare(fastopt.Adam(0.1), kinds, steps=4)
    train_and_compare(fastopt.Adam(0.1), {"W": "array outer", "table": "none"}, steps=4)
    train_and_compare(fastopt.Adam(0.1), {"b": "none array"}, steps=4)


@register
def test_invalid_rows_raise_on_all_ranks_after_valid_ones():
    table, valid = np.ones((5, 2)), Rows([4], np.ones((1, 2)))
    parallel = DataParallel(fastopt.SGD(), table)
    for invalid in Rows([5], np.ones((1, 2))), Rows([4], np.ones((1, 2), "c8")):
        parallel.step(table, valid)
        with assert_raises_atomically(
            "5|complex", table, error=(IndexError, TypeError, ValueError)
        ):
            parallel.step(table, invalid if IS_LAST else valid)


@register
def test_lazy_rows_leave_other_rows_unchanged():
    table, expected = np.ones((5, 2)), np.ones((5, 2))
    parallel, reference = DataParallel(fastopt.AdamW(0.1), table), fastopt.AdamW(0.1)
    for first in 0, 2:
        parallel.step(table, None if IS_LAST else Rows([first + RANK], [[1, -RANK]], lazy=True))
        values = np.array([[1, -rank] for rank in range(LAST)]) / SIZE
        reference.step(expected, Rows(first + np.arange(LAST), values, lazy=True))
    assert_params_close({0: table}, {0: expected})
    assert (table[4] == 1).all()


@register
def test_step_supports_mixed_containers_dtypes_and_layouts():
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        dropout: float = 0.5

    Pair = collections.namedtuple("Pair", "first second")
    fixed = np.broadcast_to(float(RANK), 3)

    def make_tree(number, frozen, counter):
        ramp = np.arange(12.0).reshape(3, 4) * number
        pair = Pair(ramp.astype("f4").T, (ramp * (1 + 2j))[:, ::2])
        return [Layer(ramp.copy()), {Key.ONLY: pair}, np.zeros((0, 2)), frozen, counter]

    params, expected = make_tree(RANK + 1, fixed, 7), make_tree(1, fixed, 7)
    parallel, reference = DataParallel(NoisyOptimizer(), params), NoisyOptimizer()
    parallel.step(params, make_tree(RANK, None, None))
    parallel.optimizer.fails = IS_LAST
    with pytest.raises(ZeroDivisionError):
        parallel.step(params, make_tree(RANK, None, None))
    reference.step(expected, make_tree(LAST / 2, None, None))
    actual, expected_arrays = (
        dict(enumerate([p[0].w, *p[1][Key.ONLY]])) for p in (params, expected)
    )
    assert_params_close(actual, expected_arrays, 1e-6)


@register
def test_large_array_is_split_into_messages():
    w, comm = np.full(5_000_001, RANK, np.float32), RecordingComm(WORLD)
    ramp = np.arange(w.size, dtype=np.float32) % 1000
    DataParallel(fastopt.SGD(1), w, comm).step(w, ramp * RANK)
    np.testing.assert_allclose(w, -ramp * LAST / 2, rtol=1e-6)
    assert sum(comm.summed) == w.size > 2 * max(*comm.summed, *comm.broadcast)


@register
def test_allgather_raises_above_message_limit():
    table = np.ones((5, 2))
    parallel = DataParallel(fastopt.SGD(), table)
    with mock.patch("fastopt.mpi._gathering.MAX_BYTES", 1000), assert_unchanged(table):
        rows = np.zeros(100 if IS_LAST else 1, int)
        with pytest.raises(ValueError, match="more than one MPI message"):
            parallel.step(table, Rows(rows, table[rows], lazy=True))


@register
def test_nan_on_one_rank_is_handled_on_all():
    for kinds in "array", "outer", "outer array":
        for options, outcome in [
            ({"on_nonfinite": "skip"}, warnings.catch_warnings()),
            ({"on_nonfinite": "raise"}, pytest.raises(FloatingPointError, match="W")),
            ({"clip_norm": 1.0}, pytest.warns(RuntimeWarning, match="nothing was updated")),
        ]:
            params = make_params()
            parallel = DataParallel(fastopt.Adam(**options), params)
            local = make_gradients(0, {"W": kinds})[0]
            parallel.step(params, local)
            if RANK == 0:
                local["W"] = (
                    local["W"] * np.nan if kinds == "array" else Outer([np.nan] * 300, [1] * 200)
                )
            with assert_unchanged(*params.values(), parallel.optimizer), outcome:
                parallel.step(params, local)


def make_read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def raise_key_error(steps):
    raise KeyError("no lr")


class FormattedError(Exception):
    def __init__(self, steps):
        super().__init__(f"no lr at step {steps}")


def raise_formatted_error(steps):
    raise FormattedError(steps)


def raise_unpicklable_error(steps):
    raise ValueError("no lr", lambda: None)


@register
def test_error_on_one_rank_raises_atomically_on_all():
    for cls in fastopt.Momentum, NoisyOptimizer:
        check_errors(cls(), cls())


def check_errors(optimizer, reference):
    params, expected, (local, mean) = make_params(), make_params(), make_gradients(0)
    parallel = DataParallel(optimizer, params)
    if isinstance(optimizer, NoisyOptimizer):
        optimizer.fails = False  # as a checkpoint holds an instance's attributes

    def step_with_reference():
        parallel.step(params, local)
        reference.step(expected, mean)

    def assert_step_raises(error, pattern, weights=(), grads=(), grad_scale=1.0, **assigned):
        """Apply the given changes on the last rank only."""
        if optimizer.steps:  # so that the error meets a cached step
            step_with_reference()
        original_values = {name: getattr(optimizer, name) for name in assigned}
        with assert_unchanged(*params.values(), optimizer):
            for name, value in assigned.items() if IS_LAST else ():
                setattr(optimizer, name, value)
            with pytest.raises(error, match=pattern):  # noqa: PT012
                if IS_LAST:
                    parallel.step(
                        params | dict(weights), local | dict(grads), grad_scale=grad_scale
                    )
                else:
                    parallel.step(params, local)
            for name, value in original_values.items():
                setattr(optimizer, name, value)

    for _ in range(2):  # before the first step, and after it
        assert_step_raises(ValueError, "extra", grads={"extra": np.ones(2)})
        assert_step_raises(ValueError, "shape", grads={"b": np.ones(3)})
        assert_step_raises(ValueError, "shape", grads={"W": Outer(np.ones(3), np.ones(200))})
        assert_step_raises(TypeError, "complex", grads={"b": local["b"] * 1j})
        assert_step_raises(
            TypeError, "complex", grads={"W": Outer(np.ones(300) * 1j, np.ones(200))}
        )
        assert_step_raises(TypeError, "mask", grads={"b": np.ma.masked_less(local["b"], 0)})
        assert_step_raises(TypeError, "b", grads={"b": "text"})
        assert_step_raises(
            (IndexError, ValueError), "4000", grads={"table": Rows([4000], np.ones((1, 16)))}
        )
        assert_step_raises(
            ValueError, "lazy", grads={"table": Rows([0], np.ones((1, 16)), lazy=True)}
        )
        assert_step_raises(ValueError, "new DataParallel", {"b": np.ones(3)}, {"b": np.ones(3)})
        assert_step_raises(ValueError, "new DataParallel", {"b": np.ones(200, "f4")})
        assert_step_raises(
            ValueError, "new DataParallel", {"extra": np.ones(3)}, {"extra": np.ones(3)}
        )
        for rank_gradients in local["b"], None:
            assert_step_raises(
                ValueError, "read-only", {"b": make_read_only(params["b"])}, {"b": rank_gradients}
            )
            assert_step_raises(
                ValueError, "overlap|memory", {"b": params["W"][0]}, {"b": rank_gradients}
            )
        assert_step_raises(
            ValueError, f"grad_scale=1.0, but rank {LAST} has grad_scale=2.0", grad_scale=2
        )
        assert_step_raises(TypeError, "grad_scale", grad_scale=None)
        assert_step_raises(ValueError, f"lr=0.01, but rank {LAST} has lr=0.5", lr=0.5)
        assert_step_raises(
            ValueError, f"clip_norm=None, but rank {LAST} has clip_norm=1", clip_norm=1
        )
        if isinstance(optimizer, fastopt.Momentum):
            assert_step_raises(ValueError, f"beta=0.9, but rank {LAST} has beta=0.5", beta=0.5)
        assert_step_raises(ValueError, "has lr=a function", lr=lambda steps: 0.01)
        assert_step_raises(KeyError, "no lr", lr=raise_key_error)
        assert_step_raises(FormattedError, "^no lr at step [0-9]+$", lr=raise_formatted_error)
        assert_step_raises(RuntimeError, "ValueError.*no lr", lr=raise_unpicklable_error)
        if isinstance(optimizer, NoisyOptimizer):
            assert_step_raises(ZeroDivisionError, "no direction", fails=True)
        step_with_reference()
        assert_params_close(params, expected)


@register
def test_constructor_raises_on_all_ranks_for_mismatched_arguments():
    w = np.ones(3)
    for optimizer, params, error, pattern in [
        (fastopt.SGD(), {"a": w}, ValueError, "rank 0 has Adam, but rank . has SGD"),
        (fastopt.Adam, {"a": w}, TypeError, "expected an optimizer"),
        (fastopt.Adam(), {"a": w[:2]}, ValueError, r"\(3,\).*\(2,\)"),
        (fastopt.Adam(), {"a": w, "b": w + 1}, ValueError, "no further entry, but rank . has b"),
        (fastopt.Adam(), {"a": make_read_only(w)}, ValueError, "read-only"),
        (fastopt.Adam(), {"a": w.astype(int)}, ValueError, "int64"),
        (fastopt.Adam(), {}, ValueError, "empty"),
    ]:
        arguments = (optimizer, params) if IS_LAST else (fastopt.Adam(), {"a": w})
        with pytest.raises(error, match=pattern):
            DataParallel(*arguments)


@register
def test_exception_keeps_identity_when_raised_on_every_rank():
    class LocalError(Exception):
        pass

    def schedule(steps):
        raise error from cause

    w = np.ones(3)
    parallel = DataParallel(fastopt.SGD(schedule), w)
    for error, cause in (FormattedError(0), None), (LocalError(RANK), KeyError()):
        with pytest.raises(type(error)) as caught:
            parallel.step(w, w.copy())
        assert caught.value is error
        assert error.__cause__ is cause


@register
def test_constructor_rejects_invalid_communicators():
    half = WORLD.Split(IS_LAST)
    for comm, pattern in [
        (None, "such as MPI.COMM_WORLD, not None"),
        (MPI.COMM_NULL, "COMM_NULL"),
        (WORLD.Split(MPI.UNDEFINED), "COMM_NULL"),
        (half.Create_intercomm(0, WORLD, 0 if IS_LAST else LAST), "Merge"),
    ]:
        with assert_raises_atomically(pattern):
            DataParallel(fastopt.SGD(), np.ones(3), comm)


@register
def test_freeing_communicator_frees_channel():
    comm = WORLD.Dup()
    parallel = DataParallel(fastopt.SGD(), np.ones(3), comm)
    comm.Free()
    assert parallel._channel.comm == MPI.COMM_NULL


@register
def test_calls_in_different_orders_raise():
    w = np.ones(3)
    instances = [DataParallel(fastopt.SGD(), w) for _ in range(2)]
    for _ in range(2):  # the second time, both have a cached step
        with assert_raises_atomically("DataParallel number .* same order", w):
            instances[IS_LAST].step(w, np.ones(3))
        for parallel in instances:
            parallel.step(w, np.zeros(3))
    with assert_raises_atomically(r"DataParallel\(\); .* same order", w):
        DataParallel(fastopt.SGD(), w) if IS_LAST else instances[0].step(w, np.ones(3))


@register
def test_constructor_broadcasts_hyperparameters_and_arrays():
    def make_arrays(rank):
        return [np.full((2, 3), rank, dtype).T for dtype in (float, int, bool, np.float16)]

    params, optimizer = make_arrays(RANK), fastopt.Adam(0.1 + RANK, beta1=0.5 / (1 + RANK))
    DataParallel(optimizer, params)
    assert (optimizer.lr, optimizer.beta1) == (0.1, 0.5)
    np.testing.assert_equal(params, make_arrays(0))


@register
def test_step_raises_for_different_step_counts():
    w = np.ones(3)
    parallel = DataParallel(fastopt.SGD(), w)
    if IS_LAST:
        parallel.optimizer.step(w, np.zeros(3))
    with assert_raises_atomically(f"steps=0, but rank {LAST} has steps=1", w):
        parallel.step(w, np.ones(3))


@register
def test_weights_are_broadcast_for_different_layouts():
    w, comm = np.ones((4, 3), order="F" if IS_LAST else "C"), RecordingComm(WORLD)
    parallel = DataParallel(fastopt.SGD(), w, comm)
    comm.broadcast.clear()
    parallel.step(w, np.ones((4, 3)))
    assert comm.broadcast == [w.size]


@register
def test_schedules_may_differ_only_by_rounding():
    w = np.zeros(3)
    parallel = DataParallel(fastopt.SGD(lambda steps: 1 + RANK * (1e-15, 1)[steps]), w)
    parallel.step(w, np.ones(3))
    assert_same_on_all_ranks(w.tobytes())
    with assert_raises_atomically("lr=1.0, but rank 1 has lr=2.0", w):
        parallel.step(w, np.ones(3))


@register
def test_state_dependent_lr_follows_rank_0():
    class StatefulLr(fastopt.Momentum):
        @property
        def current_lr(self):
            return 1 + self.state_of()["velocity"][0] if self.steps else 1

    w, other = np.zeros(3), np.zeros(3)
    parallel = DataParallel(StatefulLr(), w)
    parallel.optimizer.step(other, np.full(3, float(RANK)))
    parallel.step(w, np.ones(3))
    assert_same_on_all_ranks((w.tobytes(), parallel.optimizer.current_lr))


@register
def test_auto_lr_matches_single_process():
    rng, target = np.random.default_rng(0), np.linspace(-1, 1, 600).reshape(30, 20)
    w, expected = np.full((2, 30, 20), 0.5)
    parallel, reference = DataParallel(fastopt.Adam("auto"), w), fastopt.Adam("auto")
    for _ in range(25):
        noises = rng.normal(size=(WORLD.size, 30, 20))
        parallel.step(w, w - target + noises[RANK])
        reference.step(expected, expected - target + noises.mean(axis=0))
        assert parallel.optimizer.current_lr == pytest.approx(reference.current_lr, rel=1e-6)
    assert_same_on_all_ranks(w.tobytes())
    assert_params_close({0: w}, {0: expected}, 1e-6)


def expect_drift_warning():
    """Ranks that round differently always broadcast, so they do not warn."""
    if HAS_SAME_ROUNDING:
        return pytest.warns(RuntimeWarning, match="weights differed between ranks")
    return contextlib.nullcontext()


@register
def test_edit_on_one_rank_is_detected_and_reverted():
    table, row = np.ones((5000, 40)), Rows([7], np.ones((1, 40)), lazy=True)
    for w, g, edited, steps in [
        (np.ones(3), np.ones(3), ..., 1),
        (np.ones((90, 50), "f4"), np.ones((90, 50)), ..., 1),
        (np.ones((90, 50), order="F"), np.ones((90, 50)), (89, 49), 16),
        (np.ones((90, 100))[:, ::2], np.ones((90, 50)), (50, 3), 16),
        (np.ones(20_001, "c8"), np.ones(20_001), 20_000, 16),
        (table, row, (7, 39), 1),
        (table, row, 4999, 32),  # an idle row is next read at step 64
    ]:
        expected = w.copy()
        parallel, reference = DataParallel(fastopt.Momentum(), w), fastopt.Momentum()
        for _ in range(33):
            parallel.step(w, g)
        if IS_LAST:
            w[edited] *= -1
        with expect_drift_warning():
            for _ in range(steps):
                parallel.step(w, g)
        for _ in range(33 + steps):
            reference.step(expected, g)
        assert_params_close({0: w}, {0: expected}, 1e-4)


@register
def test_edit_is_detected_within_16_updates_of_round_robin_array():
    params = [np.zeros(10_000) for _ in range(4)]
    parallel = DataParallel(fastopt.SGD(), params)

    def step_round_robin(steps):
        for step in steps:
            parallel.step(params, [np.ones(10_000) if i == step % 4 else None for i in range(4)])

    step_round_robin(range(520))
    params[0][2000] += IS_LAST
    with expect_drift_warning():
        step_round_robin(range(520, 520 + 4 * 16))
    assert_same_on_all_ranks(params[0].tobytes())


@register
def test_edit_of_idle_array_is_reverted_during_lr_search():
    params = [np.zeros(10_000), np.zeros(10_000)]
    parallel = DataParallel(fastopt.Adam("auto"), params)

    def step_toward_2(steps):
        for step in steps:
            parallel.step(
                params, [np.full(10_000, -2.0), np.full(10_000, -2.0) if step < 3 else None]
            )

    step_toward_2(range(10))
    for w in params:
        w[:300] += IS_LAST * HAS_SAME_ROUNDING
    with expect_drift_warning():
        step_toward_2(range(10, 40))
    assert_same_on_all_ranks(b"".join(w.tobytes() for w in params))


@register
def test_arrays_without_updates_may_differ():
    params = [np.ones(3), np.zeros(3)]
    parallel = DataParallel(fastopt.SGD(), params)
    for _ in range(3):
        params[1] += RANK
        parallel.step(params, [np.ones(3), None])
    assert (params[1] == 3 * RANK).all()


@register
def test_noisy_optimizer_keeps_ranks_equal():
    for first_noisy_step in 0, 4:
        w = np.zeros(8)
        parallel = DataParallel(NoisyOptimizer(), w)
        with expect_drift_warning():
            for step in range(7):
                parallel.optimizer.noise = float(step >= first_noisy_step)
                parallel.step(w, np.zeros(8))
                assert_same_on_all_ranks(w.tobytes())
        assert w.all()


@register
def test_step_skipped_on_one_rank_is_rolled_back_on_all():
    class OverflowingOptimizer(NoisyOptimizer):
        def direction(self, w, g, state, t):
            return np.full_like(g, np.inf if IS_LAST and t == 2 else 1), {"total": g.copy()}

    w = np.zeros(9)
    parallel = DataParallel(OverflowingOptimizer(on_nonfinite="skip"), w)
    parallel.step(w, np.ones(9))
    with assert_unchanged(w, parallel.optimizer):
        parallel.step(w, np.full(9, 2.0))


@register
def test_checkpoint_resumes_on_different_rank_count():
    make_optimizer = functools.partial(fastopt.Adam, lambda steps: 0.1 / (1 + steps))
    params, expected, reference = make_params(), make_params(), make_optimizer()
    subgroup = WORLD.Split(IS_LAST)
    parallel = DataParallel(make_optimizer(), params, subgroup)
    for step in range(2):
        local, mean = make_gradients(step, comm=subgroup)
        parallel.step(params, local)
        reference.step(expected, mean)
    # Any rank can save, and only rank 0 need load.
    saved = params, parallel.optimizer.state_dict(), expected, reference.state_dict()
    weights, state, expected, reference_state = WORLD.bcast(saved, root=LAST - 1)
    params, optimizer = weights if RANK == 0 else make_params(RANK), make_optimizer()
    reference.load_state_dict(reference_state)
    if RANK == 0:
        optimizer.load_state_dict(state)
    parallel = DataParallel(optimizer, params)
    assert_same_on_all_ranks(snapshot_state(optimizer))
    local, mean = make_gradients(2)
    parallel.step(params, local)
    reference.step(expected, mean)
    assert_params_close(params, expected)


@register
def test_thread_pools_are_limited_to_host_cores():
    threadpoolctl.threadpool_limits(64)
    for _ in range(2):
        DataParallel(fastopt.SGD(), np.ones(1))
    pools = threadpoolctl.threadpool_info()
    assert {"blas", "fastopt"} <= {pool["user_api"] for pool in pools}
    max_thread_count = max(pool["num_threads"] for pool in pools)
    assert WORLD.allreduce(max_thread_count) <= max(os.cpu_count(), SIZE)


warnings.simplefilter("error")
for run_check in CHECKS:
    run_check()
    WORLD.Barrier()
if RANK == 0:
    print(f"{len(CHECKS)} checks passed on {SIZE} ranks")
