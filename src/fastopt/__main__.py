"""Trains one small network with the NumPy reference and with fastopt, and compares them."""

import itertools
import time
from collections.abc import Callable

import numpy as np

import fastopt
from fastopt._network import compute_gradients
from fastopt._types import Array

LAYER_WIDTHS = 256, 256, 128, 10
SAMPLE_COUNT, BATCH_SIZE, STEP_COUNT = 4096, 32, 300

UpdateFunction = Callable[[list[Array], list[Array]], None]


def make_reference_adam() -> UpdateFunction:
    state: dict[int, Array] = {}
    counter = itertools.count(1)

    def update(params: list[Array], grads: list[Array]) -> None:
        t = next(counter)
        for i, (w, g) in enumerate(zip(params, grads, strict=True)):
            if t == 1:
                state[i] = np.zeros((2, *w.shape), w.dtype)
            fastopt.reference.adam_step(w, g, state[i][0], state[i][1], t)

    return update


def train_network(name: str, update: UpdateFunction) -> tuple[float, float]:
    """Print the final loss, and return the total time and the optimizer time in seconds."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((SAMPLE_COUNT, LAYER_WIDTHS[0]), np.float32)
    labels = inputs[:, : LAYER_WIDTHS[-1]].argmax(axis=1)
    params = []
    for rows, columns in itertools.pairwise(LAYER_WIDTHS):
        params.append(rng.standard_normal((rows, columns), np.float32) / rows**0.5)
        params.append(np.zeros(columns, np.float32))

    optimizer_seconds, start = 0.0, time.perf_counter()
    for batch in rng.integers(SAMPLE_COUNT, size=(STEP_COUNT, BATCH_SIZE)):
        _, grads = compute_gradients(params, inputs[batch], labels[batch])
        update_start = time.perf_counter()
        update(params, grads)
        optimizer_seconds += time.perf_counter() - update_start
    total_seconds = time.perf_counter() - start
    loss, _ = compute_gradients(params, inputs, labels)
    times = f"time {total_seconds:.3f} s, of which Adam {optimizer_seconds:.3f} s"
    print(f"{name:16} loss {loss:.3f}   {times}")
    return total_seconds, optimizer_seconds


if __name__ == "__main__":
    architecture = "-".join(map(str, LAYER_WIDTHS))
    print(f"{STEP_COUNT} steps of Adam on a {architecture} network, in float32")
    numpy_total, numpy_optimizer = train_network("NumPy reference", make_reference_adam())
    fastopt_total, fastopt_optimizer = train_network("fastopt", fastopt.Adam().step)
    info = fastopt.info()
    print(
        f"fastopt's Adam was {numpy_optimizer / fastopt_optimizer:.1f} times as fast as NumPy's, "
        f"and the whole run {numpy_total / fastopt_total:.1f} times, on the {info['isa']} kernels "
        f"with up to {info['threads']} thread{'s' * (info['threads'] > 1)}."
    )
