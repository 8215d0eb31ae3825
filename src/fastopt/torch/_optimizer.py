"""The base classes of the optimizers in `fastopt.torch`."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fastopt._config import Values, check_max_lr
from fastopt._engine import conversion, errors
from fastopt._engine.fastopt_core import ParamState
from fastopt._state import averaging
from fastopt._state.optimizer_state import decode_state
from fastopt._types import Array
from fastopt.torch import _checkpoint, _upgrade
from fastopt.torch._engine_client import EngineClient
from fastopt.torch._keywords import KeywordSpec
from fastopt.torch._state import StateKeys
from fastopt.torch._variants import Variant

type Closure = Callable[[], Any] | None

errors.LIBRARY_DIRECTORIES.append(os.path.dirname(torch.__file__) + os.sep)


class Optimizer(torch.optim.Optimizer):
    """Base class of the optimizers in `fastopt.torch`. Use a subclass, or `wrap` to create one.

    ``param_groups`` and ``state`` are torch's ordinary containers, and hold the only copy of the
    hyperparameters and state tensors. Any edit of them takes effect in the next step.

    Parameters
    ----------
    *args, **kwargs
        The parameters and hyperparameters, which each subclass lists in its signature.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Adam([w])
    >>> isinstance(optimizer, fastopt.torch.Optimizer), isinstance(optimizer, torch.optim.Optimizer)
    (True, True)
    """

    _keywords: ClassVar[KeywordSpec]
    _variant: ClassVar[Variant] = Variant()
    _state_keys: ClassVar[StateKeys] = frozendict(step="custom_step")
    _torch_checkpoint_overrides: ClassVar[Mapping[str, Any]] = (
        frozendict()
    )  # of a torch.optim checkpoint
    _client: EngineClient

    def __init_subclass__(cls) -> None:
        """Give each class an `__init__` with the real signature, for `inspect` and `help`."""
        super().__init_subclass__()
        if "_keywords" not in vars(cls):
            return

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)

        self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [self_parameter, *cls._keywords.signature.parameters.values()]
        vars(__init__)["__signature__"] = inspect.Signature(parameters)
        __init__.__qualname__ = f"{cls.__qualname__}.__init__"
        cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            defaults = self._keywords.bind(args, kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        check_max_lr(defaults)
        super().__init__(defaults.pop("params"), defaults)
        _check_not_sharded(self.param_groups)
        self._client = EngineClient(self)
        self._client.synchronize_learning_rates(self)

    def add_param_group(self, param_group: Values) -> None:
        """Add a parameter group. If it raises, the optimizer is unchanged.

        Parameters
        ----------
        param_group : dict
            The tensors under ``"params"``, and any constructor keywords that differ for them.
            It may also set ``"lr_scale"``, a multiplier on the learning rate, and under `Muon` and
            `SOAP` ``"output_axis"``, ``"stacked"`` and ``"as_adam"``.

        Raises
        ------
        TypeError
            If a tensor that requires a gradient has an unsupported device, dtype or layout.
        ValueError
            If a value is invalid, or if the group differs from the others in ``total_steps``,
            ``clip_norm``, ``clip_by``, ``on_nonfinite``, or an ``lr`` that is not a number.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> optimizer = fastopt.torch.SGD([w], lr=0.1)
        >>> optimizer.add_param_group({"params": [torch.zeros(3)], "lr": 0.5})
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.1, 0.5]
        """
        client = getattr(self, "_client", None)
        if client is not None and client.is_lr_dynamic:
            client.synchronize_learning_rates(self)  # which may change the default
        if isinstance(param_group, dict):
            converted = self._keywords.convert_to_torch_keywords(param_group, self.defaults)
            param_group.clear()
            param_group.update(converted)
        super().add_param_group(param_group)
        _drop_duplicates(param_group)
        param_group[_checkpoint.RECORD_KEY] = ""  # distributed checkpoints load only existing keys
        if client is not None:
            try:
                client.add_group(param_group)
            except TypeError, ValueError:
                self.param_groups.pop()
                raise
            if client.is_lr_dynamic:
                client.synchronize_learning_rates(self)

    def step(self, closure: Closure = None) -> Any:
        """Update, in place, every parameter that has a gradient.

        Parameters
        ----------
        closure : callable or None, default None
            Called first, with autograd enabled, to compute the loss and the gradients.

        Returns
        -------
        object
            What `closure` returned, or None.

        Raises
        ------
        TypeError
            If a parameter with a gradient has an unsupported device, dtype or layout.
        ValueError
            If an edit has made ``param_groups`` or ``state`` invalid.
        FloatingPointError
            If a gradient is not finite and ``on_nonfinite="raise"``.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> optimizer = fastopt.torch.SGD([w], lr=0.5)
        >>> w.grad = torch.tensor([4.0, -0.5])
        >>> optimizer.step()
        >>> w
        tensor([-2.0000,  0.2500])
        """
        has_hooks = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or is_dynamo_compiling()
            or profiler._is_profiler_enabled
        )
        if has_hooks and type(self).step is Optimizer.step:  # torch wraps an override
            return _step_with_hooks(self) if closure is None else _step_with_hooks(self, closure)
        return self._step(closure)

    # Stops torch from wrapping `step` for hooks and profiling, which costs more than a small step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Closure = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._client.step(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of all parameters.

        Parameters
        ----------
        set_to_none : bool, default True
            Set each gradient to None, so that `step` skips its parameter until the next backward
            pass. If False, fill the gradients with zeros.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> w.grad = torch.ones(2)
        >>> fastopt.torch.SGD([w]).zero_grad()
        >>> w.grad is None
        True
        """
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @property
    def current_lr(self) -> float:
        """The largest learning rate that a group will use in the next step, before ``lr_scale``.

        It includes the effects of ``"auto"``, ``total_steps`` and any scheduler.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> fastopt.torch.SGD([w], lr=lambda steps: 0.5 / (1 + steps)).current_lr
        0.5
        """
        self._client.synchronize(self)
        return self._client.compute_next_lr()

    @property
    def last_norm(self) -> float | None:
        """The norm of the last step's gradients before clipping, or None if it was not computed.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> optimizer = fastopt.torch.SGD([w], clip_norm=1.0)
        >>> w.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> optimizer.last_norm
        5.0
        """
        return self._client.engine.last_norm

    def state_dict(self) -> Values:
        """Return a checkpoint that ``torch.save`` can store and ``torch.load`` accepts by default.

        Returns
        -------
        dict
            ``"state"`` and ``"param_groups"``, as in torch, but with copies of the tensors. Each
            group has a JSON string under ``"fastopt"``, with the step count and the state of
            ``lr="auto"``. A callable ``lr`` or ``decay_mask`` is omitted.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> optimizer = fastopt.torch.Adam([w])
        >>> w.grad = torch.ones(2)
        >>> optimizer.step()
        >>> sorted(optimizer.state_dict()["state"][0])
        ['exp_avg', 'exp_avg_sq', 'step']
        """
        self._client.synchronize(self)
        with self.register_state_dict_post_hook(
            lambda _, saved: _checkpoint.add_records(saved, self), prepend=True
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: Values) -> None:
        """Restore the state and hyperparameters. If it raises, the optimizer is unchanged.

        A callable ``lr`` is kept, and so is a ``decay_mask`` if the checkpoint was saved with one.

        Parameters
        ----------
        state_dict : dict
            The result of `state_dict`, from this class or from the same class in `torch.optim`.

        Raises
        ------
        ValueError
            If the checkpoint is from another optimizer, or does not match the parameters.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(2)
        >>> optimizer = fastopt.torch.Adam([w])
        >>> optimizer.load_state_dict(torch.optim.Adam([w], lr=0.5).state_dict())
        >>> optimizer.current_lr
        0.5
        """
        old_groups, old_state = self.param_groups, self.state
        self._client.synchronize_learning_rates(self)
        old_lr = self._client.groups[0].lr.source
        saved: Values = {}
        records: list[Values] | None = None

        def extract_state(_: object, state_dict: Values) -> Values:
            nonlocal records
            state_dict = _upgrade.upgrade_state_dict(state_dict)
            records = _checkpoint.read_records(state_dict, self)
            saved.update(state_dict)  # torch would round all state to the parameters' dtypes
            return {**state_dict, "state": {}}

        def restore_state(_: object) -> None:
            try:
                for group, old_group in zip(self.param_groups, old_groups, strict=True):
                    group.update({key: old_group[key] for key in self.defaults if key not in group})
                    group.update(self._torch_checkpoint_overrides if records is None else {})
                self.state = defaultdict(dict, _checkpoint.copy_entries(saved, self.param_groups))
                lr_function = old_lr if callable(old_lr) else None
                client = _checkpoint.restore_client(self, records, lr_function)
                if records is None:
                    _checkpoint.check_torch_state(client, self.state)
            except BaseException:
                self.param_groups, self.state = old_groups, old_state
                raise
            self._client = client

        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> Values:
        self._client.synchronize(self)
        records = _checkpoint.make_records(
            self, self._client.numpy_optimizer._get_other_attributes()
        )
        return {**super().__getstate__(), "records": records}

    def __setstate__(self, state: Values) -> None:
        """torch's `load_state_dict` calls this too, with no records."""
        state = {"state": defaultdict(dict), **state}
        records, version_4 = state.pop("records", None), state.pop("own", None)
        super().__setstate__(state)
        if version_4 is not None:
            records = _upgrade.upgrade_pickle_4(self, version_4[0])
        if records is not None:
            self._client = _checkpoint.restore_client(self, records)


