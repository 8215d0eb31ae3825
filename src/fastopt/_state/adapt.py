"""Transfers each parameter's state to a model with another structure, shape or dtype."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastopt._config import OptimizerConfig
from fastopt._engine import containers, conversion, errors
from fastopt._engine.fastopt_core import (
    ParamGroup,
    ParamState,
    TreeDef,
    build_param_treedef,
    compute_identity,
    index_by_identity,
)
from fastopt._state.optimizer_state import (
    InitialArraysFactory,
    OptimizerState,
    conform_state,
    decode_state,
    drop_search_sample,
    is_trainable,
)
from fastopt._types import Array, Arrays

NEW_ROW = -1  # in place of a row's old index

Axes = dict[
    str, tuple[int, ...]
]  # for each state, the axes that correspond to the parameter's rows


class Parameter(NamedTuple):
    array: Array
    name: errors.Name
    group: ParamGroup
    old_rows: Array | None  # the old index of each row, or None if the rows are unchanged


def adapt_state(
    optimizer_state: OptimizerState,
    config: OptimizerConfig,
    make_initial_arrays: InitialArraysFactory,
    params: Any,
    rows: Any,
) -> OptimizerState:
    treedef = build_param_treedef(params, "params")
    leaves = treedef.get_leaves(params, "params")
    old_states = find_source_states(optimizer_state, treedef, leaves)
    indices = _resolve_row_indices(rows, treedef)
    groups, mask = config.resolve_leaf_groups(treedef), config.get_mask(optimizer_state.states)

    states, reset_names = [], []
    for i, (leaf, old, group) in enumerate(zip(leaves, old_states, groups, strict=True)):
        name, state = errors.Name("params", treedef, i), ParamState()
        if is_trainable(leaf):
            index = _validate_index(indices[i], old, leaf, name) if i in indices else None
            param = Parameter(np.asarray(leaf), name, group, index)
            state = _transfer_state(old, param, config, make_initial_arrays)
            state = conform_state(state, group, config.spec, name).with_identity_of(leaf)
            if state.decays is None and mask is not None:
                state = state.with_decay_flag(mask(treedef.get_paths()[i], leaf))
            if old.arrays and not state.arrays and index is None and _has_grown(old, leaf):
                reset_names.append(name)
        elif i in indices or (isinstance(leaf, np.ndarray) and old.steps):
            raise errors.make_not_trainable_error(leaf, name)
        states.append(state)
    _warn_discarded_state(optimizer_state.states, states, reset_names)
    return optimizer_state._replace(treedef=treedef, states=states)


def _has_grown(old: ParamState, param: Array) -> bool:
    shape = old.shape or ()
    if shape == param.shape or len(shape) != param.ndim:
        return False
    return all(before <= after for before, after in zip(shape, param.shape, strict=True))


def _warn_discarded_state(
    old_states: list[ParamState], new_states: list[ParamState], reset_names: list[errors.Name]
) -> None:
    if reset_names:
        errors.warn(
            f"{errors.format_names(reset_names)} has grown in a way that its state cannot be "
            "extended to, so its whole state is reset; if that is intended, give all its rows -1 "
            "in rows=",
        )
    elif any(old.arrays for old in old_states) and not any(new.arrays for new in new_states):
        errors.warn(
            "none of the optimizer's state is retained by this adapt, as no array or path with "
            "state has its old shape; pass rows= if rows have changed, or call opt.reset() if "
            "that is intended",
        )


def _resolve_row_indices(rows: Any, treedef: TreeDef) -> dict[int, Any]:
    if rows is None:
        return {}
    paths = treedef.get_dotted_paths()
    if not isinstance(rows, Mapping):
        if treedef.children is not None:
            raise TypeError(f"rows must map paths to indices, as in {{{paths[0]!r}: index}}")
        return {0: rows}
    indices = {}
    for path, index in rows.items():
        leaf_index = treedef.get_leaf_index(str(path))
        if leaf_index is None:
            known = errors.format_names(list(map(repr, paths)))
            raise ValueError(
                f"rows has {path!r}, which is not one parameter's path, such as {known}"
            )
        indices[leaf_index] = index
    return indices


def _validate_index(row_indices: Any, old: ParamState, param: Array, name: errors.Name) -> Array:
    label = f"rows[{name.dotted_path!r}]"
    index = conversion.as_indices(row_indices, label).astype(np.intp)
    if index.shape != param.shape[:1] or not param.ndim:
        raise ValueError(
            f"{label} has shape {index.shape}, but {name} has shape {param.shape}; it needs one "
            "old index for each new row"
        )
    if old.shape is None or (index == NEW_ROW).all():
        return index
    if not errors.differ_only_in_length(old.shape, param.shape):
        raise ValueError(
            f"{name} had shape {old.shape} and now has {param.shape}, so its rows cannot keep "
            "their state; omit it from rows to reset its state"
        )
    if (invalid := index[(index < NEW_ROW) | (index >= old.shape[0])]).size:
        raise ValueError(
            f"{label} has the index {invalid[0]}, but each must be in [0, {old.shape[0]}), or "
            "-1 for a new row"
        )
    return index


def _transfer_state(
    old: ParamState,
    param: Parameter,
    config: OptimizerConfig,
    make_initial_arrays: InitialArraysFactory,
) -> ParamState:
    shape, dtype = param.array.shape, param.array.dtype
    if old.shape is None:
        return old
    if old.shape != shape and not errors.differ_only_in_length(old.shape, shape):
        return ParamState()
    if old.shape != shape and param.old_rows is None:
        if shape < old.shape:
            return ParamState()
        index = np.arange(shape[0])
        index[old.shape[0] :] = NEW_ROW
        param = param._replace(old_rows=index)

    matrix_shape = param.group.resolve_matrix_shape(shape, old, param.name)
    if (matrix_shape is None) != (old.matrix_shape is None):
        return old.reset_state()
    kernel_config = param.group.get_kernel_config(matrix_shape)
    extra_shapes = kernel_config.get_extra_shapes(matrix_shape)
    extra_names = kernel_config.matrix_rule.extra_states if kernel_config.matrix_rule else ()
    has_extra_states = extra_shapes.keys() == old.arrays.keys() & extra_names
    if param.old_rows is None and old.dtype == dtype and has_extra_states:
        return old

    old_arrays, arrays = decode_state(old), None
    if (matrix_rule := kernel_config.matrix_rule) is not None:
        with np.errstate(all="ignore"):
            arrays = matrix_rule.transfer_state(
                old_arrays, old.matrix_shape, matrix_shape, extra_shapes, param.old_rows
            )
    if arrays is not None:
        arrays = _convert_matrix_states(arrays, dtype)
    elif config.spec.is_custom:
        arrays = _transfer_custom_states(old, old_arrays, param, make_initial_arrays)
    else:
        arrays = _transfer_kernel_states(old_arrays, param, config)
    if old.arrays and not arrays:
        return old.reset_state()
    return ParamState(
        dtype, shape, old.steps, old.decays, arrays, matrix_shape, drop_search_sample(old.search)
    )


def _convert_matrix_states(arrays: Arrays, dtype: np.dtype[Any]) -> Arrays:
    """Convert states that are not elementwise, or return {} for complex to real.

    The real part of a complex basis is not a basis.
    """
    if not all(np.can_cast(array.dtype, dtype, "same_kind") for array in arrays.values()):
        return {}
    return {key: conversion.copy_as(array, dtype, "C") for key, array in arrays.items()}


def _transfer_kernel_states(
    old_arrays: Arrays, param: Parameter, config: OptimizerConfig
) -> Arrays:
    has_new_rows = param.old_rows is not None and (param.old_rows == NEW_ROW).any()
    arrays: Arrays = {}
    for key, old in old_arrays.items():
        state_spec = config.spec.get_state_spec(key)
        fill_value = conversion.make_fill_value(
            param.group.elementwise.initial_values.get(key, 0), param.array.dtype
        )
        arrays[key] = (
            np.full(param.array.shape, fill_value) if state_spec.is_per_weight else np.zeros(())
        )
        if not (has_new_rows and state_spec.is_shared_by_rows):
            _copy_rows(arrays[key], old, (0,) if state_spec.is_per_weight else (), param.old_rows)
    return arrays


def _transfer_custom_states(
    old: ParamState, old_arrays: Arrays, param: Parameter, make_initial_arrays: InitialArraysFactory
) -> Arrays:
    if 0 in param.array.shape or not old_arrays:
        return {}
    arrays = make_initial_arrays(param.group, param.array, param.name)
    axes = {} if param.old_rows is None else _find_row_axes(old, param, make_initial_arrays)
    is_compatible = arrays.keys() == old_arrays.keys() and all(
        _copy_rows(arrays[key], old_arrays[key], axes.get(key, ()), param.old_rows)
        for key in old_arrays
    )
    return arrays if is_compatible else {}


def _find_row_axes(
    old: ParamState, param: Parameter, make_initial_arrays: InitialArraysFactory
) -> Axes:
    """Return the axes of each state whose length follows the parameter's row count."""
    rows, *row_shape = old.shape or ()
    with np.errstate(all="ignore"):
        longer_arrays = make_initial_arrays(
            param.group, np.zeros((rows + 1, *row_shape), old.dtype), param.name
        )
    return {
        key: tuple(
            axis
            for axis, lengths in enumerate(zip(array.shape, longer_arrays[key].shape, strict=False))
            if lengths == (rows, rows + 1)
        )
        for key, array in old.arrays.items()
        if key in longer_arrays
    }


