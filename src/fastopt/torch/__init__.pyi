# The signatures for editors and type checkers. At run time `KeywordSpec` derives them, and the
# classes are not dataclasses: that notation lets them inherit the shared keywords with their
# defaults. A keyword that is positional in any subclass cannot be in a base, which would fix its
# position. tests/adapters/test_torch_signatures.py compares this file with the run-time signatures.

from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt._types import Array
from fastopt.torch._optimizer import Optimizer, ScheduleFreeBase
from fastopt.torch._wrap import wrap

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "RMSprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "wrap",
]

type _LearningRate = float | Tensor | Callable[[int], float] | Literal["auto"]
type _Betas = tuple[float | Tensor, float | Tensor]
type _DecayMode = Literal["decoupled", "l2"]
type _EpsMode = Literal["inside", "outside", "hat"]
type _Form = Literal["ewma", "sum", "scaled"]
type _ShapeScaling = Literal["original", "match_rms_adamw", "spectral_unclamped"]

@dataclass(eq=False)
class _Options(Optimizer):
    params: InitVar[ParamsT]
    _: KW_ONLY
    total_steps: InitVar[int | None] = None
    max_lr: InitVar[float | None] = None
    clip_value: InitVar[float | None] = None
    clip_norm: InitVar[float | None] = None
    clip_by: InitVar[Literal["all", "each"]] = "all"
    decay_mask: InitVar[Callable[[int, Array], Any] | None] = None
    on_nonfinite: InitVar[Literal["warn", "raise", "skip"]] = "warn"
    state_dtype: InitVar[Literal["bfloat16"] | None] = None
    allow_complex: InitVar[bool] = True
    fused: InitVar[bool | None] = None

@dataclass(eq=False, kw_only=True)
class _OptionsAndFlags(_Options):
    maximize: InitVar[bool] = False
    capturable: InitVar[bool] = False
    differentiable: InitVar[bool] = False

