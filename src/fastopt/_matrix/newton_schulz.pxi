# Muon's direction. A Newton–Schulz iteration maps the momentum's singular values close to 1.
#
# As published, it is five times X = X(a + bA + cA²), with A = XᴴX. Here X is stored times c^¼,
# which makes the polynomial's leading coefficient 1, and the square is completed:
#
#     X = XP,  where P = (A + SHIFT)² + REMAINDER
#
# Only two additions to a diagonal remain between the matrix products.

cdef enum:
    ITERATION_COUNT = 5

cdef enum:  # indices into `MatrixStep.numbers`
    SHAPE_SCALING

cdef enum:  # indices into SHAPE_SCALINGS, in muon.py
    MATCH_RMS_ADAMW, ORIGINAL

cdef double ITERATE_SCALE = sqrt(sqrt(2.0315))
cdef double SHIFT = -4.775 / (2 * sqrt(2.0315))
cdef double REMAINDER = 3.4445 - SHIFT * SHIFT

cdef double ADAM_UPDATE_RMS = 0.2  # typical value, to which Muon's update is scaled
cdef double MAX_MOMENTUM_RATIO = 20  # of momentum norm to gradient norm; above it the step shrinks
cdef double MIN_GRAM_ASPECT_RATIO = 1.7  # from which iterating on A alone takes fewer operations

cdef struct MuonWorkspace:
    Matrix x, next_x  # both tall: transposed, if the parameter is wide
    Matrix a, p
    Matrix product, scratch  # only if X is elongated
    char* product_scratch
    Py_ssize_t size


cdef class NewtonSchulz(MatrixRule):
    """Orthogonalizes the update of its elementwise kernel, Nesterov momentum."""

    hyperparameters = ("shape_scaling",)

    cdef Py_ssize_t get_workspace_size(self, const MatrixStep* step) noexcept:
        return lay_out_muon_workspace(step, NULL).size

    cdef double estimate_cost(self, const MatrixStep* step) noexcept:
        cdef Matrix x = view_as_tall(view_like_param(step, NULL))
        cdef double order = x.columns, length = x.rows
        # A symmetric product costs half as much as a general one.
        if is_elongated(x):
            return order * order * (1.5 * length + (3.5 * ITERATION_COUNT - 3) * order)
        return order * order * ITERATION_COUNT * (1.5 * length + 0.5 * order)

    cdef void compute_matrix_direction(self, MatrixStep* step) noexcept nogil:
        cdef MuonWorkspace work = lay_out_muon_workspace(step, step.workspace)
        cdef Matrix direction = view_as_tall(view_like_param(step, step.direction)), last_factor
        step.product_scratch = work.product_scratch
        run_kernel(step, &step.c, work.x, view_like_param(step, step.gradient))
        cdef double norm = compute_norm(step, work.x)
        if norm == 0 or step.norm == 0:
            memset(direction.data, 0, count_bytes(direction))
            return

        # The iteration is scale-invariant, so decayed momentum would otherwise take a full step.
        cdef double damping = min(MAX_MOMENTUM_RATIO * (step.norm / norm), 1)
        cdef double update_scale = damping * compute_shape_factor(step)
        scale_matrix(work.x, ITERATE_SCALE / norm, work.x)
        if is_elongated(work.x):
            last_factor = iterate_on_gram(step, &work)
        else:
            last_factor = iterate_on_matrix(step, &work)
        scale_matrix(last_factor, update_scale / ITERATE_SCALE, last_factor)
        multiply_matrices(step, direction, work.x, last_factor)


cdef double compute_shape_factor(const MatrixStep* step) noexcept nogil:
    cdef double input_count = step.rows * step.columns // step.output_count
    if step.numbers[SHAPE_SCALING] == MATCH_RMS_ADAMW:
        return ADAM_UPDATE_RMS * sqrt(<double>max(step.rows, step.columns))
    if step.numbers[SHAPE_SCALING] == ORIGINAL:
        return sqrt(max(step.output_count / input_count, 1.0))
    return sqrt(step.output_count / input_count)


cdef Matrix iterate_on_matrix(const MatrixStep* step, MuonWorkspace* work) noexcept nogil:
    """Run the iteration but for its last product, and return the remaining right factor of X."""
    cdef int _
    for _ in range(ITERATION_COUNT - 1):
        compute_gram(step, work.a, work.x, work.next_x.data)
        evaluate_polynomial(step, work.p, work.a)
        multiply_matrices(step, work.next_x, work.x, orient_hermitian(work.p))
        swap(work.x, work.next_x)
    compute_gram(step, work.a, work.x, work.next_x.data)
    evaluate_polynomial(step, work.p, work.a)
    return work.p


cdef Matrix iterate_on_gram(const MatrixStep* step, MuonWorkspace* work) noexcept nogil:
    """As `iterate_on_matrix`. X = XP makes A = PAP, so X is read only at the start and the end.

    AP² would take less work, and so would mirroring half of each product. But either increases
    the rounding error tenfold or more on matrices of low rank.
    """
    cdef int _
    compute_gram(step, work.a, work.x, work.next_x.data)
    copy_matrix(step, work.scratch, work.a)
    evaluate_polynomial(step, work.p, work.scratch)
    copy_matrix(step, work.product, work.p)
    for _ in range(ITERATION_COUNT - 1):
        multiply_matrices(step, work.scratch, work.a, work.p)
        multiply_matrices(step, work.a, work.p, work.scratch)
        copy_matrix(step, work.scratch, work.a)
        evaluate_polynomial(step, work.p, work.scratch)
        multiply_matrices(step, work.scratch, work.product, work.p)
        swap(work.product, work.scratch)
    return work.product


cdef void evaluate_polynomial(const MatrixStep* step, Matrix p, Matrix a) noexcept nogil:
    """P = (A + SHIFT)² + REMAINDER. Overwrites `a`."""
    add_to_diagonal(a, SHIFT)
    square_hermitian(step, p, a)
    add_to_diagonal(p, REMAINDER)


cdef inline Matrix view_as_tall(Matrix x) noexcept nogil:
    return transpose_matrix(x) if x.rows < x.columns else x


cdef inline bint is_elongated(Matrix x) noexcept nogil:
    return x.rows >= MIN_GRAM_ASPECT_RATIO * x.columns


cdef MuonWorkspace lay_out_muon_workspace(const MatrixStep* step, char* start) noexcept nogil:
    """`next_x` reuses the direction's memory, which is free after an even number of swaps."""
    cdef Py_ssize_t order = min(step.rows, step.columns)
    cdef char* workspace = start
    cdef MuonWorkspace work
    work.x = view_as_tall(allocate_matrix(&workspace, step.rows, step.columns, step.dtype))
    work.next_x = view_like(step.direction, work.x)
    work.a = allocate_square(&workspace, order, step.dtype)
    work.p = allocate_square(&workspace, order, step.dtype)
    if is_elongated(work.x):
        work.product = allocate_square(&workspace, order, step.dtype)
        work.scratch = allocate_square(&workspace, order, step.dtype)
    work.product_scratch = allocate_product_scratch(&workspace, step, order)
    work.size = workspace - start
    return work
