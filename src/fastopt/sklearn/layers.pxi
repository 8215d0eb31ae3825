# A dense layer: its buffers, and its forward and backward passes.

cdef enum:
    MAX_SMALL_WEIGHTS = 1 << 17
    MAX_SMALL_MULTIPLICATIONS = 1 << 22
    GRADIENT_BLOCKS = 8  # row blocks of a wide network's gradients, which threads compute
    ROW_TILE = 4  # the product kernel is fastest on a multiple of this many rows
    MAX_UNTRANSPOSED_SAMPLES = 8  # up to here, transposing the coefs costs more than it saves

ACTIVATIONS = {"identity": IDENTITY, "logistic": LOGISTIC, "tanh": TANH, "relu": RELU}


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t multiple) noexcept nogil:
    return (size + multiple - 1) // multiple * multiple


cdef cnp.ndarray allocate_padded(Py_ssize_t rows, Py_ssize_t columns, dtype):
    """Return aligned zeros whose rows are padded to a whole number of SIMD vectors."""
    cdef Py_ssize_t itemsize = dtype.itemsize, lanes = MAX_VECTOR_BYTES // itemsize
    cdef Py_ssize_t stride = round_up(columns, lanes)
    if stride % (16 * lanes) == 0:  # avoids cache-set conflicts within a column
        stride += lanes
    cdef cnp.ndarray memory = np.zeros(rows * stride + lanes, dtype)
    cdef Py_ssize_t start = -<size_t>memory.data % MAX_VECTOR_BYTES // itemsize
    return memory[start:start + rows * stride].reshape(rows, stride)


cdef Matrix view_as_matrix(cnp.ndarray array, Py_ssize_t columns) noexcept:
    """Return a view of the first `columns` columns of a C-contiguous array."""
    cdef Dtype dtype = FLOAT32 if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT else FLOAT64
    return Matrix(array.data, array.shape[0], columns, array.shape[1], 1, dtype)


cdef inline StridedView to_strided(Matrix a) noexcept nogil:
    cdef Py_ssize_t itemsize = get_itemsize(a.dtype)
    return StridedView(a.data, a.row_stride * itemsize, a.column_stride * itemsize, a.dtype)


cdef inline bint is_small(Py_ssize_t weight_count, Py_ssize_t sample_count) noexcept:
    """Return whether the layer's products are faster with `multiply_small` than with BLAS."""
    return (weight_count <= MAX_SMALL_WEIGHTS
            and weight_count * sample_count <= MAX_SMALL_MULTIPLICATIONS)


cdef void multiply_small(Matrix out, Matrix a, Matrix b, bint accumulates) noexcept nogil:
    if b.columns == 1 and a.row_stride == out.row_stride == 1:  # a row vector fills the SIMD lanes
        out, a, b = transpose_matrix(out), transpose_matrix(b), transpose_matrix(a)
    kernel = kernels.multiply_add_small if accumulates else kernels.multiply_small
    kernel(to_strided(out), to_strided(a), to_strided(b), a.rows, a.columns, b.columns)


