# Bias and activation of a hidden layer: one fused pass forward, and one backward.

# Taylor coefficients of exp: 1/2!, 1/3!, ...
cdef double[12] EXP_SERIES = [
    1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40_320, 1. / 362_880,
    1. / 3_628_800, 1. / 39_916_800, 1. / 479_001_600, 1. / 6_227_020_800.,
]


cdef inline Vec[real] shift_to_exponent(Vec[real] x) noexcept nogil:
    """Shift the lowest bits of each lane into the exponent field."""
    cdef uint32_t bits32[16]
    cdef uint64_t bits64[8]
    cdef size_t i
    if real is float:
        memcpy(bits32, &x, VECTOR_BYTES)
        for i in range(VECTOR_BYTES // sizeof(real)):
            bits32[i] <<= 23
        return load(<real*>bits32)
    else:
        memcpy(bits64, &x, VECTOR_BYTES)
        for i in range(VECTOR_BYTES // sizeof(real)):
            bits64[i] <<= 52
        return load(<real*>bits64)


cdef inline Vec[real] compute_expm1(Vec[real] x) noexcept nogil:
    """Return exp(x) − 1 to a few ulps, with x clamped so that exp(x) is a normal number.

    With x = k·ln 2 + r for an integer k, exp(x) is 2ᵏ·exp(r), and r is small enough for the series.
    """
    cdef real limit = 87 if real is float else 708
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    cdef real rounder = 1.5 * 2.0 ** 23 + 127 if real is float else 1.5 * 2.0 ** 52 + 1023
    cdef int terms = 6 if real is float else 12, i
    x = maximum(minimum(x, splat(limit)), splat(-limit))
    cdef Vec[real] shifted = muladd(x, splat(<real>1.4426950408889634), splat(rounder))
    cdef Vec[real] k = shifted - splat(rounder), power = shift_to_exponent(shifted)
    # Cody-Waite reduction: the product of k and the first part of ln 2 is exact.
    cdef Vec[real] r = subtract_product(x, k, splat(<real>0.693359375))
    r = subtract_product(r, k, splat(<real>-2.1219444005469058e-4))
    cdef Vec[real] series = splat(<real>EXP_SERIES[terms - 1])
    for i in range(terms - 2, -1, -1):
        series = muladd(series, r, splat(<real>EXP_SERIES[i]))
    return muladd(power, muladd(series * r, r, r), power - splat(<real>1))


cdef inline Vec[real] apply_activation(Vec[real] z, Activation activation) noexcept nogil:
    cdef Vec[real] zero = splat(<real>0), two = splat(<real>2), expm1_2z
    if activation == RELU:
        return maximum(z, zero)
    if activation == TANH:
        expm1_2z = compute_expm1(z + z)
        return expm1_2z / (expm1_2z + two)
    if activation == LOGISTIC:
        return splat(<real>1) / (compute_expm1(zero - z) + two)
    return z


cdef inline Vec[real] multiply_by_derivative(
        Vec[real] delta, Vec[real] output, Activation activation) noexcept nogil:
    cdef Vec[real] one = splat(<real>1)
    if activation == RELU:
        return select_if_less(splat(<real>0), output, delta)
    if activation == TANH:
        return delta * subtract_product(one, output, output)
    if activation == LOGISTIC:
        return delta * output * (one - output)
    return delta


cdef inline void activate_typed(real* outputs, const HiddenLayer* layer) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), stride = layer.stride, index, _
    cdef Activation activation = layer.activation
    cdef const real* biases = <const real*>layer.biases
    for _ in range(layer.samples):
        index = 0
        while index < stride:
            store(
                outputs + index,
                apply_activation(load(outputs + index) + load(biases + index), activation))
            index += width
        outputs += stride


cdef void activate(const HiddenLayer* layer) noexcept nogil:
    if layer.dtype == FLOAT32:
        activate_typed(<float*>layer.outputs, layer)
    else:
        activate_typed(<double*>layer.outputs, layer)


cdef inline void differentiate_typed(
        real* deltas, const HiddenLayer* layer, const real* column, const real* row) noexcept nogil:
    cdef Py_ssize_t width = VECTOR_BYTES // sizeof(real), stride = layer.stride, index, sample
    cdef Activation activation = layer.activation
    cdef const real* outputs = <const real*>layer.outputs
    cdef real* sums = <real*>layer.bias_gradients
    cdef Vec[real] delta, factor = splat(<real>0)
    memset(sums, 0, stride * sizeof(real))
    for sample in range(layer.samples):
        if column:
            factor = splat(column[sample])
        index = 0
        while index < stride:
            delta = factor * load(row + index) if column else load(deltas + index)
            delta = multiply_by_derivative(delta, load(outputs + index), activation)
            store(deltas + index, delta)
            store(sums + index, load(sums + index) + delta)
            index += width
        deltas, outputs = deltas + stride, outputs + stride


cdef void backpropagate(
        const HiddenLayer* layer, const char* column, const char* row) noexcept nogil:
    if layer.dtype == FLOAT32:
        differentiate_typed(<float*>layer.deltas, layer, <const float*>column, <const float*>row)
    else:
        differentiate_typed(<double*>layer.deltas, layer, <const double*>column, <const double*>row)
