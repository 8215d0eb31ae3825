"""Step times of Muon, SOAP and schedule-free AdamW, in float32."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

import fastopt
from benchmarks.backends import LR, Update, wrap_torch_optimizer
from benchmarks.report import format_mean_speedup, format_microseconds, format_speedup, format_table
from benchmarks.timing import BLAS_IDLE_SECONDS, Step, Times, time_interleaved
from benchmarks.workloads import (
    Arrays,
    Shapes,
    make_arrays,
    make_mlp_shapes,
    make_transformer_shapes,
)
from fastopt._network import compute_gradients

MODELS: dict[str, Shapes] = {
    "2-48-48-48-1": make_mlp_shapes(2, 48, 48, 48, 1),
    "8-56-56-56-4": make_mlp_shapes(8, 56, 56, 56, 4),
    "10-100-100-1": make_mlp_shapes(10, 100, 100, 1),
    "transformer, 2 × 96": make_transformer_shapes(2, 96, 96, 64),
    "784-256-256-10": make_mlp_shapes(784, 256, 256, 10),
    "784-512-512-10": make_mlp_shapes(784, 512, 512, 10),
}
# For the thread benchmark: MLPs whose hidden matrices have this count and width.
HIDDEN_LAYERS = [(4, 56), (5, 112), (8, 160), (4, 256), (4, 400)]
BATCH_SIZE = 128
MIN_SAMPLE_SECONDS = 0.03
ROUND_COUNT, THREAD_ROUND_COUNT = 5, 3
WARMUP_CYCLES, TIMED_CYCLES = 3, 3  # between eigenbasis updates, which are more frequent at first

UpdateFactory = Callable[[Arrays], Update]


def configure_fastopt(cls: type[fastopt.Optimizer], **keywords: Any) -> UpdateFactory:
    return lambda params: functools.partial(cls(LR, **keywords).step, params)


def configure_optax_muon() -> UpdateFactory:
    """Under `jit`, with donated buffers. The gradients are moved to JAX once."""
    import jax
    import optax

    transform = optax.contrib.muon(LR, consistent_rms=0.2)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: tuple[Any, Any], grads: Any) -> tuple[Any, Any]:
        params, state = carry
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def make_update(params: Arrays) -> Update:
        device_params = [jax.numpy.array(w) for w in params]
        carry, device_grads = (device_params, transform.init(device_params)), None

        def update(grads: Arrays) -> None:
            nonlocal carry, device_grads
            device_grads = device_grads or jax.device_put(grads)
            carry = step(carry, device_grads)
            carry[0][0].block_until_ready()

        return update

    return make_update


def make_torch_muon_update(params: Arrays) -> Update:
    """`torch.optim.Muon` accepts only matrices, so the other arrays get torch's fused Adam."""
    from torch import optim

    def make_step(tensors: list[Any]) -> Step:
        matrices = optim.Muon([w for w in tensors if w.ndim == 2], LR, weight_decay=0)
        others = optim.Adam([w for w in tensors if w.ndim != 2], LR, fused=True)
        return lambda: (matrices.step(), others.step())

    return wrap_torch_optimizer(params, make_step)


def configure_peer_soap(renew_every: int, longest_axis: int) -> UpdateFactory:
    from pytorch_optimizer import SOAP

    keywords = {"precondition_frequency": renew_every, "max_precondition_dim": longest_axis}
    return lambda params: wrap_torch_optimizer(
        params, lambda p: SOAP(p, LR, weight_decay=0, **keywords).step
    )


def make_peer_schedule_free_update(params: Arrays) -> Update:
    from schedulefree import AdamWScheduleFree

    def make_step(tensors: list[Any]) -> Step:
        opt = AdamWScheduleFree(tensors, LR)
        opt.train()
        return opt.step

    return wrap_torch_optimizer(params, make_step)


def measure_muon() -> str:
    candidates = {
        "fastopt": configure_fastopt(fastopt.Muon),
        "optax": configure_optax_muon(),
        "torch": make_torch_muon_update,
    }
    speedup_columns = {
        "speedup over optax": ("optax", "fastopt"),
        "over torch": ("torch", "fastopt"),
    }
    # Single steps, as torch's can take seconds on a processor without bfloat16 instructions.
    cycles = {name: (factory, 1) for name, factory in candidates.items()}
    times = {model: _time_cycles(model, cycles, warmup_count=1) for model in MODELS}
    return _format_table("Muon", times, speedup_columns)


def measure_schedule_free() -> str:
    candidates = {
        "fastopt": configure_fastopt(fastopt.ScheduleFreeAdamW),
        "peer": make_peer_schedule_free_update,
    }
    speedup_columns = {"speedup over `schedulefree`": ("peer", "fastopt")}
    return _format_table(
        "ScheduleFreeAdamW",
        {model: _time_steps(model, candidates) for model in MODELS},
        speedup_columns,
    )


