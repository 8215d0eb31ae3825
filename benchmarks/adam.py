"""One Adam step against every peer, on seven workloads in two dtypes."""

import functools
from dataclasses import dataclass

from benchmarks import backends
from benchmarks.backends import OptimizerConfig
from benchmarks.report import format_mean_speedup, format_microseconds, format_speedup, format_table
from benchmarks.timing import Times, find_fastest, time_interleaved
from benchmarks.workloads import WORKLOADS, make_arrays

EPS_MODES = "inside", "outside"
LIBRARIES = {"NumPy out=": backends.make_numpy_out, **backends.LIBRARIES}
TORCH_KERNEL = "`_fused_adam_`"


@dataclass
class Measurement:
    workload: str
    dtype: str
    times: dict[str, Times]

    def get_best_times(self, *prefixes: str) -> Times:
        return self.times[find_fastest(self.times, prefixes)]

    def get_baselines(self, eps_mode: str) -> dict[str, Times]:
        """A peer that only supports ε outside the root is a baseline for both modes."""
        all_peers = "naive", *LIBRARIES, f"Numba {eps_mode}", TORCH_KERNEL
        return {
            "naive NumPy": self.times["naive"],
            "fastest library": self.get_best_times(*LIBRARIES),
            "fastest peer": self.get_best_times(*all_peers),
        }


def measure_workloads() -> list[Measurement]:
    peers = {"naive": backends.make_naive, **LIBRARIES}
    peers[TORCH_KERNEL] = backends.make_torch_kernel
    candidates = {name: (peer, OptimizerConfig("Adam")) for name, peer in peers.items()}
    for eps_mode in EPS_MODES:
        config = OptimizerConfig("Adam", eps_mode)
        candidates[f"fastopt {eps_mode}"] = backends.make_fastopt, config
        for name, backend in backends.NUMBA.items():
            candidates[f"Numba {eps_mode} {name}"] = backend, config

    measurements = []
    for workload, shapes in WORKLOADS.items():
        for dtype in ("float32", "float64"):
            params, grads = make_arrays(shapes, dtype, 0), make_arrays(shapes, dtype, 1)
            setups = {
                name: functools.partial(backends.make_step, *candidate, params, grads)
                for name, candidate in candidates.items()
                if backends.is_available(*candidate, dtype)
            }
            times = time_interleaved(f"Adam, {workload}, {dtype}", setups)
            measurements.append(Measurement(workload, dtype, times))
    return measurements


def format_times(measurements: list[Measurement]) -> str:
    """Tabulate each workload with ε inside the root, which is fastopt's default."""
    rows = []
    for measurement in measurements:
        times = measurement.times
        library = find_fastest(times, LIBRARIES)
        fastopt_times = times["fastopt inside"]
        rows.append(
            [
                f"{measurement.workload}, {measurement.dtype}",
                format_microseconds(times["naive"]),
                f"{format_microseconds(times[library])} ({library})",
                format_microseconds(measurement.get_best_times("Numba inside", TORCH_KERNEL)),
                format_microseconds(fastopt_times),
                format_speedup(measurement.get_baselines("inside")["fastest peer"], fastopt_times),
            ]
        )
    header = ["µs per step", "naive NumPy", "fastest library", "hand-written", "fastopt"]
    return format_table([*header, "speedup over the fastest"], rows)


def format_summary(measurements: list[Measurement]) -> str:
    baseline_names = list(measurements[0].get_baselines("inside"))
    rows = []
    for eps_mode in EPS_MODES:
        row = [f"ε {eps_mode} the root"]
        for name in baseline_names:
            pairs = [
                (each.get_baselines(eps_mode)[name], each.times[f"fastopt {eps_mode}"])
                for each in measurements
            ]
            row.append(format_mean_speedup(pairs))
        rows.append(row)
    return format_table(["geometric mean speedup over", *baseline_names], rows)
