"""Reads namedtuples, dataclasses and mappings, and matches the leaves of two trees by path."""

import dataclasses
import enum
import functools
import numbers
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastopt._engine import errors

if TYPE_CHECKING:
    from fastopt._engine.fastopt_core import TreeDef


class NamedTupleNode(dict[str, Any]):
    """A namedtuple's items. They match a mapping's by name, and a list's by index."""


class DataclassNode(dict[str, Any]):
    """A dataclass's items."""

    def drop_static(self, gradients: Any = None) -> tuple[str, ...]:
        """Remove the static fields, and return their names.

        In a dataclass of `gradients`, they can be recognized only by their type or default value.
        """
        static = [name for name, value in self.items() if is_static(value)]
        for field in () if gradients is None else dataclasses.fields(gradients):
            value = self[field.name]
            if (
                isinstance(value, enum.Enum)
                or _is_random_generator(value)
                or _is_default(value, field)
            ):
                static.append(field.name)
        for name in static:
            self.pop(name, None)
        return tuple(static)


def is_static(value: object) -> bool:
    """Return whether a dataclass field with this value is static, and so not a leaf."""
    if callable(value):  # a callable instance may be a layer with parameters
        return hasattr(value, "__name__") or isinstance(value, functools.partial)
    return isinstance(value, (str, int, np.integer, np.bool_))


def is_same_static_value(value: Any, counterpart: Any) -> bool:
    """Return whether a field's counterpart in the gradients is None or equal to `value`."""
    if counterpart is None or counterpart is value:
        return not isinstance(counterpart, np.ndarray)
    items, others = get_children(value), get_children(counterpart)
    if isinstance(items, list) and isinstance(others, list):
        return len(items) == len(others) and all(
            map(is_same_static_value, items, others, strict=True)
        )
    if isinstance(items, dict) and isinstance(others, dict):
        if isinstance(items, DataclassNode):
            static = items.drop_static()
            others = {
                k: v for k, v in others.items() if not (k in static and _is_none_or_static(v))
            }
        return items.keys() == others.keys() and all(
            is_same_static_value(item, others[key]) for key, item in items.items()
        )
    if _is_random_generator(value):  # whose copies never compare equal
        return type(counterpart) is type(value)
    if any(hasattr(x, "shape") and not isinstance(x, np.generic) for x in (value, counterpart)):
        return isinstance(value, np.dtype) and bool(value == counterpart)
    if isinstance(value, numbers.Number) and value != value:
        return bool(counterpart != counterpart)
    equal = value == counterpart
    return equal is True or equal is np.True_


def _is_random_generator(value: object) -> bool:
    generator_types = (
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        np.random.BitGenerator,
    )
    return isinstance(value, generator_types)


def _is_default(value: object, field: dataclasses.Field[Any]) -> bool:
    if value is None or isinstance(value, np.ndarray):
        return False
    if field.default_factory is not dataclasses.MISSING:
        return is_same_static_value(field.default_factory(), value)
    return is_same_static_value(field.default, value)


def _is_none_or_static(value: object) -> bool:
    return value is None or is_static(value)


