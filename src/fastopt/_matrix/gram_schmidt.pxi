# Block Gram–Schmidt. It uses only matrix products, and is several times faster than LAPACK's QR.

cdef enum:
    GRAM_SCHMIDT_BLOCK_ROWS = 16
    MAX_PROJECTION_PASSES = 6

# A smaller residual of a unit row amplifies the rounding error, so the projection is repeated.
cdef double MIN_RESIDUAL_NORM = 0.5


cdef inline Py_ssize_t get_gram_schmidt_size(Py_ssize_t order, Dtype dtype) noexcept nogil:
    return 2 * round_up_to_cache_line(GRAM_SCHMIDT_BLOCK_ROWS * order * get_itemsize(dtype))


cdef double orthonormalize_rows(
        const MatrixStep* step, Matrix rows, Py_ssize_t block_size, char* workspace) noexcept nogil:
    """Orthonormalize linearly independent unit rows in place. Return the smallest residual norm."""
    cdef Py_ssize_t start = 0
    cdef double min_residual_norm = 1, residual_norm
    cdef Matrix block
    cdef int _pass
    while start < rows.rows:
        block = slice_rows(rows, start, min(block_size, rows.rows - start))
        for _pass in range(MAX_PROJECTION_PASSES):
            if start:
                subtract_projection(step, block, slice_rows(rows, 0, start), workspace)
            if block.rows == 1:
                residual_norm = normalize_row(step, block)
            else:
                residual_norm = orthonormalize_rows(step, block, 1, workspace)
            min_residual_norm = min(min_residual_norm, residual_norm)
            if residual_norm >= MIN_RESIDUAL_NORM or start == 0:
                break
        start += block.rows
    return min_residual_norm


cdef inline void subtract_projection(
        const MatrixStep* step, Matrix block, Matrix basis, char* workspace) noexcept nogil:
    """block −= block @ basisᴴ @ basis."""
    # Column-major, so that the first product packs `block` and not the larger `basis`.
    cdef Matrix coefficients = transpose_matrix(
        allocate_matrix(&workspace, basis.rows, block.rows, block.dtype))
    cdef Matrix scratch = view_like(workspace, block)
    multiply_matrices(
        step, coefficients, compute_conjugate(block, scratch.data), transpose_matrix(basis))
    multiply_matrices(step, scratch, compute_conjugate(coefficients, coefficients.data), basis)
    add_scaled(block, 1, block, -1, scratch)


cdef inline double normalize_row(const MatrixStep* step, Matrix row) noexcept nogil:
    """Scale `row` to unit norm, and return its previous norm."""
    cdef double norm = compute_norm(step, row)
    if norm > 0:
        scale_matrix(row, 1 / norm, row)
    return norm
