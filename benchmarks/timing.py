"""Times in interleaved rounds, so that system noise affects all candidates equally."""

import gc
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Step = Callable[[], object]
Setup = Callable[[], Step]
Times = NDArray[np.float64]  # a candidate's seconds per call, in each round

ROUND_COUNT = 9
IDLE_SECONDS = 0.03  # seconds until the threads of OpenMP and JAX stop spinning
BLAS_IDLE_SECONDS = 0.13  # seconds until the threads of OpenBLAS stop spinning
MIN_SAMPLE_SECONDS = 0.003
SLOW_CALL_SECONDS = 0.03
MIN_ROUND_COUNT = 3


def time_interleaved(
    title: str,
    setups: Mapping[str, Setup],
    round_count: int = 5,
    idle_seconds: float = IDLE_SECONDS,
    duration: float = 0.03,
) -> dict[str, Times]:
    """In each round, set up each candidate again and time it for about `duration` seconds.

    A slow candidate that takes over 3 times as long as the fastest stops after `MIN_ROUND_COUNT`.
    """
    samples: dict[str, list[float]] = {name: [] for name in setups}
    gc.freeze()  # otherwise each collection below traverses every module of torch and JAX
    for i in range(round_count):
        print(f"\r{title}: round {i + 1} of {round_count}", end="", file=sys.stderr, flush=True)
        for name in reversed(list(setups)) if i % 2 else setups:
            if i >= MIN_ROUND_COUNT:
                best_seconds = min(map(min, samples.values()))
                if min(samples[name]) > max(SLOW_CALL_SECONDS, 3 * best_seconds):
                    continue
            samples[name].append(_measure_median(setups[name](), idle_seconds, duration))
            gc.collect()
    print(file=sys.stderr)
    return {name: np.array(times) for name, times in samples.items()}


def _measure_median(step: Step, idle_seconds: float, duration: float) -> float:
    timer = timeit.Timer(step)
    time.sleep(idle_seconds)
    timer.timeit(2)  # warm-up: compiles code and allocates state
    call_count = 1
    while (elapsed := timer.timeit(call_count)) < MIN_SAMPLE_SECONDS:
        call_count *= 2
    samples = [elapsed, *timer.repeat(max(2, int(duration / elapsed)), call_count)]
    return float(np.median(samples)) / call_count


def find_fastest(times: Mapping[str, Times], prefixes: Iterable[str]) -> str:
    """Return the name with the lowest median time, among those that start with a prefix."""
    prefixes = tuple(prefixes)
    names = [name for name in times if name.startswith(prefixes)]
    return min(names, key=lambda name: np.median(times[name]))
