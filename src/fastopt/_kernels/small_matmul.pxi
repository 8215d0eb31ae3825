# Computes left @ right on the calling thread, for layers of a network that fit the caches. BLAS
# packs both factors, which takes about a third of its time on a small layer.

cdef enum:
    TILE_VECTORS = 3
    # Cache blocking: a column panel of `right` stays in L1, and a block of `left` in L2.
    BLOCK_DEPTH = 128
    BLOCK_ROWS = 128
    MIN_PACKED_ROWS = 32  # fewer rows do not amortize packing a panel of `right`

cdef extern from *:
    enum: TILE_ROWS "(PRODUCT_VECTORS == 3 ? 8 : 4)"  # with 32 registers, or with 16

cdef struct Matmul:
    StridedView out, left, right
    Py_ssize_t rows, depth, columns
    bint accumulates  # whether the product is added to `out`
    bint is_blocked


cdef inline void multiply_tile(
        real* out, const real* left, const real* right, Py_ssize_t right_row_stride,
        const Matmul* matmul, Py_ssize_t columns, int rows, int vectors,
        bint is_full) noexcept nogil:
    """Compute one register tile. The last three arguments are compile-time constants.

    If `columns` is not a multiple of the vector width, the last vector overlaps the previous one.
    """
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), _
    cdef Py_ssize_t left_row_stride = matmul.left.row, left_column_stride = matmul.left.column
    cdef Py_ssize_t out_row_stride = matmul.out.row
    cdef Py_ssize_t starts[TILE_VECTORS]
    cdef Vec[real] sums[TILE_ROWS][TILE_VECTORS]
    cdef Vec[real] row[TILE_VECTORS]
    cdef Vec[real] factor
    cdef int i, j
    for j in range(vectors):
        starts[j] = columns - width if is_full and j == vectors - 1 else j * width
        for i in range(rows):
            sums[i][j] = splat(<real>0)
            if matmul.accumulates:
                sums[i][j] = load_lanes(
                    <real*>(<char*>out + i * out_row_stride) + starts[j], columns, is_full)
    for _ in range(matmul.depth):
        for j in range(vectors):
            row[j] = load_lanes(right + starts[j], columns, is_full)
        for i in range(rows):
            factor = splat((<const real*>(<const char*>left + i * left_row_stride))[0])
            for j in range(vectors):
                sums[i][j] = muladd(factor, row[j], sums[i][j])
        left = <const real*>(<const char*>left + left_column_stride)
        right = <const real*>(<const char*>right + right_row_stride)
    for i in range(rows):
        for j in range(vectors):
            store_lanes(
                <real*>(<char*>out + i * out_row_stride) + starts[j], sums[i][j], columns, is_full)


cdef inline void pack_panel(real* packed, const real* right, const Matmul* matmul,
                            Py_ssize_t columns, int vectors) noexcept nogil:
    """Copy `columns` columns of `right` into contiguous rows of `vectors` vectors each."""
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), start, _
    cdef int j
    for _ in range(matmul.depth):
        for j in range(vectors):
            start = columns - width if j == vectors - 1 else j * width
            store(packed + start, load(right + start))
        packed += vectors * width
        right = <const real*>(<const char*>right + matmul.right.row)


