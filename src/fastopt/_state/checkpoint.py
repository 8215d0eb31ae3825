"""Saves an optimizer as a checkpoint, and loads one. docs/checkpoints.md describes the format."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastopt._config import OptimizerConfig, Values, has_decay_flags, warn_missing_function
from fastopt._engine import containers, conversion, errors
from fastopt._engine.fastopt_core import (
    ParamGroup,
    ParamSearch,
    ParamState,
    build_treedef,
    validate_param_search,
    validate_search,
)
from fastopt._spec import OptimizerSpec
from fastopt._state import encoding
from fastopt._state.entries import Entries, copy_array
from fastopt._state.optimizer_state import InitialArraysFactory, OptimizerState
from fastopt._state.upgrade import add_missing_hyperparameters, upgrade
from fastopt._types import Arrays

VERSION = 5


def dump(config: OptimizerConfig, optimizer_state: OptimizerState) -> tuple[Arrays, Any]:
    """Return copies of what a pickle and a state_dict share, and a tree of parameter indices."""
    steps, treedef, states, last_lr, search = optimizer_state
    state_names = config.list_state_names()
    records = [_make_record(state, state_names, config.spec) for state in states]
    entries = {
        "format_version": np.array(VERSION, np.int64),
        "rule": np.array(config.spec.name),
        "steps": np.array(steps, np.int64),
        "last_lr": np.array(json.dumps(last_lr)),
        "search": np.array(json.dumps(search)),
        "parameters": np.array(json.dumps(records)),
        "parameter_steps": np.array([state.steps for state in states], np.int64),
    }
    for i, state in enumerate(states):
        entries.update({f"{name}.{i}": array.copy() for name, array in state.arrays.items()})
    return entries, treedef and treedef.fill(iter(range(len(states))))


def _make_record(state: ParamState, state_names: list[str], spec: OptimizerSpec) -> Values:
    record: Values = {
        "dtype": None if state.dtype is None else state.dtype.name,
        "shape": state.shape,
        "decays": state.decays,
        "state": list(state.arrays),
        "pending": [name for name in state_names if name not in state.arrays],
    }
    if state.search is not None:
        record["search"] = dump_param_search(state.search)
    if (matrix_shape := state.matrix_shape) is not None:
        record["pending"] = []
        record["matrix"] = {
            "output_axis": matrix_shape.output_axis,
            "inherited": matrix_shape.is_legacy,
        }
    if spec.is_custom and state.arrays:  # the spec does not describe a custom state
        record["directed"] = {name: [x.dtype.name, x.shape] for name, x in state.arrays.items()}
    return record


def dump_param_search(search: ParamSearch) -> Values:
    if search.indices is None or search.weights is None:
        return search.fields
    return search.fields | {"indices": search.indices.tolist(), "weights": search.weights.tolist()}


def load_param_search(
    saved: Values | None, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> ParamSearch | None:
    """Validate the sample's indices too, as a step reads memory at them."""
    if saved is None:
        return None
    try:
        fields = dict(saved)
        if "indices" not in fields:
            return ParamSearch(validate_param_search(fields))
        indices = np.array(fields.pop("indices"), np.intp)
        weights = np.array(fields.pop("weights"), np.float64)
        real_count = math.prod(shape) * (2 if dtype.kind == "c" else 1)
        if indices.ndim != 1 or weights.shape != (2, indices.size):
            raise ValueError("expected two weights for each index")
        if not 0 <= indices.min() <= indices.max() < real_count:
            raise ValueError(f"expected indices in [0, {real_count})")
        return ParamSearch(validate_param_search(fields), indices, weights)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint has a parameter's search that is not valid: {error}"
        ) from error


def dump_as_text(config: OptimizerConfig, attributes: Values, tree: Any) -> Arrays:
    """Return as text the entries that a pickle stores as Python objects."""
    values = config.get_effective_values()
    functions = [name for name, value in values.items() if callable(value)]
    storable = {n: v for n, v in values.items() if n not in functions and n != "decay_mask"}
    entries = {
        "hyperparameters": np.array(encoding.to_json(storable)),
        "attributes": np.array(encoding.to_json(select_storable(attributes))),
        "functions": np.array(json.dumps(functions)),
        "unset": np.array(json.dumps(list(config.derived_values))),
        "structure": np.array(repr(encoding.encode_structure(tree))),
    }
    return entries


def select_storable(attributes: Values) -> Values:
    stored = {name: value for name, value in attributes.items() if encoding.is_storable(value)}
    if omitted := [n for n, value in attributes.items() if n not in stored and not callable(value)]:
        errors.warn(
            f"state_dict omits the attributes {omitted}, which are not numbers or strings; "
            "pickle the optimizer if a resumed run needs them"
        )
    return stored


