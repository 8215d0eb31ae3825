# Copies 2-D blocks between strided arrays and contiguous buffers, with dtype conversion. Either
# side may be unaligned. Constant dtypes and strides let the compiler vectorize.


cdef inline float convert_float16(uint32_t half) noexcept nogil:
    """Convert float16 bits to a float, without branches so that the calling loop vectorizes."""
    cdef uint32_t size = half & 0x7FFF, bits, small, is_small = -<uint32_t>(size < 0x400)
    cdef float value = <int>size * <float>(2.0 ** -24)  # correct for a subnormal float16
    memcpy(&small, &value, 4)
    bits = (size << 13) + (112 << 23) + (-<uint32_t>(size >= 0x7C00) & 112 << 23)
    bits = small & is_small | bits & ~is_small | (half & 0x8000) << 16
    memcpy(&value, &bits, 4)
    return value


cdef inline void copy_element(
        char* dst, Dtype target, const char* src, Dtype source) noexcept nogil:
    cdef uint16_t half
    cdef float single
    cdef double wide
    if target == source:
        memcpy(dst, src, get_itemsize(source))
        return
    if source == FLOAT64:
        memcpy(&wide, src, 8)
        single = <float>wide
    elif source == FLOAT32:
        memcpy(&single, src, 4)
    else:
        memcpy(&half, src, 2)
        single = convert_float16(half)
    wide = single
    memcpy(dst, <void*>&single if target == FLOAT32 else <void*>&wide, get_itemsize(target))


