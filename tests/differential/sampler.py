"""The source of all randomness in a run."""

import random
from collections.abc import Mapping, Sequence

import numpy as np


class Sampler:
    """Draws discrete choices from `choice_rng` and array values from `value_rng`.

    The generators are separate so that a step can repeat the previous step's choices with new
    values, as real training does. That exercises the engine's cached plans.
    """

    def __init__(self, seed: int, value_rng: np.random.Generator, prefers_fast_path: bool) -> None:
        self.choice_rng = random.Random(seed)
        self.value_rng = value_rng
        self.prefers_fast_path = prefers_fast_path

    def fork_with_seed(self, seed: int) -> Sampler:
        return Sampler(seed, self.value_rng, self.prefers_fast_path)

    def draw_seed(self) -> int:
        return self.choice_rng.getrandbits(32)

    def draw_bool(self, probability: float) -> bool:
        return self.choice_rng.random() < probability

    def draw_edge_case(self, probability: float) -> bool:
        """Like `draw_bool`, but five times less likely in a run that targets the fast paths."""
        return self.draw_bool(probability / 5 if self.prefers_fast_path else probability)

    def choice[T](self, items: Sequence[T]) -> T:
        return self.choice_rng.choice(items)

    def choose_weighted[T](self, weights: Mapping[T, float]) -> T:
        return self.choice_rng.choices(list(weights), list(weights.values()))[0]

    def sample[T](self, items: Sequence[T], count: int) -> list[T]:
        return self.choice_rng.sample(items, count)

    def draw_permutation[T](self, items: Sequence[T]) -> list[T]:
        return self.sample(items, len(items))
