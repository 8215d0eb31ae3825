# Converts state from and to bfloat16, for optimizers that update it outside the elementwise loop.


cdef inline void convert_state(
        real* target, int target_options, real* source, int source_options, Py_ssize_t size,
        double dither) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), index = 0
    cdef Vec[real] x
    while index < size:
        x = load_state(source, index, size - index, size - index >= width, source_options)
        store_state(
            target, index, x, size - index, size - index >= width, target_options,
            splat(<real>dither))
        index += width


cdef void load_bfloat16_state(
        char* values, const char* stored, Py_ssize_t size, Dtype dtype) noexcept nogil:
    size *= count_components(dtype)
    if get_real_dtype(dtype) == FLOAT32:
        convert_state(<float*>values, 0, <float*>stored, BFLOAT16_STATE, size, 0)
    else:
        convert_state(<double*>values, 0, <double*>stored, BFLOAT16_STATE, size, 0)


cdef void store_bfloat16_state(
        char* stored, const char* values, Py_ssize_t size, Dtype dtype,
        double dither) noexcept nogil:
    size *= count_components(dtype)
    if get_real_dtype(dtype) == FLOAT32:
        convert_state(<float*>stored, BFLOAT16_STATE, <float*>values, 0, size, dither)
    else:
        convert_state(<double*>stored, BFLOAT16_STATE, <double*>values, 0, size, dither)
