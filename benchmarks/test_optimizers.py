"""Times each optimizer against naive NumPy: `pytest benchmarks -k "Adam and 10k"`."""

import pytest

from benchmarks import backends
from benchmarks.workloads import WORKLOADS, make_arrays


@pytest.mark.parametrize(
    "backend", [backends.make_fastopt, backends.make_naive], ids=["fastopt", "numpy"]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "Momentum",
        "RMSProp",
        "Adam",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "Lion",
    ],
)
def test_step_time(benchmark, name, workload, dtype, backend):
    config = backends.OptimizerConfig(name, "inside")
    assert backends.is_available(backend, config, dtype)  # also checks the result
    params, grads = (make_arrays(WORKLOADS[workload], dtype, seed) for seed in (0, 1))
    update = backend(params, config)
    update(grads)
    benchmark.group = f"{name}, {workload}, {dtype}"
    benchmark(update, grads)
