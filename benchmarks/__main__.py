"""Runs the benchmarks, and rewrites the tables and the charts in docs/."""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import cpuinfo
import threadpoolctl

import fastopt
from benchmarks import (
    adam,
    chart,
    estimator,
    estimator_solvers,
    features,
    gradients,
    matrix_steps,
    searching,
    torch_steps,
    training,
    variants,
)
from benchmarks.learning import sections as learning
from benchmarks.learning import step_tables

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def describe_machine() -> str:
    names = "numpy", "torch", "jax", "optax", "deepspeed", "thinc", "numba", "scikit-learn"
    versions = ", ".join(f"{name} {get_version(name)}" for name in names)
    cpu, info = cpuinfo.get_cpu_info(), fastopt.info()
    blas = next(pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return (
        f"{cpu['brand_raw']} (family {cpu.get('family')}), {info['threads']} threads, "
        f"`{info['isa']}` kernels, BLAS kernels for `{blas.get('architecture')}`, "
        f"Python {sys.version.split()[0]}; {versions}.\n"
    )


def measure_adam() -> str:
    measurements = adam.measure_workloads()
    chart.draw_speedup_chart(measurements, DOCS_DIRECTORY / "speed.svg")
    return adam.format_summary(measurements) + "\n" + adam.format_times(measurements)


def run_on_two_ranks(table_name: str) -> str:
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    rank_command = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.ranks", table_name]
    return subprocess.check_output(
        [mpiexec, "-n", "2", *rank_command], encoding="utf-8", timeout=600
    )


SECTIONS: dict[str, Callable[[], str]] = {
    "machine": describe_machine,
    "adam": measure_adam,
    "training": training.measure_dense,
    "training-outer": training.measure_outer,
    "outer": gradients.measure_outer,
    "outer-addition": gradients.measure_outer_addition,
    "rows": gradients.measure_rows,
    "optimizers": features.measure_optimizers,
    "features": features.measure_features,
    "options": variants.measure_options,
    "containers": variants.measure_containers,
    "estimator": estimator.measure_speedups,
    "estimator-solvers": estimator_solvers.measure_solvers,
    "torch": torch_steps.measure,
    "searching": searching.measure,
    "ranks": lambda: run_on_two_ranks("speed"),
    "ranks-break-even": lambda: run_on_two_ranks("break-even"),
    "learning": learning.measure_time_to_default_loss,
    "learning-further": learning.measure_time_to_tuned_loss,
    "learning-steps": step_tables.measure_scores,
    "learning-divergence": step_tables.measure_safety,
    "muon": matrix_steps.measure_muon,
    "soap": matrix_steps.measure_soap,
    "schedule-free": matrix_steps.measure_schedule_free,
    "matrix-threads": matrix_steps.measure_thread_speedups,
}


def update_docs(section: str, text: str) -> None:
    """Replace the text between `<!-- section -->` and `<!-- end -->`, in any page that has it."""
    pattern = re.compile(f"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in DOCS_DIRECTORY.glob("*.md"):
        before, *after = pattern.split(page.read_text("utf-8"), maxsplit=1)
        if after:
            page.write_text(f"{before}\n{text}\n{after[0]}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    names = parser.parse_args().sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}")
    for name in names:
        text = SECTIONS[name]()
        print(text)
        update_docs(name, text)


if __name__ == "__main__":
    main()
