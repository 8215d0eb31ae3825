"""The base class of every optimizer."""

import copyreg
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fastopt import _custom
from fastopt._config import (
    DefaultEps,
    OptimizerConfig,
    Values,
    check_fixed_values,
    check_max_lr,
    has_decay_flags,
    warn_missing_function,
)
from fastopt._engine import containers, errors
from fastopt._engine.fastopt_core import (
    OptimizerBase,
    ParamGroup,
    ParamState,
    build_param_treedef,
)
from fastopt._presets import Presets, format_unknown_keyword, is_built_in
from fastopt._spec import Bound, Length, NonNegative, OptimizerSpec, fused, install_spec
from fastopt._state import adapt, checkpoint
from fastopt._state.entries import Entries
from fastopt._state.optimizer_state import (
    EMPTY_STATE,
    OptimizerState,
    apply_decay_mask,
    copy_param_state,
)
from fastopt._types import Array, Arrays

# An attribute has the type that was last assigned, which no annotation can express. With Any in
# place of the schedule and of None, mypy accepts both `opt.lr /= 10` and `{**opt.groups}`.
LearningRate = float | Any
Groups = Mapping[str, Mapping[str, Any]] | Any


@fused("descent", lr_factor=0)
@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Optimizer(OptimizerBase):
    """Base class of all optimizers. Subclass it and override `direction` for a custom optimizer.

    Every hyperparameter is an attribute that can be assigned between steps, and is validated on
    assignment. A step applies, in order: ``grad_scale``, `clip_value`, `clip_norm`, L2 decay, and
    the update rule together with decoupled decay.

    Parameters
    ----------
    lr : float, callable or "auto"
        Learning rate, finite and >= 0. A callable is a schedule: it maps the number of completed
        steps, starting at 0, to the learning rate. ``"auto"`` estimates the learning rate from
        the weights and gradients during training.
    total_steps : int or None, default None
        Decay the learning rate linearly to 0 over this many steps. A numeric `lr` also warms up
        over the first 5% of them, unless the optimizer has its own ``warmup_steps``. It cannot be
        combined with a callable `lr`.
    max_lr : float or None, default None
        Upper bound on the learning rate that ``lr="auto"`` selects, before any ``lr_scale``.
    clip_value : float or None, default None
        Clamp each gradient element to ``[-clip_value, clip_value]``. None or inf disables it.
    clip_norm : float or None, default None
        Multiply the gradients by ``min(1, clip_norm / norm)``, where ``norm`` is their Euclidean
        norm. It costs one more pass over the gradients. None or inf disables it.
    clip_by : {"all", "each"}, default "all"
        Whether `clip_norm` bounds the global norm of all gradients, or the norm of each one.
    weight_decay : float, default 0.0
        Weight decay coefficient, finite and >= 0.
    decay_mode : {"decoupled", "l2"}, default "decoupled"
        ``"decoupled"`` subtracts ``lr * weight_decay * w`` together with the update, as in AdamW.
        ``"l2"`` adds ``weight_decay * w`` to the gradient.
    decay_mask : callable or None, default None
        ``decay_mask(key, param)`` returns whether weight decay applies to a parameter, and is
        called once for each. ``key`` is the parameter's key, field name or index in its innermost
        container, or None for a single array. An excluded parameter never decays in any group.
    on_nonfinite : {"warn", "raise", "skip"}, default "warn"
        How to handle a gradient that is not finite or whose update would overflow. ``"warn"``
        skips the affected elements (the whole step, with `clip_norm`) and emits a RuntimeWarning.
        ``"raise"`` raises FloatingPointError and ``"skip"`` skips the step silently; both cost one
        more pass over the gradients, and leave the weights and the state unchanged.
    groups : mapping or None, default None
        Parameter groups, such as ``{"*.bias": {"weight_decay": 0}}``. Each key is an ``fnmatch``
        pattern on a parameter's dotted path. Each value overrides ``lr_scale`` (a multiplier on
        the learning rate), `weight_decay`, `clip_value` or numeric hyperparameters of the update
        rule. All matching patterns apply, and later ones take precedence.
    state_dtype : {None, "bfloat16"}, default None
        ``"bfloat16"`` stores the optimizer state in 2 bytes per element, with unbiased
        rounding. None uses the parameter's dtype.
    allow_complex : bool, default True
        Whether complex parameters are accepted, and updated as pairs of real numbers. ``like``
        sets it to False if the other library updates complex numbers differently.

    Examples
    --------
    >>> import dataclasses
    >>> @dataclasses.dataclass
    ... class SignSGD(fastopt.Optimizer):
    ...     lr: float = 0.1
    ...
    ...     def direction(self, w, g, state, t):
    ...         return np.sign(g), {}
    >>> w = np.zeros(2)
    >>> SignSGD().step(w, np.array([3.0, -0.5]))
    >>> w
    array([-0.1,  0.1])
    """

    lr: LearningRate
    _: dataclasses.KW_ONLY
    total_steps: Length = None
    max_lr: Bound = None
    clip_value: Bound = None
    clip_norm: Bound = None
    clip_by: Literal["all", "each"] = "all"
    weight_decay: NonNegative = 0.0
    decay_mode: Literal["decoupled", "l2"] = "decoupled"
    decay_mask: Callable[[Any, Array], Any] | None = None
    on_nonfinite: Literal["warn", "raise", "skip"] = "warn"
    groups: Groups = None
    state_dtype: Literal[None, "bfloat16"] = None
    allow_complex: bool = True

    _spec: ClassVar[OptimizerSpec]
    _presets: ClassVar[Presets] = Presets()

    def initial_state(self, w: Array) -> Mapping[str, Any]:
        """Return the state of one parameter before its first step. Override in a custom optimizer.

        Parameters
        ----------
        w : ndarray
            The parameter, read-only.

        Returns
        -------
        mapping of str to array_like
            Named arrays of any shape, and of any numeric dtype except uint16 and uint32. A scalar
            becomes a 0-d array. The default is no state.

        Examples
        --------
        >>> class HeavyBall(fastopt.Optimizer):
        ...     def initial_state(self, w):
        ...         return {"v": np.zeros_like(w)}
        ...
        ...     def direction(self, w, g, state, t):
        ...         v = 0.5 * state["v"] + g
        ...         return v, {"v": v}
        >>> w, opt = np.zeros(1), HeavyBall(lr=1.0)
        >>> for _ in range(2):
        ...     opt.step(w, np.ones(1))
        >>> w
        array([-2.5])
        """
        return {}

    def direction(self, w: Array, g: Array, state: Arrays, t: int) -> tuple[Any, Mapping[str, Any]]:
        """Return the update direction and the new state. Override in a custom optimizer.

        fastopt then applies ``w -= lr * direction``, with any decoupled weight decay. Inside this
        method, hyperparameter attributes have the values of the parameter's group, and
        `current_lr` includes its ``lr_scale``. If it raises, no weight or state changes.

        Parameters
        ----------
        w : ndarray
            The parameter, read-only.
        g : ndarray
            Its gradient after scaling, clipping and L2 decay, read-only.
        state : dict of str to ndarray
            Read-only arrays from the previous call, or from `initial_state`.
        t : int
            The parameter's step count, starting at 1.

        Returns
        -------
        direction : array_like
            An array with the shape of `w`.
        state : mapping of str to array_like
            The new state, with the same names and shapes as `state`.

        Examples
        --------
        >>> class NormalizedSGD(fastopt.Optimizer):
        ...     def direction(self, w, g, state, t):
        ...         return g / np.linalg.norm(g), {}
        >>> w = np.zeros(2)
        >>> NormalizedSGD(lr=1.0).step(w, np.array([3.0, 4.0]))
        >>> w
        array([-0.6, -0.8])
        """
        raise NotImplementedError(f"{type(self).__name__} uses a fused kernel, not direction()")

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if "_spec" not in vars(cls):  # deferred, because class decorators may add fields
            install_spec(cls, _custom.build_spec(cls, Optimizer))
        if is_built_in(cls):
            if arguments and _is_param_container(arguments[0]):
                raise TypeError(
                    f"{cls.__name__} takes the learning rate first, and no parameters; pass those "
                    "to step(params, grads)"
                )
            if unknown := [name for name in keywords if name not in cls.__dataclass_fields__]:
                raise TypeError(format_unknown_keyword(cls, unknown[0]))
        return OptimizerBase.__new__(cls)

    def __post_init__(self) -> None:
        self._validate_hyperparameters()

    def _validate_hyperparameters(self) -> None:
        if self._spec.name == Optimizer._spec.name:
            raise TypeError(
                f"{type(self).__name__} has no update rule; use a built-in optimizer such as "
                "Adam, or define direction(self, w, g, state, t) in a subclass of Optimizer"
            )
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        values = {field.name: getattr(self, field.name) for field in fields}
        if isinstance(eps := values.get("eps"), DefaultEps) and eps.spec_name == self._spec.name:
            values["eps"] = None
        config = OptimizerConfig(self._spec, values)
        check_max_lr(values)
        self._commit(config)

    if not TYPE_CHECKING:  # a visible __setattr__ makes mypy accept any attribute name

        def __setattr__(self, name: str, value: Any) -> None:
            if self._adjust(name, value):
                return
            try:
                object.__setattr__(self, name, value)
            except AttributeError:
                if hasattr(self, name):
                    raise
                raise AttributeError(format_unknown_keyword(type(self), name)) from None

    def _assign(self, name: str, value: Any) -> None:
        if not self._is_validated:
            self._unvalidated_values[name] = value
            return
        old = self._config
        new = old.replace({name: value})
        if self.steps:
            check_fixed_values(old, new)
        if name == "groups" and self._engine.treedef is not None:
            new.resolve_groups(self._engine.treedef)  # raises if a pattern matches no parameter

        def compute_changed_state() -> OptimizerState | None:
            before = self._get_state()
            after = before.without_decay_flags() if name == "decay_mask" else before
            after = after.conform_to(new)
            return None if after is before else after

        if name == "decay_mask" or (
            not new.has_same_storage(old) and compute_changed_state() is not None
        ):
            self._change_state(lambda: self._commit(new, compute_changed_state()))
        else:
            self._commit(new)

    def _build_engine_configuration(self, params: Any) -> tuple[Any, ...]:
        config, treedef, states = self._config, self._engine.treedef, self._engine.states
        if treedef is None:
            treedef = build_param_treedef(params, "params")
            states = [ParamState() for _ in range(treedef.size)]
        elif not treedef.matches(params):  # same paths, different container types
            previous, treedef = treedef, build_param_treedef(params, "params")
            states = containers.reorder_leaves(states, previous, treedef, ParamState)
        groups, group_indices = config.resolve_groups(treedef)
        pending_mask_indices = None
        if (mask := config.get_mask(states)) is not None:
            states, pending_mask_indices = apply_decay_mask(mask, treedef, params, states)
        return config.options, treedef, groups, group_indices, states, pending_mask_indices

    def _convert_to_storage(self, arrays: Arrays, state: ParamState, group: ParamGroup) -> Arrays:
        return _custom.convert_arrays_to_storage(arrays, state, group, self._spec)

    def _make_initial_arrays(self, group: ParamGroup, w: Array, name: object) -> Arrays:
        return _custom.make_initial_arrays(self, group, w, name)

    def _get_state(self) -> OptimizerState:
        return OptimizerState(*self._engine.get_state())

    def _change_state(self, action: Callable[[], None]) -> None:
        if self._averaged_identities is not None:
            raise errors.make_averaging_error("change the optimizer's state")
        self._engine.run_exclusive(action)

    def _get_other_attributes(self) -> Values:
        """Return the instance attributes that are not hyperparameters."""
        slots = copyreg._slotnames(type(self))  # type: ignore[attr-defined]
        return {
            name: getattr(self, name)
            for name in (*getattr(self, "__dict__", ()), *slots)
            if name not in self.__dataclass_fields__ and hasattr(self, name)
        }

    @classmethod
    def like(cls, library: str, /, **keywords: Any) -> Self:
        """Create this optimizer with the formula and the defaults of another library.

        Parameters
        ----------
        library : {"torch", "optax", "keras", "sklearn", "textbook"}
            The library to match. ``"textbook"`` selects the constants that courses teach.
        **keywords
            Hyperparameters that override the preset, under their fastopt names.

        Returns
        -------
        Optimizer

        Raises
        ------
        ValueError
            If the library lacks this optimizer, or fastopt cannot reproduce its formula.
        TypeError
            If a keyword is unknown. The message gives the equivalent of a library's own keyword.

        Examples
        --------
        >>> fastopt.Adam.like("torch", lr=0.01)
        Adam(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-08, decay_mode='l2', eps_mode='outside')
        """
        return cls(**cls._presets.resolve_keywords(cls, library, keywords))

    @property
    def current_lr(self) -> float:
        """The learning rate of the next step, before any group's ``lr_scale``.

        With ``lr="auto"``, it is the geometric mean over the parameters, weighted by their size.
        """
        view = self._view
        if view.lr is not None and view.thread == threading.get_ident():
            return float(view.lr)
        return self._engine.compute_next_lr(self._config.options)

    def state_of(self, *path: Hashable) -> dict[str, Any]:
        """Return a copy of one parameter's optimizer state.

        Parameters
        ----------
        *path : hashable
            The keys and indices that lead to the parameter, as in ``state_of("layers", 0, "W")``.
            Empty for a single array.

        Returns
        -------
        dict
            Each state array by name, and the parameter's step count under ``"steps"``.

        Examples
        --------
        >>> params, opt = {"w": np.zeros(2)}, fastopt.Adam()
        >>> opt.step(params, {"w": np.ones(2)})
        >>> state = opt.state_of("w")
        >>> state["velocity"], state["steps"]
        (array([0.1, 0.1]), 1)
        """
        return self._engine.run_exclusive(
            lambda: copy_param_state(self._get_state(), path), is_read_only=True
        )

    def reset(self) -> None:
        """Discard the state, the step counts and the parameter structure. Keep the hyperparameters.

        Examples
        --------
        >>> params, opt = {"w": np.zeros(2)}, fastopt.Adam()
        >>> opt.step(params, {"w": np.ones(2)})
        >>> opt.reset()
        >>> opt.steps
        0
        """
        if self.decay_mask is None and has_decay_flags(self._engine.states):
            warn_missing_function("a decay_mask", "every parameter decays after a reset")
        self._change_state(lambda: self._commit(None, EMPTY_STATE))

    def adapt(
        self, params: Any, *, rows: Mapping[str, ArrayLike] | ArrayLike | None = None
    ) -> None:
        """Transfer the state to parameters whose structure, shapes or dtypes have changed.

        Each parameter gets its state from the first of these cases that applies:

        1. An array that has been stepped keeps its state, whatever its new path.
        2. Another array takes the state of its path, unless that state moved with its array. The
           state is converted to the new dtype. If the first axis has grown, the existing rows keep
           their state.
        3. Anything else is reinitialized. A warning is emitted if that discards the state of an
           array that has grown, or if no state is kept at all.

        Parameters
        ----------
        params : ndarray or container of ndarray
            The new parameters.
        rows : mapping of str to array_like, array_like or None, default None
            Row indices by dotted path, for arrays whose rows were pruned, copied or reordered. New
            row ``i`` takes the state of old row ``index[i]``, and -1 reinitializes it. If `params`
            is a single array, pass the index array itself.

        Notes
        -----
        New rows share the step count of their array, so they get no bias correction of their own.
        Assign any new ``groups`` after this call.

        A loaded or copied optimizer has not seen the arrays, and can match them only by path. It
        raises ValueError for a list whose length has changed, if the items are ambiguous. To avoid
        that, also call `adapt` before changing the list.

        Examples
        --------
        >>> params, opt = {"points": np.zeros(3)}, fastopt.Adam()
        >>> opt.step(params, {"points": np.array([1.0, 2.0, 3.0])})
        >>> keep = np.array([2, 0])
        >>> params["points"] = params["points"][keep]
        >>> opt.adapt(params, rows={"points": keep})
        >>> opt.state_of("points")["velocity"]
        array([0.3, 0.1])
        """

        def commit_adapted_state() -> None:
            old, config = self._get_state(), self._config
            self._commit(
                None, adapt.adapt_state(old, config, self._make_initial_arrays, params, rows)
            )

        self._change_state(commit_adapted_state)

    def state_dict(self, prefix: str = "") -> Arrays:
        """Return a checkpoint of the state and the hyperparameters, excluding functions.

        Parameters
        ----------
        prefix : str, default ""
            Prepended to each key, so that several optimizers can share a file.

        Returns
        -------
        dict of str to ndarray
            Copies, which ``np.savez`` stores without pickling.

        Examples
        --------
        >>> params, opt = {"w": np.zeros(2)}, fastopt.Adam()
        >>> opt.step(params, {"w": np.ones(2)})
        >>> np.savez("run.npz", **params, **opt.state_dict(prefix="adam/"))
        """
        entries, tree, _, attributes = Optimizer.__getstate__(self)
        text = checkpoint.dump_as_text(self._config, attributes, tree)
        return {prefix + key: array for key, array in {**entries, **text}.items()}

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Restore the state and the hyperparameters from a checkpoint.

        It warns if that overrides a non-default hyperparameter other than ``lr``. This optimizer's
        schedule and ``decay_mask`` are kept. If it raises, nothing has changed.

        Parameters
        ----------
        state : mapping
            The result of `state_dict`, or of ``np.load`` on a saved one. Other keys are ignored.
        prefix : str, default ""
            The prefix that was passed to `state_dict`.

        Raises
        ------
        ValueError
            If the checkpoint is invalid, is from another optimizer, or has a newer format.

        Examples
        --------
        >>> params, opt = {"w": np.zeros(2)}, fastopt.Adam()
        >>> opt.step(params, {"w": np.ones(2)})
        >>> resumed = fastopt.Adam()
        >>> resumed.load_state_dict(opt.state_dict())
        >>> resumed.steps
        1
        """
        entries = Entries(state, prefix)

        def commit_checkpoint() -> None:
            old = self._config
            new, saved = checkpoint.load(entries, old, self._get_state(), self._make_initial_arrays)
            checkpoint.warn_overridden_values(dataclasses.fields(self), old, new)
            self._commit(new, saved, entries["attributes"])

        self._change_state(commit_checkpoint)

    def __reduce__(self) -> tuple[Any, ...]:
        state = Optimizer.__getstate__(self)
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __getstate__(self) -> tuple[Arrays, Any, Values, Values]:
        """Return the checkpoint entries, containers, hyperparameters and other attributes."""
        if self._averaged_identities is not None:
            raise errors.make_averaging_error("save or copy the optimizer")
        entries, tree = self._engine.run_exclusive(
            lambda: checkpoint.dump(self._config, self._get_state()), is_read_only=True
        )
        return entries, tree, self._config.get_specified_values(), self._get_other_attributes()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arrays, tree, values, attributes = state
        self._commit(*checkpoint.load_pickled(arrays, tree, values, self._spec), attributes)

    def __repr__(self) -> str:
        fields = self.__dataclass_fields__
        arguments = [
            f"{name}={value!r}"
            for name, value in self._config.get_effective_values().items()
            if not fields[name].kw_only or value != fields[name].default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


# `inspect.signature` prefers __new__ to __init__, and would report (*arguments, **keywords).
Optimizer.__new__.__wrapped__ = Optimizer.__init__  # type: ignore[attr-defined]


def _is_param_container(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    is_dataclass = dataclasses.is_dataclass(value) and not callable(value)
    return is_dataclass or isinstance(value, (list, tuple, Mapping, Iterator, ValuesView))
