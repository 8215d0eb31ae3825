"""Translates a mutable torch parameter group into the engine's `ParamGroup`."""

import fastopt
from fastopt._config import (
    MATRIX_OPTION_DOMAINS,
    OptimizerConfig,
    Values,
    check_fixed_values,
    make_param_group,
)
from fastopt._engine.fastopt_core import FINITE, NONNEGATIVE, Hyperparameter, ParamState
from fastopt.torch._group_snapshot import GroupSnapshot, to_plain_value
from fastopt.torch._keywords import KeywordSpec
from fastopt.torch._learning_rates import GroupLr, is_number
from fastopt.torch._variants import Variant

# The options that the engine has once, for all parameter groups.
STEP_OPTION_NAMES = "total_steps", "clip_norm", "clip_by", "on_nonfinite"


class GroupBinding:
    """One torch parameter group, its translation, and a snapshot that detects edits."""

    def __init__(self, group: Values, keywords: KeywordSpec, variant: Variant) -> None:
        self.group, self._keywords, self._variant = group, keywords, variant
        self.lr_scale = Hyperparameter("lr_scale", 1.0, NONNEGATIVE, is_adjustable=True)
        self.lr = GroupLr(to_plain_value(group["lr"]))
        # Decay flags in these show that the checkpoint was saved under a `decay_mask`.
        self.loaded_states: list[ParamState] = []
        self.translate(has_state=False)

    def translate(self, has_state: bool) -> None:
        options = self._keywords.defaults | {
            key: to_plain_value(value) for key, value in self.group.items() if key != "params"
        }
        optimizer = self._construct_optimizer(options)
        config = optimizer._config
        if has_state and config.spec is self.config.spec:
            check_fixed_values(self.config, config)

        grad_scale = Hyperparameter("grad_scale", -1.0 if options["maximize"] else 1.0, FINITE)
        extras = {"lr_scale": self.lr_scale, "grad_scale": grad_scale}
        extras |= self._variant.make_extra_hyperparameters(options)
        for name in options.keys() & MATRIX_OPTION_DOMAINS.keys():
            if config.spec.for_matrices is None:
                raise ValueError(f"a parameter group cannot set {name!r} under {config.spec.name}")
            extras[name] = Hyperparameter(name, options[name], MATRIX_OPTION_DOMAINS[name])
        self.user_scale: float = NONNEGATIVE.validate("lr_scale", options.get("lr_scale", 1.0))
        self.param_group = make_param_group(config.spec, config.hyperparameters | extras)
        self.optimizer = optimizer
        self.config: OptimizerConfig = config
        self.max_lr = options["max_lr"]
        self.snapshot = GroupSnapshot(self.group, self._build_watched_keys())

    def _construct_optimizer(self, options: Values) -> fastopt.Optimizer:
        """The NumPy class validates the values, and runs a custom class's `__post_init__`."""
        self._keywords.check_no_renamed_keys(options)
        values: Values = {}
        for keyword in self._keywords.defaults:
            values |= self._keywords.convert_to_hyperparameters(keyword, options[keyword])
        if not is_number(self.lr.source) and is_number(values["lr"]):
            values["lr"] = self.lr.source
        if not isinstance(values["lr"], str):
            values["max_lr"] = None  # OneCycleLR has its own use for this key
        cls = self._variant.select_class(options) or self._keywords.optimizer_class
        return cls(**{name: values[name] for name in values if name in cls.__dataclass_fields__})

    def _build_watched_keys(self) -> dict[str, tuple[Hyperparameter, ...]]:
        """Return the `watched_keys` of a `GroupSnapshot`. `GroupLr` reads "lr" separately."""
        keys = [*self._keywords.defaults, "lr_scale", *MATRIX_OPTION_DOMAINS]
        watched: dict[str, tuple[Hyperparameter, ...]] = dict.fromkeys(keys, ())
        hyperparameters = self.config.hyperparameters
        for keyword, mapping in self._keywords.mappings.items():
            is_per_group = keyword not in (*STEP_OPTION_NAMES, "max_lr")
            if is_per_group and not mapping.choices and mapping.names[0] in hyperparameters:
                watched[keyword] = tuple(hyperparameters[name] for name in mapping.names)
        del watched["lr"]
        return watched

    def update_lr_scale(self) -> None:
        user_scale = 1.0 if self.lr.has_applied_scale else self.user_scale
        self.lr_scale.assign(self.lr.get_multiplier() * user_scale)
        if self.config.spec.is_custom and is_number(self.lr.source):
            self.config.hyperparameters["lr"].assign(self.lr.source)  # which `direction` may read


def check_step_options(first: GroupBinding, other: GroupBinding) -> None:
    for name in STEP_OPTION_NAMES:
        values = first.config.get_value(name), other.config.get_value(name)
        if values[0] != values[1]:
            raise ValueError(
                f"{name} must be the same in every parameter group, not {values[0]!r} and "
                f"{values[1]!r}; use a separate optimizer for each value"
            )
