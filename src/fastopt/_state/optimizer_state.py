"""The state of an optimizer, and its conversion between storage dtypes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastopt._config import Mask, OptimizerConfig
from fastopt._engine import conversion, errors
from fastopt._engine.fastopt_core import ParamGroup, ParamSearch, ParamState, TreeDef
from fastopt._spec import OptimizerSpec
from fastopt._types import Array, Arrays

# Returns a custom optimizer's initial state, given a parameter's group, array and name.
InitialArraysFactory = Callable[[ParamGroup, Array, object], Arrays]

DTYPES = {name: np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")}


def is_trainable(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype in DTYPES.values()


class OptimizerState(NamedTuple):
    steps: int
    treedef: TreeDef | None
    states: list[ParamState]
    last_lr: float | None
    search: dict[str, float] | None  # the lr="auto" state, once the search has started

    def without_decay_flags(self) -> OptimizerState:
        """Return the state without the cached results of `decay_mask`."""
        return self._replace(states=[state.with_decay_flag(None) for state in self.states])

    def conform_to(self, config: OptimizerConfig) -> OptimizerState:
        """Return the state as `config` stores it, which is `self` if nothing must change."""
        if self.search is not None and not config.options.is_auto:
            states = [state.with_search(None) for state in self.states]
            return self._replace(states=states, search=None).conform_to(config)
        if self.treedef is None:
            return self
        groups = config.resolve_leaf_groups(self.treedef)
        states = [
            conform_state(state, group, config.spec, errors.Name("params", self.treedef, i))
            for i, (state, group) in enumerate(zip(self.states, groups, strict=True))
        ]
        return self if states == self.states else self._replace(states=states)


EMPTY_STATE = OptimizerState(0, None, [], None, None)


def apply_decay_mask(
    mask: Mask, treedef: TreeDef, params: Any, states: list[ParamState]
) -> tuple[list[ParamState], list[int]]:
    """Return the states with decay flags, and the indices of leaves that cannot have one yet."""
    flagged, pending_indices = states, []
    for i, leaf in enumerate(treedef.get_leaves(params, "params")):
        if states[i].decays is None and is_trainable(leaf):
            flagged = states.copy() if flagged is states else flagged
            flagged[i] = states[i].with_decay_flag(mask(treedef.get_paths()[i], leaf))
        elif states[i].decays is None:
            pending_indices.append(i)
    return flagged, pending_indices


def drop_search_sample(search: ParamSearch | None) -> ParamSearch | None:
    """The next step selects a new sample, and the search continues from its learning rate."""
    return None if search is None else ParamSearch(search.fields)


def conform_state(
    state: ParamState, group: ParamGroup, spec: OptimizerSpec, name: errors.Name
) -> ParamState:
    """Convert `state` to the group's storage dtype, or reset it if its matrix shape changes."""
    state = group.reset_if_reshaped(state, name)
    arrays = {
        key: convert_to_storage(key, array, state, group, spec)
        for key, array in state.arrays.items()
    }
    is_same = all(arrays[key] is array for key, array in state.arrays.items())
    return state if is_same else state.replace_arrays(arrays)


def is_per_weight(name: str, array: Array, state: ParamState, spec: OptimizerSpec) -> bool:
    """Return whether a state array has one element for each element of the parameter."""
    return array.shape == state.shape and spec.get_state_spec(name).is_per_weight


def convert_to_storage(
    name: str,
    array: Array,
    state: ParamState,
    group: ParamGroup,
    spec: OptimizerSpec,
    dither: int = conversion.TO_NEAREST,
) -> Array:
    """Convert a state array to bfloat16 if the group and the array allow it, or else from it."""
    dtype: Any = state.dtype
    if array.dtype not in (dtype, *conversion.BFLOAT16_BITS):
        return array
    may_be_scalar_state = spec.is_custom and array.ndim == 0  # such as β to the power t
    is_eligible = is_per_weight(name, array, state, spec) and not may_be_scalar_state
    in_bfloat16 = group.in_bfloat16 and is_eligible and not spec.get_state_spec(name).is_exact
    return conversion.convert_state(
        array, dtype, conversion.get_storage_dtype(dtype, in_bfloat16), dither
    )


def decode_state(state: ParamState) -> Arrays:
    """Return the state arrays decoded from bfloat16. The others are not copied."""
    dtype: Any = state.dtype
    return conversion.decode_arrays(state.arrays, dtype)


def copy_param_state(optimizer_state: OptimizerState, path: tuple[Hashable, ...]) -> dict[str, Any]:
    name = errors.format_path("params", path)
    if optimizer_state.treedef is None:
        raise ValueError(f"there is no state for {name} or any other parameter before a step")
    index = optimizer_state.treedef.get_leaf_index(path)
    if index is None and len(path) == 1 and isinstance(path[0], str):
        index = optimizer_state.treedef.get_leaf_index(path[0])
    if index is None:
        paths = optimizer_state.treedef.get_paths()
        known = errors.format_names([f"({', '.join(map(repr, keys))})" for keys in paths])
        raise ValueError(f"{name} is not a parameter; pass all the keys of one, such as {known}")
    state = optimizer_state.states[index]
    return {
        **{name: array.copy() for name, array in decode_state(state).items()},
        "steps": state.steps,
    }
