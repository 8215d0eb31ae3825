"""DataParallel on real ranks. They start slowly, so each launch runs all of `rank_checks.py`."""

import platform

import pytest
from launch import run_on_ranks
from support import ROOT

import fastopt

CHECKS = ROOT / "tests" / "adapters" / "rank_checks.py"

ONE_STEP = """
import sys, numpy as np, fastopt
from mpi4py import MPI
from fastopt.mpi import DataParallel, _channel
w, rank = np.zeros(int(sys.argv[1])), MPI.COMM_WORLD.rank
_channel._is_on_one_host = lambda comm: w.size == 3  # so that large ones are sent as messages
comms = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
instances = [DataParallel(fastopt.SGD(1), w, comm) for comm in comms]
instances[0].step(w, np.ones_like(w))
"""
MORE_STEPS = """
for parallel in 2 * instances:
    try:
        parallel.step(w, np.ones_like(w))
    except RuntimeError as error:
        sys.stdout.write(f"{error}; {w[:3]}\\n")
"""


SEPARATE_HOSTS = {"SIMULATE_SEPARATE_HOSTS": "1"}


@pytest.mark.parametrize(
    ("rank_count", "environment"),
    [
        (2, {}),
        pytest.param(3, {}, marks=pytest.mark.long),
        pytest.param(3, SEPARATE_HOSTS, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_rank_checks_pass_with_same_rounding(rank_count, environment):
    output = run_on_ranks([environment] * rank_count, CHECKS, "same-rounding")
    assert output.endswith(f"passed on {rank_count} ranks\n")


@pytest.mark.parametrize(
    "environment", [pytest.param({}, marks=pytest.mark.long), SEPARATE_HOSTS], ids=str
)
def test_small_gradients_are_summed_on_five_ranks(environment):
    output = run_on_ranks([environment] * 5, CHECKS, "same-rounding", "summed_in_rank_order")
    assert output == "1 checks passed on 5 ranks\n"


@pytest.mark.long
@pytest.mark.skipif(fastopt.info()["isa"] == "baseline", reason="needs two instruction sets")
def test_rank_checks_pass_on_different_instruction_sets():
    assert run_on_ranks([{}, {"FASTOPT_ISA": "baseline"}], CHECKS, "different-rounding").endswith(
        "2 ranks\n"
    )


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names OpenBLAS's kernels for x86-64")
def test_rank_checks_pass_on_different_blas_kernels():
    environments = [{}, {"OPENBLAS_CORETYPE": "Nehalem"}]
    assert run_on_ranks(environments, CHECKS, "different-rounding").endswith("2 ranks\n")


@pytest.mark.parametrize(
    ("rank_count", "size", "exit_statement"),
    [
        (2, 3, "MPI.Finalize(); sys.exit()"),
        (4, 3, "sys.exit()"),
        # Above MPI's eager limit, a send completes only if it is received.
        (2, 100_000, "sys.exit()"),
        pytest.param(3, 5000, "MPI.Finalize(); sys.exit()", marks=pytest.mark.long),
    ],
)
def test_step_raises_after_another_rank_exits(rank_count, size, exit_statement):
    program = f"{ONE_STEP}if rank == 0: {exit_statement}{MORE_STEPS}"
    lines = run_on_ranks([{}] * rank_count, "-c", program, str(size)).splitlines()
    errors = [line for line in lines if line.startswith("another rank's program has ended")]
    assert len(errors) == 4 * (rank_count - 1)
    assert all(error.endswith("[-1. -1. -1.]") for error in errors)


@pytest.mark.long
def test_failing_rank_aborts_ranks_blocked_elsewhere():
    program = f"{ONE_STEP}sys.exit(7) if rank else MPI.COMM_WORLD.Barrier()"
    run_on_ranks([{}] * 2, "-c", program, "3", status=7)
