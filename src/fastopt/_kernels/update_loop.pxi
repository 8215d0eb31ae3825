# The elementwise loop that all update rules share, with gradient options and the non-finite guard.

cdef extern from *:
    enum: UNROLL "(HAS_AVX512 ? 1 : 2)"  # vectors that share one test for non-finite results
    # The ratio of the largest double to the largest bfloat16, as a compile-time constant.
    const double DOUBLE_TO_BFLOAT16_RANGE "0x1p896"


cdef inline void broadcast(Vec[real]* k, const double* scalars) noexcept nogil:
    """Fill `k`. GCC drops unused coefficients only from unrolled loops, of up to 16 iterations."""
    cdef int i
    for i in range(COEFFICIENT_COUNT // 2):
        k[i] = splat(<real>scalars[i])
    for i in range(COEFFICIENT_COUNT // 2, COEFFICIENT_COUNT):
        k[i] = splat(<real>scalars[i])


cdef inline Vec[real] scale_and_clamp(Vec[real] g, Vec[real]* k, int options) noexcept nogil:
    if options & SCALED:
        g = g * k[GRAD_MULTIPLIER]
    if options & CLAMPED:
        g = maximum(minimum(g, k[CLAMP_LIMIT]), splat(<real>0) - k[CLAMP_LIMIT])
    return g


cdef inline Vec[real] apply_options_and_rule(
        UpdateRule* rule, Vec[real] w, Vec[real] g, Vec[real]* x, Vec[real]* k,
        int options) noexcept nogil:
    g = scale_and_clamp(g, k, options)
    if options & CLAMPED:
        g = g * k[POST_CLAMP_MULTIPLIER]
    if unlikely(options & PENALIZED):
        g = muladd(k[PENALTY], w, g)
    return apply_rule(rule, w, g, x, k, options)


cdef inline int get_storage_options(UpdateRule* rule, int options, int role) noexcept nogil:
    return options & ~BFLOAT16_STATE if has_role(get_traits(rule).exact_states, role) else options


cdef inline void load_operands(
        UpdateRule* rule, int options, real** data, Py_ssize_t index, Py_ssize_t lanes,
        bint is_full, Vec[real]* x) noexcept nogil:
    cdef int role
    x[PARAM] = load_lanes(data[<int>PARAM] + index, lanes, is_full)
    if real is double:
        x[GRAD] = load_lanes(data[<int>GRAD] + index, lanes, is_full)
    elif unlikely(options & FLOAT64_GRADIENT):
        x[GRAD] = load_float64_as_float32(<double*>data[<int>GRAD] + index, lanes, is_full)
    else:
        x[GRAD] = load_lanes(data[<int>GRAD] + index, lanes, is_full)
    for role in range(FIRST_STATE, ROLE_COUNT):
        x[role] = x[PARAM]  # a placeholder, if the state is unused
        if has_role(options, role):
            x[role] = load_state(
                data[role], index, lanes, is_full, get_storage_options(rule, options, role))


cdef inline void store_operands(
        UpdateRule* rule, int options, real** data, Py_ssize_t index, Py_ssize_t lanes,
        bint is_full, Vec[real]* x, Vec[real]* k) noexcept nogil:
    cdef int role
    store_lanes(data[<int>PARAM] + index, x[PARAM], lanes, is_full)
    for role in range(FIRST_STATE, ROLE_COUNT):
        if has_role(options, role):
            store_state(data[role], index, x[role], lanes, is_full,
                        get_storage_options(rule, options, role), k[DITHER])


cdef inline Vec[real] scale_to_storage_range(Vec[real] state, int options) noexcept nogil:
    """Return a multiple of `state` that overflows whenever storing `state` could."""
    cdef real range_ratio = 1 if real is float else DOUBLE_TO_BFLOAT16_RANGE
    if unlikely(options & BFLOAT16_STATE):
        return state * splat(<real>(range_ratio * (1 + 2.0 ** -7)))  # the dither may round up
    return state


cdef inline Vec[real] add_to_probe(Vec[real] probe, Vec[real] state, int options) noexcept nogil:
    """Return a sum that is not finite if `probe` is not, or if storing `state` could overflow."""
    cdef real range_ratio = 1 if real is float else DOUBLE_TO_BFLOAT16_RANGE
    if unlikely(options & BFLOAT16_STATE):
        # With the factor 4, no finite `probe` of the opposite sign can cancel the overflow.
        return muladd(state, splat(<real>(4 * range_ratio)), probe)
    return probe + state


cdef inline bint try_update_vectors(
        UpdateRule* rule, int options, real** data, Py_ssize_t index, int vector_count,
        Py_ssize_t lanes, bint is_full, Vec[real]* k) noexcept nogil:
    """Update consecutive vectors, or store nothing and return False if a result may not be finite.

    One test of a `probe` that depends on all results costs less than a test of each.
    """
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real)
    cdef Vec[real] x[UNROLL][ROLE_COUNT]
    cdef Vec[real] probe = splat(<real>-0.0)  # the compiler drops an addition to −0
    cdef int i, role
    # All loads precede all stores, to avoid 4K aliasing: large arrays have the same offset in a
    # page, and a load waits for an earlier store to the same offset.
    for i in range(vector_count):
        load_operands(rule, options, data, index + i * width, lanes, is_full, x[i])
        x[i][PARAM] = apply_options_and_rule(rule, x[i][PARAM], x[i][GRAD], x[i], k, options)
        for role in range(FIRST_STATE, ROLE_COUNT):
            if has_role(options & ~get_traits(rule).bounded_states, role):
                probe = add_to_probe(probe, x[i][role], options)
    if vector_count == 1:
        probe = probe + x[0][PARAM]
    else:
        probe = muladd(x[0][PARAM], x[UNROLL - 1][PARAM], probe)
    if unlikely(any_nonfinite(probe)):
        return False
    for i in range(vector_count):
        store_operands(rule, options, data, index + i * width, lanes, is_full, x[i], k)
    return True


cdef inline int fix_state_flags(UpdateRule* rule, int options) noexcept nogil:
    """Return `options`, with the state flags as compile-time constants where possible."""
    cdef Traits traits = get_traits(rule)
    return (options & ~HAS_STATE) | traits.states | (options & traits.optional_states)


cdef bint update_lanewise(
        UpdateRule* rule, real** data, Py_ssize_t index, Py_ssize_t stop, int options,
        const double* scalars) noexcept nogil:
    """Update the elements whose results are all finite, and return whether there were others.

    It also handles the heads and tails of the less common loops, which reduces the build time.
    """
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real)
    cdef Vec[real] k[COEFFICIENT_COUNT]
    cdef Vec[real] old[ROLE_COUNT]
    cdef Vec[real] x[ROLE_COUNT]
    cdef Vec[real] probe, state
    cdef bint has_nonfinite = False
    cdef int role
    options = fix_state_flags(rule, options)
    broadcast(k, scalars)
    while index < stop:
        load_operands(rule, options, data, index, stop - index, stop - index >= width, old)
        for role in range(ROLE_COUNT):
            x[role] = old[role]
        x[PARAM] = apply_options_and_rule(rule, x[PARAM], x[GRAD], x, k, options)
        probe = x[PARAM] - x[PARAM]
        for role in range(FIRST_STATE, ROLE_COUNT):
            if has_role(options, role):
                state = scale_to_storage_range(x[role], get_storage_options(rule, options, role))
                probe = probe + (state - state)
        if unlikely(any_nonfinite(probe)):
            has_nonfinite = True
            for role in range(0 if scalars[ALLOW_NONFINITE] else ROLE_COUNT):
                x[role] = select_if_finite(probe, x[role], old[role])
        store_operands(rule, options, data, index, stop - index, stop - index >= width, x, k)
        index += width
    return has_nonfinite


