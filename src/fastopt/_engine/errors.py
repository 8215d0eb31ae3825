"""Builds errors and warnings. Each message names the array, the cause and the fix."""

import os
import reprlib
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from fastopt._engine.fastopt_core import TreeDef

FIRST_STEP = "the first step"
ADAPT_ADVICE = "call opt.adapt(params) if the model has changed"
SINGLE_CALL_ADVICE = "pass all parameters in one call, or use one optimizer for each group"

Shape = tuple[int, ...]


# A warning is attributed to the first caller outside these directories.
LIBRARY_DIRECTORIES = [os.path.dirname(os.path.dirname(__file__)) + os.sep]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, skip_file_prefixes=tuple(LIBRARY_DIRECTORIES))


def format_path(label: str, path: Sequence[Hashable]) -> str:
    return label + "".join(f"[{key!r}]" for key in path)


@dataclass(slots=True)
class Name:
    """An array's name, such as `params['W2']`. It is formatted only when it is printed."""

    label: str
    treedef: TreeDef
    index: int

    def __str__(self) -> str:
        return format_path(self.label, self.treedef.get_paths()[self.index])

    @property
    def dotted_path(self) -> str:
        return self.treedef.get_dotted_paths()[self.index]


def format_names(names: Sequence[object]) -> str:
    listed = ", ".join(map(str, names[:5]))
    return listed if len(names) <= 5 else f"{listed} and {len(names) - 5} more"


