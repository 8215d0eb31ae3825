# The kernel module. setup.py compiles it once for each instruction set.

from cpython.pycapsule cimport PyCapsule_New
from cython cimport floating
from libc.math cimport exp, expm1, isfinite, isnan, log, sqrt
from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastopt._kernels.interface cimport *
from fastopt._kernels.vector cimport *


cdef extern from *:
    bint unlikely(bint condition) nogil

ctypedef fused real:
    float
    double


cdef Kernels kernels
kernels.norm, kernels.accumulate, kernels.add_rows = norm, accumulate, add_rows
kernels.copy, kernels.multiply, kernels.prefetch_range = copy, multiply, prefetch_range
kernels.multiply_small, kernels.multiply_add_small = multiply_small, multiply_add_small
kernels.small_product_row_bytes = <int>TILE_VECTORS * <int>VECTOR_BYTES
kernels.activate, kernels.backpropagate = activate, backpropagate
kernels.load_bfloat16_state = load_bfloat16_state
kernels.store_bfloat16_state = store_bfloat16_state
kernels.max_fused_batch_size = max(32, <int>VECTOR_BYTES)
table = PyCapsule_New(&kernels, "fastopt.kernels", NULL)

include "load_store.pxi"
include "arithmetic.pxi"
include "coefficients.pxi"
include "rules.pxi"
include "update_loop.pxi"
include "reductions.pxi"
include "copy.pxi"
include "bfloat16.pxi"
include "packed_matmul.pxi"
include "small_matmul.pxi"
include "activations.pxi"
