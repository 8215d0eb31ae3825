"""Runs the engine, and reconfigures it when `param_groups` or `state` has changed."""

import itertools
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.graph import increment_version

from fastopt._config import Values
from fastopt._engine.fastopt_core import (
    NONNEGATIVE,
    ParamState,
    StepOptions,
    build_param_treedef,
)
from fastopt._state.optimizer_state import EMPTY_STATE, apply_decay_mask
from fastopt.torch._blas import limit_blas_to_one_thread
from fastopt.torch._dlpack import (
    StepCounters,
    collect_gradients,
    compute_fingerprint,
    view_as_array,
)
from fastopt.torch._group_snapshot import is_different, to_plain_value
from fastopt.torch._learning_rates import get_engine_lr, is_number
from fastopt.torch._param_groups import GroupBinding, check_step_options
from fastopt.torch._state import ParamBinding
from fastopt.torch._tensors import (
    check_trainable_params,
    find_unsupported_reason,
    format_param_name,
)

NO_STORAGE_REASON = "has no memory, as its storage has been resized; restore it before the step"


class EngineClient:
    """Methods take the torch optimizer as an argument, to avoid a reference cycle."""

    def __init__(self, optimizer: Any) -> None:
        self._keywords, self._variant = optimizer._keywords, optimizer._variant
        self._state_keys = optimizer._state_keys
        self.groups: list[GroupBinding] = []
        for group in optimizer.param_groups:
            self.add_group(group)
        # A custom optimizer's methods run on this instance, which exposes the engine's `steps`.
        self.numpy_optimizer = self.groups[0].optimizer
        self.engine = self.numpy_optimizer._engine

        self.params: list[ParamBinding | None] = []  # None for one that cannot be stepped
        self.states: list[ParamState] = []
        self._tensors: list[list[Tensor]] = []
        self._unbound_states: dict[Tensor, ParamState] = {}
        self._keys_in_use: frozenset[str] = frozenset()
        self._counters = StepCounters([])
        self._fingerprint: int | None = None  # or None, if the tensors must be bound again
        self._has_entries = False
        self._is_configured = False
        self._update_options()

    def add_group(self, group: Values) -> None:
        check_trainable_params(group, len(self.groups))
        binding = GroupBinding(group, self._keywords, self._variant)
        if self.groups:
            check_step_options(self.groups[0], binding)
            get_engine_lr([self.groups[0].lr.source, binding.lr.source])
            binding.loaded_states = self.groups[0].loaded_states  # to warn of a lost decay_mask
        self.groups.append(binding)
        self._has_new_groups = True

    def step(self, optimizer: Any) -> None:
        if not optimizer.param_groups:
            return
        self.synchronize(optimizer)
        for tensor, message in self._unsupported:
            if tensor.grad is not None:
                raise TypeError(message)
        updated_params: list[Tensor] = []
        convert = self._variant.convert_gradient
        gradients = collect_gradients(self._tensors, updated_params, convert, self._runs_user_code)
        increment_version(updated_params)
        step_count = self.engine.steps
        try:
            if self._is_custom:
                with limit_blas_to_one_thread():
                    self._run_engine(gradients)
            else:
                self._run_engine(gradients)
        finally:  # a warning that follows the update may have been raised as an error
            if self.engine.steps != step_count:
                self._export_states(optimizer.state)
                if self.is_lr_dynamic:
                    self.display_learning_rates()

    def _run_engine(self, gradients: list[list[Any]]) -> None:
        engine = self.engine
        while not (
            self._is_configured and engine.step(self._arrays, gradients, self.numpy_optimizer)
        ):
            groups = [group.param_group for group in self.groups]
            engine.configure(self.options, self._treedef, groups, self._group_indices, self.states)
            self._is_configured = True

    def _export_states(self, entries: dict[Tensor, Values]) -> None:
        states = self.engine.states
        if states is not self.states or self._is_custom:
            for param, state in zip(self.params, states, strict=True):
                if param is not None and param.export_state(state, entries):
                    self._fingerprint, self._has_entries = None, True
            self.states = states
        self._counters.write(states)

    def synchronize(self, optimizer: Any) -> None:
        """Apply every edit of the optimizer's groups, parameters and state."""
        groups, entries = optimizer.param_groups, optimizer.state
        self._synchronize_groups(groups)
        if (
            compute_fingerprint(groups, entries, self._keys_in_use) != self._fingerprint
            or self._counters.has_edits()
        ):
            self._bind_tensors(groups, entries)
        self._read_learning_rates(optimizer)

    def synchronize_learning_rates(self, optimizer: Any) -> None:
        self._synchronize_groups(optimizer.param_groups)
        self._read_learning_rates(optimizer)

    def _synchronize_groups(self, groups: list[Values]) -> None:
        if len(groups) != len(self.groups):
            self._match_groups(groups)
        for index, group in enumerate(groups):
            if self.groups[index].group is not group:
                self._match_groups(groups)
            binding = self.groups[index]
            if not binding.snapshot.try_apply_edits():
                self._translate_group(binding)
        if self._has_new_groups:
            for binding in self.groups[1:]:
                check_step_options(self.groups[0], binding)
            self._update_options()
            self._fingerprint, self._has_new_groups = None, False

    def _translate_group(self, binding: GroupBinding) -> None:
        old_mask = binding.config.decay_mask
        binding.translate(has_state=self._has_entries)
        self._has_new_groups = True
        if binding.config.decay_mask is not old_mask:
            binding.loaded_states = []
            states = self.get_states_by_tensor()
            for tensor in states.keys() & set(binding.group["params"]):
                states[tensor] = states[tensor].with_decay_flag(None)
            self.restore_states(states)

    def _match_groups(self, groups: list[Values]) -> None:
        """A wrapper may replace the dicts with copies, which keep the learning rate's source."""
        by_identity = {id(binding.group): binding for binding in self.groups}
        bindings = []
        for group, old in itertools.zip_longest(groups, self.groups[: len(groups)]):
            binding = by_identity.get(id(group))
            if binding is None:
                binding = GroupBinding(group, self._keywords, self._variant)
                if old is not None and (old.lr.has_scheduler or group["lr"] == old.lr.displayed):
                    binding.lr = old.lr
                    group["lr"] = group["lr"] if old.lr.has_scheduler else old.lr.displayed
            bindings.append(binding)
        self.groups, self._has_new_groups = bindings or self.groups, True

    def _update_options(self) -> None:
        first = self.groups[0]
        engine_lr = get_engine_lr([group.lr.source for group in self.groups])
        max_lrs = [group.max_lr for group in self.groups]
        if isinstance(engine_lr, str) and max_lrs.count(max_lrs[0]) < len(max_lrs):
            raise ValueError(f"max_lr must be the same in every parameter group, not {max_lrs}")
        config = first.config.replace({"lr": engine_lr, "max_lr": max_lrs[0] or None})
        self.options: StepOptions = config.options
        self._schedule_options = config.replace({"lr": 1.0}).options
        self.is_lr_dynamic = not is_number(engine_lr) or config.get_value("total_steps") is not None
        self._is_custom = config.spec.is_custom
        self._runs_user_code = self._is_custom or callable(engine_lr)
        self._is_configured = False
        for group in self.groups:
            group.update_lr_scale()

    def _read_learning_rates(self, optimizer: Any) -> None:
        has_new_source = False
        for binding in self.groups:
            group, lr = binding.group, binding.lr
            value = group["lr"]
            if value is lr.displayed and lr.scheduler_factor == 1 and "initial_lr" not in group:
                continue
            old_source = lr.source
            if not lr.has_scheduler and "initial_lr" in group:
                has_torch_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
                lr.detect_scheduler(group, has_torch_scheduler, self.is_lr_dynamic)
            elif value is old_source and not self.is_lr_dynamic:
                continue
            if self.is_lr_dynamic:
                lr.read_dynamic_lr(group, self.engine, self._schedule_options)
            elif type(value) is float and value >= 0:
                lr.source, lr.scheduler_factor = value, 1.0
            else:
                value = to_plain_value(value)
                lr.source = NONNEGATIVE.validate("lr", value) if is_number(value) else value
            if not (type(lr.source) is float and type(old_source) is float):
                has_new_source |= is_different(lr.source, old_source)
            binding.update_lr_scale()
        if has_new_source:
            self._apply_lr_source(optimizer)
        if self.is_lr_dynamic and (has_new_source or self.groups[-1].lr.displayed is None):
            self.display_learning_rates()

    def _apply_lr_source(self, optimizer: Any) -> None:
        self._has_new_groups = True  # so that an error is raised again
        for binding in self.groups:
            binding.translate(has_state=False)
        self._update_options()
        self._has_new_groups = False
        if not is_number(optimizer.defaults["lr"]):
            optimizer.defaults["lr"] = self.groups[0].lr.source
        if not self.options.is_auto:
            self.engine.commit_state(self.numpy_optimizer._get_state()._replace(search=None))
            self.states = [state.with_search(None) for state in self.states]

    def compute_next_lr(self) -> float:
        multiplier = max(group.lr.get_multiplier() for group in self.groups)
        return multiplier * self.engine.compute_next_lr(self.options)

    def display_learning_rates(self) -> None:
        """Loggers expect a number under "lr". A scheduler's value and a 0 are left unchanged."""
        engine_lr = None
        for binding in self.groups:
            lr = binding.lr
            if (lr.has_scheduler and is_number(binding.group["lr"])) or not lr.scheduler_factor:
                continue
            if engine_lr is None:
                engine_lr = self.engine.compute_next_lr(self.options)
            lr.displayed = binding.group["lr"] = engine_lr * lr.get_multiplier()

    def get_states_by_tensor(self) -> dict[Tensor, ParamState]:
        """Only the decay flags and searches of these states are certain to be current."""
        pairs = zip(self.params, self.states, strict=True)
        return self._unbound_states | {param.tensor: state for param, state in pairs if param}

    def restore_states(self, states: dict[Tensor, ParamState]) -> None:
        self._unbound_states, self.params, self.states, self._fingerprint = states, [], [], None

    def _bind_tensors(self, groups: list[Values], entries: dict[Tensor, Values]) -> None:
        """As in torch, state is keyed by tensor, so it survives a change of group or storage."""
        previous_states, empty_state = self.get_states_by_tensor(), ParamState()
        previous_params = {id(param.tensor): param for param in self.params if param}
        self._fingerprint = None  # an error may leave `previous_params` partly updated
        params: list[ParamBinding | None] = []
        states, arrays, unsupported, unbound_states = [], [], [], {}
        for group_index, binding in enumerate(self.groups):
            arrays.append(group_arrays := list[Any]())
            group_params: list[ParamBinding | None] = []
            group_states: list[ParamState] = []
            for index, tensor in enumerate(binding.group["params"]):
                name = format_param_name(binding.group, group_index, index)
                previous = previous_states.get(tensor, empty_state)
                reason = find_unsupported_reason(tensor)
                array = None if reason else view_as_array(tensor)
                if array is None:
                    unsupported.append((tensor, f"{name} {reason or NO_STORAGE_REASON}"))
                    unbound_states[tensor] = previous
                    param, state, array = None, ParamState(), np.empty(0)
                else:
                    param = previous_params.get(id(tensor))
                    param = param or ParamBinding(tensor, self._state_keys)
                    param.array, param.name, param.group = array, name, binding
                    entry = entries.get(tensor, {})
                    state = param.import_state(entry, previous, self.numpy_optimizer)
                group_arrays.append(array)
                group_params.append(param)
                group_states.append(state)
            params += group_params
            states += _apply_group_mask(binding, group_index, group_params, group_states)

        self._synchronize_step_count(states, has_entries=any("step" in e for e in entries.values()))
        self.params, self.states, self._unbound_states = params, states, unbound_states
        self._arrays, self._unsupported = arrays, unsupported
        self._tensors = [list(group["params"]) for group in groups]
        self._group_indices = [
            index for index, tensors in enumerate(self._tensors) for _ in tensors
        ]
        self._treedef = build_param_treedef(arrays, "params")
        self._counters = StepCounters([param.counter if param else None for param in params])
        self._keys_in_use = frozenset({"step"}).union(*(p.keys_in_use for p in params if p))
        self._fingerprint = compute_fingerprint(groups, entries, self._keys_in_use)
        self._is_configured = False

    def _synchronize_step_count(self, states: list[ParamState], has_entries: bool) -> None:
        """Clearing the state resets the run, and assigned state supplies its step count."""
        step_count = max((state.steps for state in states), default=0)
        if self._has_entries and not has_entries:
            self.engine.commit_state(EMPTY_STATE)
        elif step_count and not self.engine.steps:
            self.engine.commit_state(EMPTY_STATE._replace(steps=step_count))
        self._has_entries = has_entries


def _apply_group_mask(
    binding: GroupBinding,
    group_index: int,
    params: list[ParamBinding | None],
    states: list[ParamState],
) -> list[ParamState]:
    """Return one group's states with the decay flags that its `decay_mask` gives them."""
    mask = binding.config.get_mask(binding.loaded_states)
    if mask is None:
        return states
    tree = {group_index: [param and param.array for param in params]}
    return apply_decay_mask(mask, build_param_treedef(tree, "params"), tree, states)[0]
