"""Comparing and copying the ranks' optimizers."""

import dataclasses
import operator
import pickle
from collections.abc import Mapping
from numbers import Number
from typing import Any

from mpi4py.util import pkl5

from fastopt import Optimizer
from fastopt._presets import is_built_in
from fastopt.mpi._channel import Channel
from fastopt.mpi._errors import propagate_errors


def is_fused(optimizer: Optimizer) -> bool:
    """Return whether a validated step is deterministic, given identical rounding."""
    return is_built_in(type(optimizer))


class Hyperparameters:
    """Describes all hyperparameters but `lr`. The text is cached until one is assigned."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.names = [field.name for field in dataclasses.fields(optimizer) if field.name != "lr"]
        self.get_values = operator.attrgetter(*self.names)
        self.values: tuple[Any, ...] = ()
        self.lines = ""

    def describe(self) -> str:
        values = self.get_values(self.optimizer)
        if not (self.values and all(map(operator.is_, values, self.values, strict=True))):
            texts = (repr(value) if _is_plain(value) else "an object" for value in values)
            self.lines = "\n".join(map("{}={}".format, self.names, texts, strict=True))
            self.values = values
        return self.lines


def copy_optimizer(channel: Channel, root: int, optimizer: Optimizer) -> None:
    """Broadcast state and plain hyperparameters. Functions stay local, as they may not pickle."""
    saved: Any = None

    def save() -> None:
        nonlocal saved
        if channel.rank == root:
            entries, tree, specified, _ = Optimizer.__getstate__(optimizer)
            plain = {name: value for name, value in specified.items() if _is_plain(value)}
            saved = entries, pickle.dumps((tree, plain))  # here, so that a failure propagates

    def load() -> None:
        if channel.rank != root:
            entries, (tree, plain) = saved[0], pickle.loads(saved[1])
            _, _, local, _ = Optimizer.__getstate__(optimizer)
            specified = {
                name: plain.get(name, v) if _is_plain(v) else v for name, v in local.items()
            }
            Optimizer.__setstate__(optimizer, (entries, tree, specified, {}))

    propagate_errors(channel, save)
    saved = pkl5.Intracomm(channel.comm).bcast(saved, root)  # pkl5 has no size limit
    propagate_errors(channel, load)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, (Number, str, tuple, Mapping))
