"""Derives the keywords of a torch optimizer from the fields of its NumPy class."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import fastopt
from fastopt._config import Values

Parameter = inspect.Parameter


class KeywordMapping(NamedTuple):
    """Maps one torch keyword to one or more hyperparameters of the NumPy class."""

    names: tuple[str, ...]
    choices: tuple[str, str] | None = None  # what False and True mean, if it is a flag

    def convert_from_torch(self, keyword: str, value: Any) -> Values:
        if self.choices:
            return {self.names[0]: self.choices[bool(value)]}
        if len(self.names) == 1:
            return {self.names[0]: value}
        if not hasattr(value, "__len__") or len(value) != len(self.names):
            raise ValueError(f"{keyword} must be ({', '.join(self.names)}), not {value!r}")
        return dict(zip(self.names, value, strict=True))

    def convert_to_torch(self, values: Values) -> Any:
        specified = tuple(values[name] for name in self.names)
        if self.choices is None:
            return specified if len(specified) > 1 else specified[0]
        if specified[0] not in self.choices:
            raise ValueError(f"{self.names[0]} must be one of {self.choices}, not {specified[0]!r}")
        return specified[0] == self.choices[True]


class FixedValue(NamedTuple):
    """A torch keyword for which fastopt supports only one value."""

    value: Any
    reason: str


BETAS = {"betas": KeywordMapping(("beta1", "beta2"))}

# `foreach` and `fused` select among torch's implementations, and are ignored.
COMMON_KEYWORDS = {
    "foreach": None,
    "fused": None,
    "maximize": False,
    "capturable": FixedValue(False, "graphs are captured only on accelerators"),
    "differentiable": FixedValue(False, "autograd cannot differentiate the step"),
}


class KeywordSpec:
    """The signature of a torch class, and its mapping to the hyperparameters of a NumPy class.

    Parameters
    ----------
    optimizer_class
        The NumPy class.
    positional
        Space-separated names of the positional parameters. By default, the NumPy class's.
    mappings
        The keywords that torch names differently. By default `betas`, if the class has both.
    preset
        The library whose preset supplies the defaults.
    overrides
        Other defaults, and keywords that the NumPy class lacks.
    """

    def __init__(
        self,
        optimizer_class: type[fastopt.Optimizer],
        positional: str = "",
        mappings: Mapping[str, KeywordMapping] | None = None,
        preset: str | None = None,
        **overrides: Any,
    ) -> None:
        self.optimizer_class = optimizer_class
        fields = [f for f in dataclasses.fields(optimizer_class) if f.init and f.name != "groups"]
        numpy_defaults = {field.name: _get_default(field) for field in fields}
        numpy_defaults |= optimizer_class._presets.by_library[preset] if preset else {}
        if mappings is None:
            mappings = BETAS if numpy_defaults.keys() >= {"beta1", "beta2"} else {}
        keywords_by_name = {
            name: key for key, mapping in mappings.items() for name in mapping.names
        }

        overrides = {
            **{key: COMMON_KEYWORDS[key] for key in COMMON_KEYWORDS if key not in numpy_defaults},
            **overrides,
        }
        self.fixed_values = {
            key: fixed for key, fixed in overrides.items() if isinstance(fixed, FixedValue)
        }
        self.renamed_mappings = dict(mappings)
        self.mappings = {
            keywords_by_name.get(name, name): mappings.get(
                keywords_by_name.get(name, ""), KeywordMapping((name,))
            )
            for name in numpy_defaults
            if name not in self.fixed_values
        }
        self.defaults = {
            key: mapping.convert_to_torch(numpy_defaults) for key, mapping in self.mappings.items()
        }
        self.defaults |= overrides | {key: fixed.value for key, fixed in self.fixed_values.items()}

        positional_names = positional.split() or [
            keywords_by_name.get(field.name, field.name) for field in fields if not field.kw_only
        ]
        kinds: Values = dict.fromkeys(
            ["params", *positional_names], Parameter.POSITIONAL_OR_KEYWORD
        )
        kinds |= {key: Parameter.KEYWORD_ONLY for key in self.defaults if key not in kinds}
        self.signature = inspect.Signature(
            [
                Parameter(key, kind, default=self.defaults.get(key, Parameter.empty))
                for key, kind in kinds.items()
            ]
        )

    def get_spec_name(self) -> str:
        cls = self.optimizer_class
        return cls.__new__(cls)._spec.name  # a custom class gets its spec in `__new__`

    def bind(self, arguments: tuple[Any, ...], keywords: Values) -> Values:
        """Return the values of `params` and of every keyword in a constructor call."""
        call = self.signature.bind(
            *arguments, **self.convert_to_torch_keywords(keywords, self.defaults)
        )
        call.apply_defaults()
        return call.arguments

    def convert_to_torch_keywords(self, options: Values, defaults: Values) -> Values:
        """Convert NumPy-class names, such as `beta1`, to the torch names that schedulers use."""
        if "groups" in options:
            raise TypeError(
                "groups= is not supported; use torch's parameter groups, as in "
                '[{"params": biases, "weight_decay": 0}, {"params": weights}]'
            )
        options = dict(options)
        for keyword, mapping in self.renamed_mappings.items():
            if specified := {name: options.pop(name) for name in mapping.names if name in options}:
                if keyword in options:
                    raise TypeError(f"{keyword} sets {' and '.join(specified)}, so pass only one")
                values = mapping.convert_from_torch(keyword, defaults[keyword]) | specified
                options[keyword] = mapping.convert_to_torch(values)
        return options

    def check_no_renamed_keys(self, group: Values) -> None:
        """Raise for a key such as `beta1`, which a group would otherwise ignore."""
        for keyword, mapping in self.renamed_mappings.items():
            for name in group.keys() & mapping.names:
                raise ValueError(f"a parameter group holds {name} as {keyword!r}; set that instead")

    def convert_to_hyperparameters(self, keyword: str, value: Any) -> Values:
        """Return the hyperparameters that one item of a parameter group sets."""
        if keyword in self.mappings:
            return self.mappings[keyword].convert_from_torch(keyword, value)
        fixed = self.fixed_values.get(keyword)
        if fixed and (tuple(value) if isinstance(value, list) else value) != fixed.value:
            raise ValueError(
                f"{keyword}={value!r} is not supported; it must be {fixed.value!r}: {fixed.reason}"
            )
        return {}


def _get_default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return Parameter.empty if field.default is dataclasses.MISSING else field.default
