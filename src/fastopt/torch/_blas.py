"""Limits NumPy's BLAS during a custom optimizer's step.

After a product, BLAS's threads keep spinning on the cores that torch's next forward pass needs.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import threadpoolctl


@contextlib.contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    pools = [(pool, pool.get_num_threads()) for pool in _find_pthreads_pools()]
    try:
        for pool, _ in pools:
            pool.set_num_threads(1)
        yield
    finally:
        for pool, thread_count in pools:
            if thread_count > 1:  # a count of 1 may be the limit of another thread's step
                pool.set_num_threads(thread_count)


@functools.cache
def _find_pthreads_pools() -> list[Any]:
    """An OpenMP build of BLAS needs no limit, as it can share torch's threads."""
    pools = threadpoolctl.ThreadpoolController().select(threading_layer="pthreads")
    return list(pools.lib_controllers)