@dataclass(eq=False)
class SGD(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.001
    momentum: InitVar[float] = 0
    dampening: InitVar[float] = 0
    weight_decay: InitVar[float] = 0.0
    nesterov: InitVar[bool] = False
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "l2"
    form: InitVar[_Form] = "sum"
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class Momentum(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.01
    momentum: InitVar[float] = 0.9
    _: KW_ONLY
    weight_decay: InitVar[float] = 0.0
    decay_mode: InitVar[_DecayMode] = "decoupled"
    form: InitVar[_Form] = "ewma"
    nesterov: InitVar[bool] = False
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class RMSprop(_Options):
    lr: InitVar[_LearningRate] = 0.01
    alpha: InitVar[float] = 0.99
    eps: InitVar[float | None] = 1e-08
    weight_decay: InitVar[float] = 0.0
    momentum: InitVar[float] = 0.0
    centered: InitVar[bool] = False
    capturable: InitVar[bool] = False
    foreach: InitVar[bool | None] = None
    maximize: InitVar[bool] = False
    differentiable: InitVar[bool] = False
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "l2"
    eps_mode: InitVar[Literal["inside", "outside"]] = "outside"
    form: InitVar[_Form] = "sum"
    initial: InitVar[float] = 0.0

@dataclass(eq=False)
class Adam(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.001
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float | None] = 1e-08
    weight_decay: InitVar[float] = 0.0
    amsgrad: InitVar[bool] = False
    _: KW_ONLY
    decoupled_weight_decay: InitVar[bool] = False
    eps_mode: InitVar[_EpsMode] = "outside"
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class AdamW(Adam):
    weight_decay: InitVar[float] = 0.01
    _: KW_ONLY
    decoupled_weight_decay: InitVar[bool] = True

@dataclass(eq=False)
class SparseAdam(_Options):
    lr: InitVar[_LearningRate] = 0.001
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float | None] = 1e-08
    maximize: InitVar[bool] = False
    _: KW_ONLY
    weight_decay: InitVar[float] = 0.0
    decay_mode: InitVar[_DecayMode] = "l2"
    eps_mode: InitVar[_EpsMode] = "hat"
    amsgrad: InitVar[bool] = False
    foreach: InitVar[bool | None] = None
    capturable: InitVar[bool] = False
    differentiable: InitVar[bool] = False

@dataclass(eq=False)
class Adagrad(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.01
    lr_decay: InitVar[float] = 0
    weight_decay: InitVar[float] = 0.0
    initial_accumulator_value: InitVar[float] = 0.0
    eps: InitVar[float | None] = 1e-10
    foreach: InitVar[bool | None] = None
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "l2"
    eps_mode: InitVar[Literal["inside", "outside"]] = "outside"

@dataclass(eq=False)
class Adadelta(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 1.0
    rho: InitVar[float] = 0.9
    eps: InitVar[float] = 1e-06
    weight_decay: InitVar[float] = 0.0
    foreach: InitVar[bool | None] = None
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "l2"

@dataclass(eq=False)
class Adamax(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.002
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float] = 1e-08
    weight_decay: InitVar[float] = 0.0
    foreach: InitVar[bool | None] = None
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "l2"
    eps_mode: InitVar[Literal["inside", "outside"]] = "inside"

@dataclass(eq=False)
class NAdam(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.002
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float | None] = 1e-08
    weight_decay: InitVar[float] = 0.0
    momentum_decay: InitVar[float] = 0.004
    decoupled_weight_decay: InitVar[bool] = False
    _: KW_ONLY
    eps_mode: InitVar[_EpsMode] = "outside"
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class RAdam(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.001
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float | None] = 1e-08
    weight_decay: InitVar[float] = 0.0
    decoupled_weight_decay: InitVar[bool] = False
    _: KW_ONLY
    eps_mode: InitVar[_EpsMode] = "hat"
    threshold: InitVar[float] = 5.0
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class Muon(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.001
    weight_decay: InitVar[float] = 0.1
    momentum: InitVar[float] = 0.95
    nesterov: InitVar[bool] = True
    ns_coefficients: InitVar[tuple[float, float, float]] = (3.4445, -4.775, 2.0315)
    eps: InitVar[float] = 1e-07
    ns_steps: InitVar[int] = 5
    adjust_lr_fn: InitVar[_ShapeScaling | None] = None
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "decoupled"
    beta1: InitVar[float] = 0.9
    beta2: InitVar[float] = 0.999
    eps_mode: InitVar[_EpsMode] = "inside"
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class ScheduleFreeAdamW(_OptionsAndFlags, ScheduleFreeBase):
    lr: InitVar[_LearningRate] = 0.0025
    betas: InitVar[_Betas] = (0.9, 0.999)
    eps: InitVar[float | None] = 1e-08
    weight_decay: InitVar[float] = 0.0
    warmup_steps: InitVar[int] = 0
    r: InitVar[float] = 0
    weight_lr_power: InitVar[float] = 2
    foreach: InitVar[bool | None] = None
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "decoupled"
    allow_complex: InitVar[bool] = False
    eps_mode: InitVar[_EpsMode] = "outside"
    weighting: InitVar[Literal["lr", "peak_lr"]] = "peak_lr"

@dataclass(eq=False)
class Lion(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.0001
    betas: InitVar[_Betas] = (0.9, 0.99)
    weight_decay: InitVar[float] = 0.0
    _: KW_ONLY
    decay_mode: InitVar[_DecayMode] = "decoupled"
    foreach: InitVar[bool | None] = None

@dataclass(eq=False)
class SOAP(_OptionsAndFlags):
    lr: InitVar[_LearningRate] = 0.003
    betas: InitVar[_Betas] = (0.95, 0.95)
    eps: InitVar[float | None] = None
    _: KW_ONLY
    weight_decay: InitVar[float] = 0.0
    decay_mode: InitVar[_DecayMode] = "decoupled"
    eps_mode: InitVar[_EpsMode] = "inside"
    nesterov: InitVar[bool] = True
    renew_every: InitVar[int] = 48
    longest_axis: InitVar[int] = 400
    foreach: InitVar[bool | None] = None

RMSProp = RMSprop
AdamWScheduleFree = ScheduleFreeAdamW