def measure_soap() -> str:
    """The two libraries' defaults differ in cost, so both run with each set of defaults."""
    default = fastopt.SOAP()
    fastopt_defaults = {"renew_every": default.renew_every, "longest_axis": default.longest_axis}
    peer_defaults = {"renew_every": 10, "longest_axis": 10_000}
    candidates = {
        "fastopt": (configure_fastopt(fastopt.SOAP), default.renew_every),
        "peer": (configure_peer_soap(**peer_defaults), peer_defaults["renew_every"]),
        "peer, fastopt defaults": (configure_peer_soap(**fastopt_defaults), default.renew_every),
        "fastopt, peer defaults": (
            configure_fastopt(fastopt.SOAP, **peer_defaults),
            peer_defaults["renew_every"],
        ),
    }
    speedup_columns = {
        "speedup over `pytorch_optimizer`, both with fastopt's defaults": (
            "peer, fastopt defaults",
            "fastopt",
        ),
        "both with its defaults": ("peer", "fastopt, peer defaults"),
    }
    return _format_table(
        "SOAP", {model: _time_cycles(model, candidates) for model in MODELS}, speedup_columns
    )


def measure_thread_speedups() -> str:
    """Two threads over one, for fastopt and BLAS alike. A training step includes the passes."""
    cycle_lengths = {fastopt.Muon: 1, fastopt.SOAP: fastopt.SOAP().renew_every}
    rows = []
    for count, width in HIDDEN_LAYERS:
        row = [f"{count} of {width} × {width}"]
        for cls, cycle_length in cycle_lengths.items():
            steps = _make_training_steps(cls, make_mlp_shapes(*[width] * (count + 1)))
            for _ in range(WARMUP_CYCLES * cycle_length):
                steps[0]()
            row += [format_speedup(*_time_thread_counts(step, cycle_length)) for step in steps]
        rows.append(row)
    header = ["matrices", "Muon step", "Muon training step", "SOAP step", "SOAP training step"]
    return format_table(header, rows)


def _make_training_steps(cls: type[fastopt.Optimizer], shapes: Shapes) -> tuple[Step, Step]:
    """Return the optimizer's step alone, and the same after a forward and a backward pass."""
    width = shapes[0][0]
    params = [
        w * (24 / width) ** 0.5 for w in make_arrays(shapes, "float32", 0)
    ]  # He initialization
    grads, opt = make_arrays(shapes, "float32", 1), cls(1e-5)
    [inputs], labels = (
        make_arrays([(BATCH_SIZE, width)], "float32", 2),
        np.arange(BATCH_SIZE) % width,
    )
    return (
        lambda: opt.step(params, grads),
        lambda: opt.step(params, compute_gradients(params, inputs, labels)[1]),
    )


def _time_thread_counts(step: Step, cycle_length: int) -> list[Times]:
    """Return the step times on one thread and on two."""
    controller = ThreadpoolController()
    samples: dict[int, list[float]] = {1: [], 2: []}
    time.sleep(BLAS_IDLE_SECONDS)
    for _ in range(THREAD_ROUND_COUNT):
        for thread_count, times in samples.items():
            with controller.limit(limits=thread_count):
                times.append(_time_whole_cycles(step, cycle_length))
    return [np.array(times) for times in samples.values()]


def _time_whole_cycles(step: Step, cycle_length: int) -> float:
    """Return the mean time of a step, over at least `MIN_SAMPLE_SECONDS`."""
    start, step_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < MIN_SAMPLE_SECONDS or not step_count:
        for _ in range(cycle_length):
            step()
        step_count += cycle_length
    return elapsed / step_count


def _make_step(model: str, make_update: UpdateFactory) -> Step:
    params, grads = (make_arrays(MODELS[model], "float32", seed) for seed in (0, 1))
    return functools.partial(make_update(params), grads)


def _time_steps(model: str, candidates: dict[str, UpdateFactory]) -> dict[str, Times]:
    setups = {
        name: functools.partial(_make_step, model, factory) for name, factory in candidates.items()
    }
    return time_interleaved(model, setups, ROUND_COUNT, BLAS_IDLE_SECONDS)


def _time_cycles(
    model: str, candidates: dict[str, tuple[UpdateFactory, int]], warmup_count: int = WARMUP_CYCLES
) -> dict[str, Times]:
    """A sample is the mean step time over whole cycles, such as SOAP's eigenbasis interval."""
    steps = {name: _make_step(model, make_update) for name, (make_update, _) in candidates.items()}
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(warmup_count + TIMED_CYCLES):
        for name, (_, cycle_length) in candidates.items():
            time.sleep(BLAS_IDLE_SECONDS)
            samples[name].append(_time_whole_cycles(steps[name], cycle_length))
    return {name: np.array(times[warmup_count:]) for name, times in samples.items()}


def _format_table(
    title: str, times: dict[str, dict[str, Times]], speedup_columns: dict[str, tuple[str, str]]
) -> str:
    """`speedup_columns` maps each column's title to the names of its baseline and candidate."""
    pairs = [
        [(row[peer], row[candidate]) for peer, candidate in speedup_columns.values()]
        for row in times.values()
    ]
    rows = [
        [
            model,
            format_microseconds(times[model]["fastopt"]),
            *(format_speedup(*pair) for pair in row),
        ]
        for model, row in zip(times, pairs, strict=True)
    ]
    rows.append(["**geometric mean**", "", *map(format_mean_speedup, zip(*pairs, strict=True))])
    return format_table([title, "µs per step", *speedup_columns], rows)
