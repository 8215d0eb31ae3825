# The update rules, on one vector of elements.
#
# Each rule updates its states in place, and returns the new value of the parameter `w`. `g` is the
# gradient, and `k` holds the coefficients, each broadcast to a vector.


cdef inline Vec[real] update_first_moment(
        Vec[real] v, Vec[real] g, Vec[real]* k, int options) noexcept nogil:
    """Return β₁v + γg, where γ is 1 − β₁ for a moving average."""
    if unlikely(options & BETA1_NEAR_ONE):
        return v + subtract_product(k[GAIN1] * g, k[ONE_MINUS_BETA1], v)
    return muladd(k[BETA1], v, k[GAIN1] * g)


cdef inline Vec[real] update_second_moment(
        Vec[real] s, Vec[real] g, Vec[real]* k, int options) noexcept nogil:
    """Return β₂s + (1 − β₂)g². Computing ((1 − β₂)g)·g delays overflow."""
    if unlikely(options & BETA2_NEAR_ONE):
        return s + subtract_product(k[GAIN2] * g * g, k[GAIN2], s)
    return muladd(k[GAIN2] * g, g, k[BETA2] * s)


cdef inline Vec[real] subtract_normalized(
        Vec[real] x, Vec[real] lr, Vec[real] y, Vec[real] s, Vec[real]* k,
        int options) noexcept nogil:
    """Return x − lr·y / √(s + ε), or x − lr·y / (√s + ε) under EPS_OUTSIDE."""
    if options & EPS_OUTSIDE:
        return subtract_over_root_plus(x, lr, y, s, k[EPS])
    return subtract_over_root(x, lr, y, s + k[EPS])


cdef inline Vec[real] normalize(
        Vec[real] y, Vec[real] s, Vec[real]* k, int options) noexcept nogil:
    """Return y / √(s + ε), or y / (√s + ε) under EPS_OUTSIDE."""
    return subtract_normalized(splat(<real>0), splat(<real>-1), y, s, k, options)


# The next two functions apply decoupled weight decay. They add w last, because a decay of about one
# ulp would be lost or doubled if it were rounded separately.

cdef inline Vec[real] apply_update(
        Vec[real] w, Vec[real] y, Vec[real]* k, int options) noexcept nogil:
    """Return w − lr·y, with weight decay."""
    cdef Vec[real] start = k[DECAY] * w if options & DECAYED else w
    cdef Vec[real] end = subtract_product(start, k[LR], y)
    return w + end if options & DECAYED else end


cdef inline Vec[real] apply_normalized_update(
        Vec[real] w, Vec[real] y, Vec[real] s, Vec[real]* k, int options) noexcept nogil:
    """Return w − lr·`normalize`(y, s), with weight decay."""
    cdef Vec[real] start = k[DECAY] * w if options & DECAYED else w
    cdef Vec[real] end = subtract_normalized(start, k[LR], y, s, k, options)
    return w + end if options & DECAYED else end


cdef inline Vec[real] step_momentum(
        Vec[real] w, Vec[real] g, Vec[real]& velocity, Vec[real]* k, int options) noexcept nogil:
    velocity = update_first_moment(velocity, g, k, options)
    if options & NESTEROV:
        return apply_update(w, update_first_moment(velocity, g, k, options), k, options)
    return apply_update(w, velocity, k, options)


cdef inline Vec[real] step_rmsprop(
        Vec[real] w, Vec[real] g, Vec[real]& square_avg, Vec[real]& velocity, Vec[real]& grad_avg,
        Vec[real]* k, int options) noexcept nogil:
    cdef bint has_momentum = options & HAS_SECOND, is_centered = options & HAS_THIRD
    square_avg = update_second_moment(square_avg, g, k, options)
    cdef Vec[real] variance = square_avg
    if is_centered:
        if options & BETA2_NEAR_ONE:
            grad_avg = muladd(k[GAIN2], g - grad_avg, grad_avg)
        else:
            grad_avg = muladd(k[BETA2], grad_avg, k[GAIN2] * g)
        variance = maximum(subtract_product(square_avg, grad_avg, grad_avg), splat(<real>0))
    if has_momentum:
        return step_momentum(w, normalize(g, variance, k, options), velocity, k, options)
    return apply_normalized_update(w, g, variance, k, options)


cdef inline Vec[real] step_adagrad(
        Vec[real] w, Vec[real] g, Vec[real]& square_sum, Vec[real]* k, int options) noexcept nogil:
    square_sum = muladd(g, g, square_sum)
    return apply_normalized_update(w, g, square_sum, k, options)