def _copy_rows(new: Array, old: Array, axes: tuple[int, ...], index: Array | None) -> bool:
    """Copy the retained rows of `old` into `new`. Return False if the shapes are incompatible."""
    selection: Any = ...
    expected = list(old.shape)
    if index is not None and axes:
        retained = np.flatnonzero(index != NEW_ROW)
        for axis in axes:
            old, expected[axis] = old.take(index[retained], axis), len(index)
        axis_indices = [
            retained if a in axes else np.arange(old.shape[a]) for a in range(max(axes) + 1)
        ]
        selection = np.ix_(*axis_indices)
    if new.shape != tuple(expected):
        return False
    with np.errstate(over="ignore"):  # the next step reports it
        new.real[selection] = old.real
        if new.dtype.kind == old.dtype.kind == "c":
            new.imag[selection] = old.imag
    return True


Path = tuple[Hashable, ...]
Shape = tuple[int, ...] | None


def find_source_states(
    optimizer_state: OptimizerState, treedef: TreeDef, leaves: list[Any]
) -> list[ParamState]:
    """Return each leaf's old state: by array identity, or else by path if that is unclaimed."""
    old, states = optimizer_state.treedef, optimizer_state.states
    if old is None:
        return [ParamState() for _ in leaves]
    by_identity = index_by_identity(states)
    identities = [compute_identity(leaf) if isinstance(leaf, np.ndarray) else -1 for leaf in leaves]
    present = set(identities)

    source_states, unseen_shapes = [], {}  # by index, for arrays never stepped
    old_indices = containers.match_leaves(old, treedef)
    for i, (identity, old_index) in enumerate(zip(identities, old_indices, strict=True)):
        state_at_path = ParamState() if old_index is None else states[old_index]
        if state_at_path.arrays and state_at_path.identity == identity:
            source_states.append(state_at_path)
        elif identity in by_identity:
            source_states.append(states[by_identity[identity]])
        else:
            has_moved = state_at_path.arrays and state_at_path.identity in present
            source_states.append(ParamState() if has_moved else state_at_path)
            if isinstance(leaves[i], np.ndarray):
                unseen_shapes[i] = leaves[i].shape

    claimed = set(source_states)
    added = [
        (treedef.get_paths()[i], shape)
        for i, shape in unseen_shapes.items()
        if old_indices[i] is None
    ]
    removed = [
        (old.get_paths()[old_index], states[old_index].shape)
        for old_index in set(range(old.size)).difference(old_indices)
        if states[old_index].arrays and states[old_index] not in claimed
    ]
    matched_by_index = {
        i: (shape, source_states[i].shape)
        for i, shape in unseen_shapes.items()
        if source_states[i].arrays
    }
    _check_unambiguous(old, treedef, added + removed, matched_by_index)
    return _copy_shared_states(source_states)


