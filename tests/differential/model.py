"""The NumPy reference model of an optimizer, independent of memory layouts and gradient types."""

import dataclasses
import fnmatch
import math
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from . import formulas, matrices
from .formulas import NON_ELEMENTWISE_STATES, StepContext
from .gradients import GradientCase
from .hyperparameters import Config
from .intervals import (
    DOUBLE_EPS,
    Array,
    Interval,
    clamp,
    make_exact_interval,
    maximum,
    sqrt,
    square,
    sum_elements,
    to_real_components,
    where,
    where_rows,
)
from .matricization import compute_matrix_indices, is_same_matricization

Path = tuple[Hashable, ...]
Arrays = dict[str, Array]

FORMULAS = {
    "SGD": formulas.compute_sgd_update,
    "Momentum": formulas.compute_momentum_update,
    "RMSProp": formulas.compute_rmsprop_update,
    "Adagrad": formulas.compute_adagrad_update,
    "Adadelta": formulas.compute_adadelta_update,
    "Adam": formulas.compute_adam_update,
    "AdamW": formulas.compute_adam_update,
    "Adamax": formulas.compute_adamax_update,
    "NAdam": formulas.compute_nadam_update,
    "RAdam": formulas.compute_radam_update,
    "Lion": formulas.compute_lion_update,
    "ScheduleFreeAdamW": formulas.compute_schedule_free_update,
    "CustomOptimizer": formulas.compute_custom_update,
    "Muon": formulas.compute_adam_update,
    "SOAP": formulas.compute_adam_update,
}
MATRIX_FORMULAS = {"Muon": matrices.compute_muon_update, "SOAP": matrices.compute_soap_update}

GROUP_OPTION_DEFAULTS = {"lr_scale": 1.0, "as_adam": False, "stacked": False, "output_axis": None}
BFLOAT16_ULP = 2.0**-7  # the maximum relative spacing


def format_path(path: Path) -> str:
    return ".".join(map(str, path))