cdef inline Vec[real] step_adam(
        Vec[real] w, Vec[real] g, Vec[real]& square_avg, Vec[real]& velocity,
        Vec[real]& max_square_avg, Vec[real]* k, int options) noexcept nogil:
    cdef bint is_amsgrad = options & HAS_THIRD
    square_avg = update_second_moment(square_avg, g, k, options)
    velocity = update_first_moment(velocity, g, k, options)
    if unlikely(options & UNRECTIFIED):
        return apply_update(w, velocity, k, options)
    cdef Vec[real] second_moment = square_avg
    if is_amsgrad:
        max_square_avg = maximum(square_avg, max_square_avg)
        second_moment = max_square_avg
    return apply_normalized_update(w, velocity, second_moment, k, options)


cdef inline Vec[real] step_adadelta(
        Vec[real] w, Vec[real] g, Vec[real]& square_avg, Vec[real]& step_square_avg, Vec[real]* k,
        int options) noexcept nogil:
    square_avg = update_second_moment(square_avg, g, k, options)
    cdef Vec[real] step = normalize(g * square_root(step_square_avg + k[EPS]), square_avg, k, 0)
    step_square_avg = update_second_moment(step_square_avg, step, k, options)
    return apply_update(w, step, k, options)


cdef inline Vec[real] step_adamax(
        Vec[real] w, Vec[real] g, Vec[real]& max_abs, Vec[real]& velocity, Vec[real]* k,
        int options) noexcept nogil:
    cdef Vec[real] magnitude = maximum(g, splat(<real>0) - g)
    velocity = update_first_moment(velocity, g, k, options)
    max_abs = maximum(
        magnitude if options & EPS_OUTSIDE else magnitude + k[EPS], k[BETA2] * max_abs)
    cdef Vec[real] divisor = max_abs + k[EPS] if options & EPS_OUTSIDE else max_abs
    return apply_update(w, velocity / divisor, k, options)


cdef inline Vec[real] step_nadam(
        Vec[real] w, Vec[real] g, Vec[real]& square_avg, Vec[real]& velocity, Vec[real]* k,
        int options) noexcept nogil:
    square_avg = update_second_moment(square_avg, g, k, options)
    velocity = update_first_moment(velocity, g, k, options)
    cdef Vec[real] lookahead = muladd(k[GRAD_WEIGHT], g, k[VELOCITY_WEIGHT] * velocity)
    return apply_normalized_update(w, lookahead, square_avg, k, options)


cdef inline Vec[real] sign(Vec[real] x) noexcept nogil:
    """Return sign(x), or NaN for NaN. Scaling and clamping suffice, as subnormals are flushed."""
    x = x * splat(<real>(2.0 ** 127 if real is float else 2.0 ** 1023))
    return maximum(minimum(x, splat(<real>1)), splat(<real>-1))


cdef inline Vec[real] step_lion(
        Vec[real] w, Vec[real] g, Vec[real]& velocity, Vec[real]* k, int options) noexcept nogil:
    cdef Vec[real] blend = muladd(k[VELOCITY_WEIGHT], velocity, k[GRAD_WEIGHT] * g)
    velocity = update_first_moment(velocity, g, k, options)
    return apply_update(w, sign(blend), k, options)


cdef inline Vec[real] adjust_offset_for_edit(
        Vec[real] offset, Vec[real] edit, Vec[real]* k) noexcept nogil:
    """Return the offset after the caller has added `edit` to the weight.

    An edit against the offset, such as a projection, moves z and leaves the average, until the
    offset is 0. Any remaining edit moves both.
    """
    cdef Vec[real] zero = splat(<real>0), shifted = muladd(k[EDIT_GAIN], edit, offset)
    return maximum(minimum(shifted, maximum(offset, zero)), minimum(offset, zero))


cdef inline Vec[real] step_schedule_free(
        Vec[real] w, Vec[real] g, Vec[real]& square_avg, Vec[real]& offset,
        Vec[real]& last_weights, Vec[real]* k, int options) noexcept nogil:
    """The base iterate is z = w + offset, and w interpolates between z and its average."""
    cdef Vec[real] one = splat(<real>1), retention = one - k[ITERATE_WEIGHT]
    cdef Vec[real] decay = k[DECAY] * w if options & DECAYED else splat(<real>0)
    offset = adjust_offset_for_edit(offset, w - last_weights, k)
    square_avg = update_second_moment(square_avg, g, k, options)
    cdef Vec[real] step = subtract_normalized(decay, k[LR], g, square_avg, k, options)
    cdef Vec[real] step_weight = subtract_product(one, k[BETA1], retention)
    cdef Vec[real] delta = muladd(k[VELOCITY_WEIGHT], offset, step_weight * step)
    offset = offset + (step - delta)
    last_weights = w + delta
    return last_weights
