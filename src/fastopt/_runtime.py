"""The version, the instruction set in use, and the default thread count."""

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from fastopt._engine import fastopt_core

__version__ = "0.5.0"


class Info(TypedDict):
    isa: str
    available_isas: list[str]
    threads: int
    version: str


def info() -> Info:
    """Return the run-time configuration.

    Returns
    -------
    dict
        ``"isa"`` is the instruction set of the kernels in use, and ``"available_isas"`` lists those
        that this build and CPU support. ``"threads"`` is the maximum thread count of a step, and
        ``"version"`` is the version of fastopt.

    Examples
    --------
    >>> info = fastopt.info()
    >>> info["isa"] in info["available_isas"]
    True
    """
    return {
        "isa": fastopt_core.SELECTED_ISA,
        "available_isas": list(fastopt_core.AVAILABLE_ISAS),
        "threads": fastopt_core.get_num_threads(),
        "version": __version__,
    }


@contextlib.contextmanager
def discard_new_environment_variables() -> Iterator[None]:
    """Remove the environment variables that the block adds."""
    original_names = set(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - original_names:
            del os.environ[name]


def configure_threads() -> None:
    fastopt_setting = os.environ.get("FASTOPT_NUM_THREADS", "").strip()
    if fastopt_setting and not _is_positive_integer(fastopt_setting):
        raise ValueError(f"FASTOPT_NUM_THREADS must be an integer >= 1, not {fastopt_setting!r}")
    cpus = get_usable_cpus()
    if hasattr(os, "sched_getaffinity") and _is_openmp_binding_enabled():
        fastopt_core.set_worker_affinity(list(cpus))

    # Invalid values of other libraries' variables are ignored. OMP_NUM_THREADS may be a list.
    openmp_setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    python_setting = str(sys._xoptions.get("cpu_count", os.environ.get("PYTHON_CPU_COUNT")))
    counts = [
        int(text)
        for text in (fastopt_setting, openmp_setting, python_setting)
        if _is_positive_integer(text)
    ]
    fastopt_core.set_num_threads(counts[0] if counts else min([len(cpus), *get_cpu_quotas()]))


def get_usable_cpus() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0).union(_get_openmp_cpus() if _is_openmp_binding_enabled() else ())


def get_cpu_quotas() -> Iterator[int]:
    return read_cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def _is_openmp_binding_enabled() -> bool:
    """Return whether loading an OpenMP runtime pins the main thread to a single CPU."""
    names = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"
    return next(filter(None, map(os.environ.get, names)), "false").lower() != "false"


def _get_openmp_cpus() -> Iterator[int]:
    """Yield the process's original CPUs, from the places of each loaded OpenMP runtime."""
    memory_maps = _read_text_or_empty(Path("/proc/self/maps"))
    for path in set(re.findall(r"/.*/lib[gi]?omp[^/\s]*$", memory_maps, re.MULTILINE)):
        runtime = ctypes.CDLL(path)
        for place_index in range(getattr(runtime, "omp_get_num_places", int)()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place_index))()
            runtime.omp_get_place_proc_ids(place_index, cpus)
            yield from cpus


def _is_positive_integer(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def read_cgroup_quotas(memberships: Path, mount: Path) -> Iterator[int]:
    """Yield the CPU quota of each cgroup that contains this process, rounded up to whole CPUs."""
    for line in _read_text_or_empty(memberships).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        cgroup = Path(name.lstrip("/"))
        # cgroup v1 may be mounted with its controllers in any order.
        roots = (
            [root for root in mount.glob("*cpu*") if "cpu" in root.name.split(",")]
            if controllers
            else [mount]
        )
        for directory in (
            root / level for root in roots[:1] for level in (cgroup, *cgroup.parents)
        ):
            fields = " ".join(_read_text_or_empty(directory / file) for file in files).split()
            if len(fields) == 2 and all(map(_is_positive_integer, fields)):
                yield math.ceil(int(fields[0]) / int(fields[1]))


def _read_text_or_empty(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
