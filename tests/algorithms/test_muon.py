"""Muon against its reference implementation, the SVD, optax and PyTorch."""

import numpy as np
import pytest

import fastopt
from fastopt import reference

# Vectors, both sides of the aspect ratio at which the iteration changes form, and larger matrices.
SHAPES = [(1, 1), (7, 1), (1, 7), (9, 9), (16, 10), (10, 16), (17, 10), (10, 17), (3, 200)]
SHAPES += [(95, 96), (97, 96), (160, 320), (450, 231)]
AS_MATRIX = {"": {"output_axis": 0}}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_first_update(g):
    w = np.zeros_like(g)
    fastopt.Muon(lr=1, groups=AS_MATRIX).step(w, g)
    return w


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("shape", SHAPES)
def test_muon_matches_reference(shape, dtype, rng):
    w, opt = np.zeros(shape, dtype), fastopt.Muon(0.01, 0.8, groups=AS_MATRIX)
    expected, velocity = np.zeros((2, *shape), np.result_type(dtype, np.float64))
    for _ in range(2):
        g = rng.normal(size=(*shape, 2)) @ ([1, 1j] if w.dtype.kind == "c" else [1, 0])
        g[0, 0] += 5  # so that the updates of a single element cannot cancel
        opt.step(w, g.astype(dtype))
        reference.muon_step(expected, g, velocity, lr=0.01, beta=0.8)
    assert compute_relative_error(w, expected) < 500 * np.finfo(dtype).eps
    assert compute_relative_error(opt.state_of()["velocity"], velocity) < 5 * np.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(32, 32), (32, 200), (200, 32)])
@pytest.mark.parametrize("smallest", [1e-1, 1e-3, 1e-9])
def test_muon_keeps_singular_vectors_and_maps_singular_values(shape, smallest, rng):
    """In float32, on the ill-conditioned gradients that are typical of training."""
    u, _, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    values = np.geomspace(1, smallest, min(shape))
    actual = compute_first_update((u * values @ vt).astype(np.float32))
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert compute_relative_error(actual, -0.2 * max(shape) ** 0.5 * u * values @ vt) < 1e-3


@pytest.mark.parametrize("shape", [(200, 200), (600, 200), (300, 900), (100_000, 8)])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_muon_float32_is_accurate_for_nearly_rank_one_gradient(shape, noise, rng):
    g = rng.normal(1, noise, shape).astype(np.float32)
    assert (
        compute_relative_error(compute_first_update(g), compute_first_update(g.astype(np.float64)))
        < 0.01
    )


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-30), (np.float32, 1e30), (np.float64, 1e-290), (np.float64, 1e290)],
)
@pytest.mark.parametrize("shape", [(8, 8), (30, 4), (5, 1)])
def test_muon_update_is_independent_of_gradient_scale(shape, dtype, scale, rng):
    g = rng.normal(size=shape)
    actual, expected = (compute_first_update(x.astype(dtype)) for x in (scale * g, g))
    assert compute_relative_error(actual, expected) < 500 * np.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(12, 12), (40, 8), (8, 40)])
def test_muon_matches_optax(shape, rng):
    """optax bias-corrects the momentum, so the two agree once that correction has decayed."""
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    transform = optax.contrib.muon(0.01, beta=0.8, consistent_rms=0.2, weight_decay=0.1)
    opt, update = fastopt.Muon(0.01, 0.8, weight_decay=0.1), jax.jit(transform.update)
    w = rng.normal(size=shape).astype(np.float32)
    state = transform.init(w)
    for t in range(70):
        g, before = rng.normal(size=shape).astype(np.float32), w.copy()
        step, state = update(g, state, before)
        opt.step(w, g)
        if t == 0 or t > 60:
            assert compute_relative_error(w - before, np.asarray(step)) < 1e-4


@pytest.mark.parametrize("shape", [(12, 12), (40, 8), (8, 40)])
def test_muon_matches_torch(shape, torch, rng):
    """torch iterates in bfloat16, which limits the agreement."""
    w, opt = np.zeros(shape), fastopt.Muon(0.01, weight_decay=0.1)
    tensor = torch.zeros(shape)
    torch_opt = torch.optim.Muon([tensor], 0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(20):
        tensor.grad = torch.from_numpy(g := rng.normal(size=shape))
        opt.step(w, g)
        torch_opt.step()
    assert compute_relative_error(w, tensor.numpy()) < 0.02
