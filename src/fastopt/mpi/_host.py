"""A rank's host: its thread limits, and its floating-point rounding."""

import platform
import zlib
from typing import Any

import numpy as np
from mpi4py import MPI
from threadpoolctl import ThreadpoolController, threadpool_info

import fastopt
from fastopt import _runtime


def limit_thread_pools(comm: MPI.Intracomm) -> None:
    """Limit every thread pool of this process to this rank's share of the host's cores."""
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    local_cpus = _runtime.get_usable_cpus()
    cpus_by_rank = host.allgather(local_cpus)  # they differ if the launcher pins ranks
    host.Free()
    competitor_count = sum(1 for cpus in cpus_by_rank if cpus & local_cpus)
    core_counts = [
        len(local_cpus) // competitor_count,
        *(quota // len(cpus_by_rank) for quota in _runtime.get_cpu_quotas()),
    ]
    thread_limit = max(min(core_counts), 1)
    for pool in ThreadpoolController().lib_controllers:
        pool.set_num_threads(min(pool.num_threads, thread_limit))


def describe_arithmetic() -> object:
    """Return a fingerprint such that ranks with equal ones compute bitwise equal steps."""
    blas = sorted(
        str([pool.get(key) for key in ("internal_api", "version", "architecture", "num_threads")])
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    )
    versions = fastopt.__version__, np.__version__, platform.libc_ver()
    return fastopt.info()["isa"], blas, versions, _hash_sample_results()


def _hash_sample_results() -> int:
    """Detect differences within one instruction set, such as Intel's and AMD's rsqrt estimates."""
    checksum = 0
    for dtype in np.float32, np.float64:
        g: Any = np.random.default_rng(0).normal(size=(64, 64)).astype(dtype)
        w = np.zeros_like(g)
        fastopt.Adam(eps=1.0).step(w, g)
        for result in w, g @ g, np.exp(g):
            checksum = zlib.crc32(result.tobytes(), checksum)
    return checksum
