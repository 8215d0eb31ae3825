# The engine's C API, for the other compiled modules.

from cpython.ref cimport PyObject

from fastopt._kernels.interface cimport (
    MAX_HYPERPARAMETERS, ROLE_COUNT, Coefficients, Dtype, Kernels)


# Borrowed references: arrays by role, or hyperparameters in the kernel's order.
cdef struct ObjectArray:
    PyObject* items[MAX_HYPERPARAMETERS]

cdef int update_single_array(kernel, ObjectArray* operands, ObjectArray* given, lr, t) except -1
cdef int update_tree(kernel, ObjectArray* operands, ObjectArray* given, tuple labels) except -1
cdef int step_with_penalty(kernel, tuple hyperparameters, double lr, double t, double penalty,
                           param, grad, tuple states) except -1
cdef int add_to_array(total, gradient, double factor) except -1
cdef const Kernels* get_kernels() noexcept
cdef void run_on_all_threads(
    void (*work)(void* context, Py_ssize_t chunk, int thread) noexcept nogil, void* context,
    Py_ssize_t chunks) noexcept
cdef void run_in_parallel(void (*work)(void* context, Py_ssize_t chunk, int thread) noexcept nogil,
                          void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil
cdef double compute_tree_norm(grads) except? -1
cdef bint parse_flag(str name, value) except -1
cdef double convert_to_double(str name, value) except? -1


cdef enum:
    MAX_MATRIX_HYPERPARAMETERS = 2
    MAX_EXTRA_STATES = 4

# One step of one matrix. Every array is in C order, and in the parameter's dtype.
cdef struct MatrixStep:
    Py_ssize_t rows, columns
    Py_ssize_t output_count  # `rows` or `columns`
    Dtype dtype
    double max_state_value  # the largest value that the dtype of `states` can store
    double t  # the step number, from 1
    double numbers[MAX_MATRIX_HYPERPARAMETERS]  # the values of `MatrixRule.hyperparameters`
    Coefficients c  # computed for lr = −1, so that updating zeros gives the kernel's direction
    const Kernels* kernels
    const char* gradient  # scaled and clipped, with the L2 penalty added
    double norm  # of the gradient, which is finite
    char* states[ROLE_COUNT]  # the elementwise kernel's states
    char* extra[MAX_EXTRA_STATES]  # or NULL
    char* direction
    char* workspace  # aligned to a cache line
    char* product_scratch  # the part of `workspace` that the rule reserves for products
    bint uses_blas  # for products, instead of `kernels`
    int thread_count  # for each product on `kernels`


cdef class MatrixRule:
    # In bytes. It may depend on the matrix's shape, dtype and states, and on the threading fields.
    cdef Py_ssize_t get_workspace_size(self, const MatrixStep* step) noexcept
    # The mean number of multiply-adds in a step, if the matrix were real.
    cdef double estimate_cost(self, const MatrixStep* step) noexcept
    # Update the states and write `step.direction`. It cannot fail.
    cdef void compute_matrix_direction(self, MatrixStep* step) noexcept nogil
