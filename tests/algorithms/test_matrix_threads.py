"""Muon and SOAP on several threads: the schedule, and the blocked products that it uses."""

import pickle
import tracemalloc

import numpy as np
import pytest

import fastopt
from fastopt import reference

BOTH_OPTIMIZERS = pytest.mark.parametrize("cls", [fastopt.Muon, fastopt.SOAP])

# Concurrent matrices of unequal size, a vector, a stack that is divided among the threads, and a
# dominant matrix that runs on BLAS.
MODELS = {
    "concurrent": [(70, 90), (90,), (130, 101), (8, 300), (101, 101), (120, 120), (5, 3)],
    "stack": [(9, 70, 70), (20, 20)],
    "dominant": [(20, 30), (220, 200), (30, 30)],
}
STACKED = {"*": {"stacked": True}}


def make_arrays(shapes, rng, dtype=np.float32):
    arrays = [rng.normal(size=(*shape, 2)) for shape in shapes]
    weights = [1, 1j] if np.dtype(dtype).kind == "c" else [1, 0]
    return [(array @ weights).astype(dtype) for array in arrays]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@BOTH_OPTIMIZERS
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("model", MODELS)
def test_result_is_independent_of_thread_count(cls, model, state_dtype, rng):
    """The thread count changes both in a live optimizer and across a resume."""
    shapes = MODELS[model]
    grads = [make_arrays(shapes, rng) for _ in range(6)]

    def train(thread_counts):
        params = [np.ones(shape, np.float32) for shape in shapes]
        opt = cls(groups=STACKED, state_dtype=state_dtype, clip_value=2, weight_decay=0.1)
        for step, thread_count in enumerate(thread_counts):
            fastopt.set_num_threads(thread_count)
            if step == 4:
                opt = pickle.loads(pickle.dumps(opt))
            opt.step(params, grads[step])
        return params

    for actual, expected in zip(train([2, 1, 8, 3, 5, 2]), train([1] * 6), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("shape", [(24, 32), (33, 57), (260, 250), (1100, 40), (90, 1030)], ids=str)
def test_concurrent_muon_matches_reference(shape, dtype, rng):
    """The shapes cover panel remainders, packed factors, and several row and depth blocks."""
    params = [np.zeros(shape, dtype) for _ in range(3)]
    grads = make_arrays([shape] * 3, rng, dtype)
    fastopt.Muon(0.01).step(params, grads)
    for actual, g in zip(params, grads, strict=True):
        expected, velocity = np.zeros((2, *shape), np.result_type(dtype, np.float64))
        reference.muon_step(expected, g.astype(expected.dtype), velocity, lr=0.01)
        assert compute_relative_error(actual, expected) < 500 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(70, 70), (600, 30), (50, 1100)], ids=str)
def test_concurrent_soap_matches_reference(shape, dtype, rng):
    params, opt = [np.zeros(shape, dtype) for _ in range(3)], fastopt.SOAP()
    expected, states = [w.copy() for w in params], [{} for _ in params]
    for t in range(1, 7):
        grads = make_arrays([shape] * 3, rng, dtype)
        opt.step(params, grads)
        for w, g, state in zip(expected, grads, states, strict=True):
            reference.soap_step(w, g, state, t)
    assert compute_relative_error(np.array(params), np.array(expected)) < 1e-4


@pytest.mark.parametrize("shape", [(530, 540), (1100, 520)], ids=str)
def test_torch_muon_divides_large_matrix_among_threads(shape, torch, rng):
    """Under torch even a large matrix avoids BLAS, so products span several blocks."""
    import fastopt.torch

    g = rng.normal(size=shape).astype(np.float32)

    def compute_update(thread_count):
        fastopt.set_num_threads(thread_count)
        tensor = torch.zeros(shape, dtype=torch.float32)
        tensor.grad = torch.from_numpy(g)
        fastopt.torch.Muon([tensor], 0.01, adjust_lr_fn="match_rms_adamw").step()
        return tensor.numpy()

    actual = compute_update(3)
    np.testing.assert_array_equal(actual, compute_update(1))
    expected, velocity = np.zeros((2, *shape))
    reference.muon_step(expected, g.astype(np.float64), velocity, lr=0.01)
    assert compute_relative_error(actual, expected) < 500 * np.finfo(np.float32).eps


@BOTH_OPTIMIZERS
@pytest.mark.parametrize("model", MODELS)
def test_warning_names_only_the_nonfinite_parameter(cls, model, rng):
    params, opt = make_arrays(MODELS[model], rng), cls(groups=STACKED)
    for index in range(len(params)):
        grads = make_arrays(MODELS[model], rng)
        grads[index].flat[-1] = np.nan
        with pytest.warns(RuntimeWarning, match=rf"update of params\[{index}\];"):
            opt.step(params, grads)
    assert all(np.isfinite(w).all() for w in params)


@pytest.mark.limits_memory
@BOTH_OPTIMIZERS
def test_only_one_workspace_is_sized_for_the_largest_matrix(cls, rng):
    """The workspaces of the other threads need to fit only the smaller matrices."""
    shapes = [(20_000, 8), *[(100, 100)] * 8]
    params, grads = make_arrays(shapes, rng), make_arrays(shapes, rng)

    def measure_memory(thread_count):
        fastopt.set_num_threads(thread_count)
        opt = cls()
        tracemalloc.start()
        opt.step(params, grads)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert measure_memory(4) - measure_memory(1) < 3 * 12 * params[-1].nbytes
