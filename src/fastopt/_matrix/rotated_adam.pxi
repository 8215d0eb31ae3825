# SOAP's direction: Adam in the eigenbases of the gradient covariances. Its moments are stored in
# those bases.

cdef enum:  # indices into `MatrixStep.numbers`
    RENEW_EVERY

cdef enum:
    LEFT, RIGHT  # each side has two extra states: its covariance average, then its eigenbasis

cdef enum:
    MAX_SAMPLE_INTERVAL = 4

cdef double ROUNDING_MARGIN = 100  # ε is at least this many times the error of a rotation
cdef double EIGENVALUE_SHIFT = 4  # in units of machine epsilon times the average's norm

cdef struct Side:
    bint is_right
    Matrix average, basis

cdef struct SoapWorkspace:
    Matrix first, second  # with the parameter's shape
    char* squares[3]  # each holds a matrix of the larger basis's shape
    char* vector_scratch
    char* product_scratch
    Py_ssize_t size


cdef class RotatedAdam(MatrixRule):
    """Runs its elementwise kernel, Adam or NAdam, in the eigenbases."""

    cdef Py_ssize_t get_workspace_size(self, const MatrixStep* step) noexcept:
        return lay_out_soap_workspace(step, NULL).size

    cdef double estimate_cost(self, const MatrixStep* step) noexcept:
        """Count the two rotations on each side. The preconditioner adds about 20% to all."""
        cdef double order_sum = get_basis_order(step, LEFT) + get_basis_order(step, RIGHT)
        return 2.4 * step.rows * step.columns * order_sum

    cdef void compute_matrix_direction(self, MatrixStep* step) noexcept nogil:
        cdef SoapWorkspace workspace = lay_out_soap_workspace(step, step.workspace)
        cdef Matrix g = view_like_param(step, step.gradient)
        cdef Matrix direction = view_like_param(step, step.direction)
        cdef Side left = get_side(step, LEFT), right = get_side(step, RIGHT)
        cdef double max_norm = step.max_state_value ** 0.45
        step.product_scratch = workspace.product_scratch
        if step.norm > max_norm:  # so that no square overflows
            scale_matrix(direction, max_norm / step.norm, g)
            g, step.norm = direction, max_norm
        if has_basis(left):
            update_preconditioner(step, left, g, &workspace)
        if has_basis(right):
            update_preconditioner(step, right, g, &workspace)

        # Uᴴ g V
        if has_basis(left):
            multiply_matrices(
                step, workspace.first, compute_adjoint(left.basis, workspace.squares[0]), g)
            g = workspace.first
        if has_basis(right):
            multiply_matrices(step, workspace.second, g, right.basis)
            g = workspace.second

        cdef Matrix d = workspace.first if has_basis(right) else workspace.second
        step.c.k[EPS] = max(step.c.k[EPS], compute_min_eps(step))
        run_kernel(step, &step.c, d, g)

        # U d Vᴴ
        if has_basis(left) and has_basis(right):
            multiply_matrices(step, workspace.second, left.basis, d)
            d = workspace.second
        if has_basis(right):
            multiply_matrices(
                step, direction, d, compute_adjoint(right.basis, workspace.squares[0]))
        else:
            multiply_matrices(step, direction, left.basis, d)


cdef double compute_min_eps(const MatrixStep* step) noexcept nogil:
    """Return the smallest ε that dominates the rounding error of the rotated gradients.

    That error persists in the moments, so it is estimated from the second moment too.
    """
    cdef double square_norm = step.c.k[BETA2] * compute_norm(step, get_second_moment(step))
    square_norm += step.c.k[GAIN2] * step.norm * step.norm
    cdef double magnitude = sqrt(square_norm / max(step.rows, step.columns))
    cdef double error = get_machine_epsilon(step.dtype) * magnitude
    cdef double divisor = ROUNDING_MARGIN * error
    return divisor if step.c.options & EPS_OUTSIDE else divisor * divisor


