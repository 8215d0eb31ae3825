"""Parses and validates the entries of a checkpoint, which docs/checkpoints.md describes."""

import ast
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastopt._config import Values
from fastopt._engine import conversion
from fastopt._engine.fastopt_core import NONNEGATIVE
from fastopt._engine.matrix_shape import MatrixShape, Shape
from fastopt._state import encoding
from fastopt._state.optimizer_state import DTYPES
from fastopt._types import Array


class Entries:
    """An entry is parsed when it is first read. Assigning one leaves the source unchanged."""

    def __init__(self, source: Mapping[str, Any], prefix: str = "") -> None:
        if not isinstance(source, Mapping):
            raise TypeError(f"expected a state_dict or np.load(file), not {type(source).__name__}")
        self._source, self._prefix = source, prefix
        self._values: Values = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self.parse(key, PARSERS[key])
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def parse[T](self, key: str, parser: Callable[..., T], *arguments: object) -> T:
        full_key = self._prefix + key
        if key not in self._values and full_key not in self._source:
            prefixes = [k.removesuffix(key) for k in map(str, self._source) if k.endswith(key)]
            hint = (
                f"; it has the prefixes {prefixes}" if key == "format_version" and prefixes else ""
            )
            raise ValueError(f"the checkpoint is missing the key {full_key!r}{hint}")
        try:
            value = self._values[key] if key in self._values else np.asarray(self._source[full_key])
            return parser(value, *arguments)
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"the checkpoint's {full_key!r} is not valid: {error}") from error


def copy_array(
    array: Array, dtypes: list[Any], shape: Shape, is_nonnegative: bool = False
) -> Array:
    native = array.dtype.newbyteorder("=")
    if array.shape != shape or native not in dtypes:
        raise ValueError(
            f"expected {dtypes[0]} of shape {shape}, not {array.dtype} of shape {array.shape}"
        )
    array = array.astype(native, order="C")
    if is_nonnegative and (conversion.get_real_components(array) < 0).any():
        raise ValueError("expected non-negative values, but one is negative")
    return array


def _parse_record(record: Values) -> Values:
    is_untrained = record["dtype"] is None
    parsed: Values = {
        "dtype": None if is_untrained else DTYPES[record["dtype"]],
        "shape": None if is_untrained else tuple(record["shape"]),
        "decays": {True: True, False: False, None: None}[record["decays"]],
        "state": list(map(str, record["state"])),
        "pending": set(record["pending"]) if "pending" in record else None,
        "search": record.get("search"),
    }
    if "directed" in record:
        array_specs = {name: record["directed"][name] for name in parsed["state"]}
        parsed["directed"] = {n: (np.dtype(d), tuple(s)) for n, (d, s) in array_specs.items()}
    if "matrix" in record:
        parsed["matrix"] = _parse_matrix_shape(parsed["shape"], **record["matrix"])
    return parsed


def _parse_matrix_shape(shape: Shape, output_axis: int | None, inherited: bool) -> MatrixShape:
    if output_axis is None:
        return MatrixShape.from_stack(shape)
    if output_axis not in range(len(shape)):
        raise ValueError(f"an array of shape {shape} has no axis {output_axis}")
    return MatrixShape.from_output_axis(shape, output_axis, bool(inherited))


def _parse_text(array: Array, parser: Callable[[str], Any] = encoding.from_json) -> Any:
    try:
        return parser(str(array.item()))
    except MemoryError, RecursionError:  # Python's parsers raise these for deep nesting
        raise ValueError("its text is nested too deeply") from None


def _parse_lr(array: Array) -> float | None:
    lr = _parse_text(array)
    return None if lr is None else float(NONNEGATIVE.validate("last_lr", lr))


def _parse_names(array: Array) -> list[str]:
    return list(map(str, _parse_text(array)))


def _parse_count(array: Array) -> int:
    if array.dtype.kind not in "iu" or not 0 <= array.item() < 2**62:
        raise ValueError(f"expected a count, not {array}")
    return int(array.item())


PARSERS: Mapping[str, Callable[[Array], Any]] = frozendict(
    format_version=_parse_count,
    rule=lambda array: _parse_text(array, str),
    steps=_parse_count,
    last_lr=_parse_lr,
    search=lambda array: _parse_text(array, json.loads),
    parameters=lambda array: list(map(_parse_record, _parse_text(array))),
    parameter_steps=lambda array: list(map(_parse_count, array)),
    hyperparameters=lambda array: dict(_parse_text(array)),
    attributes=lambda array: dict(_parse_text(array)),
    functions=_parse_names,
    unset=_parse_names,
    structure=lambda array: encoding.decode_structure(_parse_text(array, ast.literal_eval)),
)
