# The loop over the batches of an epoch.

cdef enum:
    MAX_SHARDS = 8  # per batch
    MIN_SHARD_SAMPLES = 96  # amortizes summing the shards' gradients
    MIN_WIDE_SHARD_SAMPLES = 48  # amortizes reading the coefs
    MIN_SHARD_MULTIPLICATIONS = 60_000  # samples × weights; amortizes the thread dispatch
    # The first layer of a wide network. Above the maximum, BLAS's better scaling matters more.
    MIN_WIDE_FEATURES = 256
    MIN_WIDE_WEIGHTS = 42_000
    MAX_WIDE_WEIGHTS = 1 << 18


cdef bint is_wide(list coefs, Py_ssize_t batch_size) except -1:
    """Return whether to compute the coefs' gradients in row blocks, after the shards have run.

    That avoids summing a large gradient from each shard. It also avoids BLAS, whose threads spin
    between products and so delay the rest of the step. The baseline kernels cannot match BLAS.
    """
    return (SELECTED_ISA != "baseline" and batch_size >= 2 * MIN_WIDE_SHARD_SAMPLES
            and len(coefs[0]) >= MIN_WIDE_FEATURES
            and MIN_WIDE_WEIGHTS <= coefs[0].size <= MAX_WIDE_WEIGHTS
            and all([w.size < MIN_WIDE_WEIGHTS for w in coefs[1:]]))


