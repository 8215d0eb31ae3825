"""A random sequence of API calls, applied to both an optimizer and its reference model."""

import contextlib
import copy
import functools
import io
import math
import operator
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytest
from support import assert_unchanged

import fastopt

from .arrays import HUGE, LARGE, MEDIUM, SMALL, GuardedArray, draw_shape, draw_values
from .gradients import GradientCase, GradientGenerator, make_dense_case
from .hyperparameters import (
    HYPERPARAMETER_CHOICES,
    IMMUTABLE_AFTER_FIRST_STEP,
    draw_assignment,
    draw_config,
    draw_groups,
)
from .intervals import Array, Interval, to_real_components
from .model import MATRIX_FORMULAS, ExpectedParam, Path, ReferenceModel, format_path
from .sampler import Sampler

DTYPES = {"f4": 5, "f8": 4, "c8": 1, "c16": 1}
OTHER_PRECISION = {"f": "f8", "d": "f4", "F": "c16", "D": "c8"}
# Some of these keys contain glob metacharacters.
NAMED_PATHS: list[Path] = [
    ("W",),
    ("b",),
    ("W[1]",),
    ("W1",),
    ("h[0]", "W"),
    ("body", "W"),
    ("body", "b"),
    ("body", "norm", "b"),
    ("head", 0),
    ("head", 1),
]


