"""Matrix factorization with `Rows`, which avoids a dense gradient for each embedding table.

It trains twice, to show that `lazy=True` takes less time per step but converges more slowly.
"""

import time

import numpy as np

import fastopt
from fastopt import Rows

USER_COUNT, ITEM_COUNT, RANK = 20_000, 2000, 8
BATCH_SIZE, STEP_COUNT = 512, 3000


def train(lazy):
    """Return the fraction of the ratings' variance that is unexplained."""
    rng = np.random.default_rng(0)
    user_factors = rng.normal(size=(USER_COUNT, RANK))
    item_factors = rng.normal(size=(ITEM_COUNT, RANK))
    params = {
        "users": rng.normal(0, 0.1, user_factors.shape),
        "items": rng.normal(0, 0.1, item_factors.shape),
    }

    opt = fastopt.Adam(lr=0.03)
    for _ in range(STEP_COUNT):
        users = rng.integers(USER_COUNT, size=BATCH_SIZE)
        items = rng.integers(ITEM_COUNT, size=BATCH_SIZE)
        ratings = (user_factors[users] * item_factors[items]).sum(axis=1, keepdims=True)
        u, v = params["users"][users], params["items"][items]
        error = (u * v).sum(axis=1, keepdims=True) - ratings
        grads = {
            "users": Rows(users, error * v, lazy=lazy),
            "items": Rows(items, error * u, lazy=lazy),
        }
        opt.step(params, grads, grad_scale=2 / BATCH_SIZE)
    return np.mean(error**2) / ratings.var()


for lazy in True, False:
    start = time.perf_counter()
    unexplained = train(lazy)
    seconds = time.perf_counter() - start
    print(f"lazy={lazy}: {seconds:.2f} s, unexplained variance {unexplained:.5f}")
