# The output layer: its activation, the loss, and the loss's gradient.

cdef enum Loss:
    SQUARED
    POISSON
    BINARY  # independent for each output, which also covers multilabel targets
    CATEGORICAL

# Keyed by scikit-learn's (loss, out_activation_).
LOSSES = {
    ("squared_error", "identity"): SQUARED,
    ("poisson", "exp"): POISSON,
    ("log_loss", "logistic"): BINARY,
    ("log_loss", "softmax"): CATEGORICAL,
}

# One batch at the output layer. Each array is C-contiguous.
cdef struct OutputBatch:
    Loss loss
    Py_ssize_t sample_count, width
    char* scores  # the last layer's product, overwritten with the deltas
    char* scratch  # of the same size
    const char* biases
    char* bias_gradients
    const char* targets  # bool under the two log losses, and otherwise float64
    const double* sample_weights  # normalized to sum to 1 over the whole batch

cdef UfuncLoop EXP[2]
cdef UfuncLoop LOG[2]
EXP[:] = [find_ufunc_loop(np.exp, cnp.NPY_FLOAT), find_ufunc_loop(np.exp, cnp.NPY_DOUBLE)]
LOG[:] = [find_ufunc_loop(np.log, cnp.NPY_FLOAT), find_ufunc_loop(np.log, cnp.NPY_DOUBLE)]


cdef inline void apply_ufunc(
        const UfuncLoop* loops, floating* x, cnp.npy_intp size) noexcept nogil:
    """Apply `loops[0]` (float32) or `loops[1]` (float64) to `x` in place."""
    cdef char* operands[2]
    cdef cnp.npy_intp strides[2]
    operands[:] = [<char*>x, <char*>x]
    strides[:] = [sizeof(floating), sizeof(floating)]
    cdef UfuncLoop loop = loops[1 if floating is double else 0]
    loop.function(operands, &size, strides, loop.data)


cdef inline floating clip_probability(floating probability) noexcept nogil:
    cdef floating eps = DBL_EPSILON if floating is double else FLT_EPSILON
    if probability < eps:
        return eps
    return 1 - eps if probability > 1 - eps else probability


# Each loss overwrites the scores z with prediction − target, and returns the mean loss.

cdef double compute_squared_loss(floating* z, const OutputBatch* batch) noexcept nogil:
    cdef const double* y = <const double*>batch.targets
    cdef double total = 0, error
    cdef Py_ssize_t sample, i
    for sample in range(batch.sample_count):
        for i in range(sample * batch.width, (sample + 1) * batch.width):
            error = z[i] - y[i]
            total += batch.sample_weights[sample] * error * error
            z[i] = <floating>error
    return total / (2 * batch.width)


cdef double compute_poisson_loss(floating* z, const OutputBatch* batch) noexcept nogil:
    cdef const double* y = <const double*>batch.targets
    cdef floating* logs = <floating*>batch.scratch
    cdef double total = 0
    cdef Py_ssize_t size = batch.sample_count * batch.width, sample, i
    apply_ufunc(EXP, z, size)
    for i in range(size):
        logs[i] = <floating>(y[i] / z[i]) if y[i] else 1
    apply_ufunc(LOG, logs, size)
    for sample in range(batch.sample_count):
        for i in range(sample * batch.width, (sample + 1) * batch.width):
            total += batch.sample_weights[sample] * (y[i] * logs[i] - y[i] + z[i])
            z[i] = <floating>(z[i] - y[i])
    return total


cdef double compute_binary_loss(floating* z, const OutputBatch* batch) noexcept nogil:
    cdef const cnp.npy_bool* y = <const cnp.npy_bool*>batch.targets
    cdef floating* logs = <floating*>batch.scratch
    cdef floating probability
    cdef floating likelihoods[2]  # indexed by target, to avoid an unpredictable branch
    cdef double total = 0
    cdef Py_ssize_t size = batch.sample_count * batch.width, sample, i
    for i in range(size):
        z[i] = -z[i]
    apply_ufunc(EXP, z, size)
    for i in range(size):
        probability = 1 / (1 + z[i])
        likelihoods[:] = [1 - clip_probability(probability), clip_probability(probability)]
        logs[i] = likelihoods[y[i] != 0]
        z[i] = probability - y[i]
    apply_ufunc(LOG, logs, size)
    for sample in range(batch.sample_count):
        for i in range(sample * batch.width, (sample + 1) * batch.width):
            total -= batch.sample_weights[sample] * logs[i]
    return total


cdef double compute_categorical_loss(floating* z, const OutputBatch* batch) noexcept nogil:
    """Each row of the targets must be one-hot."""
    cdef const cnp.npy_bool* y = <const cnp.npy_bool*>batch.targets
    cdef floating* logs = <floating*>batch.scratch
    cdef floating largest, exp_sum, target_exp, scale
    cdef double total = 0
    cdef Py_ssize_t sample, first, i
    for sample in range(batch.sample_count):
        first = sample * batch.width
        largest = z[first]
        for i in range(first + 1, first + batch.width):
            largest = max(largest, z[i])
        for i in range(first, first + batch.width):
            z[i] -= largest
    apply_ufunc(EXP, z, batch.sample_count * batch.width)
    for sample in range(batch.sample_count):
        first = sample * batch.width
        exp_sum = target_exp = 0
        for i in range(first, first + batch.width):
            exp_sum += z[i]
            target_exp += z[i] * y[i]
        scale = 1 / exp_sum
        logs[sample] = clip_probability(target_exp * scale)
        for i in range(first, first + batch.width):
            z[i] = z[i] * scale - y[i]
    apply_ufunc(LOG, logs, batch.sample_count)
    for sample in range(batch.sample_count):
        total -= batch.sample_weights[sample] * logs[sample]
    return total


cdef double compute_typed_loss(floating* z, const OutputBatch* batch) noexcept nogil:
    cdef const floating* biases = <const floating*>batch.biases
    cdef floating total
    cdef double loss
    cdef Py_ssize_t width = batch.width, sample, unit
    for unit in range(width):
        for sample in range(batch.sample_count):
            z[sample * width + unit] += biases[unit]
    if batch.loss == SQUARED:
        loss = compute_squared_loss(z, batch)
    elif batch.loss == POISSON:
        loss = compute_poisson_loss(z, batch)
    elif batch.loss == BINARY:
        loss = compute_binary_loss(z, batch)
    else:
        loss = compute_categorical_loss(z, batch)
    for unit in range(width):
        total = 0
        for sample in range(batch.sample_count):
            z[sample * width + unit] *= <floating>batch.sample_weights[sample]
            total += z[sample * width + unit]
        (<floating*>batch.bias_gradients)[unit] = total
    return loss


cdef double compute_loss(const OutputBatch* batch, Dtype dtype) noexcept nogil:
    """Return the batch's mean loss, and store its gradients for the scores and the biases."""
    if dtype == FLOAT32:
        return compute_typed_loss(<float*>batch.scores, batch)
    return compute_typed_loss(<double*>batch.scores, batch)