cdef Py_ssize_t choose_shard_size(list coefs, Py_ssize_t batch_size, bint is_wide) except -1:
    """Return the samples per shard. Like every result, it is independent of the thread count."""
    sizes = [w.size for w in coefs]
    cdef Py_ssize_t shard_count = min(
        MAX_SHARDS, batch_size // (MIN_WIDE_SHARD_SAMPLES if is_wide else MIN_SHARD_SAMPLES),
        batch_size * sum(sizes) // MIN_SHARD_MULTIPLICATIONS)
    if shard_count < 2:
        return batch_size
    if is_wide:
        shard_count -= shard_count % 2  # core counts are even
    cdef Py_ssize_t size = round_up(batch_size, shard_count * ROW_TILE) // shard_count
    return size if is_wide or is_small(max(sizes), size) else batch_size  # BLAS is multithreaded


cdef double normalize_weights(double* normalized_weights, const double* weights,
                              Py_ssize_t start, Py_ssize_t count) except? -1:
    """Normalize the batch's weights to sum to 1, and return their sum. NULL means all ones."""
    cdef double total = 0
    cdef Py_ssize_t i
    if weights == NULL:
        for i in range(count):
            normalized_weights[i] = 1.0 / count
        return count
    for i in range(count):
        total += weights[start + i]
    if total == 0:
        raise ZeroDivisionError(
            "the sample weights of a batch sum to zero; drop the samples of weight 0, or use a "
            "larger batch_size")
    for i in range(count):
        normalized_weights[i] = weights[start + i] / total
    return total


@cython.final
cdef class Network:
    """Trains the given arrays in place. The caller has validated their shapes and dtypes."""

    cdef list shards, params, grads
    cdef BatchShard first_shard  # accumulates the gradients of the whole batch
    cdef PyObject* shard_pointers[MAX_SHARDS]
    cdef cnp.ndarray normalized_weights
    cdef Py_ssize_t batch_size, shard_size
    cdef Py_ssize_t shard_count  # in the current batch
    cdef bint is_wide
    cdef double block_squared_norms[GRADIENT_BLOCKS]  # of the coefs, if `is_wide`

    def __init__(self, list coefs, list intercepts, activation, tuple loss, Py_ssize_t batch_size,
                 bint is_sparse, bint fuses_products):
        self.batch_size, self.normalized_weights = batch_size, np.empty(batch_size)
        self.is_wide = not is_sparse and is_wide(coefs, batch_size)
        self.shard_size = (
            batch_size if is_sparse else choose_shard_size(coefs, batch_size, self.is_wide))
        self.shards = [
            BatchShard(coefs, intercepts, activation, LOSSES[loss], self.shard_size, is_sparse,
                       self.is_wide, fuses_products)
            for _ in range(0, batch_size, self.shard_size)
        ]
        for i, shard in enumerate(self.shards):
            self.shard_pointers[i] = <PyObject*>shard
            if i:
                (<BatchShard>self.shards[i - 1]).link_layers(shard)
        self.first_shard, self.params = self.shards[0], coefs + intercepts
        self.grads = [None] * len(coefs)
        self.grads += [(<Layer>layer).intercept_gradients for layer in self.first_shard.layers]

    def train(self, x, order, targets, weights, double alpha, Update update not None):
        """Run an epoch on `x[order]`, and return its mean loss.

        `targets` and `weights` are in that order already. `weights` may be None.
        """
        is_log_loss = self.first_shard.output.loss in (BINARY, CATEGORICAL)
        cdef cnp.ndarray rows = np.ascontiguousarray(order, np.intp)
        cdef cnp.ndarray y = np.ascontiguousarray(targets, bool if is_log_loss else np.float64)
        cdef const double* weight_data = NULL
        if weights is not None:
            weights = np.ascontiguousarray(weights, np.float64)
            weight_data = <double*>cnp.PyArray_DATA(weights)
        cdef Py_ssize_t sample_count = rows.shape[0], start = 0, count
        cdef double total = 0, penalty

        while start < sample_count:
            count = min(self.batch_size, sample_count - start)
            penalty = alpha / normalize_weights(
                <double*>self.normalized_weights.data, weight_data, start, count)
            total += count * self.compute_gradients(x, rows, y, start, count)
            if penalty:
                total += count * penalty * self.compute_squared_norm() / 2
            update.step(self.params, self.grads, penalty)
            PyErr_CheckSignals()
            start += count
        return total / sample_count

    cdef double compute_gradients(self, x, cnp.ndarray rows, cnp.ndarray y, Py_ssize_t start,
                                  Py_ssize_t count) except? -1:
        """Return the batch's loss. The loss and the gradients exclude the L2 term."""
        cdef Py_ssize_t shard_count = round_up(count, self.shard_size) // self.shard_size, offset, i
        cdef Layer layer = self.first_shard.first
        cdef BatchShard shard
        sparse_batch = None
        if layer.inputs is None:
            sparse_batch = x[rows[start:start + count]]
            layer.outputs[:count, :layer.z.columns] = sparse_batch @ layer.coefs
        for i in range(shard_count):
            shard, offset = self.shards[i], i * self.shard_size
            if sparse_batch is None:
                shard.x_view = StridedView(
                    cnp.PyArray_BYTES(x), cnp.PyArray_STRIDE(x, 0), cnp.PyArray_STRIDE(x, 1),
                    layer.w.dtype)
            shard.row_indices = <cnp.npy_intp*>rows.data + start + offset
            shard.output.sample_count = min(self.shard_size, count - offset)
            shard.output.targets = y.data + (start + offset) * y.shape[1] * cnp.PyArray_ITEMSIZE(y)
            shard.output.sample_weights = <double*>self.normalized_weights.data + offset

        run_on_all_threads(run_shard, self.shard_pointers, shard_count)
        if self.is_wide:
            self.shard_count = shard_count
            run_on_all_threads(run_gradient_block, <void*>self, GRADIENT_BLOCKS)

        cdef double loss = self.first_shard.loss
        for i in range(1, shard_count):
            shard = self.shards[i]
            loss += shard.loss
            self.first_shard.add_gradients(shard)
        for i, layer in enumerate(self.first_shard.layers):
            self.grads[i] = layer.get_coef_gradient(sparse_batch)
        return loss

    cdef double compute_squared_norm(self) except? -1:
        cdef double total = 0
        cdef Py_ssize_t block
        if self.is_wide:
            for block in range(GRADIENT_BLOCKS):
                total += self.block_squared_norms[block]
        else:
            for layer in self.first_shard.layers:
                total += (<Layer>layer).compute_squared_norm()
        return total


cdef void run_gradient_block(void* network, Py_ssize_t block, int _member) noexcept nogil:
    (<Network>network).block_squared_norms[block] = (
        (<Network>network).first_shard.last.compute_gradient_block(
            block, (<Network>network).shard_count))