def check_format_version(version: int) -> None:
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, but this fastopt reads versions 1 to "
            f"{VERSION}; a newer format needs a newer fastopt"
        )


def _check_header(entries: Entries, spec: OptimizerSpec) -> None:
    check_format_version(entries["format_version"])
    if entries["rule"] != spec.name:
        raise ValueError(f"the checkpoint is for the optimizer {entries['rule']}, not {spec.name}")


def load_pickled(
    arrays: Arrays, tree: Any, values: Values, spec: OptimizerSpec
) -> tuple[OptimizerConfig, OptimizerState]:
    entries = Entries(arrays)
    _check_header(entries, spec)
    config = OptimizerConfig(spec, add_missing_hyperparameters(values, entries["format_version"]))
    entries["structure"], entries["hyperparameters"] = tree, config.get_specified_values()
    upgrade(entries, config)
    return config, _read_state(entries, config)


def load(
    entries: Entries,
    current_config: OptimizerConfig,
    current_state: OptimizerState,
    make_initial_arrays: InitialArraysFactory,
) -> tuple[OptimizerConfig, OptimizerState]:
    """Everything is validated before any warning, so that an error is reported alone."""
    _check_header(entries, current_config.spec)
    upgrade(entries, current_config)
    config = _read_config(entries, current_config)
    state = _bind_to_current_arrays(_read_state(entries, config), current_state)
    if config.spec.is_custom:
        _check_custom_states(state, config, make_initial_arrays)

    if "lr" not in entries["hyperparameters"] and not callable(current_config.get_value("lr")):
        lr = current_config.get_value("lr") if state.last_lr is None else state.last_lr
        config = config.replace({"lr": lr})
        warn_missing_function("an lr schedule", f"lr stays at {lr}")
    if current_config.decay_mask is not None:
        state = state.without_decay_flags()
    elif "decay_mask" in entries["functions"] and not has_decay_flags(state.states):
        warn_missing_function("a decay_mask that had not yet been called", "every parameter decays")
    return config, state


def _read_config(entries: Entries, current_config: OptimizerConfig) -> OptimizerConfig:
    saved, values = entries["hyperparameters"], current_config.get_effective_values()
    if mismatched := (saved.keys() ^ values.keys()) - {"lr", "decay_mask", *entries["functions"]}:
        raise ValueError(f"the checkpoint's hyperparameters lack or add {sorted(mismatched)}")
    for name in saved.keys() & values.keys():
        if not callable(values[name]):  # keep this optimizer's function
            values[name] = saved[name]
    config = OptimizerConfig(current_config.spec, values | dict.fromkeys(entries["unset"]))
    if any(config.derived_values.get(name) != values.get(name) for name in entries["unset"]):
        return OptimizerConfig(current_config.spec, values)  # it was saved under other defaults
    return config


def _read_state(entries: Entries, config: OptimizerConfig) -> OptimizerState:
    tree, param_count = entries["structure"], len(entries["parameter_steps"])
    treedef = None if tree is None else build_treedef(tree, "structure")
    indices = [] if treedef is None else treedef.get_leaves(tree, "structure")
    if indices != list(range(param_count)) or len(entries["parameters"]) != param_count:
        raise ValueError("the checkpoint's structure, parameters and parameter_steps disagree")
    groups = [] if treedef is None else config.resolve_leaf_groups(treedef)
    states = [_read_param_state(entries, i, config, group) for i, group in enumerate(groups)]
    search = None if entries["search"] is None else entries.parse("search", validate_search)
    state = OptimizerState(entries["steps"], treedef, states, entries["last_lr"], search)
    return state.conform_to(config)


def _read_param_state(
    entries: Entries, i: int, config: OptimizerConfig, group: ParamGroup
) -> ParamState:
    record, steps, spec = entries["parameters"][i], entries["parameter_steps"][i], config.spec
    dtype, shape, matrix_shape = record["dtype"], record["shape"], record.get("matrix")
    if steps == 0 and not record["state"]:
        return ParamState(decays=record["decays"])
    if dtype is None:
        raise ValueError(f"the checkpoint lacks the dtype of parameter {i}")
    if matrix_shape is not None and spec.for_matrices is None:
        raise ValueError(
            f"the checkpoint has parameter {i} as a matrix, but {spec.name} is elementwise"
        )

    kernel_config = group.get_kernel_config(matrix_shape)
    extra_shapes = kernel_config.get_extra_shapes(matrix_shape)
    array_specs = _get_array_specs(record, extra_shapes, config)
    arrays = {
        key: entries.parse(f"{key}.{i}", copy_array, *array_specs[key]) for key in record["state"]
    }
    if matrix_shape is None:
        required = _get_required_names(config, record["pending"])
    else:
        required = {*kernel_config.initial_values, *extra_shapes}
    if missing := sorted(required - arrays.keys()):
        raise ValueError(f"the checkpoint lacks the {', '.join(missing)} of parameter {i}")
    search = load_param_search(record["search"], shape, dtype)
    return ParamState(dtype, shape, steps, record["decays"], arrays, matrix_shape, search)