class RandomRun:
    def __init__(self, seed: int) -> None:
        # Seeds cycle through the optimizer classes.
        cycle, class_index = divmod(seed, len(HYPERPARAMETER_CHOICES))
        value_rng = np.random.default_rng(seed)
        self.sampler = sampler = Sampler(seed, value_rng, prefers_fast_path=cycle % 4 == 3)
        self.log: list[str] = []
        self.cls = list(HYPERPARAMETER_CHOICES)[class_index]
        self.model = ReferenceModel(self.cls.__name__, draw_config(sampler, self.cls))
        self.params: dict[Path, GuardedArray] = {}
        # Seed of the choices for each parameter's gradient.
        self.gradient_seeds: dict[Path, int] = {}
        # Arrays that the next step must not modify, with their contents.
        self.borrowed_arrays: list[tuple[Array, bytes]] = []

        self.container = sampler.choose_weighted({"array": 1, "list": 2, "dict": 4})
        self.max_size = sampler.choose_weighted({SMALL: 50, MEDIUM: 33, LARGE: 16, HUGE: 1})
        if self.model.optimizer_name in MATRIX_FORMULAS:
            self.max_size = min(self.max_size, LARGE)
        param_count = 1 if self.container == "array" else sampler.choice([1, 2, 3, 4])
        for i in range(param_count):
            self.add_parameter(self.draw_unused_path(), self.max_size if i == 0 else SMALL)
        if sampler.draw_bool(0.5):
            self.model.config["groups"] = draw_groups(sampler, self.cls, self.format_paths(), False)
        self.opt = self.cls(**self.model.config)
        self.log_action(f"opt = {self.opt!r}")

    def execute(self) -> None:
        actions: dict[Callable[[], object], float] = {
            self.run_step: 14,
            self.run_nonfinite_step: 1,
            self.advance_step_count: 1,
            self.run_zero_gradient_steps: 1,
            self.run_gradient_scale_change: 1,
            self.run_real_then_complex_steps: 0.5,
            self.assign_random_hyperparameter: 3,
            self.assign_random_groups: 1,
            self.replace_layout: 1,
            self.run_invalid_step: 1,
            self.resume_from_copy: 2,
            self.reset_optimizer: 0.3,
            self.rearrange_parameters: 1.5,
            self.reshape_parameter: 2,
        }
        if self.cls is fastopt.ScheduleFreeAdamW:
            actions[self.assert_averages_match_model] = 3
        for _ in range({SMALL: 14, MEDIUM: 10, LARGE: 4, HUGE: 1}[self.max_size]):
            self.sampler.choose_weighted(actions)()
            self.assert_matches_model()
            if any(abs(param.array).max(initial=0) > 1e8 for param in self.params.values()):
                return  # the run is diverging, and the model does not simulate overflow
        self.run_step()

    def log_action(self, line: str) -> None:
        self.log.append(line)

    # Parameters

    def format_paths(self) -> list[str]:
        return [format_path(path) for path in self.params]

    def draw_unused_path(self) -> Path:
        if self.container == "dict":
            return self.sampler.choice([path for path in NAMED_PATHS if path not in self.params])
        return (len(self.params),) if self.container == "list" else ()

    def add_parameter(self, path: Path, max_size: int) -> None:
        is_matrix_optimizer = self.model.optimizer_name in MATRIX_FORMULAS
        shape = draw_shape(self.sampler, max_size, prefers_high_ndim=is_matrix_optimizer)
        dtype = self.sampler.choose_weighted(DTYPES)
        values = draw_values(self.sampler, shape, dtype, self.sampler.choice([1.0, 1e-3]))
        self.set_parameter(path, values)
        self.model.records[path] = ExpectedParam.from_weights(values)

    def set_parameter(self, path: Path, values: Array) -> None:
        self.params[path] = GuardedArray.with_random_layout(self.sampler, values)
        self.gradient_seeds[path] = self.sampler.draw_seed()
        self.log_action(f"params{list(path)} = {self.params[path]}")

    def build_tree(self, leaves: Mapping[Path, Any]) -> Any:
        """Arrange `leaves` in this run's container type, with None for missing paths."""
        if self.container == "array":
            return leaves.get(())
        if self.container == "list":
            return [leaves.get((i,)) for i in range(len(self.params))]
        tree: dict[Any, Any] = {}
        for path in self.params:
            node = tree
            for key in path[:-1]:
                node = node.setdefault(key, {})
            node[path[-1]] = leaves.get(path)
        return tree

    def get_params(self) -> Any:
        return self.build_tree({path: param.array for path, param in self.params.items()})

    # Comparison with the model

    def get_state(self, path: Path) -> tuple[int, dict[str, Array]]:
        state = self.opt.state_of(*path) if self.opt.steps else {"steps": 0}
        return state.pop("steps"), state

    def assert_matches_model(self) -> None:
        """Compare the optimizer with the model, then synchronize the model to the actual values."""
        assert self.opt.steps == self.model.steps
        for path, record in self.model.records.items():
            param, (steps, state) = self.params[path], self.get_state(path)
            assert param.has_intact_guards(), f"guard bytes around {path} were overwritten"
            assert steps == record.steps, f"wrong step count for {path}"
            assert state.keys() == {*record.state, *record.other_state}, (
                f"wrong state names for {path}"
            )
            assert_within_interval(f"params{list(path)}", param.array, record.weights)
            for name, expected in (record.state | record.other_state).items():
                assert_within_interval(f"{name} of {path}", state[name], expected)
            for name in record.state:
                assert state[name].dtype == record.dtype, f"wrong dtype for {name} of {path}"
                # A custom optimizer's 0-d state keeps full precision.
                is_exempt = name == "last_weights" or not record.shape
                if self.model.has_bfloat16_state() and not is_exempt:
                    assert is_bfloat16(state[name]), f"{name} of {path} is not in bfloat16"
            record.synchronize(param.array, state)

    def assert_unchanged(self) -> contextlib.AbstractContextManager[None]:
        return assert_unchanged(self.opt, *(param.buffer for param in self.params.values()))

    def assert_averages_match_model(self) -> None:
        self.log_action("opt.averaged(params)")
        averages = self.opt.averaged(self.get_params())
        for path in self.params:
            actual = functools.reduce(operator.getitem, path, averages)
            assert_within_interval(
                f"the average of {path}", actual, self.model.compute_average(path)
            )
        with self.assert_unchanged(), self.opt.averaging(self.get_params()):
            for path, param in self.params.items():
                assert_within_interval(
                    f"{path} within averaging", param.array, self.model.compute_average(path)
                )

    # Steps

    def draw_gradients(
        self, skip_probability: float, has_nonfinite: bool = False
    ) -> dict[Path, GradientCase]:
        """Draw gradients, overwrite the arrays that they copied, and record those they borrowed."""
        gradients, self.borrowed_arrays = {}, []
        nonfinite_path = self.sampler.choice(list(self.params)) if has_nonfinite else None
        for path, param in self.params.items():
            if self.sampler.draw_bool(skip_probability):
                continue
            if self.sampler.draw_bool(0.6):
                self.gradient_seeds[path] = self.sampler.draw_seed()
            allows_lazy_rows = self.cls is not fastopt.ScheduleFreeAdamW
            sampler = self.sampler.fork_with_seed(self.gradient_seeds[path])
            generator = GradientGenerator(sampler, param.array, allows_lazy_rows)
            if path == nonfinite_path:
                gradients[path] = generator.draw_nonfinite_gradient()
            else:
                gradients[path] = generator.draw_gradient()
            self.log_action(f"  grads{list(path)} = {gradients[path].description}")
            for array in generator.copied_arrays:
                array[...] = 1
            for array in generator.borrowed_arrays:
                self.borrowed_arrays.append((array, array.tobytes()))
        return gradients

    def draw_grad_scale(self, gradients: dict[Path, GradientCase]) -> float:
        max_magnitude = max((g.magnitude.max(initial=0) for g in gradients.values()), default=0)
        if 1e-9 < max_magnitude < np.inf and self.sampler.draw_bool(0.02):
            # Large enough to trigger the dry run that checks for overflow.
            return 2e15 / float(max_magnitude)
        return self.sampler.choose_weighted({1.0: 6, 0.25: 1, -1.0: 1, 3.0: 1})

    def run_step(self, skip_probability: float = 0.12, has_nonfinite: bool = False) -> None:
        gradients = self.draw_gradients(skip_probability, has_nonfinite)
        self.run_checked_step(gradients, self.draw_grad_scale(gradients))

    def run_nonfinite_step(self) -> None:
        self.run_step(has_nonfinite=True)

    def run_checked_step(self, gradients: dict[Path, GradientCase], grad_scale: float) -> None:
        self.log_action(f"opt.step(params, grads, grad_scale={grad_scale})")
        with np.errstate(all="ignore"):
            step_status, norm, preprocessed = self.model.preprocess_gradients(gradients, grad_scale)
        grads = self.build_tree({path: gradient.argument for path, gradient in gradients.items()})

        current_lr, search_lrs = self.get_checked_current_lr(), self.get_search_lrs()
        with contextlib.ExitStack() as expectations:
            on_nonfinite = self.model.config["on_nonfinite"]
            if step_status == "skipped":
                expectations.enter_context(self.assert_unchanged())
            if step_status == "skipped" and on_nonfinite == "raise":
                expectations.enter_context(pytest.raises(FloatingPointError, match="NaN"))
            elif step_status == "skipped" and on_nonfinite == "warn":
                # The warning is rate-limited, so it is optional here.
                expectations.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*nothing was updated", RuntimeWarning)
            elif step_status == "partial":
                expectations.enter_context(pytest.warns(RuntimeWarning, match="NaN"))
            with np.errstate(all="raise"):  # the caller's error state must not affect fastopt
                self.opt.step(self.get_params(), grads, grad_scale=grad_scale)

        for array, original_bytes in self.borrowed_arrays:
            is_unchanged = array.tobytes() == original_bytes
            assert is_unchanged, "step modified a gradient"
        if step_status == "applied":
            self.assert_norm_matches(norm)
        if step_status != "skipped":
            learning_rates = self.compute_learning_rates(current_lr, search_lrs, list(preprocessed))
            for path, g in preprocessed.items():
                _, actual_state = self.get_state(path)
                if learning_rates is None:
                    self.model.records[path].steps += 1
                    self.model.records[path].synchronize(self.params[path].array, actual_state)
                    continue
                self.model.lr = learning_rates[path]
                with np.errstate(all="ignore"):
                    self.model.update_parameter(path, g, gradients[path].lazy_rows, actual_state)
            self.model.steps += 1
        self.assert_matches_model()

    def get_checked_current_lr(self) -> float:
        lr = self.opt.current_lr
        if self.model.config["lr"] != "auto":
            assert lr == pytest.approx(self.model.compute_scheduled_lr(), rel=1e-12), "current_lr"
        assert 0 <= lr < math.inf, "current_lr"
        return lr

    def get_search_lrs(self) -> dict[Path | None, float]:
        """Return each parameter's searched learning rate, and their mean under the key None."""
        if self.model.config["lr"] != "auto":
            return {}
        _, treedef, states, _, search = self.opt._get_state()
        pairs = zip(treedef.get_paths() if treedef else [], states, strict=True)
        lr_by_path = {path: state.search.fields["lr"] for path, state in pairs if state.search}
        return lr_by_path | ({None: search["lr"]} if search else {})

    def compute_learning_rates(self, current_lr, search_lrs, paths) -> dict[Path, float] | None:
        """Return None if the step started a search, whose initial value depends on the weights."""
        if self.get_search_lrs().keys() != search_lrs.keys():
            return None
        if not search_lrs:
            return dict.fromkeys(paths, current_lr)
        lr = self.get_last_lr()
        # The step may recompute the mean. A gradient spike instead scales every learning rate, by
        # under a half, in the hypergradient search.
        is_spike = lr < current_lr / 2 and not self.opt._spec.lr_factor
        mean = search_lrs[None] if is_spike else search_lrs[None] * lr / current_lr
        levels = {path: round(2 * math.log2(search_lrs.get(path, mean) / mean)) for path in paths}
        return {path: lr * 2 ** (level / 2) for path, level in levels.items()}

    def get_last_lr(self) -> float:
        return float(self.opt.state_dict()["last_lr"])

    def assert_norm_matches(self, expected: Interval) -> None:
        if self.model.is_norm_computed():
            assert_within_interval("last_norm", np.array(self.opt.last_norm), expected)
        else:
            assert self.opt.last_norm is None

    def draw_arrays(self, scale: float, is_real: bool = False) -> dict[Path, Array]:
        templates = {path: p.array.real if is_real else p.array for path, p in self.params.items()}
        return {
            path: draw_values(self.sampler, x.shape, x.dtype, scale)
            for path, x in templates.items()
        }

    def run_dense_step(self, scale: float, is_real: bool = False) -> None:
        description = f"{'real ' * is_real}values of scale {scale}"
        self.log_action(f"  grads = {description}")
        arrays = self.draw_arrays(scale, is_real)
        self.run_checked_step(
            {path: make_dense_case(array, description) for path, array in arrays.items()}, 1.0
        )

    def run_zero_gradient_steps(self) -> None:
        self.run_dense_step(0.0)
        step_count = self.sampler.choice([2, 40]) if self.max_size == SMALL else 2
        self.run_unchecked_steps(step_count, scale=0.0)
        self.run_dense_step(0.0)

    def run_gradient_scale_change(self) -> None:
        for scale in self.sampler.sample([1e-10, 1e-4, 1.0, 1e5], 2):
            self.run_dense_step(scale)

    def run_real_then_complex_steps(self) -> None:
        """Reset first, so that SOAP's bases are real until the first complex gradient."""
        self.reset_optimizer()
        for is_real in True, False, False:
            self.run_dense_step(1.0, is_real)

    def advance_step_count(self) -> None:
        self.run_unchecked_steps(self.sampler.choice([4, 9]), scale=1.0)

    def run_unchecked_steps(self, step_count: int, scale: float) -> None:
        """Advance the step count without comparing with the model."""
        self.log_action(f"{step_count} steps on values of scale {scale}")
        for _ in range(step_count):
            self.opt.step(self.get_params(), self.build_tree(self.draw_arrays(scale)))
        self.model.steps += step_count
        for path, record in self.model.records.items():
            record.steps += step_count
            record.synchronize(self.params[path].array, self.get_state(path)[1])

    def run_invalid_step(self) -> None:
        """Call `step` with an invalid gradient, which must raise and change nothing."""
        gradients = self.draw_gradients(skip_probability=0)
        grads = {path: gradient.argument for path, gradient in gradients.items()}
        path = self.sampler.choice(list(self.params))
        shape = self.params[path].array.shape
        invalid_gradients = {
            "a gradient of another shape": np.ones((*shape, 2)),
            "an Outer of another shape": fastopt.Outer(np.ones(5), np.ones(sum(shape) + 1)),
            "an out-of-range row index": fastopt.Rows([sum(shape)], np.ones((1, *shape[1:]))),
            "a string": "text",
        }
        if self.cls is fastopt.ScheduleFreeAdamW and shape and shape[0]:
            invalid_gradients["lazy rows"] = fastopt.Rows([0], np.ones((1, *shape[1:])), lazy=True)
        label, grads[path] = self.sampler.choice(list(invalid_gradients.items()))
        self.log_action(f"opt.step(params, grads), with {label} for {path}")
        with self.assert_unchanged(), pytest.raises((TypeError, ValueError), match="grads"):
            self.opt.step(self.get_params(), self.build_tree(grads))

    # Assignments

    def assign_random_hyperparameter(self) -> None:
        self.set_hyperparameter(*draw_assignment(self.sampler, self.cls))

    def set_hyperparameter(self, name: str, value: Any) -> None:
        self.log_action(f"opt.{name} = {value!r}")
        config = self.model.config | {name: value}
        if callable(config["lr"]) and config["total_steps"]:
            with (
                self.assert_unchanged(),
                pytest.raises(ValueError, match="combined with a schedule"),
            ):
                setattr(self.opt, name, value)
            return
        matricizations = {path: self.model.get_matricization(path) for path in self.params}
        setattr(self.opt, name, value)
        self.model.config[name] = value
        self.model.reset_if_matricization_changed(matricizations)
        if name in ("state_dtype", "centered"):
            self.model.round_stored_state()

    def assign_random_groups(self) -> None:
        old_groups = self.model.config["groups"] or {}
        immutable_groups = {
            pattern: group
            for pattern, group in old_groups.items()
            if group.keys() & IMMUTABLE_AFTER_FIRST_STEP
        }
        if not all(map(self.model.find_matching_paths, immutable_groups)):
            self.reset_optimizer()
            immutable_groups = {}
        new_groups = draw_groups(self.sampler, self.cls, self.format_paths(), self.model.steps > 0)
        groups = dict(immutable_groups)
        if self.sampler.draw_bool(0.8):
            for pattern, group in new_groups.items():
                groups.setdefault(pattern, group)
        self.set_hyperparameter("groups", groups or None)

    def reset_optimizer(self) -> None:
        self.log_action("opt.reset()")
        self.opt.reset()
        self.model.reset()

    # Changes to the parameters

    def replace_layout(self) -> None:
        """Copy a parameter to another memory layout, which does not require `adapt`."""
        path = self.sampler.choice(list(self.params))
        self.set_parameter(path, self.params[path].array)

    def call_adapt(self, **keywords: Any) -> None:
        self.log_action(f"opt.adapt(params, {keywords})")
        lr = self.opt.current_lr
        with warnings.catch_warnings():
            all_have_state = all(record.state for record in self.model.records.values())
            if self.cls is fastopt.SOAP or not all_have_state:
                warnings.filterwarnings(
                    "ignore", ".*is retained by this adapt|.*whole state is reset"
                )
            self.opt.adapt(self.get_params(), **keywords)
        assert self.opt.current_lr == lr, "adapt changed current_lr"

    def reshape_parameter(self) -> None:
        """Change one parameter's rows, precision or number of axes."""
        sampler, path = self.sampler, self.sampler.choice(list(self.params))
        old_array, keywords = self.params[path].array, {}
        had_bases = bool(self.model.get_preconditioned_axes(path))
        change = sampler.choice(["precision", "axes", "growth", "rows", "rows"])
        if change == "precision" or not old_array.ndim or not old_array.size:
            new_array = old_array.astype(OTHER_PRECISION[old_array.dtype.char])
            self.model.convert_dtype(path, new_array)
        elif change == "axes":
            new_array = old_array[..., None]
            self.model.records[path] = ExpectedParam.from_weights(new_array)
        else:
            old_count = len(old_array)
            if change == "growth":
                index = np.array([*range(old_count), *[-1] * sampler.choice([1, 3])])
            else:
                new_count = sampler.choice([old_count, old_count // 2 + 1, old_count + 1])
                index = sampler.value_rng.integers(-1, old_count, new_count)
                keywords = {"rows": {format_path(path): index}}
            new_array = old_array[index]
            self.model.reindex_rows(path, new_array, index)
        self.set_parameter(path, new_array)
        self.call_adapt(**keywords)
        # SOAP's own tests cover this case.
        if had_bases or self.model.get_preconditioned_axes(path):
            record = self.model.records[path]
            record.steps, state = self.get_state(path)
            record.synchronize(new_array, state)

    def rearrange_parameters(self) -> None:
        """Add, remove and move parameters. Those that remain must keep their state."""
        if self.container == "array" or not all(p.array.size for p in self.params.values()):
            return  # an empty array has no address by which to track it
        self.run_step(skip_probability=0)  # so that the optimizer tracks every array
        sampler, kept_paths = self.sampler, self.sampler.draw_permutation(list(self.params))
        if len(kept_paths) > 1 and sampler.draw_bool(0.4):
            kept_paths.pop()
        param_count = len(kept_paths) + (len(kept_paths) < 5 and sampler.draw_bool(0.5))
        if self.container == "list":
            paths: list[Path] = [(i,) for i in sampler.draw_permutation(range(param_count))]
        else:
            paths = sampler.sample(NAMED_PATHS, param_count)
        moves = dict(zip(paths, kept_paths, strict=False))  # new path -> old path
        removed_paths = set(self.params) - set(kept_paths)
        added_paths = [path for path in paths if path not in moves]
        if removed_paths.intersection(added_paths):
            return  # a new array at a removed path would count as a replacement
        self.log_action("; ".join(f"{old} moves to {new}" for new, old in moves.items()))
        matricizations = {new: self.model.get_matricization(old) for new, old in moves.items()}
        old_axes = {new: self.model.get_preconditioned_axes(old) for new, old in moves.items()}
        self.params = {new: self.params[old] for new, old in moves.items()}
        self.gradient_seeds = {new: self.gradient_seeds[old] for new, old in moves.items()}
        self.model.records = {new: self.model.records[old] for new, old in moves.items()}
        for path in added_paths:
            self.add_parameter(path, SMALL)
        self.model.reset_if_matricization_changed(matricizations)
        for path in moves:  # the new group may have another `longest_axis`
            if self.model.get_preconditioned_axes(path) != old_axes[path]:
                self.model.records[path].reset_state()
        self.call_adapt()
        if self.cls is fastopt.SGD:  # SGD is stateless, so it does not track arrays
            for path, record in self.model.records.items():
                record.steps, _ = self.get_state(path)
        self.assert_matches_model()
        # Re-evaluates the mask for the new keys.
        self.set_hyperparameter("decay_mask", self.model.config["decay_mask"])
        if not all(map(self.model.find_matching_paths, self.model.config["groups"] or {})):
            self.assign_random_groups()

    # Checkpoints

    def resume_from_copy(self) -> None:
        """Continue with a copy, whose next step must be bitwise equal to the original's."""
        original, original_params = self.opt, self.params
        method = self.sampler.choice(["state_dict", "state_dict", "pickle", "deepcopy"])
        self.log_action(f"resume by {method}")
        if method == "state_dict":
            file = io.BytesIO()
            np.savez(file, **original.state_dict(prefix="opt/"))
            file.seek(0)
            functions = {name: f for name, f in self.model.config.items() if callable(f)}
            self.opt = self.cls(**functions)
            self.opt.load_state_dict(np.load(file), prefix="opt/")
        elif method == "pickle":
            self.opt = pickle.loads(pickle.dumps(original))
        else:
            self.opt = copy.deepcopy(original)
        self.assert_matches_model()

        # Draw from a third copy of the weights: a gradient that aliases one run's weights would be
        # copied to another layout by that run only.
        original_tree = self.get_params()
        self.params = {path: GuardedArray(p.array, p.layout) for path, p in original_params.items()}
        gradients = self.draw_gradients(skip_probability=0.12)
        self.params = {
            path: GuardedArray(p.array, p.layout) for path, p in reversed(original_params.items())
        }
        self.run_checked_step(gradients, 1.0)
        original.step(
            original_tree, self.build_tree({path: g.argument for path, g in gradients.items()})
        )
        for path, param in self.params.items():
            is_same = param.array.tobytes() == original_params[path].array.tobytes()
            assert is_same, f"{path} differs after resuming"
        assert self.opt.current_lr == original.current_lr, "current_lr differs after resuming"


def assert_within_interval(name: str, actual: Array, expected: Interval) -> None:
    values = to_real_components(actual, actual.dtype).astype(np.float64)
    assert values.shape == expected.low.shape, f"wrong shape for {name}"
    violations = expected.find_violations(values)
    if violations.any():
        index = tuple(np.argwhere(violations)[0].tolist())
        raise AssertionError(
            f"{name} is out of bounds in {violations.sum()} of {violations.size} elements: "
            f"at {index}, {values[index]} is not in [{expected.low[index]}, {expected.high[index]}]"
        )


def is_bfloat16(array: Array) -> bool:
    bits = to_real_components(array, array.dtype).astype(np.float32).view(np.uint32)
    return not (bits & 0xFFFF).any()
