"""The parts of a data-parallel step that would dominate its time on a small model in Python."""

import time

import numpy as np
from mpi4py import MPI

cimport cython
cimport numpy as cnp
from cython cimport floating
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from fastopt._engine.factors import make_errstate_context
from fastopt._engine.fastopt_core import FINITE, Outer
from fastopt._state.optimizer_state import is_trainable

cnp.import_array()

include "arrays.pxi"
include "checksum.pxi"
include "exchange.pxi"
include "cached_step.pxi"
