"""Gives the engine views of the tensors in `optimizer.state`, and stores its new arrays there."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastopt._config import Values
from fastopt._engine.fastopt_core import ParamState
from fastopt._engine.matrix_shape import Shape
from fastopt._state.optimizer_state import drop_search_sample
from fastopt._types import Array, Arrays
from fastopt.torch._dlpack import compute_entry_fingerprint, view_as_array
from fastopt.torch._param_groups import GroupBinding
from fastopt.torch._tensors import copy_to_tensor, view_state

type StateKeys = Mapping[str, str]  # torch's key for each state that it names differently

SCALAR_DTYPES = torch.float32, torch.float64
EMPTY_PARAM_STATE = ParamState()


class ParamBinding:
    """One parameter's views. `entry` arguments are its dict in `optimizer.state`."""

    # `EngineClient` sets these whenever it binds the parameters.
    array: Array
    name: str
    group: GroupBinding

    def __init__(self, tensor: Tensor, keys: StateKeys) -> None:
        self.tensor, self._keys = tensor, keys
        self._views: Arrays = {}
        self._cache_key: tuple[Any, ...] | None = None  # under which `_views` is valid
        self.counter: Array | None = None  # a view of "step", or None if there is no state
        self.keys_in_use: frozenset[str] = frozenset()

    def import_state(self, entry: Values, previous: ParamState, optimizer: Any) -> ParamState:
        """`previous` supplies what tensors do not hold: the decay flag and the search."""
        shape, dtype, group = self.array.shape, self.array.dtype, self.group.param_group
        matrix_shape = group.resolve_matrix_shape(shape, EMPTY_PARAM_STATE, self.name)
        if previous.shape == shape and previous.matrix_shape != matrix_shape:
            entry.clear()  # an edit of the group has changed the parameter's matricization
        if self._compute_cache_key(entry) != self._cache_key:
            self._view_entry(entry, matrix_shape, optimizer)
        if self.counter is None:
            return ParamState(decays=previous.decays)
        if self.counter.size != 1 or not 0 <= (steps := self.counter.item()) < math.inf:
            raise ValueError(
                f'the "step" of {self.name} must be one number >= 0, not {entry["step"]}'
            )
        search = previous.search
        if (previous.shape, previous.dtype) != (shape, dtype):
            search = drop_search_sample(search)
        arrays = dict(self._views)
        return ParamState(
            dtype, shape, int(steps), previous.decays, arrays, matrix_shape, search, True
        )

    def _compute_cache_key(self, entry: Values) -> tuple[Any, ...]:
        fingerprint = compute_entry_fingerprint(entry, self.keys_in_use)
        return fingerprint, self.group.param_group, self.array.shape, self.array.dtype

    def _view_entry(self, entry: Values, matrix_shape: Any, optimizer: Any) -> None:
        """Validate the entry, convert its tensors where necessary, and keep views of them."""
        self._cache_key, self._views, self.counter = None, {}, None
        shapes, required = self._describe_states(matrix_shape, optimizer)
        self.keys_in_use = frozenset(["step", *map(self._get_key, shapes)])
        present = [name for name in shapes if entry.get(self._get_key(name)) is not None]
        if present or (not required and "step" in entry):
            if missing := sorted(map(self._get_key, required.difference(present))):
                raise ValueError(
                    f"the state of {self.name} lacks {missing}; it may not have been saved by "
                    f"{self.group.config.spec.name}"
                )
            self._views = {name: self._view_tensor(entry, name, shapes[name]) for name in present}
            self.counter = self._view_counter(entry)
        self._cache_key = self._compute_cache_key(entry)

    def _describe_states(
        self, matrix_shape: Any, optimizer: Any
    ) -> tuple[dict[str, Shape | None], set[str]]:
        """Return the shape of each state that is in use, and the names that must all be present."""
        spec, group = self.group.config.spec, self.group.param_group
        if spec.is_custom:
            initial = (
                optimizer._make_initial_arrays(group, self.array, self.name)
                if self.array.size
                else {}
            )
            return dict.fromkeys(initial), set(initial)
        kernel_config = group.get_kernel_config(matrix_shape)
        shapes: Values = dict.fromkeys(kernel_config.initial_values, self.array.shape)
        shapes |= dict.fromkeys(spec.kernel.scalar_states, ())
        shapes |= kernel_config.get_extra_shapes(matrix_shape)
        optional = {state.name for state in spec.states if state.when or state.is_exact}
        return shapes, shapes.keys() - optional

    def _get_key(self, name: str) -> str:
        return self._keys.get(name, name)

    def _view_tensor(self, entry: Values, name: str, shape: Shape | None) -> Array:
        key, spec = self._get_key(name), self.group.config.spec
        tensor = entry[key]
        if not isinstance(tensor, Tensor):
            tensor = torch.tensor(tensor, dtype=torch.float64)
        if name in spec.kernel.scalar_states:
            tensor = tensor if tensor.dtype in SCALAR_DTYPES else tensor.double()
        elif not spec.is_custom and tensor.dtype != self.tensor.dtype:
            keeps_bfloat16 = self.group.param_group.in_bfloat16 or self.tensor.is_complex()
            if not (tensor.dtype == torch.bfloat16 and keeps_bfloat16):
                tensor = tensor.to(self.tensor.dtype)
        entry[key] = tensor = tensor.to_dense().cpu().resolve_conj().resolve_neg()
        array = view_state(tensor, self.tensor.is_complex())
        if array is None:
            raise ValueError(f"the state {key!r} of {self.name} has no memory on the CPU")
        if shape is not None and array.shape != shape:
            raise ValueError(
                f"the state {key!r} of {self.name} has shape {array.shape} in the checkpoint or in "
                f"optimizer.state, but must have shape {shape}"
            )
        return array

    def _view_counter(self, entry: Values) -> Array:
        step = entry.get("step", 1)  # torch's SGD and Muon keep none
        if not (isinstance(step, Tensor) and step.dtype in SCALAR_DTYPES and step.is_cpu):
            step = entry["step"] = torch.scalar_tensor(float(step), device="cpu")
        counter = view_as_array(step)
        if counter is None:
            raise ValueError(f'the "step" of {self.name} has no memory on the CPU')
        return counter

    def export_state(self, state: ParamState, all_entries: dict[Tensor, Values]) -> bool:
        """Store the arrays that a step has replaced. Return whether any tensor is new."""
        replaced = [n for n, array in state.arrays.items() if array is not self._views.get(n)]
        if not state.steps or (self.counter is not None and not replaced):
            return False
        entry = all_entries.setdefault(self.tensor, {})
        has_new_tensor = self.counter is None
        if has_new_tensor:
            entry["step"] = torch.scalar_tensor(state.steps, device="cpu")
            self.counter = self._view_counter(entry)
        for name in replaced:
            key, array, old = self._get_key(name), state.arrays[name], self._views.get(name)
            is_in_place = (
                self.group.config.spec.is_custom and old is not None and old.dtype == array.dtype
            )
            if name == "mu_product":  # in the dtype that torch's loader expects
                array = array.astype(np.finfo(self.array.dtype).dtype)
            if not is_in_place:
                entry[key], has_new_tensor = copy_to_tensor(array), True
            view: Any = view_state(entry[key], self.tensor.is_complex())
            if is_in_place:
                view[...] = array
            self._views[name] = state.arrays[name] = view  # which frees the engine's array
        if has_new_tensor:
            self._cache_key = self._compute_cache_key(entry)
        return has_new_tensor