cdef inline void multiply_columns(
        real* out, const Matmul* matmul, Py_ssize_t first, Py_ssize_t columns, int vectors,
        bint is_full) noexcept nogil:
    cdef const real* right = <const real*>matmul.right.data + first
    cdef const real* left
    cdef real* tile
    cdef Py_ssize_t row = 0, stride = matmul.right.row
    cdef Vec[real] packed[BLOCK_DEPTH][TILE_VECTORS]
    if is_full and matmul.is_blocked and matmul.rows >= MIN_PACKED_ROWS:
        pack_panel(<real*>packed, right, matmul, columns, vectors)
        right, stride = <real*>packed, vectors * VECTOR_BYTES
    while row < matmul.rows:
        left = <const real*>(matmul.left.data + row * matmul.left.row)
        tile = <real*>(<char*>out + row * matmul.out.row) + first
        if matmul.rows - row >= TILE_ROWS:
            multiply_tile(tile, left, right, stride, matmul, columns, TILE_ROWS, vectors, is_full)
            row += TILE_ROWS
        elif matmul.rows - row >= TILE_ROWS // 2:
            multiply_tile(
                tile, left, right, stride, matmul, columns, TILE_ROWS // 2, vectors, is_full)
            row += TILE_ROWS // 2
        else:
            multiply_tile(tile, left, right, stride, matmul, columns, 1, vectors, is_full)
            row += 1


cdef inline void multiply_by_vector(real* out, const Matmul* matmul) noexcept nogil:
    """Compute a matrix-vector product, vectorized along the inner dimension."""
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), row, index, lane
    cdef Py_ssize_t remainder = matmul.depth % width, body = matmul.depth - remainder
    cdef const real* right = <const real*>matmul.right.data
    cdef const real* left
    cdef Vec[real] sums
    cdef real lanes[16]
    cdef real* result
    cdef real total
    for row in range(matmul.rows):
        left = <const real*>(matmul.left.data + row * matmul.left.row)
        sums, index = splat(<real>0), 0
        if remainder:
            sums = load_partial(left + body, remainder) * load_partial(right + body, remainder)
        while index < body:
            sums = muladd(load(left + index), load(right + index), sums)
            index += width
        store(&lanes[0], sums)
        result = <real*>(<char*>out + row * matmul.out.row)
        total = result[0] if matmul.accumulates else 0
        for lane in range(width // 2):
            total += lanes[lane] + lanes[lane + width // 2]
        result[0] = total


cdef void multiply_cache_block(real* out, const Matmul* matmul) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), first = 0, remainder, columns
    if matmul.columns < width:
        multiply_columns(out, matmul, 0, matmul.columns, 1, False)
        return
    if matmul.columns == width:
        multiply_columns(out, matmul, 0, width, 1, True)
        return
    while first < matmul.columns:
        remainder = matmul.columns - first
        # 2 + 2 is faster than 3 + 1.
        if remainder <= 2 * width or 3 * width < remainder <= 4 * width:
            columns = min(remainder, 2 * width)
            multiply_columns(out, matmul, first, columns, 2, True)
        else:
            columns = min(remainder, 3 * width)
            multiply_columns(out, matmul, first, columns, 3, True)
        first += columns


cdef void multiply_small_typed(real* out, const Matmul* matmul) noexcept nogil:
    if matmul.columns == 1 and matmul.left.column == matmul.right.row == sizeof(real):
        multiply_by_vector(out, matmul)
        return
    # A single panel reads `left` once, so blocking would gain nothing.
    if matmul.columns * sizeof(real) <= (TILE_VECTORS + 1) * VECTOR_BYTES:
        multiply_cache_block(out, matmul)
        return
    cdef Matmul block = matmul[0]
    block.is_blocked = True
    cdef Py_ssize_t row = 0, term
    while row < matmul.rows:
        block.rows, term = min(<Py_ssize_t>BLOCK_ROWS, matmul.rows - row), 0
        while term < matmul.depth:
            block.depth = min(<Py_ssize_t>BLOCK_DEPTH, matmul.depth - term)
            block.left.data = matmul.left.data + row * matmul.left.row + term * matmul.left.column
            block.right.data = matmul.right.data + term * matmul.right.row
            block.accumulates = matmul.accumulates or term > 0
            multiply_cache_block(<real*>(<char*>out + row * matmul.out.row), &block)
            term += BLOCK_DEPTH
        row += BLOCK_ROWS


cdef inline void run_matmul(Matmul matmul) noexcept nogil:
    if matmul.out.dtype == FLOAT32:
        multiply_small_typed(<float*>matmul.out.data, &matmul)
    else:
        multiply_small_typed(<double*>matmul.out.data, &matmul)


cdef inline Matmul make_matmul(
        StridedView out, StridedView left, StridedView right, Py_ssize_t rows, Py_ssize_t depth,
        Py_ssize_t columns, bint accumulates) noexcept nogil:
    """For a nested struct constructor, Cython would generate an unused conversion to Python."""
    cdef Matmul matmul
    matmul.out, matmul.left, matmul.right = out, left, right
    matmul.rows, matmul.depth, matmul.columns = rows, depth, columns
    matmul.accumulates, matmul.is_blocked = accumulates, False
    return matmul


cdef void multiply_small(
        StridedView out, StridedView left, StridedView right, Py_ssize_t rows, Py_ssize_t depth,
        Py_ssize_t columns) noexcept nogil:
    run_matmul(make_matmul(out, left, right, rows, depth, columns, False))


cdef void multiply_add_small(
        StridedView out, StridedView left, StridedView right, Py_ssize_t rows, Py_ssize_t depth,
        Py_ssize_t columns) noexcept nogil:
    run_matmul(make_matmul(out, left, right, rows, depth, columns, True))