cdef inline void copy_to_contiguous(
        char* dst, Dtype target, const char* src, Dtype source, Py_ssize_t source_stride,
        Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        copy_element(dst + i * get_itemsize(target), target, src + i * source_stride, source)


cdef inline void copy_strided(
        char* dst, Dtype target, Py_ssize_t target_stride, const char* src, Dtype source,
        Py_ssize_t source_stride, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t _, i
    for _ in range(count // 4):  # unrolled, as the loop overhead would double the time
        for i in range(4):
            copy_element(dst + i * target_stride, target, src + i * source_stride, source)
        dst, src = dst + 4 * target_stride, src + 4 * source_stride
    for i in range(count % 4):
        copy_element(dst + i * target_stride, target, src + i * source_stride, source)


cdef inline Py_ssize_t copy_float16_vectors(
        real* dst, const char* src, Py_ssize_t count) noexcept nogil:
    """Convert full vectors of float16, and return the number of elements converted."""
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), index = 0
    while HAS_AVX512 and index + width <= count:
        store(dst + index, load_float16(src + 2 * index, splat(<real>0)))
        index += width
    return index


cdef inline char* get_address(StridedView view, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return view.data + row * view.row + column * view.column


cdef inline StridedView get_subview(
        StridedView view, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return StridedView(get_address(view, row, column), view.row, view.column, view.dtype)


cdef inline StridedView transpose_view(StridedView view) noexcept nogil:
    return StridedView(view.data, view.column, view.row, view.dtype)


cdef inline StridedView reverse_columns(StridedView view, Py_ssize_t columns) noexcept nogil:
    return StridedView(get_address(view, 0, columns - 1), view.row, -view.column, view.dtype)


cdef inline unsigned get_lane_mask(StridedView view, Py_ssize_t count) noexcept nogil:
    """Return the mask of the 4-byte lanes that the first `count` elements of a row occupy."""
    cdef unsigned lanes = 0, element_mask = (1 << get_itemsize(view.dtype) // 4) - 1
    cdef Py_ssize_t i
    for i in range(count):
        lanes |= element_mask << i * view.column // 4
    return lanes


cdef inline bint can_copy_masked(StridedView target, StridedView source) noexcept nogil:
    """Return whether the rows are non-contiguous, but several elements fit in one vector."""
    cdef int size = get_itemsize(source.dtype)
    return (target.dtype == source.dtype and (size | target.column | source.column) % 4 == 0
            and size <= min(target.column, source.column)
            and size < max(target.column, source.column) <= (VECTOR_BYTES - size) // 2)


cdef void copy_masked(
        StridedView target, StridedView source, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t count = 1 + (VECTOR_BYTES - get_itemsize(source.dtype)) // max(
        target.column, source.column)
    cdef Py_ssize_t tail = columns % count, span = VECTOR_BYTES // source.column + 1, i, remaining
    cdef unsigned target_mask = get_lane_mask(target, count)
    cdef unsigned target_tail_mask = get_lane_mask(target, tail)
    cdef unsigned source_mask = get_lane_mask(source, count)
    cdef unsigned source_tail_mask = get_lane_mask(source, tail)
    cdef char* dst
    cdef char* src
    for i in range(rows):
        dst, src, remaining = get_address(target, i, 0), get_address(source, i, 0), columns
        while remaining > span:  # a full vector load stays within the row
            prefetch(src + 2048)
            move_lanes(dst, target_mask, src, source_mask, True)
            dst, src = dst + count * target.column, src + count * source.column
            remaining -= count
        while remaining >= count:
            move_lanes(dst, target_mask, src, source_mask, False)
            dst, src = dst + count * target.column, src + count * source.column
            remaining -= count
        if tail:
            move_lanes(dst, target_tail_mask, src, source_tail_mask, False)


cdef inline void copy_rows_typed(
        Dtype dst_dtype, Dtype src_dtype, StridedView target, StridedView source, Py_ssize_t rows,
        Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t i, size = get_itemsize(dst_dtype), source_size = get_itemsize(src_dtype)
    cdef Py_ssize_t done = 0
    cdef double repeated[2]
    cdef char* dst
    cdef char* src
    for i in range(rows):
        dst, src = get_address(target, i, 0), get_address(source, i, 0)
        if target.column == size and source.column == source_size:
            if src_dtype == FLOAT16:
                if dst_dtype == FLOAT32:
                    done = copy_float16_vectors(<float*>dst, src, columns)
                else:
                    done = copy_float16_vectors(<double*>dst, src, columns)
                dst, src = dst + done * size, src + done * source_size
            copy_to_contiguous(dst, dst_dtype, src, src_dtype, source_size, columns - done)
        elif target.column == size and source.column == 0:
            copy_element(<char*>repeated, dst_dtype, src, src_dtype)
            copy_to_contiguous(dst, dst_dtype, <char*>repeated, dst_dtype, 0, columns)
        elif dst_dtype != src_dtype:
            copy_strided(dst, dst_dtype, target.column, src, src_dtype, source.column, columns)
        elif target.column == size and source.column == -size:
            copy_to_contiguous(dst, dst_dtype, src, dst_dtype, -size, columns)
        elif target.column == size and source.column == 2 * size:
            copy_to_contiguous(dst, dst_dtype, src, dst_dtype, 2 * size, columns)
        elif target.column == size:
            copy_strided(dst, dst_dtype, size, src, dst_dtype, source.column, columns)
        elif source.column == size:
            copy_strided(dst, dst_dtype, target.column, src, dst_dtype, size, columns)
        else:
            copy_strided(dst, dst_dtype, target.column, src, dst_dtype, source.column, columns)


cdef void copy_rows(
        StridedView target, StridedView source, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    if rows == 0 or columns == 0:
        return
    # The inner loop runs along the longer axis, or in source order for 16-byte elements.
    if (columns < 8 and columns < rows
            or source.row == 16 == get_itemsize(source.dtype) and rows > 1):
        target, source = transpose_view(target), transpose_view(source)
        rows, columns = columns, rows
    if target.column < 0:  # write forwards
        target, source = reverse_columns(target, columns), reverse_columns(source, columns)
    if source.dtype == FLOAT16 and target.dtype == FLOAT32:
        copy_rows_typed(FLOAT32, FLOAT16, target, source, rows, columns)
    elif source.dtype == FLOAT16:
        copy_rows_typed(FLOAT64, FLOAT16, target, source, rows, columns)
    elif source.dtype == FLOAT64 and target.dtype == FLOAT32:
        copy_rows_typed(FLOAT32, FLOAT64, target, source, rows, columns)
    elif source.dtype == FLOAT32 and target.dtype == FLOAT64:
        copy_rows_typed(FLOAT64, FLOAT32, target, source, rows, columns)
    elif get_itemsize(source.dtype) == 4:
        copy_rows_typed(FLOAT32, FLOAT32, target, source, rows, columns)
    elif get_itemsize(source.dtype) == 8:
        copy_rows_typed(FLOAT64, FLOAT64, target, source, rows, columns)
    elif get_itemsize(source.dtype) == 16:
        copy_rows_typed(COMPLEX128, COMPLEX128, target, source, rows, columns)
    else:
        copy_rows_typed(BFLOAT16, BFLOAT16, target, source, rows, columns)


cdef inline void copy_transposed(
        real* _dst, floating* _src, StridedView target, StridedView source, Py_ssize_t rows,
        Py_ssize_t columns) noexcept nogil:
    """Copy to a `target` with contiguous rows from a `source` with contiguous columns."""
    cdef Py_ssize_t height = 16 // sizeof(real), width = TRANSPOSE_BYTES // sizeof(real)
    cdef Py_ssize_t body_rows = rows - rows % height, body_columns = columns - columns % width, i
    cdef Py_ssize_t j = 0
    cdef int ahead
    while j < body_columns:
        i = 0
        while i < body_rows:
            transpose(<real*>get_address(target, i, j), target.row,
                      <floating*>get_address(source, i, j), source.column)
            # The hardware prefetcher does not predict the next columns.
            if i * sizeof(floating) % 64 == 0 and j + 3 * width <= columns:
                for ahead in range(width):
                    prefetch(get_address(source, i, j + 2 * width + ahead))
            i += height
        j += width
    copy_rows(
        get_subview(target, 0, body_columns), get_subview(source, 0, body_columns), body_rows,
        columns - body_columns)
    copy_rows(
        get_subview(target, body_rows, 0), get_subview(source, body_rows, 0), rows - body_rows,
        columns)


cdef inline StridedView get_component(StridedView view, int component) noexcept nogil:
    cdef Dtype dtype = get_real_dtype(view.dtype)
    return StridedView(view.data + component * get_itemsize(dtype), view.row, view.column, dtype)


cdef void copy_into_complex(
        StridedView target, StridedView source, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef double zero = 0
    if source.dtype & COMPLEX and source.column == get_itemsize(source.dtype):  # contiguous rows
        target.column, source.column = target.column // 2, source.column // 2
        copy(get_component(target, 0), get_component(source, 0), rows, 2 * columns)
        return
    copy(get_component(target, 0), get_component(source, 0), rows, columns)
    cdef StridedView imaginary = StridedView(<char*>&zero, 0, 0, get_real_dtype(target.dtype))
    if source.dtype & COMPLEX:
        imaginary = get_component(source, 1)
    copy(get_component(target, 1), imaginary, rows, columns)


cdef void copy(
        StridedView target, StridedView source, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    if target.dtype & COMPLEX and target.dtype != source.dtype:
        copy_into_complex(target, source, rows, columns)
        return
    cdef int size = get_itemsize(target.dtype), source_size = get_itemsize(source.dtype)
    cdef bint is_widening = source.dtype == FLOAT32 and target.dtype == FLOAT64
    cdef uint64_t mode = swap_float_mode(IEEE_MODE) if is_widening else 0  # preserves subnormals
    cdef bint is_transposed = source_size in (4, 8) and rows > 1 and columns > 1
    if is_transposed and target.row == size and source.column == source_size:
        target, source = transpose_view(target), transpose_view(source)
        rows, columns = columns, rows
    is_transposed &= target.column == size and source.row == source_size
    if HAS_AVX512 and not is_transposed and can_copy_masked(target, source):
        copy_masked(target, source, rows, columns)
    elif not is_transposed:
        copy_rows(target, source, rows, columns)
    elif size == 4 and source_size == 4:
        copy_transposed(<float*>NULL, <float*>NULL, target, source, rows, columns)
    elif size == 4:
        copy_transposed(<float*>NULL, <double*>NULL, target, source, rows, columns)
    elif is_widening:
        copy_transposed(<double*>NULL, <float*>NULL, target, source, rows, columns)
    else:
        copy_transposed(<double*>NULL, <double*>NULL, target, source, rows, columns)
    if is_widening:
        set_float_mode(mode)


cdef void prefetch_range(const char* data, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(0, size + <Py_ssize_t>(<size_t>data % 64), 64):
        prefetch(data + index)
