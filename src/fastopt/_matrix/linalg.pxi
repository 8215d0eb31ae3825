# Matrix views and elementwise operations.

ctypedef fused real:
    float
    double

cdef enum:
    MIN_SYRK_ORDER = 128  # from this order, computing one triangle and mirroring it is faster
    ROW_PADDING = 16  # NumPy mirrors by columns, which is slow at a stride of 2ⁿ


cdef inline Matrix allocate_matrix(
        char** workspace, Py_ssize_t rows, Py_ssize_t columns, Dtype dtype) noexcept nogil:
    return make_matrix_view(
        allocate_from_arena(workspace, rows * columns * get_itemsize(dtype)), rows, columns, dtype)


cdef inline Matrix allocate_square(char** workspace, Py_ssize_t order, Dtype dtype) noexcept nogil:
    """Allocate the output of a symmetric product. A large one has padded rows."""
    cdef Matrix padded = allocate_matrix(
        workspace, order, order + ROW_PADDING if order >= MIN_SYRK_ORDER else order, dtype)
    padded.columns = order
    return padded


cdef inline bint has_row_padding(Matrix a) noexcept nogil:
    return a.rows > 1 and a.column_stride == 1 and a.row_stride > a.columns


cdef inline Matrix view_like_param(const MatrixStep* step, const char* data) noexcept nogil:
    """View `data` as a C-contiguous matrix with the parameter's shape and dtype."""
    return make_matrix_view(<char*>data, step.rows, step.columns, step.dtype)


cdef inline Matrix view_like(char* data, Matrix a) noexcept nogil:
    """View `data` with the shape, strides and dtype of `a`."""
    a.data = data
    return a


cdef inline Matrix view_as_real(Matrix a) noexcept nogil:
    """View each complex element as two columns. A complex matrix must have contiguous rows."""
    a.columns *= count_components(a.dtype)
    a.row_stride *= count_components(a.dtype)
    a.dtype = get_real_dtype(a.dtype)
    return a


cdef inline Matrix slice_columns(Matrix a, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    a.data += start * a.column_stride * get_itemsize(a.dtype)
    a.columns = count
    return a


cdef inline bint is_single_precision(Dtype dtype) noexcept nogil:
    return get_real_dtype(dtype) == FLOAT32


cdef inline double get_machine_epsilon(Dtype dtype) noexcept nogil:
    return FLT_EPSILON if is_single_precision(dtype) else DBL_EPSILON


cdef inline Py_ssize_t count_reals(Matrix a) noexcept nogil:
    return a.rows * a.columns * count_components(a.dtype)


cdef inline Py_ssize_t count_bytes(Matrix a) noexcept nogil:
    return a.rows * a.columns * get_itemsize(a.dtype)


cdef inline double compute_norm(const MatrixStep* step, Matrix a) noexcept nogil:
    return step.kernels.norm(a.data, a.rows * a.columns, a.dtype, 0, step.c.k)


cdef inline StridedView get_strided_view(Matrix a) noexcept nogil:
    cdef Py_ssize_t size = get_itemsize(a.dtype)
    return StridedView(a.data, a.row_stride * size, a.column_stride * size, a.dtype)


cdef inline void copy_matrix(const MatrixStep* step, Matrix target, Matrix source) noexcept nogil:
    """The two matrices may have any strides."""
    step.kernels.copy(
        get_strided_view(target), get_strided_view(source), source.rows, source.columns)


cdef inline void add_scaled_reals(
        real* out, real a, const real* x, real b, const real* y, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = a * x[i] + b * y[i]


cdef void add_scaled(Matrix out, double a, Matrix x, double b, Matrix y) noexcept nogil:
    """out = a·x + b·y, for matrices in the same memory order."""
    cdef Py_ssize_t i
    if has_row_padding(x) or has_row_padding(y):
        for i in range(out.rows):
            add_scaled(slice_rows(out, i, 1), a, slice_rows(x, i, 1), b, slice_rows(y, i, 1))
    elif is_single_precision(out.dtype):
        add_scaled_reals(
            <float*>out.data, <float>a, <float*>x.data, <float>b, <float*>y.data, count_reals(out))
    else:
        add_scaled_reals(
            <double*>out.data, a, <double*>x.data, b, <double*>y.data, count_reals(out))


cdef void scale_matrix(Matrix out, double factor, Matrix x) noexcept nogil:
    """out = factor·x."""
    if is_single_precision(out.dtype) and 0 < factor < FLT_MIN:  # it would be flushed to 0
        factor = sqrt(factor)
        add_scaled(out, factor, x, 0, x)
        x = out
    add_scaled(out, factor, x, 0, x)


cdef inline void add_to_reals(
        real* x, real term, Py_ssize_t count, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        x[i * stride] += term


cdef void add_to_diagonal(Matrix a, double term) noexcept nogil:
    cdef Py_ssize_t stride = (a.row_stride + 1) * count_components(a.dtype)
    if is_single_precision(a.dtype):
        add_to_reals(<float*>a.data, <float>term, a.rows, stride)
    else:
        add_to_reals(<double*>a.data, term, a.rows, stride)


cdef inline void conjugate_pairs(real* out, const real* x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(0, count, 2):
        out[i], out[i + 1] = x[i], -x[i + 1]


cdef Matrix compute_conjugate(Matrix a, char* scratch) noexcept nogil:
    """Return `a` if it is real, and otherwise its conjugate in `scratch`, which may alias `a`."""
    if not a.dtype & COMPLEX:
        return a
    if is_single_precision(a.dtype):
        conjugate_pairs(<float*>scratch, <float*>a.data, count_reals(a))
    else:
        conjugate_pairs(<double*>scratch, <double*>a.data, count_reals(a))
    return view_like(scratch, a)


cdef inline Matrix compute_adjoint(Matrix a, char* scratch) noexcept nogil:
    return transpose_matrix(compute_conjugate(a, scratch))


cdef inline void rotate_pairs(real* out, const real* x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(0, count, 2):
        out[i], out[i + 1] = -x[i + 1], x[i]


cdef inline void multiply_by_i(Matrix out, Matrix x) noexcept nogil:
    if is_single_precision(x.dtype):
        rotate_pairs(<float*>out.data, <float*>x.data, count_reals(x))
    else:
        rotate_pairs(<double*>out.data, <double*>x.data, count_reals(x))


cdef inline void square_reals(
        real* out, const real* x, Py_ssize_t count, int parts, int part) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = x[i] * x[i] if i & (parts - 1) == part else 0


cdef void square_component(Matrix out, Matrix x, int part) noexcept nogil:
    """Square each element's real (`part` 0) or imaginary (1) component, and zero the other."""
    if is_single_precision(x.dtype):
        square_reals(
            <float*>out.data, <float*>x.data, count_reals(x), count_components(x.dtype), part)
    else:
        square_reals(
            <double*>out.data, <double*>x.data, count_reals(x), count_components(x.dtype), part)


cdef inline void run_kernel(
        const MatrixStep* step, const Coefficients* c, Matrix direction, Matrix g) noexcept nogil:
    """Update the elementwise kernel's states with `g`, and write its update to `direction`."""
    cdef char* data[ROLE_COUNT]
    data = <char**>step.states
    data[<int>PARAM], data[<int>GRAD] = direction.data, g.data
    memset(direction.data, 0, count_bytes(direction))
    update_contiguous(c, data, direction.rows * direction.columns, direction.dtype, 0)
