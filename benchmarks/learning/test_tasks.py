"""Checks the backward passes against finite differences: `pytest benchmarks/learning`."""

import numpy as np
import pytest

from benchmarks.learning.networks import initialize_layers, run_laplacian_network, run_tanh_network
from benchmarks.learning.programs import PROGRAMS
from benchmarks.learning.tasks import TASKS


@pytest.mark.parametrize("name", TASKS)
def test_task_gradients_match_finite_differences(name: str) -> None:
    task, rng = TASKS[name], np.random.default_rng(0)
    params = [w + rng.normal(0, 0.01, w.shape) for w in task.initialize_params(rng)]  # now float64
    inputs, targets = (array[:8] for array in task.load_data()[0])
    if inputs.dtype == np.float32:
        inputs = inputs.astype(np.float64)
    output, backward = task.forward(params, inputs)
    grads = backward(task.compute_loss(output, targets)[1])

    for i, g in enumerate(grads):
        g = np.zeros_like(params[i]) + g  # converts Rows to an array
        delta = rng.normal(0, 1e-7, g.shape)
        outputs = (
            task.forward([*params[:i], w, *params[i + 1 :]], inputs)[0]
            for w in (params[i] + delta, params[i] - delta)
        )
        loss_plus, loss_minus = (task.compute_loss(output, targets)[0] for output in outputs)
        assert (loss_plus - loss_minus) / 2 == pytest.approx(np.vdot(g, delta), rel=1e-4, abs=1e-14)


@pytest.mark.parametrize("name", TASKS)
def test_task_params_and_gradients_are_float32(name: str) -> None:
    task, rng = TASKS[name], np.random.default_rng(0)
    params = task.initialize_params(rng)
    grads = [getattr(g, "values", g) for g in task.compute_gradients(params, rng)]
    assert {array.dtype.name for array in params + grads} == {"float32"}


def test_laplacian_matches_finite_differences() -> None:
    rng = np.random.default_rng(0)
    params = [w.astype(np.float64) for w in initialize_layers(rng, (2, 8, 8, 1))]
    points, h = rng.uniform(-1, 1, (5, 2)), 1e-4
    neighbor_sum = sum(
        run_tanh_network(params, points + h * e)[0] for e in [*np.eye(2), *-np.eye(2)]
    )
    expected = (neighbor_sum - 4 * run_tanh_network(params, points)[0]) / h**2
    np.testing.assert_allclose(run_laplacian_network(params, points)[0][3], expected, atol=1e-6)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gradients_match_finite_differences(name: str) -> None:
    program, rng = PROGRAMS[name], np.random.default_rng(0)
    # The noise also converts the parameters to float64.
    params = [w + rng.normal(0, 0.001, w.shape) for w in program.initialize_params(rng)]
    batch = next(program.iterate_batches(params, rng))
    for i, g in enumerate(program.objective(params, batch)[1]):
        delta = rng.normal(0, 1e-7, params[i].shape)
        loss_plus, loss_minus = (
            program.objective([*params[:i], w, *params[i + 1 :]], batch)[0]
            for w in (params[i] + delta, params[i] - delta)
        )
        expected = np.vdot(np.zeros_like(delta) + g, delta)
        assert (loss_plus - loss_minus) / 2 == pytest.approx(
            expected, rel=1e-3, abs=1e-14 * abs(loss_plus)
        )
