# Matrix products on NumPy's BLAS, without a Python call or a link-time dependency.
#
# `np.matmul` is a ufunc, so it has a compiled loop for each dtype that takes pointers and strides.

import numpy as np

cimport numpy as cnp
from libc.stdint cimport uint64_t

from fastopt._kernels.interface cimport (
    COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, IEEE_MODE, Dtype, set_float_mode, get_itemsize,
    swap_float_mode,
)

cnp.import_array()
cnp.import_ufunc()


# A non-owning matrix view. BLAS requires one of the strides to be 1.
cdef struct Matrix:
    char* data
    Py_ssize_t rows, columns
    Py_ssize_t row_stride, column_stride  # in elements
    Dtype dtype


cdef inline Matrix make_matrix_view(
        void* data, Py_ssize_t rows, Py_ssize_t columns, Dtype dtype) noexcept nogil:
    """Return a C-contiguous view of `data`."""
    return Matrix(<char*>data, rows, columns, columns, 1, dtype)


cdef inline Matrix transpose_matrix(Matrix a) noexcept nogil:
    return Matrix(a.data, a.columns, a.rows, a.column_stride, a.row_stride, a.dtype)


cdef inline Matrix slice_rows(Matrix a, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    a.data += first * a.row_stride * get_itemsize(a.dtype)
    a.rows = count
    return a


ctypedef void (*LoopFunction)(
    char** operands, const cnp.npy_intp* lengths, const cnp.npy_intp* strides,
    void* data) noexcept nogil

# Redeclared, because NumPy's declaration omits `data` and its functions require the GIL.
cdef extern from "numpy/ufuncobject.h":
    ctypedef struct PyUFuncObject:
        int nargs, ntypes
        const char* types
        LoopFunction* functions
        void** data

# The inner loop of a ufunc for one dtype.
cdef struct UfuncLoop:
    LoopFunction function
    void* data


cdef UfuncLoop find_ufunc_loop(cnp.ufunc ufunc, int type_number) except *:
    """Return the loop of `ufunc` whose operands all have the type `type_number`."""
    cdef PyUFuncObject* loops = <PyUFuncObject*>ufunc
    cdef int i, operand
    for i in range(loops.ntypes):
        for operand in range(loops.nargs):
            if loops.types[i * loops.nargs + operand] != type_number:
                break
        else:
            if loops.data == NULL:
                return UfuncLoop(loops.functions[i], NULL)
            return UfuncLoop(loops.functions[i], loops.data[i])
    raise ImportError(f"numpy.{ufunc.__name__} has no compiled loop for type number {type_number}")


cdef UfuncLoop MATMUL[<int>COMPLEX128 + 1]
MATMUL[<int>FLOAT32] = find_ufunc_loop(np.matmul, cnp.NPY_FLOAT)
MATMUL[<int>FLOAT64] = find_ufunc_loop(np.matmul, cnp.NPY_DOUBLE)
MATMUL[<int>COMPLEX64] = find_ufunc_loop(np.matmul, cnp.NPY_CFLOAT)
MATMUL[<int>COMPLEX128] = find_ufunc_loop(np.matmul, cnp.NPY_CDOUBLE)


cdef void multiply(Matrix out, Matrix a, Matrix b) noexcept nogil:
    """Compute out = a @ b. `out` must not overlap `a` or `b`."""
    cdef Py_ssize_t size = get_itemsize(out.dtype)
    cdef char* operands[3]
    cdef cnp.npy_intp lengths[4]
    cdef cnp.npy_intp strides[9]
    operands[:] = [a.data, b.data, out.data]
    lengths[:] = [1, a.rows, a.columns, b.columns]  # the first is the batch dimension
    strides[:] = [0, 0, 0,
                  a.row_stride * size, a.column_stride * size,
                  b.row_stride * size, b.column_stride * size,
                  out.row_stride * size, out.column_stride * size]
    cdef UfuncLoop loop = MATMUL[<int>out.dtype]
    cdef uint64_t mode = swap_float_mode(IEEE_MODE)  # any thread that BLAS starts inherits it
    loop.function(operands, lengths, strides, loop.data)
    set_float_mode(mode)