def _check_not_sharded(groups: list[Values]) -> None:
    """Inspect the call stack, because ZeroRedundancyOptimizer does not mark its shards."""
    first = groups[0]
    if not (isinstance(first["lr"], str) or (first["clip_norm"] and first["clip_by"] == "all")):
        return
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").endswith(".zero_redundancy_optimizer"):
            raise ValueError(
                'lr="auto" and clip_norm need all gradients, but ZeroRedundancyOptimizer gives '
                "each rank's optimizer one shard; pass a number as lr, and clip with "
                "torch.nn.utils.clip_grad_norm_"
            )


@_disable_dynamo
@Optimizer.profile_hook_step
def _step_with_hooks(optimizer: Optimizer, closure: Closure = None) -> Any:
    return optimizer._step(closure)


def _drop_duplicates(group: Values) -> None:
    """Update a tied weight once, even if it is listed twice. torch has already warned of it."""
    first_indices: dict[torch.Tensor, int] = {}
    for index, param in enumerate(group["params"]):
        first_indices.setdefault(param, index)
    for key in group.keys() & {"params", "param_names"}:
        group[key] = [group[key][index] for index in first_indices.values()]


class ScheduleFreeBase(Optimizer):
    """Base class of schedule-free optimizers. The groups store the mode, so checkpoints do."""

    def train(self) -> None:
        """Restore the training weights after `eval`. A new optimizer is in training mode.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(1)
        >>> optimizer = fastopt.torch.ScheduleFreeAdamW([w], lr=0.1)
        >>> for _ in range(3):
        ...     w.grad = torch.ones(1)
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> optimizer.train()
        >>> w
        tensor([-0.2100])
        """
        self._set_mode(train_mode=True)

    def eval(self) -> None:
        """Put the averaged weights into the parameters, for evaluation or export.

        `step` raises RuntimeError until `train` is called.

        Examples
        --------
        >>> import torch
        >>> w = torch.zeros(1)
        >>> optimizer = fastopt.torch.ScheduleFreeAdamW([w], lr=0.1)
        >>> for _ in range(3):
        ...     w.grad = torch.ones(1)
        ...     optimizer.step()
        >>> w
        tensor([-0.2100])
        >>> optimizer.eval()
        >>> w
        tensor([-0.2000])
        """
        self._set_mode(train_mode=False)

    def _set_mode(self, train_mode: bool) -> None:
        if self._is_training() == train_mode:
            return
        self._client.synchronize(self)
        for param, state in zip(self._client.params, self._client.states, strict=True):
            if param is not None and state.steps:
                if not train_mode:
                    _commit_weight_edits(param.array, state)
                shift = averaging.compute_average_shift(state, decode_state(state)["offset"])
                param.array += -shift if train_mode else shift
                increment_version(param.tensor)
        for group in self.param_groups:
            group["train_mode"] = train_mode

    def _is_training(self) -> bool:
        return bool(self.param_groups[0].get("train_mode", True))

    def _step(self, closure: Closure = None) -> Any:
        if not self._is_training():
            raise RuntimeError("cannot call step() in eval mode; call optimizer.train() first")
        return super()._step(closure)


def _commit_weight_edits(weights: Array, state: ParamState) -> None:
    """Fold a projection or other edit since the last step into the state, as the next step would.

    `train()` needs the resulting offset, and cannot recompute it from the averaged weights.
    """
    if "last_weights" in state.arrays:  # absent before format 5
        stored, offset = state.arrays["offset"], averaging.compute_offset(state, weights)
        stored[...] = conversion.convert_state(offset, weights.dtype, stored.dtype)
        state.arrays["last_weights"][...] = weights
