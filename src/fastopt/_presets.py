"""Presets for `Optimizer.like`, and error messages for other libraries' keywords."""

import dataclasses
import difflib
from typing import Any, NamedTuple

LIBRARIES = "textbook", "torch", "optax", "keras", "sklearn"

# Options whose behavior differs from that of the library, with the reason.
UNSUPPORTED_OPTIONS = {
    ("optax", "amsgrad"): "optax takes the maximum after bias correction, and fastopt before it",
    ("sklearn", "amsgrad"): "scikit-learn has no AMSGrad",
    ("sklearn", "weight_decay"): "scikit-learn adds its penalty, alpha, to the loss instead",
}

# Other libraries' keywords, mapped to the fastopt keywords with the same meaning.
EQUIVALENT_KEYWORDS = {
    "learning_rate learning_rate_init step_size stepsize": "lr",
    "betas": "beta1 beta2",
    "b1 beta_1": "beta1",
    "b2 beta_2": "beta2",
    "initial_accumulator_value initial_scale": "initial",
    "nesterovs_momentum": "nesterov",
    "clipvalue": "clip_value",
    "global_clipnorm max_norm": "clip_norm",
}


class KeywordHint(NamedTuple):
    """Migration advice for keywords that need more than renaming."""

    keywords: str
    advice: str
    optimizers: str = ""  # space-separated class names; empty means all
    library: str = ""  # set if the keyword has different meanings in different libraries


FORM_ADVICE = (
    'with form="sum" for PyTorch\'s and optax\'s formula and form="scaled" for Keras\'s and '
    "scikit-learn's, as Momentum.like(library) sets it"
)
LR_DECAY_ADVICE = "pass lr=lambda steps: initial_lr / (1 + decay * steps)"
OPTIMIZERS_WITH_EPS_MODE = "RMSProp Adagrad Adam Adamax NAdam RAdam"

KEYWORD_HINTS = [
    KeywordHint("alpha", "in textbooks it is the learning rate, lr", library="textbook"),
    KeywordHint("alpha", "in PyTorch it is what fastopt calls beta", "RMSProp", "torch"),
    KeywordHint(
        "alpha",
        "in scikit-learn it is an L2 penalty: add alpha * W / batch_size to the gradient of each "
        "weight matrix W, or use the estimators in fastopt.sklearn",
        "SGD Momentum Adam",
        "sklearn",
    ),
    KeywordHint("decay", "in optax it is what fastopt calls beta", "RMSProp", "optax"),
    KeywordHint(
        "decay",
        f"Keras 3 ignores it, and earlier versions decay the learning rate: {LR_DECAY_ADVICE}",
        library="keras",
    ),
    KeywordHint("lr_decay", LR_DECAY_ADVICE, "Adagrad"),
    KeywordHint("rho", "fastopt calls it beta", "RMSProp Adadelta"),
    KeywordHint("momentum", f"use Momentum(lr, beta=...), {FORM_ADVICE}", "SGD"),
    KeywordHint("momentum", f"fastopt calls it beta, {FORM_ADVICE}", "Momentum"),
    KeywordHint("momentum", "fastopt calls it beta", "Muon"),
    KeywordHint("nesterov nesterovs_momentum", "use Momentum(nesterov=True)", "SGD"),
    KeywordHint("nesterov", 'use NAdam.like("optax")', "Adam"),
    KeywordHint(
        "epsilon",
        "fastopt calls it eps, and like(library) puts it where that library does",
        OPTIMIZERS_WITH_EPS_MODE,
    ),
    KeywordHint("epsilon", "fastopt calls it eps", "Adadelta"),
    KeywordHint(
        "eps_in_sqrt", 'pass eps_mode="inside" for True, and "outside" for False', "RMSProp"
    ),
    KeywordHint(
        "eps_root",
        'fastopt has a single eps, which eps_mode="inside" puts under the root',
        "Adam NAdam RAdam",
    ),
    KeywordHint("clipnorm", 'pass it as clip_norm, with clip_by="each"'),
    KeywordHint(
        "decoupled_weight_decay", 'pass decay_mode="decoupled" for True, and "l2" for False'
    ),
    KeywordHint("mask weight_decay_mask", "pass a function f(key, param) as decay_mask"),
    KeywordHint("param_groups", "pass groups, which chooses parameters by patterns on their paths"),
    KeywordHint("mu_dtype accumulator_dtype", "state_dtype is the nearest, and covers every state"),
    KeywordHint("use_ema ema_momentum", "keep an average of the weights with fastopt.ewma_step"),
    KeywordHint("maximize", "use step(params, grads, grad_scale=-1)"),
    KeywordHint("params", "pass them to step(params, grads)"),
]


