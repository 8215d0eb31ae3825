"""Hand-written Adam in Numba. Each entry of `ADAM` is a serial loop and a parallel loop."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

Loop = Callable[..., None]


def _make_adam_loop(is_eps_inside: bool) -> Loop:
    def loop(w: Any, grad: Any, v: Any, s: Any, scalars: Any) -> None:
        g = grad.reshape(-1)
        beta1, gain1, beta2, gain2 = scalars[0], scalars[1], scalars[2], scalars[3]
        lr, eps = scalars[4], scalars[5]
        for i in numba.prange(w.size):
            velocity = beta1 * v[i] + gain1 * g[i]
            square = beta2 * s[i] + gain2 * g[i] * g[i]
            denominator = np.sqrt(square + eps) if is_eps_inside else np.sqrt(square) + eps
            w[i], v[i], s[i] = w[i] - lr * velocity / denominator, velocity, square

    return loop


def _compile_loop(loop: Loop) -> list[Loop]:
    options = {"fastmath": True, "error_model": "numpy"}
    return [numba.njit(parallel=parallel, **options)(loop) for parallel in (False, True)]


ADAM = {
    "inside": _compile_loop(_make_adam_loop(True)),
    "outside": _compile_loop(_make_adam_loop(False)),
}
