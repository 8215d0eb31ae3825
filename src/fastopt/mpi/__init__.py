"""Data-parallel training on several processes or machines, through MPI."""

from fastopt.mpi._data_parallel import DataParallel

__all__ = ["DataParallel"]
