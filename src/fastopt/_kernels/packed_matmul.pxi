# Computes a block of left.T @ right from packed factors.
#
# Each element is one chain of multiply-adds in batch order, so its value does not depend on how the
# matrix is divided into blocks.

cdef enum:
    MIN_PREFETCH_TERMS = 28  # memory needs the time of this many terms to deliver one panel
    PREFETCH_UNIT = 8  # a prefetch rate is in eighths of an element per term

# The next address to prefetch in a stream, and its increment for each term of the product.
cdef struct PrefetchCursor:
    const char* address
    Py_ssize_t step


cdef inline void multiply_panel(
        real* out, Py_ssize_t stride, const real* left, const real* right, Py_ssize_t depth,
        PrefetchCursor* cursors, bint prefetches) noexcept nogil:
    """Compute one register tile, of `PANEL` rows by `PRODUCT_VECTORS` vectors."""
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), _
    cdef Vec[real] sums[PANEL][PRODUCT_VECTORS]
    cdef Vec[real] row[PRODUCT_VECTORS]
    cdef int i, j
    for i in range(PANEL):
        for j in range(PRODUCT_VECTORS):
            sums[i][j] = splat(left[i]) * load(right + j * width)
    for _ in range(1, depth):
        left, right = left + STRIP, right + STRIP
        if prefetches:
            for i in range(STREAMS):
                prefetch_for_write(cursors[i].address)
                cursors[i].address += cursors[i].step
        for j in range(PRODUCT_VECTORS):
            row[j] = load(right + j * width)
        for i in range(PANEL):
            for j in range(PRODUCT_VECTORS):
                sums[i][j] = muladd(splat(left[i]), row[j], sums[i][j])
    for i in range(PANEL):
        for j in range(PRODUCT_VECTORS):
            store(out + i * stride + j * width, sums[i][j])


cdef inline void seek_cursors(
        PrefetchCursor* cursors, const Block* block, Py_ssize_t row,
        Py_ssize_t rate) noexcept nogil:
    cdef int i
    for i in range(STREAMS):
        cursors[i].address = block.streams[i].data + row * block.streams[i].stride
        cursors[i].step = rate * block.streams[i].itemsize // PREFETCH_UNIT


cdef inline void multiply_typed(real* out, const Block* block, bint prefetches) noexcept nogil:
    """Compute `block`, and prefetch its streams row by row while the memory is otherwise idle."""
    cdef Py_ssize_t width = PRODUCT_VECTORS * VECTOR_BYTES // sizeof(real), row = 0, column
    # Spread the prefetches evenly over the block, unless that exceeds the memory bandwidth.
    cdef Py_ssize_t term_count = max(block.depth - 1, MIN_PREFETCH_TERMS)
    cdef Py_ssize_t rate = <int>PREFETCH_UNIT * <int>PANEL * width // term_count + 1
    cdef Py_ssize_t prefetch_row = 0, prefetched = 0
    cdef PrefetchCursor cursors[STREAMS]
    if prefetches:
        seek_cursors(cursors, block, 0, rate)
    while row < block.rows:
        # Backwards, so that what is written past the end of a row is overwritten afterwards.
        column = (block.columns - 1) // width * width
        while column >= 0:
            multiply_panel(
                out + row * block.stride + column, block.stride,
                <const real*>block.left + get_packed_offset(block.row + row, block.depth),
                <const real*>block.right + get_packed_offset(block.column + column, block.depth),
                block.depth, cursors, prefetches)
            column -= width
            prefetched += rate * (block.depth - 1)
            if prefetches and prefetched >= PREFETCH_UNIT * block.columns:
                prefetch_row, prefetched = prefetch_row + 1, 0
                seek_cursors(cursors, block, prefetch_row, rate)
        row += PANEL


cdef void multiply(char* out, const Block* block, Dtype dtype) noexcept nogil:
    if dtype == FLOAT32 and block.streams:
        multiply_typed(<float*>out, block, True)
    elif dtype == FLOAT32:
        multiply_typed(<float*>out, block, False)
    elif block.streams:
        multiply_typed(<double*>out, block, True)
    else:
        multiply_typed(<double*>out, block, False)
