"""The cost of each option, memory layout and container, relative to a plain step."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastopt
from benchmarks.report import (
    compute_speedup,
    format_factor,
    format_microseconds,
    format_speedup,
    format_table,
)
from benchmarks.timing import Step, time_interleaved
from benchmarks.workloads import make_arrays

SHAPES = [(24, 20), (300, 200), (3001, 3331)]

Variant = Callable[[Any, Any], Step]


def make_option_variant(**keywords: Any) -> Variant:
    return lambda w, g: functools.partial(fastopt.Adam(**keywords).step, w.copy(), g)


def make_gradient_variant(transform: Callable[[Any], Any]) -> Variant:
    return lambda w, g: make_option_variant()(w, transform(g))


def make_param_variant(transform: Callable[[Any], Any]) -> Variant:
    return lambda w, g: functools.partial(fastopt.Adam().step, transform(w.copy()), g)


def make_scaled_step(w: Any, g: Any) -> Step:
    opt, w = fastopt.Adam(), w.copy()
    return lambda: opt.step(w, g, grad_scale=0.5)


def make_underflow_step(w: Any, g: Any) -> Step:
    """Without flush-to-zero, a quarter of the first moments would be subnormal."""
    opt, w, g = fastopt.Adam(), w.copy(), g.copy()
    g.reshape(-1)[::4] = 1e-36
    opt.step(w, g)
    g.reshape(-1)[::4] = 0
    for _ in range(30):
        opt.step(w, g)
    return functools.partial(opt.step, w, g)


def make_convolution_step(w: Any, g: Any) -> Step:
    """`w` is in (out, in, height, width) order, `g` in (height, width, in, out)."""
    shape = len(w), w.shape[1] // 9, 3, 3
    w, g = (np.resize(a, shape) for a in (w, g))
    return make_option_variant()(w, g.transpose(2, 3, 1, 0).copy().transpose(3, 2, 0, 1))


def make_complex_step(w: Any, g: Any, order: Any = "C") -> Step:
    w, g = (a[:, : a.shape[1] // 2 * 2].copy().view(np.complex64) for a in (w, g))
    return make_option_variant()(w, g.copy(order))


VARIANTS: dict[str, Variant] = {
    "plain": make_option_variant(),
    "`grad_scale`": make_scaled_step,
    "`clip_value`": make_option_variant(clip_value=0.1),
    "`weight_decay`": make_option_variant(weight_decay=0.01),
    "`weight_decay`, L2": make_option_variant(weight_decay=0.01, decay_mode="l2"),
    "`lr` schedule": make_option_variant(lr=lambda steps: 1e-3),
    "`amsgrad`": make_option_variant(amsgrad=True),
    "`clip_norm`": make_option_variant(clip_norm=1.0),
    '`on_nonfinite="skip"`': make_option_variant(on_nonfinite="skip"),
    "a quarter of the state underflows": make_underflow_step,
    "bfloat16 state": make_option_variant(state_dtype="bfloat16"),
    "complex, same number of bytes": make_complex_step,
    "complex, transposed gradient": functools.partial(make_complex_step, order="F"),
    "float64 gradient": make_gradient_variant(lambda g: g.astype(np.float64)),
    "float16 gradient": make_gradient_variant(lambda g: g.astype(np.float16)),
    "transposed gradient": make_gradient_variant(np.asfortranarray),
    "transposed float64 gradient": make_gradient_variant(
        lambda g: np.asfortranarray(g, np.float64)
    ),
    "4-D gradient with permuted axes": make_convolution_step,
    "reversed parameter": make_param_variant(lambda w: w[::-1, ::-1]),
    "strided parameter": make_param_variant(lambda w: w.repeat(2, axis=1)[:, ::2]),
}


def measure_options() -> str:
    columns = []
    for shape in SHAPES:
        (w,), (g,) = make_arrays([shape], np.float32, 0), make_arrays([shape], np.float32, 1)
        setups = {name: functools.partial(variant, w, g) for name, variant in VARIANTS.items()}
        times = time_interleaved(f"variants, {shape}", setups, idle_seconds=0)
        plain = times.pop("plain")
        columns.append(
            [
                f"{format_microseconds(plain)} µs",
                *(
                    format_factor(compute_speedup(case_times, plain))
                    for case_times in times.values()
                ),
            ]
        )
    header = ["float32 Adam", *(f"{height} × {width}" for height, width in SHAPES)]
    return format_table(header, zip(VARIANTS, *columns, strict=True))


@dataclasses.dataclass
class Layer:
    W: Any
    b: Any
    name: str = "dense"


def measure_containers() -> str:
    """Use many small arrays, which expose any overhead per array."""

    def make_step(layer_type: Any = dict, assigned_name: str | None = None, **options: Any) -> Step:
        params, grads = (
            [
                layer_type(W=w, b=w[0].copy())
                for w in make_arrays([(16, 16)] * 200, np.float32, seed)
            ]
            for seed in (0, 1)
        )
        opt = fastopt.AdamW(**options)
        if assigned_name is None:
            return functools.partial(opt.step, params, grads)
        values = itertools.cycle([0.8, 0.9])
        return lambda: (setattr(opt, assigned_name, next(values)), opt.step(params, grads))

    layer_groups = {f"{i}.*": {"lr_scale": 0.99**i} for i in range(200)}
    cases: dict[str, dict[str, Any]] = {
        "dicts": {},
        "`OrderedDict`s": {"layer_type": collections.OrderedDict},
        "namedtuples": {"layer_type": collections.namedtuple("Pair", "W b")},
        "dataclasses": {"layer_type": Layer},
        "two groups": {"groups": {"1*": {"lr_scale": 0.1}, "*.b": {"weight_decay": 0}}},
        "one group per layer": {"groups": layer_groups},
        "one group per layer, `lr` assigned in each step": {
            "groups": layer_groups,
            "assigned_name": "lr",
        },
        "one group per layer, `beta1` assigned in each step": {
            "groups": layer_groups,
            "assigned_name": "beta1",
        },
        '`clip_norm` with `clip_by="each"`': {"clip_norm": 1.0, "clip_by": "each"},
    }
    setups = {name: functools.partial(make_step, **options) for name, options in cases.items()}
    times = time_interleaved("models", setups, round_count=9, idle_seconds=0)
    rows = [
        [name, format_microseconds(case_times), format_speedup(case_times, times["dicts"])]
        for name, case_times in times.items()
    ]
    return format_table(["AdamW, 200 layers of 16 × 16 and 16", "µs", "relative time"], rows)
