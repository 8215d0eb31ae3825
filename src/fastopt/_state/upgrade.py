"""Converts a checkpoint of an earlier format version to the current one."""

import json
from typing import Any

import numpy as np

from fastopt._config import OptimizerConfig, Values
from fastopt._engine import conversion
from fastopt._engine.fastopt_core import build_treedef
from fastopt._engine.matrix_shape import MatrixShape, MatrixShapeResolver
from fastopt._state import encoding
from fastopt._state.entries import Entries, copy_array

# The hyperparameters that each version added, with the values that earlier runs had in effect.
ADDED_HYPERPARAMETERS: dict[int, Values] = {
    2: {"groups": None, "state_dtype": None},
    3: {"clip_by": "all", "allow_complex": True},
    4: {"total_steps": None},
    5: {"max_lr": None},
}


def add_missing_hyperparameters(values: Values, version: int) -> Values:
    missing = [
        added for first_version, added in ADDED_HYPERPARAMETERS.items() if first_version > version
    ]
    return values | {n: v for added in missing for n, v in added.items() if n not in values}


def upgrade(entries: Entries, config: OptimizerConfig) -> None:
    """`config` is the loading optimizer's. It supplies what an earlier format did not record."""
    version = entries["format_version"]
    entries["hyperparameters"] = add_missing_hyperparameters(entries["hyperparameters"], version)
    for first_version, upgrade_to_version in UPGRADES.items():
        if version < first_version:
            upgrade_to_version(entries, config)


def _upgrade_to_2(entries: Entries, config: OptimizerConfig) -> None:
    entries["functions"] = entries["unset"] = []
    # Version 1 recorded decay without a mask, and before it had called the mask.
    records = entries["parameters"]
    has_no_mask = all(record["decays"] for record in records)
    for record, steps in zip(records, entries["parameter_steps"], strict=False):
        if has_no_mask or not (steps or record["state"]):
            record["decays"] = None


def _upgrade_to_3(entries: Entries, config: OptimizerConfig) -> None:
    entries["last_lr"] = None
    entries["hyperparameters"]["allow_complex"] = config.get_value("allow_complex")
    for i, record in enumerate(entries["parameters"]):
        if config.spec.name == "RMSProp" and {"square_avg", "grad_avg"} <= set(record["state"]):
            _restore_variance(entries, i, record["dtype"], record["shape"])


def _restore_variance(entries: Entries, index: int, dtype: Any, shape: tuple[int, ...]) -> None:
    """Version 2 kept centered RMSProp in bfloat16, where s − m² could round to 0 or less.

    The next step would divide by that, so it is raised to the size of the rounding.
    """
    dtypes = [dtype, conversion.get_storage_dtype(dtype, in_bfloat16=True)]
    mean = entries.parse(f"grad_avg.{index}", copy_array, dtypes, shape)
    if mean.dtype != dtype:
        stored = entries.parse(f"square_avg.{index}", copy_array, dtypes, shape)
        squares = entries[f"square_avg.{index}"] = conversion.decode_bfloat16(stored, dtype)
        minimum = conversion.get_real_components(conversion.decode_bfloat16(mean, dtype)) ** 2 * (
            1 + 2**-7
        )
        np.maximum(
            conversion.get_real_components(squares),
            minimum,
            out=conversion.get_real_components(squares),
        )


def _upgrade_to_4(entries: Entries, config: OptimizerConfig) -> None:
    entries["attributes"], entries["search"] = {}, None
    saved, records = entries["hyperparameters"], entries["parameters"]
    for name, current_value in config.get_effective_values().items():
        if name in saved:
            saved[name] = _restore_containers(saved[name], current_value)

    for record in records:
        if config.spec.for_matrices and "directed" in record:
            # The shape is marked as legacy only if the current default would differ.
            legacy = MatrixShape.from_format_3(record["shape"])
            current = MatrixShapeResolver().resolve(record["shape"], None, "")
            record["matrix"] = current if current == legacy else legacy

    if "last_beta1" in config.spec.kernel.scalar_states and entries["structure"] is not None:
        saved_config = config.replace({name: saved[name] for name in ("beta1", "groups")})
        groups = saved_config.resolve_leaf_groups(build_treedef(entries["structure"], "structure"))
        for i, (record, group) in enumerate(zip(records, groups, strict=False)):
            if record["state"]:
                record["state"].append("last_beta1")
                entries[f"last_beta1.{i}"] = np.array(group.hyperparameters["beta1"].value)


def _restore_containers(saved: Any, current: Any) -> Any:
    """Undo JSON's conversion of tuples and keys, guided by the loading optimizer's value."""
    if encoding.is_storable(current) and saved == json.loads(
        json.dumps(current, default=str, skipkeys=True)
    ):
        return current
    return tuple(saved) if isinstance(current, tuple) and isinstance(saved, list) else saved


def _upgrade_to_5(entries: Entries, config: OptimizerConfig) -> None:
    if entries["search"] is None:
        return
    total_steps = entries["hyperparameters"].get("total_steps")
    entries["search"], param_fields = entries.parse("search", convert_search_4, total_steps)
    for record in entries["parameters"]:
        record["search"] = param_fields if record["dtype"] is not None else None


def convert_search_4(old: Values, total_steps: int | None) -> tuple[Values, Values]:
    """Return the model's fields and each parameter's, for a search that keeps its learning rate."""
    lr, weight_scale = old["rate"], old["size"]
    if old["is_blank"] and old["weight_size"] > 0 and old["active"] > 0:
        weight_scale = min(weight_scale, 7 * old["weight_size"] / old["active"])
    common = {
        "lr": lr,
        "is_finished": bool(old["is_over"]),
        "step_count": old["steps"],
        "measurement_count": min(old["steps"], 16),
        "distance": old["progress"],
        "mean_descent": 0,
        "max_gradient": 0,
    }
    search = common | {
        "is_started": True,
        "upper_bound": lr if old["is_over"] else 0,
        "min_lr": 0.001 * weight_scale,
        "weight_scale": weight_scale,
        "total_steps": total_steps or 0,
        **dict.fromkeys(("alignment", "mean_gradient", "mean_update_size", "lr_limit"), 0),
    }
    param_search = common | {
        "candidate_lr": lr,
        "scale_factor": 1,
        "elements_per_sample": 1,
        "has_seen_gradient": True,
        "is_sparse": False,
    }
    return search, param_search


UPGRADES = frozendict({2: _upgrade_to_2, 3: _upgrade_to_3, 4: _upgrade_to_4, 5: _upgrade_to_5})
