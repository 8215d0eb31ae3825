# A shard is the slice of a batch that one thread processes.

cdef enum:
    PREFETCH_ROWS = 4  # shuffled rows are rarely in the cache


cdef void gather_rows(Matrix batch, StridedView x_view, const cnp.npy_intp* row_indices,
                      Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t itemsize = get_itemsize(batch.dtype), row_bytes = batch.columns * itemsize
    cdef Py_ssize_t upcoming_row, i
    cdef StridedView target = to_strided(batch), source = x_view
    for i in range(count):
        source.data = x_view.data + row_indices[i] * x_view.row
        if x_view.column == itemsize:
            upcoming_row = row_indices[min(i + PREFETCH_ROWS, count - 1)]
            kernels.prefetch_range(x_view.data + upcoming_row * x_view.row, row_bytes)
            memcpy(target.data, source.data, row_bytes)
        else:
            kernels.copy(target, source, 1, batch.columns)
        target.data += target.row


@cython.final
cdef class BatchShard:
    """Shares the weights with the other shards, and owns its buffers and gradients."""

    cdef list layers
    cdef Layer first, last
    cdef cnp.ndarray scratch
    # The input of the next `run`: these rows of the training data. Unused for sparse data.
    cdef StridedView x_view
    cdef const cnp.npy_intp* row_indices
    cdef OutputBatch output
    cdef double loss

    def __init__(self, list coefs, list intercepts, activation, Loss loss, Py_ssize_t sample_count,
                 bint is_sparse, bint is_wide, bint fuses_products):
        self.layers = []
        for i in range(len(coefs)):
            self.last = Layer(
                self.last, coefs[i], intercepts[i], activation if i + 1 < len(coefs) else None,
                sample_count, is_sparse and i == 0, is_wide, fuses_products)
            self.layers.append(self.last)
        self.first, self.scratch = self.layers[0], np.empty_like(self.last.outputs)
        self.output.loss, self.output.width = loss, self.last.z.columns
        self.output.scores, self.output.scratch = self.last.z.data, self.scratch.data
        self.output.biases = self.last.intercepts.data
        self.output.bias_gradients = self.last.intercept_gradients.data

    cdef int link_layers(self, BatchShard next_shard) except -1:
        cdef Layer layer
        for layer, next_layer in zip(self.layers, next_shard.layers):
            layer.next_shard = next_layer
        return 0

    cdef void run(self) noexcept nogil:
        cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)  # saturated units produce subnormals
        if self.first.inputs is not None:
            gather_rows(self.first.x, self.x_view, self.row_indices, self.output.sample_count)
        self.last.forward(self.output.sample_count)
        self.loss = compute_loss(&self.output, self.last.w.dtype)
        self.last.backward()
        set_float_mode(mode)

    cdef int add_gradients(self, BatchShard other) except -1:
        cdef Layer layer, other_layer
        cdef Py_ssize_t i
        for i in range(len(self.layers)):
            layer, other_layer = self.layers[i], other.layers[i]
            if not layer.is_wide:
                add_to_array(layer.coef_gradients, other_layer.coef_gradients, 1)
            add_to_array(layer.intercept_gradients, other_layer.intercept_gradients, 1)
        return 0


cdef void run_shard(void* shards, Py_ssize_t i, int _member) noexcept nogil:
    (<BatchShard>(<PyObject**>shards)[i]).run()
