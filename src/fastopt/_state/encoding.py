"""Lossless text encodings of containers and hyperparameters."""

import json
from collections.abc import Hashable
from typing import Any

import numpy as np

from fastopt._engine.containers import NamedTupleNode

# A container that JSON lacks is stored as an object with one of these keys.
TAGS = frozendict({"()": tuple, "{}": dict, "frozendict": frozendict})


def to_json(value: Any) -> str:
    return json.dumps(_add_tags(value))


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=_decode_tag)


def is_storable(value: Any) -> bool:
    try:
        _add_tags(value)
    except TypeError, RecursionError:
        return False
    return True


def _add_tags(value: Any) -> Any:
    """Tag the containers that JSON would alter: tuples, and mappings with non-string keys."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, list):
        return list(map(_add_tags, value))
    if isinstance(value, tuple):
        return {"()": _add_tags(list(value))}
    if not isinstance(value, (dict, frozendict)):
        raise TypeError(
            f"state_dict cannot store a hyperparameter of type {type(value).__name__} as text; use "
            "numbers, strings, and tuples, lists and dicts of them, or pickle the optimizer"
        )
    if isinstance(value, dict) and all(isinstance(k, str) and k not in TAGS for k in value):
        return {key: _add_tags(item) for key, item in value.items()}
    tag = "{}" if isinstance(value, dict) else "frozendict"
    return {tag: [[_add_tags(key), _add_tags(item)] for key, item in value.items()]}


def _decode_tag(items: dict[str, Any]) -> Any:
    match list(items.items()):
        case [(tag, content)] if tag in TAGS:
            return TAGS[tag](content)
    return items


def encode_structure(tree: Any) -> Any:
    if isinstance(tree, NamedTupleNode):
        return tuple((name, encode_structure(branch)) for name, branch in tree.items())
    if isinstance(tree, dict):
        return {_to_literal(key): encode_structure(branch) for key, branch in tree.items()}
    return list(map(encode_structure, tree)) if isinstance(tree, list) else tree


def decode_structure(tree: Any) -> Any:
    """Restore the namedtuple nodes that `encode_structure` converted to tuples."""
    if isinstance(tree, tuple):
        return NamedTupleNode({name: decode_structure(branch) for name, branch in tree})
    if isinstance(tree, dict):
        return {key: decode_structure(branch) for key, branch in tree.items()}
    return list(map(decode_structure, tree)) if isinstance(tree, list) else tree


def _to_literal(key: Hashable) -> Hashable:
    """Return an equal key of a built-in type."""
    builtin = key.item() if isinstance(key, np.generic) else key
    if isinstance(builtin, tuple):
        builtin = tuple(map(_to_literal, builtin))
    elif isinstance(builtin, str):
        builtin = str.__str__(builtin)
    elif isinstance(builtin, int):
        builtin = int(builtin)
    is_literal = type(builtin) in (tuple, str, int, bytes, type(None))
    if (is_literal or (type(builtin) is float and np.isfinite(builtin))) and key in {builtin}:
        return builtin
    raise TypeError(
        f"state_dict cannot store the key {key!r} as text; use strings, numbers and tuples of "
        "them as keys, or pickle the optimizer"
    )
