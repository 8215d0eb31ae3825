"""Starts real MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

TIMEOUT_SECONDS = 240
# By default Open MPI rejects root (as in a container) and oversubscription, and pins each rank.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",  # up to version 4
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # from version 5
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def run_on_ranks(environments, *arguments, status=0):
    """Run a script on one rank per dict of environment variables, and return its stdout."""
    pytest.importorskip("mpi4py")
    command = [shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"]
    for variables in environments:
        settings = [f"{name}={value}" for name, value in variables.items()]
        # Under `-m mpi4py`, a rank that fails aborts the others.
        command += ["-n", "1", "env", *settings, sys.executable, "-m", "mpi4py", *arguments, ":"]
    result = subprocess.run(
        command[:-1],
        capture_output=True,
        text=True,
        env={**os.environ, **OPEN_MPI, "MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS)},
        timeout=TIMEOUT_SECONDS + 30,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout
