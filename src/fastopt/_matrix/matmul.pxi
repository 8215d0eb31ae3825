# Matrix products, on BLAS or on the `multiply_small` kernel, as `MatrixStep.uses_blas` selects.
#
# The kernel starts no threads, so the engine can step several matrices at once without changing
# BLAS's process-wide thread count. A product is divided into blocks, and a block into panels of
# columns, by shape alone. Its bits therefore do not depend on the number of threads.

cdef enum:
    BLOCK_ROWS = 512
    BLOCK_DEPTH = 1024  # in real numbers; at least BLOCK_ROWS, as both size the panel buffers
    MIN_PACKED_SPAN = 192 << 10  # bytes; a strided factor that spans more is copied first
    MIN_PARALLEL_PRODUCT = 1 << 20  # multiply-adds

# out = left @ right for one block, or out += left @ right if `accumulates`.
cdef struct BlockProduct:
    const MatrixStep* step
    Matrix out, left, right
    Py_ssize_t first_row  # of the block, in the whole output
    Py_ssize_t panel_count
    bint accumulates
    bint is_symmetric  # compute only the upper triangle
    bint mirrors  # then copy it to the lower triangle


cdef inline void multiply_matrices(
        const MatrixStep* step, Matrix out, Matrix left, Matrix right) noexcept nogil:
    """out = left @ right. `out` overlaps neither factor."""
    if step.uses_blas:
        multiply(out, left, right)
    elif out.column_stride == 1:
        multiply_in_blocks(step, out, left, right, False)
    else:
        multiply_in_blocks(
            step, transpose_matrix(out), transpose_matrix(right), transpose_matrix(left), False)


cdef void compute_gram(const MatrixStep* step, Matrix out, Matrix x, char* scratch) noexcept nogil:
    """out = xᴴx. `scratch` has the size of `x`."""
    cdef Matrix adjoint = compute_adjoint(x, scratch)
    if not step.uses_blas:
        multiply_in_blocks(step, out, adjoint, x, not x.dtype & COMPLEX)
        return
    # NumPy calls syrk if both factors share memory, which is slower than gemm for a small output.
    if out.rows < MIN_SYRK_ORDER and adjoint.data == x.data:
        adjoint.data = <char*>memcpy(scratch, x.data, count_bytes(x))
    multiply(out, adjoint, x)


cdef void square_hermitian(const MatrixStep* step, Matrix out, Matrix a) noexcept nogil:
    if a.dtype & COMPLEX or step.uses_blas and a.rows < MIN_SYRK_ORDER:
        multiply_matrices(step, out, a, a)
    else:
        compute_gram(step, out, orient_hermitian(a), NULL)


cdef inline Matrix orient_hermitian(Matrix a) noexcept nogil:
    """Return a Hermitian matrix in the memory order that is faster as a right factor.

    A large factor must be packed, and packing a column-major one reads consecutive addresses.
    """
    return a if a.dtype & COMPLEX or count_bytes(a) <= MIN_PACKED_SPAN else transpose_matrix(a)


cdef double compute_real_dot(const MatrixStep* step, Matrix x, Matrix y) noexcept nogil:
    """Return the real part of the inner product of two contiguous rows."""
    cdef double result  # large enough for either precision
    cdef Matrix out = make_matrix_view(&result, 1, 1, get_real_dtype(x.dtype))
    cdef float as_float
    multiply_matrices(
        step, out, view_as_real(x), make_matrix_view(y.data, count_reals(y), 1, out.dtype))
    memcpy(&as_float, &result, sizeof(float))
    return as_float if is_single_precision(x.dtype) else result


cdef char* allocate_product_scratch(
        char** workspace, const MatrixStep* step, Py_ssize_t order) noexcept nogil:
    """Return `MatrixStep.product_scratch`, for square matrices of up to this order.

    It holds the panel buffers of each thread, followed by one block of a left factor.
    """
    cdef Py_ssize_t length = max(step.rows, step.columns)
    cdef Py_ssize_t block_size = min(order * length, BLOCK_ROWS * BLOCK_DEPTH)
    cdef Py_ssize_t size = (
        2 * step.thread_count * get_panel_buffer_size(step) + block_size * get_itemsize(step.dtype))
    return allocate_from_arena(workspace, 0 if step.uses_blas else size)


cdef inline Py_ssize_t get_panel_buffer_size(const MatrixStep* step) noexcept nogil:
    """Return the bytes for one panel of a right factor, or of an output."""
    cdef Py_ssize_t length = max(step.rows, step.columns) * count_components(step.dtype)
    cdef Py_ssize_t widest_row_bytes = step.kernels.small_product_row_bytes * 4 // 3
    return round_up_to_cache_line(min(length, BLOCK_DEPTH) * widest_row_bytes)


