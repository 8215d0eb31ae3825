"""An optimizer's validated hyperparameters, and the parameter groups that they define."""

import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from fastopt._engine import errors
from fastopt._engine.fastopt_core import (
    FLAG,
    NONNEGATIVE,
    Domain,
    Hyperparameter,
    KernelConfig,
    ParamGroup,
    ParamState,
    StepOptions,
    TreeDef,
)
from fastopt._spec import OptimizerSpec, StateSpec

type Values = dict[str, Any]
type Hyperparameters = dict[str, Hyperparameter]
type Path = tuple[Hashable, ...]
type Mask = Callable[[Path, Any], bool]

GROUPS_EXAMPLE = '{"*.b": {"weight_decay": 0}}'
GLOBAL_NAMES = "lr", "max_lr", "total_steps", "clip_norm", "decay_mask", "groups"
MAX_AXES = 64
MATRIX_OPTION_DOMAINS = frozendict(
    as_adam=FLAG,
    stacked=FLAG,
    output_axis=Domain("an axis, or None", -MAX_AXES, MAX_AXES, is_integer=True, none_value=0.0),
)
UNIT_SCALES = {name: Hyperparameter(name, 1.0, NONNEGATIVE) for name in ("lr_scale", "grad_scale")}


class DefaultEps(float):
    """The value of an unspecified `eps`. If `copy.replace` passes it back, it stays unspecified."""

    spec_name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class ReadOnlyGroups(dict[str, Any]):
    """The value of `opt.groups`. It rejects in-place edits, which would have no effect."""

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "groups cannot be edited in place; assign new ones, as in "
            "opt.groups = {**opt.groups, pattern: {...}}"
        )

    __setitem__ = __delitem__ = __ior__ = _raise_error
    clear = pop = popitem = setdefault = update = _raise_error

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class OptimizerConfig:
    """Validated hyperparameters. Only `Hyperparameter.assign` mutates it; see `replace`."""

    def __init__(
        self, spec: OptimizerSpec, values: Values, shared: Hyperparameters | None = None
    ) -> None:
        """`shared` supplies the hyperparameters that are not in `values`."""
        self.spec = spec
        self.hyperparameters = dict(shared or {})
        for name, value in values.items():
            self.hyperparameters[name] = _make_hyperparameter(spec, name, value)

        self.decay_mask = self.get_value("decay_mask")
        if not (self.decay_mask is None or callable(self.decay_mask)):
            raise TypeError(
                f"decay_mask must be a function f(key, param) or None, not {self.decay_mask!r}"
            )
        self._overrides = self._validate_groups(self.get_value("groups"))
        self.groups: dict[str, Values] = {
            pattern: ReadOnlyGroups(_get_values(group))
            for pattern, group in self._overrides.items()
        }
        if self.get_value("groups") is not None:
            self.hyperparameters["groups"] = Hyperparameter("groups", ReadOnlyGroups(self.groups))
        if callable(self.get_value("lr")) and self.get_value("total_steps") is not None:
            raise ValueError(
                "total_steps cannot be combined with a schedule function, which determines the "
                'learning rate; set lr to a number or "auto", or set total_steps to None first'
            )

        self.options = StepOptions(self.hyperparameters, spec.lr_factor, spec.averages_weights)
        self.default_group = make_param_group(spec, self.hyperparameters)
        self.derived_values: Values = {}  # of the hyperparameters that were left as None
        if "eps" in spec.kernel.hyperparameters and self.get_value("eps") is None:
            self.derived_values["eps"] = DefaultEps(self.default_group.elementwise.eps)
            self.derived_values["eps"].spec_name = spec.name
        self._cached_groups: tuple[TreeDef, list[ParamGroup], list[int] | None] | None = None

    def replace(self, changes: Values) -> OptimizerConfig:
        return OptimizerConfig(self.spec, changes, self.hyperparameters)

    def get_value(self, name: str) -> Any:
        return self.hyperparameters[name].value

    def get_specified_values(self) -> Values:
        """Return the hyperparameters, with None for those that are derived from the others."""
        return _get_values(self.hyperparameters)

    def get_effective_values(self) -> Values:
        return self.get_specified_values() | self.derived_values

    def list_assignments(self, name: str) -> list[tuple[str | None, Any]]:
        """Return (pattern, value) for each assignment of `name`. The default's pattern is None."""
        sources: dict[Any, Values] = {None: self.get_specified_values(), **self.groups}
        return [(pattern, values[name]) for pattern, values in sources.items() if name in values]

    def list_state_names(self) -> list[str]:
        return [state.name for state in _select_states(self.spec, self.hyperparameters)]

    def has_same_storage(self, other: OptimizerConfig) -> bool:
        """Return True if every state that conforms to `other` certainly conforms to this config."""
        in_bfloat16 = self.get_value("state_dtype") or other.get_value("state_dtype")
        has_same_shapes = self.spec.for_matrices is None or self.groups == other.groups
        return has_same_shapes and self.options.is_auto == other.options.is_auto and not in_bfloat16

    def resolve_groups(
        self, treedef: TreeDef, must_match: bool = True
    ) -> tuple[list[ParamGroup], list[int] | None]:
        """Return the groups, and each parameter's index among them, or None if there is one."""
        if not self.groups:
            return [self.default_group], None
        cached = self._cached_groups
        if cached is not None and cached[0] is treedef:
            return cached[1], cached[2]

        paths = treedef.get_dotted_paths()
        pattern_sets, group_indices, unmatched = match_patterns(tuple(self.groups), paths)
        if unmatched and must_match:
            raise ValueError(
                f"groups has the pattern {unmatched[0]!r}, which matches no parameter; it must "
                f"match a whole path, such as {errors.format_names(list(map(repr, paths)))}"
            )
        groups = [self._make_group(patterns) for patterns in pattern_sets]
        if not unmatched:
            self._cached_groups = treedef, groups, group_indices
        return groups, group_indices

    def resolve_leaf_groups(self, treedef: TreeDef) -> list[ParamGroup]:
        """Return each leaf's group. A pattern may match nothing: `groups` is assigned after
        `adapt`.
        """
        groups, group_indices = self.resolve_groups(treedef, must_match=False)
        return [groups[index] for index in group_indices or [0] * treedef.size]

    def get_mask(self, states: list[ParamState]) -> Mask | None:
        """Return the function that says, by path, whether a parameter decays."""
        if self.decay_mask is not None:
            return lambda path, param: bool(self.decay_mask(path[-1] if path else None, param))
        return _warn_missing_mask if has_decay_flags(states) else None

    def _make_group(self, patterns: tuple[str, ...]) -> ParamGroup:
        overrides: Hyperparameters = {}
        for pattern in patterns:  # later patterns take precedence
            overrides |= self._overrides[pattern]
        if not overrides:
            return self.default_group
        return make_param_group(self.spec, self.hyperparameters | overrides)

    def _validate_groups(self, groups: object) -> dict[str, Hyperparameters]:
        if groups is None:
            return {}
        if not isinstance(groups, Mapping):
            raise TypeError(f"groups must be a mapping such as {GROUPS_EXAMPLE}, not {groups!r}")
        # A group can override numeric hyperparameters, and any field of a custom optimizer.
        domains: dict[str, Domain | None] = {"lr_scale": NONNEGATIVE}
        for name in self.hyperparameters:
            domain = self.spec.domains.get(name)
            is_allowed = self.spec.is_custom if domain is None else domain.choices is None
            if is_allowed and name not in GLOBAL_NAMES:
                domains[name] = domain
        if self.spec.for_matrices:
            domains.update(MATRIX_OPTION_DOMAINS)
        return {key: _validate_group(key, group, domains) for key, group in groups.items()}


