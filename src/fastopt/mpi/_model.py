"""The parameters' containers, shapes and dtypes, which are the same on every rank."""

from typing import Any

import numpy as np

from fastopt._engine.fastopt_core import build_param_treedef
from fastopt._state.optimizer_state import is_trainable
from fastopt.mpi._compiled import find_mismatches

MODEL_CHANGED_MESSAGE = (
    "params has another structure, shape or dtype than this DataParallel was created with; "
    "after changing the model, call adapt on the optimizer and create a new DataParallel on "
    "every rank"
)


class Model:
    """Leaves are identified by index. The template of an untrainable leaf is None."""

    def __init__(self, params: Any) -> None:
        self.treedef = build_param_treedef(params, "params")
        self.names = [path or "params" for path in self.treedef.get_dotted_paths()]
        leaves = self.treedef.get_leaves(params, "params")
        self.templates: list[Any] = [_make_template(leaf) for leaf in leaves]
        self.untrainable_indices = [
            i for i, template in enumerate(self.templates) if template is None
        ]

    def describe(self, weights: list[Any]) -> str:
        return "\n".join(
            f"{name} as {'' if w.flags.writeable else 'read-only '}{w.dtype} of shape {w.shape}"
            if is_trainable(w) or _is_copied(w)
            else f"{name} as neither a float array nor a writable array"
            for name, w in zip(self.names, weights, strict=True)
        )

    def flatten_params(self, params: Any) -> list[Any]:
        try:
            # With the third argument, any container type with matching keys is accepted.
            weights = self.treedef.get_leaves(params, "params", "the model")
        except (TypeError, ValueError) as error:
            raise ValueError(MODEL_CHANGED_MESSAGE) from error
        mismatched = find_mismatches(self.templates, weights, allows_subclasses=True)
        if mismatched != self.untrainable_indices or any(
            is_trainable(weights[i]) for i in mismatched
        ):
            raise ValueError(MODEL_CHANGED_MESSAGE)
        return weights

    def flatten_grads(self, grads: Any) -> list[Any]:
        return self.treedef.get_leaves(grads, "grads", "params")

    def unflatten(self, leaves: list[Any]) -> Any:
        return self.treedef.fill(iter(leaves))


def _make_template(leaf: Any) -> Any:
    """Return a zero-stride array of the leaf's shape and dtype."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_trainable(leaf) else None


def list_writable_indices(weights: list[Any]) -> list[int]:
    return [i for i, w in enumerate(weights) if is_trainable(w) and w.flags.writeable]


def list_untrainable_arrays(weights: list[Any]) -> list[Any]:
    """Return arrays such as masks and indices, which belong to the model but are not updated."""
    return [w for w in weights if _is_copied(w) and not is_trainable(w)]


def _is_copied(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable and not leaf.dtype.hasobject