def get_children(tree: Any) -> list[Any] | dict[Any, Any] | None:
    """Return a container's items, or None for a leaf."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return NamedTupleNode(zip(tree._fields, tree, strict=True))
    if isinstance(tree, (list, tuple)):
        return list(tree)
    if isinstance(tree, Mapping):
        return tree if type(tree) is NamedTupleNode else dict(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return DataclassNode(
            {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}
        )
    return None


def align_children(node: TreeDef, tree: Any, label: str, params_label: str | None) -> list[Any]:
    """Return the items of `tree` in the order of `node`.

    `tree` holds gradients if `params_label` is given, and otherwise parameters.
    """
    children: Any = get_children(tree)
    other_label = params_label or errors.FIRST_STEP
    keys: Any = node.keys
    if keys is None and isinstance(children, NamedTupleNode):
        children = list(children.values())
    if isinstance(children, list) and node.is_ordered:
        keys, children = range(len(node.children or ())), dict(enumerate(children))
    if keys is None or not isinstance(children, dict):
        raise errors.make_container_type_error(node, tree, label, other_label)

    def is_ignorable(key: Any) -> bool:
        """Return whether `key` is a static field of either tree, without a non-zero gradient."""
        value, is_static_field = children[key], key in (node.static or ())
        if is_static_field and params_label is None and isinstance(value, float):
            return True
        if is_static_field and params_label is not None and isinstance(value, (float, np.ndarray)):
            return not (np.asarray(value).dtype.kind in "fc" and np.any(value))
        return (is_static_field or isinstance(children, DataclassNode)) and _is_none_or_static(
            value
        )

    if params_label is not None:
        children = type(children)({**dict.fromkeys(node.optional), **children})
    known = set(keys)
    present = [key for key in children if key in known or not is_ignorable(key)]
    if set(present) != known:
        raise errors.make_keys_error(node, keys, present, label, other_label)
    if params_label is None and isinstance(tree, Mapping):
        _check_items_are_not_copies(node, tree, children, label)
    return [children[key] for key in keys]


def _check_items_are_not_copies(
    node: TreeDef, tree: Mapping[Any, Any], children: Any, label: str
) -> None:
    for key, item in children.items():
        if isinstance(item, np.ndarray) and item.size and not np.may_share_memory(item, tree[key]):
            raise TypeError(
                f"{errors.format_path(label, (*node.path, key))} is a new copy each time it is "
                "read, so its update would be lost; keep and pass "
                f"dict({errors.format_path(label, node.path)})"
            )


type Path = tuple[Hashable, ...]


def match_leaves(old: TreeDef, new: TreeDef) -> list[int | None]:
    """Return for each leaf of `new` the index of the leaf of `old` with its path, or None."""
    old_tree, new_tree = (treedef.fill(iter(range(treedef.size))) for treedef in (old, new))
    return list(_match_leaves(old_tree, new_tree))


def _match_leaves(old: Any, new: Any) -> Iterator[int | None]:
    if isinstance(new, int):
        yield old if isinstance(old, int) else None
        return
    is_by_index = isinstance(old, list) or isinstance(new, list)
    old_children = _index_children(old, is_by_index)
    new_children = _index_children(
        new, is_by_index and isinstance(old, (list, NamedTupleNode))
    ) or _index_children(new)
    for key, branch in new_children.items():
        yield from _match_leaves(old_children.get(key), branch)


def _index_children(tree: Any, by_index: bool = False) -> dict[Any, Any]:
    """Return the children by index or by key. A namedtuple has both, and a dict only keys."""
    if isinstance(tree, list):
        return dict(enumerate(tree))
    if isinstance(tree, NamedTupleNode) and by_index:
        return dict(enumerate(tree.values()))
    return tree if isinstance(tree, dict) and not by_index else {}


def find_unmatched_path(old: TreeDef, new: TreeDef, old_indices: list[int | None]) -> Path | None:
    """Return a path that only one of the trees has, or None. Static fields are ignored."""
    static_paths = set()
    for i, path in enumerate(new.get_paths()):
        if new.is_static_field(i):
            static_paths.add(path)
        elif old_indices[i] is None:
            return path
    for i in sorted(set(range(old.size)).difference(old_indices)):
        path = old.get_paths()[i]
        is_in_static_field = any(path[:length] in static_paths for length in range(len(path)))
        if not (is_in_static_field or old.is_static_field(i)):
            return path
    return None


def reorder_leaves[T](
    items: list[T], old: TreeDef, new: TreeDef, make_default: Callable[[], T]
) -> list[T]:
    """Reorder `items` from the leaves of `old` to those of `new`. The paths must be the same."""
    old_indices = match_leaves(old, new)
    path = find_unmatched_path(old, new, old_indices)
    if path is not None:
        raise ValueError(
            f"{errors.format_path('params', path)} is a parameter now or at {errors.FIRST_STEP}, "
            f"but not both; {errors.ADAPT_ADVICE}; otherwise {errors.SINGLE_CALL_ADVICE}"
        )
    return [make_default() if old_index is None else items[old_index] for old_index in old_indices]