cdef void multiply_in_blocks(const MatrixStep* step, Matrix out, Matrix left, Matrix right,
                             bint is_symmetric) noexcept nogil:
    """The rows of `out` are contiguous."""
    cdef Py_ssize_t tile_bytes = step.kernels.small_product_row_bytes
    cdef Py_ssize_t max_depth = BLOCK_DEPTH // count_components(out.dtype), depth = left.columns
    cdef Py_ssize_t depth_block_count = (depth - 1) // max_depth + 1, i, start, stop
    cdef Py_ssize_t rows, cost
    cdef BlockProduct block
    block.step, block.is_symmetric, block.first_row = step, is_symmetric, 0
    # The last panel also takes a remainder of up to one vector, a third of a register tile.
    block.panel_count = max(
        (out.columns * get_itemsize(out.dtype) - tile_bytes // 3 - 1) // tile_bytes + 1, 1)
    while block.first_row < out.rows:
        rows = min(out.rows - block.first_row, BLOCK_ROWS)
        block.out = slice_rows(out, block.first_row, rows)
        for i in range(depth_block_count):
            start, stop = depth * i // depth_block_count, depth * (i + 1) // depth_block_count
            block.left = slice_columns(slice_rows(left, block.first_row, rows), start, stop - start)
            block.right = slice_rows(right, start, stop - start)
            block.accumulates, block.mirrors = i > 0, is_symmetric and stop == depth
            pack_left_factor(&block)
            cost = rows * (stop - start) * out.columns
            run_in_parallel(multiply_panel, &block, block.panel_count,
                            step.thread_count if cost >= MIN_PARALLEL_PRODUCT else 1)
        block.first_row += rows


cdef inline void pack_left_factor(BlockProduct* block) noexcept nogil:
    """Give `block.left` contiguous rows, if it is complex or if that is worth the copy."""
    cdef const MatrixStep* step = block.step
    cdef Matrix left = block.left
    cdef Py_ssize_t span = left.columns * left.column_stride * get_itemsize(left.dtype)
    cdef bint is_worth_packing = span > MIN_PACKED_SPAN and block.panel_count > 2
    if left.column_stride != 1 and (left.dtype & COMPLEX or is_worth_packing):
        block.left = make_matrix_view(
            step.product_scratch + 2 * step.thread_count * get_panel_buffer_size(step),
            left.rows, left.columns, left.dtype)
        copy_matrix(step, block.left, left)


cdef void multiply_panel(void* context, Py_ssize_t index, int thread_index) noexcept nogil:
    cdef const BlockProduct* block = <BlockProduct*>context
    cdef const MatrixStep* step = block.step
    cdef Py_ssize_t width = step.kernels.small_product_row_bytes // get_itemsize(block.out.dtype)
    cdef Py_ssize_t start = index * width, rows = block.out.rows
    if index == block.panel_count - 1:
        width = block.out.columns - start
    if block.is_symmetric:
        rows = min(rows, start + width - block.first_row)
    if rows <= 0:
        return

    cdef Py_ssize_t buffer_size = get_panel_buffer_size(step)
    cdef char* buffers = step.product_scratch + 2 * thread_index * buffer_size
    cdef Matrix out = slice_columns(slice_rows(block.out, 0, rows), start, width)
    cdef Matrix left = view_as_real(block.left)
    cdef Matrix right = pack_panel(step, slice_columns(block.right, start, width), rows, buffers)
    cdef Matrix product = out
    if block.accumulates:
        product = make_matrix_view(buffers + buffer_size, rows, width, out.dtype)
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    step.kernels.multiply_small(get_strided_view(view_as_real(product)), get_strided_view(left),
                                get_strided_view(right), rows, right.rows, right.columns)
    if block.accumulates:
        add_scaled(out, 1, out, 1, product)
    set_float_mode(mode)
    if block.mirrors and start > block.first_row:
        mirror_panel(block, start, width)


cdef inline Matrix pack_panel(
        const MatrixStep* step, Matrix panel, Py_ssize_t left_rows, char* buffer) noexcept nogil:
    """Return a panel of a right factor as a real matrix with contiguous rows.

    Each complex row r becomes the two rows r and i·r, which the real and the imaginary component
    of the left factor multiply.
    """
    cdef Py_ssize_t span = panel.rows * panel.row_stride * get_itemsize(panel.dtype), i
    cdef bint is_worth_packing = span > MIN_PACKED_SPAN and left_rows > 32
    if not (panel.column_stride != 1 or panel.dtype & COMPLEX or is_worth_packing):
        return panel
    cdef Matrix packed = make_matrix_view(
        buffer, panel.rows * count_components(panel.dtype), panel.columns, panel.dtype)
    cdef Matrix copied_rows = packed
    copied_rows.rows = panel.rows
    copied_rows.row_stride = panel.columns * count_components(panel.dtype)
    copy_matrix(step, copied_rows, panel)
    if panel.dtype & COMPLEX:
        for i in range(panel.rows):
            multiply_by_i(slice_rows(packed, 2 * i + 1, 1), slice_rows(packed, 2 * i, 1))
    return view_as_real(packed)


cdef inline void mirror_panel(
        const BlockProduct* block, Py_ssize_t start, Py_ssize_t width) noexcept nogil:
    """Copy the part of a panel that lies above its diagonal tile to the lower triangle."""
    cdef Py_ssize_t rows = min(block.out.rows, start - block.first_row)
    cdef Matrix upper = slice_columns(slice_rows(block.out, 0, rows), start, width)
    cdef Matrix lower = slice_columns(
        slice_rows(block.out, start - block.first_row, width), block.first_row, rows)
    copy_matrix(block.step, lower, transpose_matrix(upper))