@dataclasses.dataclass
class ExpectedParam:
    """The expected weights and state of one parameter."""

    dtype: np.dtype[Any]
    weights: Interval
    state: dict[str, Interval] = dataclasses.field(default_factory=dict)  # elementwise state
    other_state: dict[str, Interval] = dataclasses.field(default_factory=dict)
    steps: int = 0

    @classmethod
    def from_weights(cls, weights: Array) -> ExpectedParam:
        return cls(weights.dtype, make_exact_interval(weights, weights.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weights.low.shape
        return shape[:-1] if self.dtype.kind == "c" else shape

    def synchronize(self, weights: Array, state: Arrays) -> None:
        """Replace the expected values with the optimizer's actual values."""
        self.weights = make_exact_interval(weights, self.dtype)
        self.state, self.other_state = {}, {}
        for name, array in state.items():
            if name in NON_ELEMENTWISE_STATES:
                double_dtype = np.promote_types(array.dtype, np.float64)
                self.other_state[name] = make_exact_interval(array, double_dtype)
            else:
                self.state[name] = make_exact_interval(array, self.dtype)

    def reset_state(self) -> None:
        self.state, self.other_state, self.steps = {}, {}, 0


class PreprocessedGradients(NamedTuple):
    step_status: Literal["applied", "partial", "skipped"]  # "partial" skips some elements
    norm: Interval
    gradients: dict[Path, Interval]


class ReferenceModel:
    def __init__(self, optimizer_name: str, config: Config) -> None:
        self.optimizer_name, self.config = optimizer_name, config
        self.records: dict[Path, ExpectedParam] = {}
        self.steps = 0
        self.lr = math.nan  # learning rate of the current step

    def compute_scheduled_lr(self) -> float:
        """Return the learning rate of the next step. Requires `lr` other than "auto"."""
        lr, total_steps = self.config["lr"], self.config["total_steps"]
        if callable(lr):
            return lr(self.steps)
        if total_steps is None:
            return lr
        step_index = min(self.steps, total_steps - 1)
        warmup_steps = 0 if self.config.get("warmup_steps") else total_steps / 20
        warmup_factor = min((step_index + 1) / warmup_steps, 1) if warmup_steps else 1
        return lr * min(warmup_factor, (total_steps - step_index) / (total_steps - warmup_steps))

    def find_matching_paths(self, pattern: str) -> list[Path]:
        exact_matches = [path for path in self.records if format_path(path) == pattern]
        patterns = [pattern, pattern.removeprefix("*.")]
        return exact_matches or [
            path
            for path in self.records
            if any(fnmatch.fnmatchcase(format_path(path), candidate) for candidate in patterns)
        ]

    def resolve_hyperparameters(self, path: Path) -> SimpleNamespace:
        values = self.config | GROUP_OPTION_DEFAULTS
        for pattern, overrides in (self.config["groups"] or {}).items():
            if path in self.find_matching_paths(pattern):
                values |= overrides
        h = SimpleNamespace(**values)
        h.lr = h.lr_scale * self.lr
        param_placeholder = np.broadcast_to(0, self.records[path].shape)
        key = path[-1] if path else None
        has_decay = h.decay_mask is None or h.decay_mask(key, param_placeholder)
        h.l2_penalty = h.weight_decay if has_decay and h.decay_mode == "l2" else 0.0
        h.decoupled_decay = h.weight_decay if has_decay and h.decay_mode == "decoupled" else 0.0
        h.state_rounding = BFLOAT16_ULP if self.has_bfloat16_state() else 0.0
        return h

    def get_matricization(self, path: Path) -> Array | None:
        if self.optimizer_name not in MATRIX_FORMULAS:
            return None
        return compute_matrix_indices(self.records[path].shape, self.resolve_hyperparameters(path))

    def get_preconditioned_axes(self, path: Path) -> list[int]:
        if self.optimizer_name != "SOAP" or (flat_indices := self.get_matricization(path)) is None:
            return []
        longest_axis = self.resolve_hyperparameters(path).longest_axis
        return [axis for axis in (-2, -1) if 1 < flat_indices.shape[axis] <= longest_axis]

    def compute_update(self, path: Path, step: StepContext, h: SimpleNamespace) -> Interval:
        flat_indices = self.get_matricization(path)
        if flat_indices is None:
            return FORMULAS[self.optimizer_name](step, h)
        if self.optimizer_name == "SOAP" and not self.get_preconditioned_axes(path):
            h.momentum_decay = math.inf
            formula = formulas.compute_nadam_update if h.nesterov else formulas.compute_adam_update
            return formula(step, h)
        return matrices.apply_to_matrices(
            MATRIX_FORMULAS[self.optimizer_name], flat_indices, step, h
        )

    def has_bfloat16_state(self) -> bool:
        """Centered RMSProp subtracts two nearly equal states, so it keeps full precision."""
        return self.config["state_dtype"] is not None and not self.config.get("centered")

    def add_storage_error(self, value: Interval) -> Interval:
        return value.widen(BFLOAT16_ULP) if self.has_bfloat16_state() else value

    # Steps

    def is_norm_computed(self) -> bool:
        return self.config["clip_norm"] is not None or self.config["on_nonfinite"] != "warn"

    def preprocess_gradients(
        self, gradients: dict[Path, GradientCase], grad_scale: float
    ) -> PreprocessedGradients:
        """Scale, check and clip the gradients."""
        intervals = {
            path: self.convert_gradient(path, gradient) * grad_scale
            for path, gradient in gradients.items()
        }
        is_input_finite = all(np.isfinite(g.low).all() for g in intervals.values())
        for path in intervals:
            if (clip_value := self.resolve_hyperparameters(path).clip_value) is not None:
                intervals[path] = clamp(intervals[path], clip_value)

        squared_norms = {path: sum_elements(square(g)) for path, g in intervals.items()}
        norm = sqrt(sum(squared_norms.values(), Interval.from_exact(0)))
        is_finite = bool(np.isfinite(norm.high))
        clip_norm = self.config["clip_norm"]
        if self.config["on_nonfinite"] != "warn" and not is_input_finite:
            return PreprocessedGradients("skipped", norm, {})
        if clip_norm is not None and not is_finite:
            return PreprocessedGradients("skipped", norm, {})
        if clip_norm is not None:
            for path in intervals:
                is_per_parameter = self.config["clip_by"] == "each"
                relevant_norm = sqrt(squared_norms[path]) if is_per_parameter else norm
                intervals[path] = intervals[path] / maximum(relevant_norm / clip_norm, 1)
        return PreprocessedGradients("applied" if is_finite else "partial", norm, intervals)

    def convert_gradient(self, path: Path, gradient: GradientCase) -> Interval:
        dtype = self.records[path].dtype
        eps = float(np.finfo(dtype).eps)
        error = gradient.rounding_count * max(gradient.eps, eps) * gradient.magnitude
        error = np.where(np.isfinite(error), error, 0)
        if gradient.value.dtype.kind == "c":
            error = error * (1 + 1j)
        value, error = to_real_components(gradient.value, dtype), to_real_components(error, dtype)
        return Interval(value - error, value + error, eps)

    def update_parameter(
        self, path: Path, g: Interval, row_mask: Array | None, actual_state: Arrays
    ) -> None:
        """Update one parameter, or only the rows in `row_mask`."""
        record, h = self.records[path], self.resolve_hyperparameters(path)
        w = record.weights
        record.steps += 1
        if self.optimizer_name == "CustomOptimizer" and not w.low.size:
            return  # `direction` is not called for an empty parameter

        def get_old_state(name: str) -> Interval:
            if name in NON_ELEMENTWISE_STATES:
                return record.other_state.get(name) or Interval.from_exact(0, DOUBLE_EPS)
            default = w if name == "last_weights" else self.make_initial_state(name, w, h)
            return record.state.get(name) or default

        # A non-finite gradient element is replaced by 0 if the update couples elements, and is
        # skipped otherwise.
        is_updated = np.isfinite(g.low)
        is_muon_matrix = self.optimizer_name == "Muon" and self.get_matricization(path) is not None
        is_custom = self.optimizer_name == "CustomOptimizer"
        if is_custom or is_muon_matrix or self.get_preconditioned_axes(path):
            g, is_updated = where(is_updated, g, Interval.from_exact(0)), True

        def select_updated(updated: Interval, previous: Interval) -> Interval:
            updated = where(is_updated, updated, previous)
            return updated if row_mask is None else where_rows(row_mask, updated, previous)

        if h.l2_penalty:
            g = select_updated(g + h.l2_penalty * w, g)
        step = StepContext(record.dtype, w, g, record.steps, get_old_state, actual_state)
        update = self.compute_update(path, step, h)
        if h.decoupled_decay and self.optimizer_name != "ScheduleFreeAdamW":
            update = update + h.lr * h.decoupled_decay * w

        record.weights = select_updated(w - update, w)
        if self.optimizer_name == "ScheduleFreeAdamW":
            last_weights = get_old_state("last_weights")
            record.state["last_weights"] = select_updated(record.weights, last_weights)
        for name, value in step.new_state.items():
            if name in NON_ELEMENTWISE_STATES:
                record.other_state[name] = value
            elif self.get_preconditioned_axes(path):  # the rotation mixes the rows
                record.state[name] = self.add_storage_error(value)
            else:
                stored_value = self.add_storage_error(value)
                record.state[name] = select_updated(stored_value, get_old_state(name))

    def compute_average(self, path: Path) -> Interval:
        """Return the averaged weights x of a schedule-free optimizer."""
        record = self.records[path]
        if not record.steps:
            return record.weights
        beta1 = float(record.other_state["last_beta1"].low)
        edit = record.weights - record.state["last_weights"]
        offset = formulas.adjust_offset_for_edit(record.state["offset"], edit, beta1)
        return record.weights - offset / beta1 + offset

    def make_initial_state(self, name: str, w: Interval, h: SimpleNamespace) -> Interval:
        value = getattr(h, "initial", 0.0) if name in ("square_avg", "square_sum") else 0.0
        exact_state = Interval.from_exact(np.full(w.low.shape, value), w.eps)
        return self.add_storage_error(exact_state.add_rounding_error())

    # Changes between steps

    def reset(self) -> None:
        self.steps = 0
        for record in self.records.values():
            record.reset_state()

    def reset_if_matricization_changed(self, matricizations: dict[Path, Array | None]) -> None:
        for path, old in matricizations.items():
            if not is_same_matricization(old, self.get_matricization(path)):
                self.records[path].reset_state()

    def round_stored_state(self) -> None:
        """Add the storage error after an assignment that may have changed the state dtype."""
        for record in self.records.values():
            record.state = {name: self.add_storage_error(old) for name, old in record.state.items()}

    def reindex_rows(self, path: Path, weights: Array, index: Array) -> None:
        """Give row i the state of old row `index[i]`, or the initial state if that is -1."""
        record, h = self.records[path], self.resolve_hyperparameters(path)
        was_adam_fallback = self.get_matricization(path) is None
        record.weights = make_exact_interval(weights, record.dtype)
        if was_adam_fallback != (self.get_matricization(path) is None):
            record.reset_state()
        if self.optimizer_name == "ScheduleFreeAdamW" and record.state and (index < 0).any():
            # All rows share one averaging weight, so the average restarts.
            record.state["offset"] *= 0
            record.other_state["lr_square_sum"] *= 0
        for name, old in record.state.items():
            initial_state = self.make_initial_state(name, record.weights, h)
            record.state[name] = where_rows(index >= 0, old[index], initial_state)

    def convert_dtype(self, path: Path, weights: Array) -> None:
        """Record that the parameter was cast to another precision."""
        record = self.records[path]
        record.dtype, record.weights = weights.dtype, make_exact_interval(weights, weights.dtype)
        for name, old in record.state.items():
            record.state[name] = old.convert_precision(record.weights.eps)
