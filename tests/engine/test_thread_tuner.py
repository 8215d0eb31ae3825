"""Thread autotuning, on a simulated clock."""

import numpy as np
import pytest

from fastopt._engine.fastopt_core import simulate_thread_tuner

every_initial_decision = pytest.mark.parametrize("cost", [2**20, 2**24])


@every_initial_decision
@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_tuner_uses_workers_only_if_loop_is_faster(cost, factor, rng):
    def get_period(job, wakes):
        pause = 100 * (rng.random() < 0.01)
        return (factor if wakes else 1) * rng.normal(1, 0.03) + pause

    decisions = np.array(simulate_thread_tuner(cost, 20_000, get_period))
    assert (decisions == (factor < 1)).mean() > 0.95


@every_initial_decision
@pytest.mark.parametrize("is_initially_faster", [True, False])
def test_tuner_adapts_when_timings_change(cost, is_initially_faster):
    def get_period(job, wakes):
        return 0.9 if wakes == (is_initially_faster == (job < 10_000)) else 1

    decisions = np.array(simulate_thread_tuner(cost, 20_000, get_period))
    assert (decisions[200:10_000] == is_initially_faster).mean() > 0.97
    assert (decisions[12_200:] != is_initially_faster).mean() > 0.97