def _get_required_names(config: OptimizerConfig, pending: set[str] | None) -> set[str]:
    """An option may have been enabled since the parameter's last step, so its state is pending."""
    required = {state.name for state in config.spec.states if state.when is None}
    if pending is not None:
        required |= set(config.list_state_names()) - pending
    # A step initializes an exact state from the weights.
    return {name for name in required if not config.spec.get_state_spec(name).is_exact}


def _get_array_specs(
    record: Values, extra_shapes: dict[str, tuple[int, ...]], config: OptimizerConfig
) -> dict[str, tuple[list[Any], tuple[int, ...], bool]]:
    """Return for each state its valid dtypes, its shape, and whether it must be >= 0."""
    array_specs = {}
    for name in record["state"]:
        state_spec = config.spec.get_state_spec(name)
        if config.spec.is_custom and "directed" in record:
            dtype, shape = record["directed"][name]
            dtypes = [dtype]
        elif name in extra_shapes:
            dtypes, shape = [record["dtype"]], extra_shapes[name]
        elif state_spec.is_per_weight:
            dtypes, shape = [record["dtype"]], record["shape"]
            if config.get_value("state_dtype"):  # some states are never stored as bfloat16
                dtypes.insert(0, conversion.get_storage_dtype(record["dtype"], in_bfloat16=True))
        else:
            dtypes, shape = [np.dtype(np.float64)], ()
        array_specs[name] = dtypes, shape, state_spec.is_nonnegative
    return array_specs


def _bind_to_current_arrays(saved: OptimizerState, live: OptimizerState) -> OptimizerState:
    """Validate `saved` against the arrays that this optimizer has stepped, and bind it to them."""
    if saved.treedef is None or live.treedef is None:
        return saved
    advice = "load it into a new optimizer, or call opt.reset() first"
    indices = containers.match_leaves(saved.treedef, live.treedef)
    path = containers.find_unmatched_path(saved.treedef, live.treedef, indices)
    if path is not None:
        name = errors.format_path("params", path)
        raise ValueError(f"{name} is missing from the checkpoint or from this optimizer; {advice}")

    states = list(saved.states)
    for path, index, current in zip(live.treedef.get_paths(), indices, live.states, strict=True):
        if index is None or not (current.steps and states[index].steps):
            continue
        loaded = states[index]
        if (loaded.shape, loaded.dtype) != (current.shape, current.dtype):
            raise ValueError(
                f"{errors.format_path('params', path)} is {loaded.dtype} of shape {loaded.shape} "
                f"in the checkpoint, but {current.dtype} of shape {current.shape} here; {advice}"
            )
        states[index] = loaded.with_identity_of(current)
    return saved._replace(states=states)


def _check_custom_states(
    saved: OptimizerState, config: OptimizerConfig, make_initial_arrays: InitialArraysFactory
) -> None:
    """The class may have changed since the checkpoint was saved."""
    if saved.treedef is None:
        return
    groups = config.resolve_leaf_groups(saved.treedef)
    for i, (state, group) in enumerate(zip(saved.states, groups, strict=True)):
        if state.shape is None or 0 in state.shape:
            continue
        name = errors.Name("params", saved.treedef, i)
        with np.errstate(all="ignore"):
            expected = make_initial_arrays(group, np.zeros(state.shape, state.dtype), name)
        if expected.keys() != state.arrays.keys():
            raise ValueError(
                f"the checkpoint has the states {list(state.arrays)} for {name}, but "
                f"{config.spec.name} keeps {list(expected)}"
            )


def warn_overridden_values(
    fields: Iterable[dataclasses.Field[Any]], old: OptimizerConfig, new: OptimizerConfig
) -> None:
    """Warn of hyperparameters that loading replaced. Custom values are compared by repr."""
    previous, loaded, overridden = old.get_specified_values(), new.get_effective_values(), []
    for field in fields:
        factory, name = field.default_factory, field.name
        default = field.default if factory is dataclasses.MISSING else factory()
        if name != "lr" and repr(previous[name]) not in (repr(default), repr(loaded[name])):
            overridden.append(name)
    if overridden:
        changes = "; ".join(f"{n} was {previous[n]!r} and is now {loaded[n]!r}" for n in overridden)
        errors.warn(
            f"the checkpoint's hyperparameters override this optimizer's: {changes}. To keep your "
            f"own, assign it after loading, as in opt.{overridden[0]} = {previous[overridden[0]]!r}"
        )
