from typing import Any, Literal, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Array = NDArray[Any]
_Gradient = ArrayLike | None  # includes Outer and Rows
_Number = SupportsFloat
_Form = Literal["ewma", "sum", "scaled"]

def sgd_step(param: _Array, grad: _Gradient, *, lr: _Number = 0.01) -> None: ...
def momentum_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    *,
    lr: _Number = 0.01,
    beta: _Number = 0.9,
    form: _Form = "ewma",
    nesterov: bool = False,
) -> None: ...
def rmsprop_step(
    param: _Array,
    grad: _Gradient,
    square_avg: _Array,
    *,
    lr: _Number = 0.001,
    beta: _Number = 0.99,
    eps: _Number | None = None,
    eps_mode: Literal["inside", "outside"] = "inside",
    centered: bool = False,
    momentum: _Number = 0.0,
    form: _Form = "ewma",
    grad_avg: _Array | None = None,
    velocity: _Array | None = None,
) -> None: ...
def adam_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    square_avg: _Array,
    t: int | np.integer[Any],
    *,
    lr: _Number = 0.001,
    beta1: _Number = 0.9,
    beta2: _Number = 0.999,
    eps: _Number | None = None,
    eps_mode: Literal["inside", "outside", "hat"] = "inside",
    amsgrad: bool = False,
    max_square_avg: _Array | None = None,
) -> None: ...
def adagrad_step(
    param: _Array,
    grad: _Gradient,
    square_sum: _Array,
    *,
    lr: _Number = 0.01,
    eps: _Number | None = None,
    eps_mode: Literal["inside", "outside"] = "inside",
) -> None: ...
def adadelta_step(
    param: _Array,
    grad: _Gradient,
    square_avg: _Array,
    step_square_avg: _Array,
    *,
    lr: _Number = 1.0,
    beta: _Number = 0.9,
    eps: _Number = 1e-06,
) -> None: ...
def adamax_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    max_abs: _Array,
    t: int | np.integer[Any],
    *,
    lr: _Number = 0.002,
    beta1: _Number = 0.9,
    beta2: _Number = 0.999,
    eps: _Number = 1e-08,
    eps_mode: Literal["inside", "outside"] = "inside",
) -> None: ...
def nadam_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    square_avg: _Array,
    t: int | np.integer[Any],
    *,
    lr: _Number = 0.002,
    beta1: _Number = 0.9,
    beta2: _Number = 0.999,
    eps: _Number | None = None,
    eps_mode: Literal["inside", "outside", "hat"] = "outside",
    momentum_decay: _Number = 0.004,
) -> None: ...
def radam_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    square_avg: _Array,
    t: int | np.integer[Any],
    *,
    lr: _Number = 0.001,
    beta1: _Number = 0.9,
    beta2: _Number = 0.999,
    eps: _Number | None = None,
    eps_mode: Literal["inside", "outside", "hat"] = "hat",
    threshold: _Number = 5.0,
) -> None: ...
def lion_step(
    param: _Array,
    grad: _Gradient,
    velocity: _Array,
    *,
    lr: _Number = 0.0001,
    beta1: _Number = 0.9,
    beta2: _Number = 0.99,
) -> None: ...
def ewma_step(average: Any, value: Any, *, beta: _Number = 0.9) -> None: ...
def global_norm(grads: Any) -> float: ...
