"""The averaged weights of a schedule-free optimizer, in new containers or in place."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from fastopt._engine import containers, conversion, errors
from fastopt._engine.fastopt_core import (
    ParamState,
    TreeDef,
    build_param_treedef,
    check_not_moved,
    compute_identity,
    index_by_identity,
)
from fastopt._state.optimizer_state import OptimizerState, decode_state
from fastopt._types import Array

type Identities = frozenset[Hashable] | None  # of the arrays that hold their average already


def compute_averaged_tree[T](
    params: T, optimizer_state: OptimizerState, identities: Identities
) -> T:
    treedef = build_param_treedef(params, "params")
    leaves = []
    for leaf, state, name in _iterate_leaf_states(params, treedef, optimizer_state):
        if state.shape is not None:
            leaves.append(_compute_average(leaf, state, name, identities))
        else:
            leaves.append(np.array(leaf) if isinstance(leaf, np.ndarray) else leaf)
    tree: T = _rebuild_tree(params, treedef, iter(leaves))
    return tree


def pair_with_averages(
    params: Any, optimizer_state: OptimizerState, identities: Identities
) -> list[tuple[Array, Array]]:
    pairs = []
    for leaf, state, name in _iterate_leaf_states(
        params, build_param_treedef(params, "params"), optimizer_state
    ):
        if state.shape is None:
            continue
        if not leaf.flags.writeable:
            raise ValueError(f"{name} is read-only; use opt.averaged(params) for new arrays")
        pairs.append((leaf, _compute_average(leaf, state, name, identities)))
    return pairs


def _compute_average(
    weights: Array, state: ParamState, name: object, identities: Identities
) -> Array:
    if identities is not None:
        if compute_identity(weights) not in identities:
            raise errors.make_averaging_error(f"average another array as {name}")
        return np.array(weights)
    weights = np.asarray(weights)
    average = compute_average_shift(state, compute_offset(state, weights), np.empty_like(weights))
    average += weights
    return average


def compute_offset(state: ParamState, weights: Array) -> Array:
    """Return z - w as the next step will see it, by the formula of `adjust_offset_for_edit`."""
    offset = decode_state(state)["offset"]
    if "last_weights" not in state.arrays:  # a checkpoint before format 5
        return offset
    if np.array_equal(weights, state.arrays["last_weights"]):  # not edited since the last step
        return offset
    beta1 = float(state.arrays["last_beta1"])
    with np.errstate(all="ignore"):
        edited = offset + beta1 / (1 - beta1) * (weights - state.arrays["last_weights"])
    old, new = conversion.get_real_components(offset), conversion.get_real_components(edited)
    return new.clip(np.minimum(old, 0), np.maximum(old, 0)).view(offset.dtype).reshape(offset.shape)


def compute_average_shift(state: ParamState, offset: Array, out: Array | None = None) -> Array:
    """Return x - w."""
    beta1 = float(state.arrays["last_beta1"])  # the value that the offset was computed with
    return np.multiply(1 - 1 / beta1, offset, out=out)


def _iterate_leaf_states(
    params: Any, treedef: TreeDef, optimizer_state: OptimizerState
) -> Iterator[tuple[Any, ParamState, errors.Name]]:
    """Yield each leaf with its state and name, after validating that they match."""
    states = [ParamState()] * treedef.size
    if optimizer_state.treedef is not None:
        states = containers.reorder_leaves(
            optimizer_state.states, optimizer_state.treedef, treedef, ParamState
        )
    indices_by_identity = index_by_identity(states)
    for i, (leaf, state) in enumerate(
        zip(treedef.get_leaves(params, "params"), states, strict=True)
    ):
        name = errors.Name("params", treedef, i)
        if state.shape is not None:
            if not isinstance(leaf, np.ndarray):
                raise errors.make_not_trainable_error(leaf, name)
            if (leaf.shape, leaf.dtype) != (state.shape, state.dtype):
                raise errors.make_changed_param_error(
                    name, leaf.shape, leaf.dtype, state.shape, state.dtype
                )
            check_not_moved(leaf, indices_by_identity, name)
        yield leaf, state, name


def _rebuild_tree(tree: Any, node: TreeDef | None, leaves: Iterator[Any]) -> Any:
    """Rebuild `tree` with new leaves and the same types. An unknown mapping becomes a dict."""
    if node is None or node.children is None:
        return next(leaves)
    children: Any = containers.get_children(tree)
    keys = range(len(node.children)) if node.keys is None else node.keys
    items = {
        key: _rebuild_tree(children[key], child, leaves)
        for key, child in zip(keys, node.children, strict=True)
    }
    if isinstance(children, containers.NamedTupleNode):
        return tree._make(items.values())
    if isinstance(tree, (list, tuple)):
        return type(tree)(items.values())
    if isinstance(tree, frozendict):
        return type(tree)(items)
    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        return items
    rebuilt = copy.copy(tree)
    for key, item in items.items():
        if isinstance(rebuilt, dict):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, str(key), item)  # as the dataclass may be frozen
    return rebuilt
