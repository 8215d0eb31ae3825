# Compensated sums, whose error is independent of their length: norms, and sparse gradient rows.


cdef inline Vec[real] kahan_add(
        Vec[real] total, Vec[real] x, Vec[real]* compensation) noexcept nogil:
    x = x - compensation[0]
    cdef Vec[real] new_total = total + x
    compensation[0] = (new_total - total) - x
    return new_total


cdef inline Vec[real] add_square(
        Vec[real] total, Vec[real] g, Vec[real]* k, int options, real scale) noexcept nogil:
    cdef Vec[real] scaled
    if options:
        if options & PROPAGATE_INFINITY:
            scaled = scale_and_clamp(g, k, options & SCALED)
            total = total + (scaled - scaled)
        g = scale_and_clamp(g, k, options)
    g = g * splat(scale)
    return muladd(g, g, total)


cdef inline Vec[real] sum_squares(
        real* g, Py_ssize_t size, Vec[real]* k, int options, real scale) noexcept nogil:
    """Sum short blocks directly and the blocks by Kahan summation, for an error near one ulp."""
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), index = 0, stop
    cdef Vec[real] zero = splat(<real>0), total = zero, compensation = zero, block
    cdef Vec[real] accumulators[4]
    cdef int i
    while index < size:
        stop = min(size, index + 32 * width)
        for i in range(4):
            accumulators[i] = zero
        while index + 4 * width <= stop:
            for i in range(4):
                accumulators[i] = add_square(
                    accumulators[i], load(g + index + i * width), k, options, scale)
            index += 4 * width
        while index < stop:
            block = load_lanes(g + index, stop - index, stop - index >= width)
            accumulators[0] = add_square(accumulators[0], block, k, options, scale)
            index += width
        block = (accumulators[0] + accumulators[1]) + (accumulators[2] + accumulators[3])
        total = kahan_add(total, block, &compensation)
    return total


cdef double compute_squared_norm(
        real* g, Py_ssize_t size, int options, const double* scalars, real scale) noexcept nogil:
    cdef Vec[real] k[COEFFICIENT_COUNT]
    cdef real lanes[16]
    cdef double total = 0
    cdef size_t i
    broadcast(k, scalars)
    if options & (SCALED | CLAMPED):
        store(&lanes[0], sum_squares(g, size, k, options, scale))
    else:
        store(&lanes[0], sum_squares(g, size, k, 0, scale))
    for i in range(VECTOR_BYTES // sizeof(real)):
        total += lanes[i]
    return total


cdef inline double compute_rescaled_norm(
        real* g, Py_ssize_t size, int options, const double* k) noexcept nogil:
    # If the squares underflow or overflow, rescale by this power of two and repeat.
    cdef real scale = 2.0 ** 72 if real is float else 2.0 ** 576
    cdef double total = compute_squared_norm(g, size, options, k, <real>1)
    if total < 1 / scale:
        return sqrt(compute_squared_norm(g, size, options, k, scale)) / scale
    if not isfinite(total):
        return sqrt(compute_squared_norm(g, size, options, k, <real>(1 / scale))) * scale
    return sqrt(total)


cdef double norm(
        char* data, Py_ssize_t size, Dtype dtype, int options, const double* k) noexcept nogil:
    size *= count_components(dtype)
    if get_real_dtype(dtype) == FLOAT32:
        return compute_rescaled_norm(<float*>data, size, options, k)
    return compute_rescaled_norm(<double*>data, size, options, k)


cdef inline void accumulate_typed(
        real* totals, real* compensations, const real* terms, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), index = 0
    cdef Vec[real] total, compensation
    cdef bint is_full
    while index < size:
        is_full = size - index >= width
        compensation = load_lanes(compensations + index, size - index, is_full)
        total = kahan_add(load_lanes(totals + index, size - index, is_full),
                          load_lanes(terms + index, size - index, is_full), &compensation)
        store_lanes(totals + index, total, size - index, is_full)
        # So that ∞ stays ∞.
        store_lanes(compensations + index, zero_nonfinite(compensation), size - index, is_full)
        index += width


cdef void accumulate(
        char* total, char* compensation, const char* x, Py_ssize_t size,
        Dtype dtype) noexcept nogil:
    size *= count_components(dtype)
    if get_real_dtype(dtype) == FLOAT32:
        accumulate_typed(<float*>total, <float*>compensation, <float*>x, size)
    else:
        accumulate_typed(<double*>total, <double*>compensation, <double*>x, size)


cdef inline void add_rows_typed(
        real* table, real* compensation, const Py_ssize_t* indices, const real* rows,
        Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t i, j, offset
    cdef real term, total, error
    if compensation != NULL:
        # Scalar Kahan summation: these rows are narrow, and masked vector stores are slower.
        for i in range(count):
            for j in range(width):
                offset = indices[i] * width + j
                term = rows[i * width + j] - compensation[offset]
                total = table[offset] + term
                error = (total - table[offset]) - term
                table[offset] = total
                compensation[offset] = error if isfinite(error) else 0  # so that ∞ stays ∞
    elif width == 1:  # the inner loop's overhead would dominate
        for i in range(count):
            table[indices[i]] += rows[i]
    else:
        for i in range(count):
            for j in range(width):
                table[indices[i] * width + j] += rows[i * width + j]


cdef void add_rows(
        char* table, char* compensation, const Py_ssize_t* indices, const char* rows,
        Py_ssize_t count, Py_ssize_t width, Dtype dtype) noexcept nogil:
    width *= count_components(dtype)
    if get_real_dtype(dtype) == FLOAT32:
        add_rows_typed(<float*>table, <float*>compensation, indices, <float*>rows, count, width)
    else:
        add_rows_typed(<double*>table, <double*>compensation, indices, <double*>rows, count, width)
