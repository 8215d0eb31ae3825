"""Differences between a torch optimizer and its fastopt counterpart that no keyword expresses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import fastopt
from fastopt._config import Hyperparameters, Values
from fastopt._engine.fastopt_core import Hyperparameter
from fastopt._matrix.muon import SHAPE_SCALINGS
from fastopt._spec import SQUARE_AVG, VELOCITY, StateSpec, fused
from fastopt.torch._tensors import convert_gradient


@fused("running_nadam", SQUARE_AVG, VELOCITY, StateSpec("mu_product", is_per_weight=False))
@dataclass(eq=False, repr=False, slots=True)
class RunningNAdam(fastopt.NAdam):
    """NAdam that stores the product of its past momentum coefficients."""


def make_common_hyperparameters(group: Values) -> Hyperparameters:
    """Muon and SOAP must not wake BLAS's threads, which would keep spinning against torch's."""
    return {"avoids_blas": Hyperparameter("avoids_blas", True)}


@dataclass(frozen=True)
class Variant:
    # Returns the optimizer class for a parameter group, or None for the default class.
    select_class: Callable[[Values], type[fastopt.Optimizer] | None] = lambda group: None
    make_extra_hyperparameters: Callable[[Values], Hyperparameters] = make_common_hyperparameters
    convert_gradient: Callable[[Tensor], Any] = convert_gradient


def select_sgd_class(group: Values) -> type[fastopt.Optimizer] | None:
    """With momentum 0, `torch.optim.SGD` neither reads nor writes its momentum buffer."""
    return None if group["momentum"] else fastopt.SGD


def make_muon_hyperparameters(group: Values) -> Hyperparameters:
    scaling = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
    if scaling not in SHAPE_SCALINGS:
        raise ValueError(f"adjust_lr_fn must be None or one of {SHAPE_SCALINGS}, not {scaling!r}")
    values = {"shape_scaling": SHAPE_SCALINGS.index(scaling), "has_torch_layout": True}
    hyperparameters = {name: Hyperparameter(name, value) for name, value in values.items()}
    return make_common_hyperparameters(group) | hyperparameters