def describe_type(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def make_not_trainable_error(value: object, name: object) -> TypeError:
    if isinstance(value, np.ndarray):
        return make_dtype_error(
            value, name, "float32 and float64, real or complex, in native byte order"
        )
    if isinstance(value, (int, float, np.generic)):
        return TypeError(
            f"{name} is a number ({value!r}), which cannot change in place; "
            "to train it, use np.array(0.0) for one number or np.array([...]) for a list of them; "
            "if it is not trainable, give None as its gradient"
        )
    if isinstance(value, (list, tuple, Mapping)):
        return TypeError(
            f"{name} is {describe_type(value)} where a NumPy array is expected; if the "
            f"structure differs from {FIRST_STEP}'s, call opt.adapt(params), and if it is not "
            "trainable, give None as its gradient"
        )
    return TypeError(
        f"{name} is {describe_type(value)}; pass NumPy arrays, alone or in lists, tuples, "
        "mappings and dataclasses (list(x) for a generator or a dict view, x.detach().numpy() for "
        "a tensor), or give None as its gradient"
    )


def check_not_masked(value: object, name: object) -> None:
    for part in value if isinstance(value, (list, tuple)) else [value]:
        if type(part) is not np.ndarray and isinstance(part, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a masked array, and only plain arrays are supported; "
                "pass its .data, or .filled(0) for a gradient"
            )


def make_dtype_error(array: NDArray[Any], name: object, supported: str) -> TypeError:
    advice = f"convert it with .astype({'complex' if array.dtype.kind == 'c' else 'float'})"
    return TypeError(
        f"{name} has dtype {array.dtype}, but only {supported} are supported; {advice}"
    )


def make_complex_gradient_error(name: object, param: object) -> TypeError:
    return TypeError(
        f"{name} is complex, but {param} is real; pass the gradient's .real, or make the parameter "
        "complex"
    )


def make_complex_param_error(name: object) -> TypeError:
    return TypeError(
        f"{name} is complex, and the library of this preset has another formula for complex "
        "numbers; set allow_complex=True to update it as a pair of reals, as PyTorch does"
    )


def make_lazy_rows_error(name: object) -> ValueError:
    return ValueError(
        f"{name} is lazy Rows, but a schedule-free optimizer averages every row on every step, so "
        "the average of an omitted row would be wrong; remove lazy=True, or use another "
        "optimizer for this table"
    )


def make_eps_error(eps: float, min_eps: float, name: object, bits: int) -> ValueError:
    return ValueError(
        f"eps={eps!r} is too small for {name}, whose state has float{bits}'s range; "
        f"it must be above {min_eps:.3g}"
    )


def make_initial_value_error(initial_value: float, name: object) -> ValueError:
    return ValueError(
        f"initial={initial_value!r} is too large for {name}, whose state has float32's range"
    )


def make_outer_shape_error(
    name: object, shape: Shape, param: object, expected: Shape
) -> ValueError:
    advice = (
        "swap the factors"
        if shape[::-1] == expected
        else "a parameter of shape (m, n) needs factors of shapes (..., m) and (..., n)"
    )
    return ValueError(
        f"{name} is an Outer of shape {shape}, but {param} has shape {expected}; {advice}"
    )


def make_rows_shape_error(
    name: object, shape: Shape, table: object, table_shape: Shape
) -> ValueError:
    if not table_shape:
        return ValueError(f"{name} is Rows, but {table} is 0-d and has no rows")
    return ValueError(
        f"{name} has values of shape {shape}, but {shape[0]} rows of {table} have shape "
        f"{(shape[0], *table_shape[1:])}"
    )


def make_row_index_error(
    name: object, indices: NDArray[Any], position: int, table: object, row_count: int
) -> ValueError:
    return ValueError(
        f"{name} has the row index {indices[position]} at position {position}, which is out of "
        f"range; indices into {table} must be in [0, {row_count})"
    )


def make_shape_error(name: object, shape: Shape, param: object, expected: Shape) -> ValueError:
    return ValueError(
        f"{name} has shape {shape}, but {param} has shape {expected}; "
        "nothing is broadcast, so reshape it or sum over the extra axes"
    )


def make_state_dtype_error(
    name: Name, state: NDArray[Any], param_name: Name, param: NDArray[Any]
) -> TypeError:
    return TypeError(
        f"{name} has dtype {state.dtype}, but {param_name} has dtype {param.dtype}; "
        "make state with np.zeros_like(param)"
    )


def make_changed_param_error(
    name: Name, shape: Shape, dtype: object, old_shape: Shape, old_dtype: object
) -> ValueError:
    advice = f"{ADAPT_ADVICE}; for another part of a model, {SINGLE_CALL_ADVICE}"
    if shape == old_shape:
        advice = (
            f"convert it back with .astype(np.{old_dtype}), or call opt.adapt(params) to "
            "convert the state"
        )
    elif differ_only_in_length(old_shape, shape):
        advice = (
            f"call opt.adapt(params, rows={{{name.dotted_path!r}: index}}), where index gives each "
            "row's old index, or -1 for a new row"
        )
        if shape > old_shape:
            advice += "; if the old rows are still the first ones, opt.adapt(params) is enough"
    return ValueError(
        f"{name} has shape {shape} and dtype {dtype}, but at {FIRST_STEP} or in the checkpoint it "
        f"had shape {old_shape} and dtype {old_dtype}; {advice}"
    )


def differ_only_in_length(old: Shape, new: Shape) -> bool:
    return len(old) == len(new) > 0 and old[1:] == new[1:]


def make_moved_param_error(name: object, old_name: object) -> ValueError:
    return ValueError(
        f"{name} is the array that was stepped as {old_name}, and would get another parameter's "
        "state; pass the parameters at their original paths, or call opt.adapt(params), which "
        "moves each array's state with it"
    )


def make_alternating_arrays_error(name: object, share_base: bool) -> ValueError:
    advice = f"{SINGLE_CALL_ADVICE} (to restore earlier weights, pass a copy of them)"
    if share_base:
        advice = (
            "to step row i of W, write opt.step(W, fastopt.Rows(i, gradient)); "
            f"otherwise {SINGLE_CALL_ADVICE}"
        )
    return ValueError(
        f"two live arrays are passed alternately as {name}, and would share one state; {advice}"
    )


def make_container_type_error(
    node: TreeDef, actual: object, label: str, other_label: str
) -> TypeError:
    expected = "a list or tuple" if node.keys is None else "a mapping, namedtuple or dataclass"
    other_name = other_label if other_label == FIRST_STEP else format_path(other_label, node.path)
    advice = ADAPT_ADVICE if other_label == FIRST_STEP else "give both the same structure"
    name = format_path(label, node.path)
    return TypeError(
        f"{name} is {describe_type(actual)}, but {other_name} has {expected}; {advice}"
    )


def make_keys_error(
    node: TreeDef, keys: Collection[Any], actual_keys: Collection[Any], label: str, other_label: str
) -> ValueError:
    name, expected_keys = format_path(label, node.path), set(keys)
    missing = [key for key in keys if key not in actual_keys]
    extra = [key for key in actual_keys if key not in expected_keys]
    other_name, advice = (
        format_path(other_label, node.path),
        "give None for a parameter that has no gradient",
    )
    if other_label == FIRST_STEP:
        other_name, advice = (
            other_label,
            f"{ADAPT_ADVICE}; otherwise {SINGLE_CALL_ADVICE}" if missing else ADAPT_ADVICE,
        )
    elif static := [key for key in extra if key in (node.static or ())]:
        advice = f"{static[0]!r} is a static field of {other_name}; make it an array to train it"
    elif missing and all(f"d{key}" in actual_keys for key in missing):
        advice = f"map them with {{k: {name}['d' + k] for k in {other_name}}}"
    elif extra:
        advice = f"{advice}, and drop the extra ones" if missing else "drop the extra ones"
    return ValueError(
        f"{name} has {len(actual_keys)} entries and {other_name} has {len(keys)}, and their keys "
        f"differ: missing {reprlib.repr(missing)}, extra {reprlib.repr(extra)}; {advice}"
    )


def make_overlap_error(first: Name, second: Name) -> ValueError:
    if first == second:
        return ValueError(f"{first} has elements that overlap in memory; keep and pass a copy")
    return ValueError(
        f"{first} and {second} are one array or overlap in memory, so it would be updated "
        "twice; for tied weights, pass the array once and sum the gradients"
    )


def make_averaging_error(action: str) -> RuntimeError:
    return RuntimeError(
        f"cannot {action} inside `with opt.averaging(params)`: params contains the averaged "
        "weights; exit the block first"
    )


def make_immutable_error(class_name: str) -> TypeError:
    return TypeError(f"{class_name} cannot be changed in place; assign the result, as in g = g / 2")


def format_rows_shape_message() -> str:
    return (
        "Rows does not store its table's row count, so it has no shape and cannot be converted "
        "to an array; for the dense gradient, write np.zeros_like(table) + rows"
    )


def format_unsupported(class_name: str, feature: str) -> str:
    advice = (
        format_rows_shape_message()
        if class_name == "Rows"
        else "np.asarray(outer) is the dense gradient"
    )
    return f"{class_name} has {feature}; {advice}"


def make_applied_option_error(name: str) -> ValueError:
    return ValueError(
        f"the custom optimizer reads self.{name}, which fastopt already applies, so it would be "
        "applied twice; do not read it, or give your own field another name"
    )


def add_direction_note(error: Exception, optimizer: object, name: object) -> None:
    error.add_note(
        f"in {type(optimizer).__name__}.direction for {name}, whose arguments are read-only; "
        "nothing changed"
    )


def make_direction_result_error(optimizer: object, result: object) -> TypeError:
    return TypeError(
        f"{type(optimizer).__name__}.direction must return the direction and a dict of the new "
        f"state, as in `return g, {{}}`, not {type(result).__name__}"
    )


def make_state_names_error(
    optimizer: object, name: object, actual: list[str], expected: list[str]
) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}.direction returned the states {actual} for {name}, but it "
        f"has {expected}; return exactly the states that initial_state created"
    )