def _check_unambiguous(
    old: TreeDef,
    new: TreeDef,
    unmatched: list[tuple[Path, Shape]],
    matched_by_index: dict[int, tuple[Shape, Shape]],
) -> None:
    """Raise if matching by list index could assign another parameter's state.

    A list may have gained or lost an item at any index. A match by index alone is therefore
    ambiguous if the leaf or its state has the shape of an unmatched one.
    """
    before, after = _get_list_lengths(old), _get_list_lengths(new)
    resized = {path for path in before.keys() & after.keys() if before[path] != after[path]}
    candidates = {
        (ancestor, shape)
        for path, shape in unmatched
        for ancestor in _find_ancestors(resized, path)
    }
    for i, shapes in matched_by_index.items():
        if candidates.intersection(
            itertools.product(_find_ancestors(resized, new.get_paths()[i]), shapes)
        ):
            raise ValueError(
                f"{errors.Name('params', new, i)} is in a list that has changed its length, and "
                "this optimizer has not seen that array, so it could get another array's state; "
                "after loading, copying or replacing the arrays, call opt.adapt(params) before "
                "the list changes as well as after"
            )


def _get_list_lengths(node: TreeDef | None) -> dict[Path, int]:
    """Return the length of each list, by path."""
    if node is None or node.children is None:
        return {}
    lengths = {node.path: len(node.children)} if node.keys is None else {}
    for child in node.children:
        lengths |= _get_list_lengths(child)
    return lengths


def _find_ancestors(container_paths: set[Path], path: Path) -> Iterator[Path]:
    """Yield the paths in `container_paths` that are prefixes of `path`."""
    return (path[:depth] for depth in range(len(path)) if path[:depth] in container_paths)


def _copy_shared_states(states: list[ParamState]) -> list[ParamState]:
    """Copy each state that occurs more than once, so that no two paths share one."""
    seen, result = set(), []
    for state in states:
        copies = {key: x.copy() for key, x in state.arrays.items()} if state in seen else None
        result.append(
            state
            if copies is None
            else state.replace_arrays(copies).with_search(drop_search_sample(state.search))
        )
        seen.add(state)
    return result
