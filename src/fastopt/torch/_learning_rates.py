"""Interprets `group["lr"]`, which the user, a scheduler and the optimizer may all write."""

from dataclasses import dataclass
from typing import Any

from fastopt._config import Values
from fastopt._engine.fastopt_core import NONNEGATIVE, WARMUP_FRACTION, Engine, StepOptions
from fastopt.torch._group_snapshot import to_plain_value

MAX_SCHEDULER_FACTOR = 2  # a larger one is more likely a number that the user has assigned


@dataclass(slots=True)
class GroupLr:
    """The engine's learning rate is "auto", a function, or else 1 times the `total_steps` factor.

    If it is dynamic, `group["lr"]` displays the result until a scheduler is attached.
    """

    source: Any  # a number, "auto" or a function
    displayed: float | None = None  # recognized by identity, so an equal number counts as assigned
    scheduler_factor: float = 1.0
    has_scheduler: bool = False
    has_applied_scale: bool = False  # whether the scheduler multiplies by `lr_scale` itself

    def get_multiplier(self) -> float:
        """Return what multiplies the engine's learning rate, before `lr_scale`."""
        return self.scheduler_factor * (self.source if is_number(self.source) else 1.0)

    def detect_scheduler(self, group: Values, has_torch_scheduler: bool, is_dynamic: bool) -> None:
        """Call this when "initial_lr" appears, which every scheduler but ReduceLROnPlateau sets."""
        if is_dynamic and "min_lr" in group:
            raise ValueError(
                'OneCycleLR sets absolute learning rates, so it cannot scale "auto", a function or '
                "total_steps; remove either those or the torch scheduler"
            )
        if self.displayed is not None and group["initial_lr"] is not self.displayed:
            self.source = NONNEGATIVE.validate("initial_lr", group["initial_lr"])
        self.has_scheduler, self.displayed = True, None
        self.has_applied_scale = not has_torch_scheduler  # as timm's schedulers do

    def read_dynamic_lr(self, group: Values, engine: Engine, schedule_options: StepOptions) -> None:
        """`schedule_options` has lr=1, so its learning rate is the `total_steps` factor."""
        value = to_plain_value(group["lr"])
        if value is self.displayed:
            self.scheduler_factor = 1.0
        elif not is_number(value):
            self.source, self.scheduler_factor = value, 1.0
        elif self.has_scheduler:
            initial_lr = float(group["initial_lr"])
            factor = NONNEGATIVE.validate("lr", value) / (initial_lr or 1.0)
            if self.source == "auto" and factor > MAX_SCHEDULER_FACTOR:
                raise ValueError(
                    f'group["lr"] is {factor:.3g} times its "initial_lr", and under a scheduler '
                    'that factor multiplies lr="auto"; to assign a number, make a new optimizer, '
                    'and for a larger factor, set "lr_scale"'
                )
            self.scheduler_factor = factor
        elif self.displayed is None:
            self.source = NONNEGATIVE.validate("lr", value)
        elif value == 0:  # torch.distributed.checkpoint takes a step at 0, and restores the value
            self.scheduler_factor = 0.0
        else:
            schedule_factor = engine.compute_next_lr(schedule_options)
            self._assign_lr(NONNEGATIVE.validate("lr", value), group, engine.steps, schedule_factor)

    def _assign_lr(self, lr: float, group: Values, steps: int, schedule_factor: float) -> None:
        """Make `lr` the next step's learning rate, without applying the decay so far twice."""
        peak_lr = lr / schedule_factor if steps else lr
        if steps < WARMUP_FRACTION * (group["total_steps"] or 0):
            peak_lr = min(peak_lr, max(lr, self.source) if is_number(self.source) else lr)
        self.source, self.scheduler_factor = peak_lr, 1.0


def is_number(lr: object) -> bool:
    return type(lr) is float or not (isinstance(lr, str) or callable(lr))


def get_engine_lr(sources: list[Any]) -> Any:
    if all(map(is_number, sources)):
        return 1.0
    if sources.count(sources[0]) < len(sources):
        raise ValueError(
            f'lr may be "auto" or a function only for all parameter groups at once, not {sources}; '
            'to give a group a fraction of that learning rate, set its "lr_scale"'
        )
    return sources[0]
