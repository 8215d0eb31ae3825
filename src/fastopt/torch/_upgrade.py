"""Converts the torch checkpoints and pickles of format version 4 to the current format."""

import json
from typing import Any

import torch
from torch import Tensor

from fastopt._config import Values
from fastopt._engine.fastopt_core import ParamState
from fastopt._state import encoding
from fastopt._state.upgrade import convert_search_4
from fastopt.torch._checkpoint import FUNCTION_PLACEHOLDER, RECORD_KEY, make_record
from fastopt.torch._learning_rates import GroupLr, is_number
from fastopt.torch._tensors import copy_to_tensor


def upgrade_state_dict(saved: Values) -> Values:
    """Return `saved` in the current layout, with a record in each group. It is not modified."""
    if RECORD_KEY not in saved:
        return saved
    records = _upgrade_records_4(saved[RECORD_KEY], saved["param_groups"])
    groups = [
        group | {RECORD_KEY: encoding.to_json(record)}
        for group, record in zip(saved["param_groups"], records, strict=True)
    ]
    state = {
        index: {key: _upgrade_bfloat16_4(value) for key, value in entry.items()}
        for index, entry in saved["state"].items()
    }
    return {"state": state, "param_groups": groups}


def _upgrade_bfloat16_4(value: Any) -> Any:
    """Version 4 stored the bits of bfloat16 as uint16, or as uint32 for a complex parameter."""
    if isinstance(value, Tensor) and value.dtype in (torch.uint16, torch.uint32):
        return copy_to_tensor(value.numpy())
    return value


def _upgrade_records_4(entries: Values, groups: list[Values]) -> list[Values]:
    """Version 4 had one top-level entry, with the NumPy checkpoint's keys."""
    search, param_search = json.loads(entries["search"]), None
    if search is not None:
        search, param_search = convert_search_4(search, groups[0]["total_steps"])
    params = json.loads(entries["parameters"])
    is_function = "lr" in json.loads(entries["functions"])
    records = []
    for group in groups:
        group_params: list[Values] = [params[i] if params else {} for i in group["params"]]
        record = {
            "format_version": int(entries["format_version"]),
            "rule": entries["rule"],
            "steps": int(entries["steps"]),
            "search": search,
            "attributes": encoding.from_json(entries["attributes"]),
            "lr": FUNCTION_PLACEHOLDER if is_function else group["lr"],
            "has_scheduler": "initial_lr" in group,
            "has_applied_scale": False,
            "decays": [param.get("decays") for param in group_params],
            "searches": [param_search if param.get("dtype") else None for param in group_params],
        }
        records.append(record)
    return records


def upgrade_pickle_4(optimizer: Any, numpy_optimizer: Any) -> list[Values]:
    """Move the state out of the NumPy optimizer that version 4 pickled, and return the records."""
    optimizer_state, keys = numpy_optimizer._get_state(), optimizer._state_keys
    remaining_states, records = iter(optimizer_state.states), []
    for group in optimizer.param_groups:
        states = [next(remaining_states, ParamState()) for _ in group["params"]]
        for tensor, state in zip(group["params"], states, strict=True):
            if state.steps:
                tensors = {
                    keys.get(n, n): copy_to_tensor(array) for n, array in state.arrays.items()
                }
                optimizer.state[tensor] = {"step": torch.tensor(float(state.steps)), **tensors}
        source = group["lr"] if is_number(numpy_optimizer.lr) else numpy_optimizer.lr
        lr = GroupLr(source, has_scheduler="initial_lr" in group)
        records.append(
            make_record(
                optimizer, optimizer_state, lr, states, numpy_optimizer._get_other_attributes()
            )
        )
        group.setdefault("max_lr", None)
    optimizer.defaults["max_lr"] = None
    return records