cdef inline Py_ssize_t get_block_start(Py_ssize_t block, Py_ssize_t row_count) noexcept nogil:
    return min(round_up(row_count * block // GRADIENT_BLOCKS, ROW_TILE), row_count)


cdef double sum_squares(Matrix a) noexcept nogil:
    """`a` must be contiguous."""
    cdef double coefficients[COEFFICIENT_COUNT]
    memset(coefficients, 0, sizeof(coefficients))
    cdef double norm = kernels.norm(a.data, a.rows * a.columns, a.dtype, 0, coefficients)
    return norm * norm


@cython.final
cdef class Layer:
    """Each buffer has `sample_count` rows. The buffers of a hidden layer are padded."""

    cdef Layer previous  # None for the first layer
    cdef Layer next_shard  # the same layer in the next shard, or None
    cdef cnp.ndarray coefs, intercepts, inputs, outputs, deltas
    cdef cnp.ndarray coef_gradients  # None if the update computes the product
    cdef cnp.ndarray intercept_gradients
    cdef cnp.ndarray bias_buffer  # padded: the intercepts and their gradients
    cdef cnp.ndarray transposed_coefs  # a padded copy of coefs.T, or None if BLAS reads coefs
    cdef Matrix x, w, z, delta, gradient, w_transposed  # views without the padding
    cdef HiddenLayer units
    cdef bint is_hidden, is_small, is_wide

    def __init__(self, Layer previous, cnp.ndarray coefs, cnp.ndarray intercepts, activation,
                 Py_ssize_t sample_count, bint is_sparse, bint is_wide, bint fuses_products):
        """`activation` is None for the output layer. `is_sparse` describes the inputs.

        With `is_wide`, `compute_gradient_block` computes the coefs' gradient, and not `backward`.
        """
        cdef Py_ssize_t fan_in = coefs.shape[0], fan_out = coefs.shape[1]
        dtype = coefs.dtype
        self.previous, self.coefs, self.intercepts = previous, coefs, intercepts
        self.w = view_as_matrix(coefs, fan_out)
        self.is_wide = is_wide
        self.is_small = is_wide or is_small(fan_in * fan_out, sample_count)

        if not is_sparse:
            self.inputs = (
                previous.outputs if previous else allocate_padded(sample_count, fan_in, dtype))
            self.x = view_as_matrix(self.inputs, fan_in)

        self.is_hidden = activation is not None
        if self.is_hidden:
            self.outputs = allocate_padded(sample_count, fan_out, dtype)
            self.deltas = allocate_padded(sample_count, fan_out, dtype)
        else:
            self.outputs = self.deltas = np.empty((sample_count, fan_out), dtype)
        self.z = view_as_matrix(self.outputs, fan_out)
        self.delta = view_as_matrix(self.deltas, fan_out)

        is_worth_fusing = not self.is_small and sample_count <= kernels.max_fused_batch_size
        if not (is_sparse or (fuses_products and is_worth_fusing)):
            self.coef_gradients = np.empty_like(coefs)
            self.gradient = view_as_matrix(self.coef_gradients, fan_out)

        is_worth_transposing = self.is_small and sample_count > MAX_UNTRANSPOSED_SAMPLES
        if previous and (fan_out == 1 or is_worth_transposing):
            self.transposed_coefs = allocate_padded(fan_out, fan_in, dtype)
            self.w_transposed = view_as_matrix(self.transposed_coefs, fan_in)

        self.bias_buffer = allocate_padded(2, fan_out, dtype)
        self.intercept_gradients = self.bias_buffer[1, :fan_out]
        self.units = HiddenLayer(
            self.outputs.data, self.deltas.data, self.bias_buffer.data,
            self.intercept_gradients.data, sample_count, self.z.row_stride,
            ACTIVATIONS[activation or "identity"], self.w.dtype)

    cdef inline void multiply(self, Matrix out, Matrix a, Matrix b) noexcept nogil:
        if self.is_small and b.column_stride == 1:
            multiply_small(out, a, b, False)
        else:
            multiply(out, a, b)

    cdef void forward(self, Py_ssize_t sample_count) noexcept nogil:
        """Run all layers up to this one. With sparse inputs, the caller has stored x @ w."""
        if self.previous is not None:
            self.previous.forward(sample_count)
        self.x.rows = self.z.rows = self.delta.rows = self.units.samples = sample_count
        if self.inputs is not None:
            self.multiply(self.z, self.x, self.w)
        if self.is_hidden:
            memcpy(
                self.units.biases, self.intercepts.data,
                self.w.columns * get_itemsize(self.w.dtype))
            kernels.activate(&self.units)

    cdef void backward(self) noexcept nogil:
        """Backpropagate this layer's deltas down to the first layer."""
        if self.coef_gradients is not None and not self.is_wide:
            self.multiply(self.gradient, transpose_matrix(self.x), self.delta)
        if self.previous is not None:
            self.propagate_deltas()
            self.previous.backward()

    cdef void propagate_deltas(self) noexcept nogil:
        cdef Matrix w_transposed = transpose_matrix(self.w)
        if self.transposed_coefs is not None:
            kernels.copy(to_strided(self.w_transposed), to_strided(w_transposed),
                         w_transposed.rows, w_transposed.columns)
            w_transposed = self.w_transposed
        if self.delta.columns == self.delta.row_stride == 1:  # an outer product
            kernels.backpropagate(&self.previous.units, self.delta.data, w_transposed.data)
        else:
            self.multiply(self.previous.delta, self.delta, w_transposed)
            kernels.backpropagate(&self.previous.units, NULL, NULL)

    cdef double compute_gradient_block(
            self, Py_ssize_t block, Py_ssize_t shard_count) noexcept nogil:
        """Compute a row block of the coefs' gradient over all shards, in all layers up to this one.

        Return the squared L2 norm of the same rows of the coefs.
        """
        cdef Py_ssize_t start = get_block_start(block, self.w.rows)
        cdef Py_ssize_t row_count = get_block_start(block + 1, self.w.rows) - start
        cdef double squared_norm = 0
        if self.previous is not None:
            squared_norm = self.previous.compute_gradient_block(block, shard_count)
        if row_count == 0:
            return squared_norm
        self.sum_over_shards(slice_rows(self.gradient, start, row_count), start, shard_count, False)
        return squared_norm + sum_squares(slice_rows(self.w, start, row_count))

    cdef void sum_over_shards(self, Matrix gradient, Py_ssize_t start, Py_ssize_t shard_count,
                              bint accumulates) noexcept nogil:
        cdef Matrix inputs = slice_rows(transpose_matrix(self.x), start, gradient.rows)
        multiply_small(gradient, inputs, self.delta, accumulates)
        if shard_count > 1:
            self.next_shard.sum_over_shards(gradient, start, shard_count - 1, True)

    cdef get_coef_gradient(self, sparse_inputs):
        if self.coef_gradients is not None:
            return self.coef_gradients
        deltas = self.deltas[:self.delta.rows, :self.delta.columns]
        if self.inputs is None:
            return Outer(sparse_inputs, deltas, copy=False)
        return Outer(self.inputs[:self.x.rows, :self.x.columns], deltas, copy=False)

    cdef double compute_squared_norm(self) except? -1:
        """Return the squared L2 norm of the coefs."""
        if self.w.rows * self.w.columns <= MAX_SMALL_WEIGHTS:
            return sum_squares(self.w)
        cdef double norm = compute_tree_norm(self.coefs)  # multithreaded
        return norm * norm
