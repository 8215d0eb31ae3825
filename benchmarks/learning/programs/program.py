"""A small optimization program from a field other than supervised deep learning."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Arrays


def repeat_full_batch(params: Arrays, rng: np.random.Generator) -> Iterator[slice]:
    return itertools.repeat(slice(None))


def make_index_sampler(example_count: int, batch_size: int) -> Callable[..., Iterator[Any]]:
    def iterate_batches(params: Arrays, rng: np.random.Generator) -> Iterator[Any]:
        while True:
            yield rng.integers(example_count, size=batch_size)

    return iterate_batches


@dataclass(frozen=True)
class Program:
    steps: int  # enough for most of the progress of tuned Adam, but not for convergence
    initialize_params: Callable[[np.random.Generator], Arrays]
    objective: Callable[[Arrays, Any], tuple[float, Arrays]]  # a batch's loss and its gradients
    iterate_batches: Callable[[Arrays, np.random.Generator], Iterator[Any]] = repeat_full_batch
    evaluate: Callable[[Arrays], float] | None = None  # by default, the full batch's loss
    project: Callable[[Arrays], object] | None = None  # in place, after each step

    def iterate_gradients(self, params: Arrays, rng: np.random.Generator) -> Iterator[Arrays]:
        return (self.objective(params, batch)[1] for batch in self.iterate_batches(params, rng))

    def compute_held_out_loss(self, params: Arrays) -> float:
        if self.evaluate is None:
            return float(self.objective(params, slice(None))[0])
        return float(self.evaluate(params))


def sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


def softmax(logits: Any) -> Any:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
