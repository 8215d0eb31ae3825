"""Tables in which each row compares one feature of fastopt with its fastest peer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import format_microseconds, format_speedup, format_table
from benchmarks.timing import IDLE_SECONDS, Setup, Step, find_fastest, time_interleaved

# Takes a parameter and any other arrays, and returns a function that updates the parameter.
StepFactory = Callable[..., Step]


class Comparison(NamedTuple):
    title: str
    fastopt_setup: Setup
    peer_setups: dict[str, Setup]  # only the installed peers


def make_comparison(
    title: str, factory: StepFactory, peers: dict[str, StepFactory], param: Any, *arguments: Any
) -> Comparison:
    """Check that the first step of each peer agrees with fastopt's, and return the comparison."""
    expected = param.copy()
    factory(expected, *arguments)()
    for peer in peers.values():
        actual = param.copy()
        peer(actual, *arguments)()
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    def make_setup(make_step: StepFactory) -> Setup:
        return lambda: make_step(param.copy(), *arguments)

    peer_setups = {name: make_setup(peer) for name, peer in peers.items()}
    return Comparison(title, make_setup(factory), peer_setups)


def measure_comparisons(
    comparisons: Iterable[Comparison], idle_seconds: float = IDLE_SECONDS
) -> str:
    rows = []
    for title, fastopt_setup, peer_setups in comparisons:
        if peer_setups:
            setups = {"fastopt": fastopt_setup, **peer_setups}
            times = time_interleaved(title, setups, idle_seconds=idle_seconds)
            peer = find_fastest(times, peer_setups)
            pair = times[peer], times["fastopt"]
            rows.append([title, peer, *map(format_microseconds, pair), format_speedup(*pair)])
    return format_table(["float32", "fastest peer", "peer, µs", "fastopt, µs", "speedup"], rows)
