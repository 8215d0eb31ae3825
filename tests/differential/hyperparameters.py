"""The optimizers under test, and the values from which their hyperparameters are drawn."""

import dataclasses
import math
from typing import Any

import numpy as np

import fastopt

from .intervals import Array
from .sampler import Sampler

Config = dict[str, Any]
Groups = dict[str, Config]


@dataclasses.dataclass
class CustomOptimizer(fastopt.Optimizer):
    """A custom optimizer that uses every argument, with an elementwise and a scalar state."""

    lr: float = 0.01
    beta: float = 0.9
    weight_coefficient: float = 0.0

    def initial_state(self, w: Array) -> dict[str, Array]:
        return {"velocity": np.zeros_like(w), "calls": np.zeros((), int)}

    def direction(self, w: Array, g: Array, state: dict[str, Array], t: int) -> tuple[Array, Any]:
        with np.errstate(all="ignore"):
            v = self.beta * state["velocity"] + (1 - self.beta) * g
            calls = state["calls"] + 1
            return v / math.sqrt(calls) + self.weight_coefficient / t * w, {
                "velocity": v,
                "calls": calls,
            }


def warmup_schedule(steps: int) -> float:
    return 0.2 * min(1, steps / 3)


def inverse_time_schedule(steps: int) -> float:
    return 0.3 / (1 + steps)


def is_matrix(key: Any, param: Any) -> bool:
    return param.ndim > 1


def is_not_bias(key: Any, param: Any) -> bool:
    return key not in ("b", 1)


# The first value disables the option. It is drawn most often, because the engine has specialized
# loops for disabled options.
OPTIONS: dict[str, list[Any]] = {
    "clip_value": [None, 0.5, 1e-3, 40.0],
    "clip_norm": [None, 1.0, 1e-3, 300.0],
    "clip_by": ["all", "each"],
    "weight_decay": [0.0, 0.1, 0.01, 1.2],
    "decay_mode": ["decoupled", "l2"],
    "decay_mask": [None, is_matrix, is_not_bias],
    "on_nonfinite": ["warn", "raise", "skip"],
    "state_dtype": [None, "bfloat16"],
}
LEARNING_RATES = [
    0.5,
    0.1,
    0.1,
    0.01,
    warmup_schedule,
    inverse_time_schedule,
    "auto",
    "auto",
    "auto",
]
TOTAL_STEPS = [None, None, 1, 7, 30, 50, 400]

BETAS = [0.9, 0.5, 0.99, 0.999, 0.9995]  # the kernels use another formula for β > 0.999
FORMS = ["ewma", "sum", "scaled"]
EPS = [1e-8, 1e-3]
EPS_CHOICES = {"eps": [None, *EPS], "eps_mode": ["inside", "outside"]}
BETA_CHOICES = {"beta1": [*BETAS, 0.0], "beta2": [*BETAS, 0.7, 0.0]}
ADAM_CHOICES = {**BETA_CHOICES, **EPS_CHOICES, "eps_mode": ["inside", "outside", "hat"]}

