# Load and store a full vector if `is_full`, or else its first `lanes`. Other lanes load as zero.


cdef inline Vec[real] load_lanes(const real* p, Py_ssize_t lanes, bint is_full) noexcept nogil:
    return load(p) if is_full else load_partial(p, lanes)


cdef inline void store_lanes(real* p, Vec[real] x, Py_ssize_t lanes, bint is_full) noexcept nogil:
    if is_full:
        store(p, x)
    else:
        store_partial(p, x, lanes)


cdef inline Vec[float] load_float64_as_float32(
        double* p, Py_ssize_t lanes, bint is_full) noexcept nogil:
    cdef Py_ssize_t half = VECTOR_BYTES // sizeof(double)
    cdef Vec[double] high = splat(0.0)
    if is_full or lanes > half:
        high = load_lanes(p + half, lanes - half, is_full)
    return narrow_to_float(load_lanes(p, lanes, is_full or lanes >= half), high)


cdef inline Vec[real] load_state(
        real* p, Py_ssize_t index, Py_ssize_t lanes, bint is_full, int options) noexcept nogil:
    cdef uint16_t buffer[16]
    if not unlikely(options & BFLOAT16_STATE):
        return load_lanes(p + index, lanes, is_full)
    if is_full:
        return load_bfloat16(<uint16_t*>p + index, splat(<real>0))
    memset(buffer, 0, sizeof(buffer))
    memcpy(buffer, <uint16_t*>p + index, 2 * lanes)
    return load_bfloat16(buffer, splat(<real>0))


cdef inline void store_state(
        real* p, Py_ssize_t index, Vec[real] x, Py_ssize_t lanes, bint is_full, int options,
        Vec[real] dither) noexcept nogil:
    cdef uint16_t buffer[16]
    if not unlikely(options & BFLOAT16_STATE):
        store_lanes(p + index, x, lanes, is_full)
    elif is_full:
        store_bfloat16(<uint16_t*>p + index, x, dither)
    else:
        store_bfloat16(buffer, x, dither)
        memcpy(<uint16_t*>p + index, buffer, 2 * lanes)
