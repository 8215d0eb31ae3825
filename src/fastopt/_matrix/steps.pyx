"""Compiled update directions of Muon and SOAP, for every dtype."""

from libc.float cimport DBL_EPSILON, DBL_MIN, FLT_EPSILON, FLT_MIN
from libc.math cimport sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset
from libcpp.algorithm cimport swap

from fastopt._engine.fastopt_core cimport MatrixRule, MatrixStep, run_in_parallel
from fastopt._kernels.interface cimport *

include "../_blas.pxi"
include "linalg.pxi"
include "matmul.pxi"
include "gram_schmidt.pxi"
include "newton_schulz.pxi"
include "rotated_adam.pxi"