HYPERPARAMETER_CHOICES: dict[type[fastopt.Optimizer], dict[str, list[Any]]] = {
    fastopt.SGD: {},
    fastopt.Momentum: {"beta": [*BETAS, 0.0], "form": FORMS, "nesterov": [False, True]},
    fastopt.RMSProp: {
        **EPS_CHOICES,
        "beta": BETAS,
        "centered": [False, True],
        "momentum": [0.0, 0.0, 0.8, 0.9995],
        "form": FORMS,
        "initial": [0.0, 0.1, 2.0],
    },
    fastopt.Adagrad: {**EPS_CHOICES, "initial": [0.0, 0.1, 2.0]},
    fastopt.Adadelta: {"beta": BETAS, "eps": EPS},
    fastopt.Adam: {**ADAM_CHOICES, "amsgrad": [False, True]},
    fastopt.AdamW: {**ADAM_CHOICES, "amsgrad": [False]},
    fastopt.Adamax: {**BETA_CHOICES, **EPS_CHOICES, "eps": EPS},
    fastopt.NAdam: {**ADAM_CHOICES, "momentum_decay": [0.004, 1.0, math.inf]},
    fastopt.RAdam: {**ADAM_CHOICES, "threshold": [5.0, 4.0, 7.5]},
    fastopt.Lion: BETA_CHOICES,
    fastopt.ScheduleFreeAdamW: {
        **ADAM_CHOICES,
        "beta1": BETAS,
        "warmup_steps": [0, 3, 20],
        "weighting": ["lr", "peak_lr"],
    },
    fastopt.Muon: {**ADAM_CHOICES, "beta": [0.95, *BETAS, 0.0]},
    fastopt.SOAP: {
        **ADAM_CHOICES,
        "nesterov": [False, True],
        "renew_every": [1, 3, 48],
        "longest_axis": [0, 16, 130],
    },
    CustomOptimizer: {"beta": [*BETAS, 0.0], "weight_coefficient": [0.0, 0.3]},
}
IMMUTABLE_AFTER_FIRST_STEP = {"form", "initial", "longest_axis"}
# Each sets all three options, so that overlapping groups cannot conflict.
MATRICIZATIONS = [
    {"as_adam": False, "stacked": False, "output_axis": None} | overrides
    for overrides in [
        {"as_adam": True},
        *[{"stacked": True}] * 3,
        *[{"output_axis": axis} for axis in (0, 1, -2, -1, None)],
    ]
]


def draw_config(sampler: Sampler, cls: type[fastopt.Optimizer]) -> Config:
    config = {name: sampler.choice(values) for name, values in HYPERPARAMETER_CHOICES[cls].items()}
    enable_probability = sampler.choice([0.15, 0.5, 0.7])
    for name, (disabled_value, *enabled_values) in OPTIONS.items():
        config[name] = (
            sampler.choice(enabled_values)
            if sampler.draw_bool(enable_probability)
            else disabled_value
        )
    lr = sampler.choice(LEARNING_RATES)
    total_steps = None if callable(lr) else sampler.choice(TOTAL_STEPS)
    return {"lr": lr, "total_steps": total_steps, **config, "groups": None}


def draw_assignment(sampler: Sampler, cls: type[fastopt.Optimizer]) -> tuple[str, Any]:
    choices = {
        "lr": LEARNING_RATES,
        "total_steps": TOTAL_STEPS,
        **OPTIONS,
        **HYPERPARAMETER_CHOICES[cls],
    }
    names = [name for name in choices if name not in IMMUTABLE_AFTER_FIRST_STEP]
    name = sampler.choice(["lr", "total_steps"] if sampler.draw_bool(0.2) else names)
    return name, sampler.choice(choices[name])


def draw_groups(
    sampler: Sampler, cls: type[fastopt.Optimizer], paths: list[str], has_stepped: bool
) -> Groups:
    choices = {
        "lr_scale": [0.0, 0.1, 1.5],
        "weight_decay": OPTIONS["weight_decay"],
        "clip_value": OPTIONS["clip_value"],
    }
    for name, values in HYPERPARAMETER_CHOICES[cls].items():
        numeric_values = [value for value in values if type(value) in (int, float)]
        if numeric_values and not (has_stepped and name in IMMUTABLE_AFTER_FIRST_STEP):
            choices[name] = numeric_values

    groups = {}
    for _ in range(sampler.choice([1, 2, 3])):
        path = sampler.choice(paths)
        patterns = [path, path, "*", path[:1] + "*"]
        if path.isalpha() or path.endswith((".W", ".b")):
            patterns.append("*." + path.rpartition(".")[2])
        names = sampler.sample(list(choices), sampler.choice([1, 2, 3]))
        group = {name: sampler.choice(choices[name]) for name in names}
        if cls in (fastopt.Muon, fastopt.SOAP) and sampler.draw_bool(0.6):
            group |= sampler.choice(MATRICIZATIONS)
        groups[sampler.choice(patterns)] = group
    return groups
