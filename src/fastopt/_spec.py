"""An optimizer's declaration: its hyperparameters, states and kernels.

Allocation, checkpoints, `adapt`, groups and the kernel options all read it.
"""

import dataclasses
import math
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastopt._engine.fastopt_core import (
    FLAG,
    NONNEGATIVE,
    POSITIVE_COUNT,
    Attribute,
    Domain,
    Kernel,
    MatrixRule,
)

_ABOVE_0, _BELOW_1, _LARGEST = math.ulp(0), math.nextafter(1, 0), sys.float_info.max

# A hyperparameter's annotation gives its range. A `Literal` gives choices, and `bool` a flag.
NonNegative = Annotated[float, NONNEGATIVE]
Positive = Annotated[float, Domain("finite and > 0", _ABOVE_0, _LARGEST)]
Fraction = Annotated[float, Domain("in [0, 1)", 0, _BELOW_1)]
PositiveFraction = Annotated[float, Domain("in (0, 1)", _ABOVE_0, _BELOW_1)]
Count = Annotated[int, Domain("an integer >= 0", 0, _LARGEST, is_integer=True)]
PositiveCount = Annotated[int, POSITIVE_COUNT]
Bound = Annotated[float | None, Domain("> 0, or None", _ABOVE_0, math.inf, none_value=math.inf)]
Length = Annotated[
    int | None,
    Domain("an integer >= 1, or None", 1, _LARGEST, is_integer=True, none_value=math.inf),
]
# None selects the kernel's default for the `eps_mode`.
Eps = Annotated[float | None, Domain("finite and > 0", _ABOVE_0, _LARGEST, none_value=math.nan)]


@dataclass(frozen=True)
class FixedAfterFirstStep:
    """Annotation metadata for a hyperparameter that cannot change once there is state."""

    reason: str


@dataclass(frozen=True)
class StateSpec:
    """One state array that an optimizer keeps for each parameter."""

    name: str
    when: str | None = None  # a hyperparameter that enables this state if it is true or non-zero
    initial_value_name: str | None = (
        None  # a hyperparameter that gives the initial value; default 0
    )
    is_nonnegative: bool = False
    is_per_weight: bool = True  # if False, a kernel's state is a single float64
    is_shared_by_rows: bool = False  # if so, it is reset when `adapt` adds a row
    is_exact: bool = False  # if so, it is a copy of the weights, and is never stored as bfloat16
    disables_bfloat16: bool = False  # if so, no state is stored as bfloat16 while it is enabled


VELOCITY = StateSpec("velocity")
SQUARE_AVG = StateSpec("square_avg", is_nonnegative=True)


@dataclass(frozen=True)
class MatrixSpec:
    """How an optimizer updates the arrays that it treats as matrices."""

    matrix_rule: MatrixRule
    kernel: Callable[[Mapping[str, Any]], Kernel]  # selects the kernel from the hyperparameters
    states: tuple[StateSpec, ...]  # of that kernel
    constants: Mapping[str, Any]  # fixed values for hyperparameters that the class lacks


@dataclass(frozen=True)
class OptimizerSpec:
    name: str  # in checkpoints and presets
    domains: dict[str, Domain]  # of the hyperparameters that are validated
    fixed: dict[str, str]  # the reason for each hyperparameter that is fixed by the first step
    kernel: Kernel
    states: tuple[StateSpec, ...]  # of the kernel
    for_matrices: MatrixSpec | None = None
    lr_factor: float = 0  # see `StepOptions`
    averages_weights: bool = (
        False  # whether it averages weights instead of decaying the learning rate
    )
    is_custom: bool = False  # if so, the kernel descends along the class's `direction`

    def get_state_spec(self, name: str) -> StateSpec:
        if self.for_matrices and name in self.for_matrices.matrix_rule.extra_states:
            return StateSpec(name, is_per_weight=False)
        return next((spec for spec in self.states if spec.name == name), None) or StateSpec(name)

    def as_custom(self, name: str) -> OptimizerSpec:
        """Return the spec of a subclass that defines `direction`."""
        return OptimizerSpec(
            name, self.domains, self.fixed, Kernel("descent", {}, {}), (), is_custom=True
        )


def fused[T](
    kernel: str,
    *states: StateSpec,
    for_matrices: MatrixSpec | None = None,
    lr_factor: float = 1,
    averages_weights: bool = False,
) -> Callable[[type[T]], type[T]]:
    """Return a decorator that binds a dataclass to `kernel`. Its fields are the hyperparameters."""

    def declare(cls: Any) -> Any:
        annotations = {field.name: field.type for field in dataclasses.fields(cls)}
        domains = {
            name: domain
            for name, annotation in annotations.items()
            if (domain := _get_domain(annotation)) is not None
        }
        spec = OptimizerSpec(
            name=cls.__name__,
            domains=domains,
            fixed={
                name: metadata.reason
                for name, annotation in annotations.items()
                for metadata in _get_metadata(annotation, FixedAfterFirstStep)
            },
            kernel=Kernel(
                kernel,
                domains,
                {
                    state_spec.name: state_spec.when is not None
                    for state_spec in states
                    if state_spec.is_per_weight
                },
                tuple(state_spec.name for state_spec in states if not state_spec.is_per_weight),
            ),
            states=states,
            for_matrices=for_matrices,
            lr_factor=lr_factor,
            averages_weights=averages_weights,
        )
        _check_fields_are_used(cls, spec)
        install_spec(cls, spec)
        return cls

    return declare


def install_spec(cls: Any, spec: OptimizerSpec) -> None:
    """Replace the class's fields with descriptors that access the optimizer's hyperparameters."""
    for field in dataclasses.fields(cls):
        default = () if field.default is dataclasses.MISSING else (field.default,)
        setattr(cls, field.name, Attribute(field.name, *default))
    cls._spec = spec


def _get_domain(annotation: Any) -> Domain | None:
    if declared := _get_metadata(annotation, Domain):
        return declared[0]
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Literal:
        return Domain(choices=typing.get_args(annotation))
    return FLAG if annotation is bool else None


def _get_metadata[T](annotation: Any, metadata_type: type[T]) -> list[T]:
    return [
        metadata
        for metadata in getattr(annotation, "__metadata__", ())
        if isinstance(metadata, metadata_type)
    ]


def _check_fields_are_used(cls: Any, spec: OptimizerSpec) -> None:
    """Raise for a hyperparameter that nothing reads, as it would be silently ignored."""
    referenced = {
        name
        for state_spec in spec.states
        for name in (state_spec.when, state_spec.initial_value_name)
        if name
    }
    if unknown := referenced - cls.__dataclass_fields__.keys():
        raise TypeError(f"{spec.name}'s states name {sorted(unknown)}, which it does not declare")
    inherited = getattr(cls.__mro__[1], "__dataclass_fields__", cls.__dataclass_fields__)
    unused = (
        cls.__dataclass_fields__.keys() - inherited - referenced - set(spec.kernel.hyperparameters)
    )
    if unused and spec.for_matrices is None:
        raise TypeError(f"{spec.name} declares {sorted(unused)}, which its kernel does not read")
