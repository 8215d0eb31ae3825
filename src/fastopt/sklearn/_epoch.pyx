"""One training epoch of a multi-layer perceptron, with scikit-learn's formulas.

A `Network` splits each batch into `BatchShard`s that run in parallel. Each shard runs the forward
and backward passes through its `Layer`s, and the summed gradients are passed to an `Update`.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from cython cimport floating
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from fastopt._engine.fastopt_core import SELECTED_ISA, Outer

from fastopt._engine.fastopt_core cimport (
    add_to_array, get_kernels, compute_tree_norm, run_on_all_threads, step_with_penalty,
)
from fastopt._kernels.interface cimport *


cdef const Kernels* kernels = get_kernels()

include "../_blas.pxi"
include "losses.pxi"
include "updates.pxi"
include "layers.pxi"
include "shards.pxi"
include "network.pxi"