cdef inline bint run_loop(
        UpdateRule* rule, real** arrays, Py_ssize_t size, const double* scalars, int options,
        bint inlines_ends) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), index = 0, lanes = 0
    cdef Vec[real] k[COEFFICIENT_COUNT]
    cdef real* data[ROLE_COUNT]  # a copy that the stores cannot alias
    cdef Py_ssize_t prefetch_distance = (
        <Py_ssize_t>scalars[PREFETCH_DISTANCE] // <Py_ssize_t>sizeof(real))
    # Another thread may write past it.
    cdef Py_ssize_t prefetch_limit = size - 1 if prefetch_distance else 0
    cdef bint has_nonfinite = False
    cdef int role
    if size >= (32 if inlines_ends else 192) * width:  # long enough for alignment to save time
        lanes = (-<size_t>arrays[<int>PARAM] % VECTOR_BYTES) // sizeof(real)
    if lanes and not inlines_ends:
        has_nonfinite, index = update_lanewise(rule, arrays, 0, lanes, options, scalars), lanes
    for role in range(ROLE_COUNT):
        data[role] = arrays[role]
    broadcast(k, scalars)
    while True:  # the head and the body, and then the tail
        if inlines_ends and lanes:
            if not try_update_vectors(rule, options, data, index, 1, lanes, False, k):
                break
            index += lanes
        while index + UNROLL * width <= size:
            prefetch_for_write(data[<int>PARAM] + min(index + prefetch_distance, prefetch_limit))
            if not try_update_vectors(rule, options, data, index, UNROLL, width, True, k):
                break
            index += UNROLL * width
        if inlines_ends and width <= size - index < UNROLL * width:
            if try_update_vectors(rule, options, data, index, 1, width, True, k):
                index += width
        lanes = size - index
        if lanes == 0:
            return has_nonfinite
        if lanes >= width or not inlines_ends:
            break
    # Outside the loop, because a call inside it would spill the scalars from their registers.
    return has_nonfinite | update_lanewise(rule, arrays, index, size, options, scalars)


cdef bint dispatch_loop(
        UpdateRule* rule, real** data, Py_ssize_t size, int options,
        const double* k) noexcept nogil:
    # Each call below inlines a loop that is specialized for its constant options. Testing an option
    # at run time costs a few percent, and each additional loop increases the build time.
    cdef Traits traits = get_traits(rule)
    cdef int default_options = traits.states | traits.default_options
    cdef int common_option = traits.common_option
    if options == default_options:
        return run_loop(rule, data, size, k, default_options, True)
    if traits.dual_option and options == default_options | traits.dual_option:
        return run_loop(rule, data, size, k, default_options | traits.dual_option, True)
    if UpdateRule is Adam:  # AdamW has no free register for run-time options
        if options == default_options | DECAYED:
            return run_loop(rule, data, size, k, default_options | DECAYED, True)
        if options == default_options | EPS_OUTSIDE | DECAYED:
            return run_loop(rule, data, size, k, default_options | EPS_OUTSIDE | DECAYED, True)

    cdef int base = default_options | (options & traits.dual_option)
    cdef int extra = options & ~base
    # Scaling by 1 is cheaper than a branch. The weight decay flags are tested in the loop.
    cdef int adjusted = base | SCALED | (options & (DECAYED | PENALIZED))
    cdef int remaining = options & ~adjusted
    if UpdateRule is not Ewma:  # Ewma supports none of these options
        if extra == DECAYED or extra == DECAYED | SCALED:
            return run_loop(rule, data, size, k, base | SCALED | DECAYED, True)
        if extra == SCALED:
            return run_loop(rule, data, size, k, base | SCALED, False)
        if remaining == 0:
            return run_loop(rule, data, size, k, adjusted, False)
        if remaining == CLAMPED:
            return run_loop(rule, data, size, k, adjusted | CLAMPED, False)
        if real is float and extra == FLOAT64_GRADIENT:
            return run_loop(rule, data, size, k, base | FLOAT64_GRADIENT, False)
        if common_option and extra == common_option:
            return run_loop(rule, data, size, k, base | common_option, False)
        if common_option and remaining == common_option:
            return run_loop(rule, data, size, k, adjusted | common_option, False)
        if traits.states and extra == BFLOAT16_STATE:
            return run_loop(rule, data, size, k, base | BFLOAT16_STATE, False)
        if traits.states and remaining == BFLOAT16_STATE:
            return run_loop(rule, data, size, k, adjusted | BFLOAT16_STATE, False)
    if UpdateRule is Adam or UpdateRule is NAdam:
        if remaining == BETA2_NEAR_ONE:
            return run_loop(rule, data, size, k, adjusted | BETA2_NEAR_ONE, False)
    return run_loop(rule, data, size, k, fix_state_flags(rule, options), False)