class Presets:
    """The keywords that reproduce each library's version of one optimizer.

    A string instead of keywords is the reason why that library's version is unsupported.
    """

    def __init__(self, **by_library: dict[str, Any] | str) -> None:
        self.by_library = {
            name: preset for name, preset in by_library.items() if not isinstance(preset, str)
        }
        self.unsupported_reasons = {
            name: preset for name, preset in by_library.items() if isinstance(preset, str)
        }

    def resolve_keywords(
        self, cls: type[Any], library: str, overrides: dict[str, Any]
    ) -> dict[str, Any]:
        optimizer_name = cls._spec.name
        if library not in LIBRARIES:
            known = ", ".join(LIBRARIES)
            raise ValueError(f"unknown library {library!r}; expected one of {known}")
        if library in self.unsupported_reasons:
            reason = self.unsupported_reasons[library]
            raise ValueError(f"{optimizer_name}.like({library!r}) is unsupported: {reason}")
        if not self.by_library:
            raise ValueError(f"{optimizer_name} has no presets, so call its constructor instead")
        if library not in self.by_library:
            others = ", ".join([*self.by_library, *self.unsupported_reasons])
            raise ValueError(
                f"{library} has no {optimizer_name}; the libraries that do are {others}"
            )
        for name, value in overrides.items():
            if (library, name) in UNSUPPORTED_OPTIONS and value:
                reason = UNSUPPORTED_OPTIONS[library, name]
                raise ValueError(
                    f"{optimizer_name}.like({library!r}) does not support {name}: {reason}"
                )
            if is_built_in(cls) and name not in _list_hyperparameters(cls):
                raise TypeError(format_unknown_keyword(cls, name, library))
        return {**self.by_library[library], **overrides}


def make_unsupported_presets(reason: str) -> Presets:
    """Return presets under which `like` raises ValueError with `reason` for every library."""
    return Presets(**dict.fromkeys(LIBRARIES, reason))


def is_built_in(cls: type[Any]) -> bool:
    """Return False for a user's subclass, which may override the constructor or `step`."""
    return cls.__module__.startswith("fastopt.")


def format_unknown_keyword(cls: type[Any], name: str, library: str = "") -> str:
    """Return the error message for the unknown hyperparameter `name`, with alternatives."""
    fields = _list_hyperparameters(cls)
    equivalents = next(
        (
            equivalents.split()
            for foreign_names, equivalents in EQUIVALENT_KEYWORDS.items()
            if name in foreign_names.split()
        ),
        [],
    )
    hints = [hint for hint in KEYWORD_HINTS if name in hint.keywords.split()]
    if equivalents and set(equivalents) <= set(fields):
        advice = f"fastopt calls it {' and '.join(equivalents)}"
    elif applicable := [hint.advice for hint in hints if _is_applicable(hint, cls, library)]:
        advice = "; ".join(applicable)
    else:
        # Another library's keyword is not a typo, so a close match would mislead.
        close_matches = [] if equivalents or hints else difflib.get_close_matches(name, fields)
        advice = f"it has {', '.join(close_matches or fields)}"
    return f"{cls.__name__} has no hyperparameter {name!r}; {advice}"


def _list_hyperparameters(cls: type[Any]) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def _is_applicable(hint: KeywordHint, cls: type[Any], library: str) -> bool:
    if library and hint.library and library != hint.library:
        return False
    return not hint.optimizers or any(
        base.__name__ in hint.optimizers.split() for base in cls.__mro__
    )
