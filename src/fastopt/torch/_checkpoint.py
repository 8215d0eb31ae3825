"""Saves and restores the non-tensor state, as a JSON record in each parameter group."""

from itertools import chain
from typing import Any

from torch import Tensor

from fastopt._config import Values, warn_missing_function
from fastopt._engine.fastopt_core import NONNEGATIVE, ParamState, validate_search
from fastopt._state import checkpoint, encoding
from fastopt._state.optimizer_state import EMPTY_STATE, OptimizerState
from fastopt.torch._dlpack import view_as_array
from fastopt.torch._engine_client import EngineClient
from fastopt.torch._learning_rates import GroupLr, is_number
from fastopt.torch._tensors import find_unsupported_reason

RECORD_KEY = "fastopt"
FUNCTION_PLACEHOLDER = "function"  # for a callable `lr`, which cannot be stored


def make_records(optimizer: Any, attributes: Values) -> list[Values]:
    client: EngineClient = optimizer._client
    states, empty_state = client.get_states_by_tensor(), ParamState()
    optimizer_state = client.numpy_optimizer._get_state()
    return [
        make_record(
            optimizer,
            optimizer_state,
            binding.lr,
            [states.get(p, empty_state) for p in binding.group["params"]],
            attributes,
        )
        for binding in client.groups
    ]


def make_record(
    optimizer: Any,
    optimizer_state: OptimizerState,
    lr: GroupLr,
    states: list[ParamState],
    attributes: Values,
) -> Values:
    return {
        "format_version": checkpoint.VERSION,
        "rule": optimizer._keywords.get_spec_name(),
        "steps": optimizer_state.steps,
        "search": optimizer_state.search,
        "attributes": attributes,
        "lr": lr.source,
        "has_scheduler": lr.has_scheduler,
        "has_applied_scale": lr.has_applied_scale,
        "decays": [state.decays for state in states],
        "searches": [
            state.search and checkpoint.dump_param_search(state.search) for state in states
        ],
    }


def add_records(saved: Values, optimizer: Any) -> None:
    """Make torch's `state_dict` a complete copy that `torch.load` accepts by default."""
    saved["state"] = _copy_value(saved["state"])
    attributes = checkpoint.select_storable(
        optimizer._client.numpy_optimizer._get_other_attributes()
    )
    for group, record in zip(
        saved["param_groups"], make_records(optimizer, attributes), strict=True
    ):
        record["lr"] = FUNCTION_PLACEHOLDER if callable(record["lr"]) else record["lr"]
        group[RECORD_KEY] = encoding.to_json(record)
        for key in [key for key, value in group.items() if callable(value)]:
            del group[key]


def read_records(saved: Values, optimizer: Any) -> list[Values] | None:
    """Return None for a checkpoint of a `torch.optim` optimizer."""
    if not all(group.get(RECORD_KEY) for group in saved["param_groups"]):
        return None
    records = [encoding.from_json(group[RECORD_KEY]) for group in saved["param_groups"]]
    checkpoint.check_format_version(records[0]["format_version"])
    saved_name, expected_name = records[0]["rule"], optimizer._keywords.get_spec_name()
    if saved_name != expected_name and (saved_name, expected_name) != (
        "SGD",
        "Momentum",
    ):  # version 4's name
        raise ValueError(
            f"the checkpoint was saved by the optimizer {saved_name}, not {expected_name}"
        )
    return records


def copy_entries(saved: Values, groups: list[Values]) -> dict[Any, Values]:
    """Unlike torch's loader, this keeps the dtypes of bfloat16 and scalar states."""
    indices = chain.from_iterable(group["params"] for group in saved["param_groups"])
    params = dict(
        zip(indices, chain.from_iterable(group["params"] for group in groups), strict=True)
    )
    return {params.get(key, key): _copy_value(entry) for key, entry in saved["state"].items()}


def _copy_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_value(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def restore_client(
    optimizer: Any, records: list[Values] | None, lr_function: Any = None
) -> EngineClient:
    """Return an `EngineClient` for the optimizer's newly loaded groups and state."""
    groups = optimizer.param_groups
    if records is None:
        group_lrs = [
            GroupLr(g["lr"], None, 1.0, "initial_lr" in g, "initial_lr" in g) for g in groups
        ]
    else:
        group_lrs = [_restore_lr(g, r) for g, r in zip(groups, records, strict=True)]
        if records[0]["lr"] == FUNCTION_PLACEHOLDER and lr_function is None:
            warn_missing_function("a function as lr", f"lr stays at {groups[0]['lr']}")

    displayed_lrs = [group["lr"] for group in groups]
    for group, lr in zip(groups, group_lrs, strict=True):
        group[RECORD_KEY], group["lr"] = "", lr_function or lr.source
    client = EngineClient(optimizer)
    for binding, lr, displayed_lr in zip(client.groups, group_lrs, displayed_lrs, strict=True):
        binding.lr.has_scheduler, binding.lr.has_applied_scale = (
            lr.has_scheduler,
            lr.has_applied_scale,
        )
        if lr.has_scheduler:
            binding.group["lr"] = displayed_lr
    if records is not None:
        _restore_engine_state(client, records)
    client.synchronize(optimizer)
    return client


def check_torch_state(client: EngineClient, entries: dict[Tensor, Values]) -> None:
    """Check the state keys, because a `torch.optim` checkpoint does not name its optimizer."""
    for param in filter(None, client.params):
        keys = {key for key, value in entries.get(param.tensor, {}).items() if value is not None}
        saved_keys, expected_keys = keys - {"step"}, param.keys_in_use - {"step"}
        # torch's SGD has no "step", and keeps its unused buffer while its momentum is 0.
        is_comparable = saved_keys and (expected_keys or "step" in keys)
        if is_comparable and saved_keys.isdisjoint(expected_keys):
            raise ValueError(
                f"the checkpoint was saved by another optimizer: it has {sorted(keys)} for "
                f"{param.name}, but this optimizer uses {sorted(param.keys_in_use)}"
            )


def _restore_lr(group: Values, record: Values) -> GroupLr:
    """As in torch, an edit of a constant "lr" in the saved group takes effect."""
    is_constant = is_number(record["lr"]) and group["total_steps"] is None
    source = group["lr"] if is_constant or record["lr"] == FUNCTION_PLACEHOLDER else record["lr"]
    return GroupLr(source, None, 1.0, record["has_scheduler"], record["has_applied_scale"])


def _restore_engine_state(client: EngineClient, records: list[Values]) -> None:
    states = {}
    for binding, record in zip(client.groups, records, strict=True):
        for tensor, decays, saved in zip(
            binding.group["params"], record["decays"], record["searches"], strict=True
        ):
            decays = decays if binding.config.decay_mask is None else None
            array = None if find_unsupported_reason(tensor) else view_as_array(tensor)
            if array is None or saved is None:
                states[tensor] = ParamState(decays=decays)
                continue
            search = checkpoint.load_param_search(saved, array.shape, array.dtype)
            matrix_shape = binding.param_group.resolve_matrix_shape(
                array.shape, ParamState(), "param"
            )
            states[tensor] = ParamState(
                array.dtype, array.shape, 0, decays, {}, matrix_shape, search
            )
        binding.loaded_states = [states[tensor] for tensor in binding.group["params"]]
    client.restore_states(states)
    first = records[0]
    steps, search = int(NONNEGATIVE.validate("steps", first["steps"])), first["search"]
    optimizer_state = EMPTY_STATE._replace(steps=steps, search=search and validate_search(search))
    client.numpy_optimizer._commit(None, optimizer_state, first["attributes"])