def make_param_group(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> ParamGroup:
    hyperparameters = UNIT_SCALES | hyperparameters
    states = _select_states(spec, hyperparameters)
    in_bfloat16 = hyperparameters["state_dtype"].value == "bfloat16" and not any(
        state.disables_bfloat16 for state in states
    )
    initial_values = _get_initial_values(states, hyperparameters)
    elementwise = KernelConfig(
        spec.kernel, hyperparameters, initial_values, in_bfloat16, is_custom=spec.is_custom
    )
    if (matrix_spec := spec.for_matrices) is None:
        return ParamGroup(hyperparameters, in_bfloat16, elementwise)

    kernel = matrix_spec.kernel(_get_values(hyperparameters))
    domains = dict(zip(kernel.hyperparameters, kernel.ordered_domains, strict=True))
    constants = {
        name: Hyperparameter(name, value, domains.get(name))
        for name, value in matrix_spec.constants.items()
    }
    for_matrices = KernelConfig(
        kernel,
        constants | hyperparameters,
        _get_initial_values(matrix_spec.states, hyperparameters),
        in_bfloat16,
        matrix_spec.matrix_rule,
    )
    return ParamGroup(hyperparameters, in_bfloat16, elementwise, for_matrices)


def _select_states(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> list[StateSpec]:
    return [state for state in spec.states if not state.when or hyperparameters[state.when].value]


def _get_initial_values(states: Sequence[StateSpec], hyperparameters: Hyperparameters) -> Values:
    return {
        state.name: hyperparameters[state.initial_value_name].value
        if state.initial_value_name
        else 0
        for state in states
        if state.is_per_weight
    }


def _get_values(hyperparameters: Hyperparameters) -> Values:
    return {name: hyperparameter.value for name, hyperparameter in hyperparameters.items()}


def _make_hyperparameter(spec: OptimizerSpec, name: str, value: Any) -> Hyperparameter:
    domain = spec.domains.get(name)
    if name == "lr":
        if isinstance(value, str) and value != "auto":
            raise TypeError(f'lr must be a real number, a function or "auto", not {value!r}')
        domain = None if callable(value) or isinstance(value, str) else NONNEGATIVE
    if domain is None:
        return Hyperparameter(name, value, is_adjustable=name not in GLOBAL_NAMES)
    is_adjustable = domain.choices is None and name not in spec.fixed
    return Hyperparameter(name, value, domain, is_adjustable)


def _validate_group(
    pattern: object, group: object, domains: dict[str, Domain | None]
) -> Hyperparameters:
    if not (isinstance(pattern, str) and isinstance(group, Mapping)):
        raise TypeError(
            f"groups must be a mapping such as {GROUPS_EXAMPLE}, not one of {pattern!r} to "
            f"{group!r}"
        )
    if unknown := [name for name in group if name not in domains]:
        raise ValueError(
            f"groups[{pattern!r}] cannot set {unknown[0]!r}; a group sets {', '.join(domains)}"
        )
    try:
        return {name: Hyperparameter(name, group[name], domains[name]) for name in group}
    except (TypeError, ValueError) as error:
        raise type(error)(f"in groups[{pattern!r}], {error}") from None


def check_max_lr(values: Values) -> None:
    """Only constructors call this: assigning a number to `lr` later ends the search."""
    if values["max_lr"] is not None and not isinstance(values["lr"], str):
        raise ValueError(
            f'max_lr={values["max_lr"]!r} bounds lr="auto", but lr is {values["lr"]!r}; remove '
            'max_lr, or pass lr="auto"'
        )


def check_fixed_values(old: OptimizerConfig, new: OptimizerConfig) -> None:
    """Raise if a hyperparameter that the existing state depends on has changed."""
    for name, reason in new.spec.fixed.items():
        if (assignments := new.list_assignments(name)) != old.list_assignments(name):
            raise ValueError(
                f"{name} cannot become {assignments[-1][1]!r} after a step, as {reason}; reset "
                "the state first (opt.reset(), or optimizer.state.clear() in torch), or make a "
                "new optimizer"
            )


def has_decay_flags(states: list[ParamState]) -> bool:
    return any(state.decays is not None for state in states)


def _warn_missing_mask(path: Path, param: object) -> bool:
    warn_missing_function("a decay_mask", f"{errors.format_path('params', path)} decays")
    return True


def warn_missing_function(function: str, outcome: str) -> None:
    errors.warn(
        f"the checkpoint was saved under {function}, and cannot store functions; {outcome} unless "
        "you pass or assign it"
    )


@functools.lru_cache(maxsize=8)  # as assigning a hyperparameter may make a new config
def match_patterns(
    patterns: tuple[str, ...], paths: tuple[str, ...]
) -> tuple[list[tuple[str, ...]], list[int], list[str]]:
    """Return the sets of patterns that match together, each path's set, and unmatched patterns."""
    patterns_by_path: list[list[str]] = [[] for _ in paths]
    literal_matches: dict[str, list[int]] = {}  # even with brackets or stars, as in "W[1]"
    for i, path in enumerate(paths):
        literal_matches.setdefault(path, []).append(i)
    unmatched = []
    for pattern in patterns:
        indices = literal_matches.get(pattern) or _match_glob(pattern, paths)
        for i in indices:
            patterns_by_path[i].append(pattern)
        if not indices:
            unmatched.append(pattern)
    sets: dict[tuple[str, ...], int] = {}
    set_indices = [sets.setdefault(tuple(matched), len(sets)) for matched in patterns_by_path]
    return list(sets), set_indices, unmatched


def _match_glob(pattern: str, paths: tuple[str, ...]) -> list[int]:
    match = re.compile(fnmatch.translate(pattern)).match
    # With a dot before each path, "*.b" also matches a top-level b.
    prefix = "." if pattern.startswith("*.") else ""
    return [i for i, path in enumerate(paths) if match(prefix + path)]