cdef void update_preconditioner(
        const MatrixStep* step, Side side, Matrix g, SoapWorkspace* workspace) noexcept nogil:
    """Update a side's covariance average and its eigenbasis, each at its own interval."""
    cdef long long t = <long long>step.t, update_interval = 1
    while 4 * update_interval <= t:  # so at t = 1, 2, 3, 4, 6, 8, 12, 16, 24...
        update_interval *= 2
    update_interval = <long long>min(<double>update_interval, step.numbers[RENEW_EVERY])
    cdef long long sample_interval = min(max(update_interval // 4, 1), MAX_SAMPLE_INTERVAL)
    if t % update_interval % sample_interval:
        return

    cdef char* cursor = workspace.squares[0]
    cdef Matrix sample = allocate_square(&cursor, side.average.rows, step.dtype)
    cdef double beta = step.c.k[BETA2] ** sample_interval
    if not side.is_right:
        g = compute_adjoint(g, workspace.second.data)
    compute_gram(step, sample, g, workspace.first.data)
    add_scaled(side.average, beta, side.average, 1 - beta, sample)
    if t % update_interval == 0 and t > 1:  # `initialize_states` covers the first step
        update_eigenbasis(step, side, workspace)


cdef void update_eigenbasis(
        const MatrixStep* step, Side side, SoapWorkspace* workspace) noexcept nogil:
    """Run one step of orthogonal iteration, with the basis vectors as rows.

    Shifting the eigenvalues keeps the vectors independent if the average is rank-deficient.
    """
    cdef Matrix old = view_like(workspace.squares[0], side.basis)
    cdef Matrix image = view_like(workspace.squares[1], side.basis)
    cdef Matrix new = view_like(workspace.squares[2], side.basis)
    cdef double norm = compute_norm(step, side.average), epsilon = get_machine_epsilon(step.dtype)
    if norm * epsilon < (FLT_MIN if is_single_precision(step.dtype) else DBL_MIN):
        return
    copy_matrix(step, old, transpose_matrix(side.basis))
    multiply_matrices(step, image, old, transpose_matrix(side.average))

    cdef Py_ssize_t* order = argsort_eigenvalues(step, old, image, workspace.vector_scratch)
    cdef Py_ssize_t i
    cdef Matrix row
    for i in range(new.rows):
        row = slice_rows(new, i, 1)
        add_scaled(row, 1 / norm, slice_rows(image, order[i], 1),
                   EIGENVALUE_SHIFT * epsilon, slice_rows(old, order[i], 1))
        normalize_row(step, row)
    orthonormalize_rows(step, new, GRAM_SCHMIDT_BLOCK_ROWS, workspace.vector_scratch)

    cdef Matrix change = image
    multiply_matrices(step, change, compute_conjugate(new, old.data), side.basis)
    copy_matrix(step, side.basis, transpose_matrix(new))
    rotate_moments(step, side, change, workspace)


cdef Py_ssize_t* argsort_eigenvalues(
        const MatrixStep* step, Matrix vectors, Matrix images, char* workspace) noexcept nogil:
    """Return the row indices by decreasing eigenvalue. They are nearly sorted already."""
    cdef Py_ssize_t count = vectors.rows, i, insertion_index
    cdef double* eigenvalues = <double*>workspace
    cdef Py_ssize_t* order = <Py_ssize_t*>(eigenvalues + count)
    for i in range(count):
        eigenvalues[i] = compute_real_dot(step, slice_rows(vectors, i, 1), slice_rows(images, i, 1))
        insertion_index = i
        while insertion_index > 0 and eigenvalues[order[insertion_index - 1]] < eigenvalues[i]:
            order[insertion_index] = order[insertion_index - 1]
            insertion_index -= 1
        order[insertion_index] = i
    return order


cdef void rotate_moments(
        const MatrixStep* step, Side side, Matrix change, SoapWorkspace* workspace) noexcept nogil:
    """Express both moments in the new basis. Second moments transform as variances.

    If they were only permuted, one could be far smaller than its first moment squared.
    """
    cdef Matrix velocity = view_like_param(step, step.states[<int>SECOND_STATE])
    cdef Matrix square_avg = get_second_moment(step)
    cdef Matrix weights = view_like(workspace.squares[0], change)
    cdef Matrix rotation = compute_conjugate(change, weights.data) if side.is_right else change
    apply_change_of_basis(step, workspace.first, side, rotation, velocity)
    memcpy(velocity.data, workspace.first.data, count_bytes(velocity))

    square_component(weights, change, 0)
    apply_change_of_basis(step, workspace.first, side, weights, square_avg)
    if not step.dtype & COMPLEX:
        memcpy(square_avg.data, workspace.first.data, count_bytes(square_avg))
        return
    # A factor of i swaps the first moment's components, and i·conj(s) swaps the second moment's.
    square_component(weights, change, 1)
    apply_change_of_basis(
        step, workspace.second, side, weights, compute_conjugate(square_avg, square_avg.data))
    add_scaled(square_avg, 1, workspace.first, 1, workspace.second)


cdef inline void apply_change_of_basis(
        const MatrixStep* step, Matrix out, Side side, Matrix change, Matrix moment) noexcept nogil:
    if side.is_right:
        multiply_matrices(step, out, moment, transpose_matrix(change))
    else:
        multiply_matrices(step, out, change, moment)


cdef inline Matrix get_second_moment(const MatrixStep* step) noexcept nogil:
    return view_like_param(step, step.states[<int>FIRST_STATE])


cdef inline Side get_side(const MatrixStep* step, int side) noexcept nogil:
    cdef Py_ssize_t length = step.columns if side == RIGHT else step.rows
    return Side(side == RIGHT, make_matrix_view(step.extra[2 * side], length, length, step.dtype),
                make_matrix_view(step.extra[2 * side + 1], length, length, step.dtype))


cdef inline bint has_basis(Side side) noexcept nogil:
    return side.basis.data != NULL


cdef inline Py_ssize_t get_basis_order(const MatrixStep* step, int side) noexcept nogil:
    """Return 0 for a side with no eigenbasis."""
    return get_side(step, side).basis.rows if has_basis(get_side(step, side)) else 0


cdef SoapWorkspace lay_out_soap_workspace(const MatrixStep* step, char* start) noexcept nogil:
    cdef Py_ssize_t order = max(get_basis_order(step, LEFT), get_basis_order(step, RIGHT))
    cdef char* cursor = start
    cdef SoapWorkspace workspace
    cdef int i
    workspace.first = allocate_matrix(&cursor, step.rows, step.columns, step.dtype)
    workspace.second = allocate_matrix(&cursor, step.rows, step.columns, step.dtype)
    for i in range(3):
        workspace.squares[i] = allocate_square(&cursor, order, step.dtype).data
    workspace.vector_scratch = allocate_from_arena(
        &cursor, get_gram_schmidt_size(order, step.dtype))
    workspace.product_scratch = allocate_product_scratch(&cursor, step, order)
    workspace.size = cursor - start
    return workspace
