"""Custom optimizers: validates a user's subclass, and creates and stores its state.

`_engine/custom.pxi` calls `direction`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastopt._engine import conversion
from fastopt._engine.fastopt_core import ParamGroup, ParamState, compute_aperiodic_dither
from fastopt._spec import OptimizerSpec
from fastopt._state.optimizer_state import convert_to_storage
from fastopt._types import Array, Arrays


def build_spec(cls: Any, base: Any) -> OptimizerSpec:
    """`base` is `Optimizer`, whose two methods are the defaults that a subclass overrides."""
    _check_name_collisions(cls, base)
    inherited: OptimizerSpec = next(
        vars(ancestor)["_spec"] for ancestor in cls.__mro__ if "_spec" in vars(ancestor)
    )
    direction = inspect.getattr_static(cls, "direction")
    if direction is not base.direction:
        subclasses = [ancestor for ancestor in cls.__mro__ if issubclass(ancestor, base)]
        defining_classes = [
            ancestor
            for ancestor in subclasses
            if inspect.getattr_static(ancestor, "direction") is direction
        ]
        return inherited.as_custom(defining_classes[-1].__name__)
    if inherited.name != base._spec.name and cls.initial_state is not base.initial_state:
        raise TypeError(
            f"{cls.__name__} has initial_state but no direction, and {inherited.name}'s fused step "
            "would ignore it; write direction(self, w, g, state, t) too"
        )
    return inherited


def _check_name_collisions(cls: Any, base: Any) -> None:
    """Raise if a field or class attribute would shadow a name that fastopt uses."""
    built_in = next(
        ancestor for ancestor in cls.__mro__ if ancestor.__module__.startswith("fastopt.")
    )
    # A class that annotates one of these differently uses it for another purpose.
    redeclared = {
        name
        for name in ("total_steps", "max_lr")
        if cls.__dataclass_fields__[name].type is not base.__dataclass_fields__[name].type
    }
    reserved = {*dir(built_in), "lr_scale", "grad_scale"} - built_in.__dataclass_fields__.keys()
    for name in sorted(reserved | redeclared):
        class_value = inspect.getattr_static(cls, name, None)
        built_in_value = inspect.getattr_static(built_in, name, None)
        is_shadowed = hasattr(built_in_value, "__get__") and isinstance(class_value, (int, float))
        if is_shadowed or name in cls.__dataclass_fields__:
            raise TypeError(
                f"{cls.__name__} has a field named {name!r}, which {base.__name__} uses for "
                "something else; give it another name"
            )


def make_initial_arrays(opt: Any, group: ParamGroup, w: Array, name: object) -> Arrays:
    """Call `initial_state`, and return C-contiguous copies of its arrays."""
    source = f"{type(opt).__name__}.initial_state"
    w = np.asarray(w).view()
    w.setflags(write=False)
    state = opt._view.call(group, opt.initial_state, w)
    if not isinstance(state, Mapping):
        raise TypeError(f"{source} must return a dict of arrays, not {type(state).__name__}")
    arrays = {}
    for key, value in state.items():
        if not isinstance(key, str) or key == "steps":
            raise ValueError(f"{source} names a state {key!r}; use any string but 'steps'")
        arrays[key] = array = np.array(value, order="C")
        if array.dtype.kind not in "biufc" or array.dtype in conversion.BFLOAT16_BITS:
            raise TypeError(
                f"{source} gives {name} the state {key!r} of dtype {array.dtype}; use any "
                "numeric one but uint16 and uint32, which store bfloat16"
            )
    return arrays


def convert_arrays_to_storage(
    arrays: Arrays, state: ParamState, group: ParamGroup, spec: OptimizerSpec
) -> Arrays:
    if not group.in_bfloat16:
        return arrays
    dither = compute_aperiodic_dither(state.steps + 1)
    return {
        key: convert_to_storage(key, array, state, group, spec, dither)
        for key, array in arrays.items()
    }
