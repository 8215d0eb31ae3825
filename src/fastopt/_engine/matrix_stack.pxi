# A parameter that is updated in place as a matrix, or as a stack of matrices.


cdef double ELEMENTWISE_COST = 8  # of the passes between the products, in multiply-adds per byte

# The arguments of `compute_stack_direction`.
cdef struct StackDirections:
    PyObject* stack
    const MatrixStep* step  # for the first matrix and the first thread


@cython.final
cdef class MatrixStack:
    """`step` takes all its buffers from one block of memory, which other stacks reuse."""

    cdef MatrixRule rule
    cdef MatrixStep first  # the fields for the first matrix that are constant between steps
    cdef Py_ssize_t count
    cdef Py_ssize_t extra_sizes[MAX_EXTRA_STATES]  # in bytes, for one matrix
    cdef Dtype storage_dtype
    cdef Layout dense_layout  # of the kernel's states, the gradient and the direction
    cdef DenseGradient dense
    cdef Addition descent
    cdef Py_ssize_t scratch_size  # for tiles
    cdef bint keeps_unlisted_rows  # whether the rows that lazy `Rows` omit keep their state
    cdef double matrix_cost  # in real multiply-adds, for one matrix
    cdef bint avoids_blas  # under torch, whose threads would compete with BLAS's spinning threads
    cdef int thread_count  # over the matrices; `first.thread_count` is within each product
    cdef Py_ssize_t thread_memory_size  # for each of those `thread_count` threads
    cdef atomic[int] overflow_count  # of the matrices in the current step

    cdef int bind(self, ParamState state, KernelConfig config, dict extra_shapes, name) except -1:
        """Point to the state arrays, and create the extra ones. The kernel's must exist."""
        cdef int n
        self.rule = config.matrix_rule
        self.storage_dtype = config.get_state_dtype(self.dense_layout.dtype, FIRST_STATE)
        self.first.rows, self.first.columns = state.matrix_shape.rows, state.matrix_shape.columns
        self.first.output_count = state.matrix_shape.count_outputs(state.shape)
        self.first.dtype, self.first.kernels = self.dense_layout.dtype, &kernels
        self.first.max_state_value = (
            DBL_MAX if get_real_dtype(self.storage_dtype) == FLOAT64 else FLT_MAX)
        self.count = self.dense_layout.size // (self.first.rows * self.first.columns)
        for n, key in enumerate(config.kernel.states):
            if key in config.initial_values:
                self.first.states[FIRST_STATE + n] = cnp.PyArray_BYTES(state.arrays[key])
        for n, key in enumerate(self.rule.extra_states):
            if key not in extra_shapes:
                continue
            if not state.steps and key not in state.arrays:
                state.arrays[key] = np.zeros(extra_shapes[key], state.dtype)
            array = state.arrays[key] = np.require(state.arrays[key], state.dtype, ["C", "A", "W"])
            if array.shape != extra_shapes[key]:
                raise errors.make_shape_error(key, array.shape, name, extra_shapes[key])
            self.first.extra[n] = cnp.PyArray_BYTES(array)
            self.extra_sizes[n] = array.nbytes // self.count
        self.matrix_cost = self.rule.estimate_cost(&self.first)
        self.matrix_cost *= count_components(self.first.dtype) ** 2
        self.matrix_cost += ELEMENTWISE_COST * self.get_matrix_size(self.first.dtype)
        self.avoids_blas = config.hyperparameters["avoids_blas"].value
        return 0

    cdef int plan(self, Layout* operands, grad, TaskKind kind) except -1:
        self.scratch_size = plan_dense(&self.dense, &self.dense_layout, operands, grad)
        plan_addition(&self.descent, &operands[<int>PARAM], &self.dense_layout, None, grad, kind)
        self.scratch_size = max(self.scratch_size, self.descent.task.scratch_size)
        # The extra states mix rows.
        self.keeps_unlisted_rows = has_lazy_rows(grad) and not self.rule.extra_states
        return 0

    cdef inline Py_ssize_t get_matrix_size(self, Dtype dtype) noexcept nogil:
        return self.first.rows * self.first.columns * get_itemsize(dtype)

    cdef inline Py_ssize_t get_state_size(self) noexcept nogil:
        return self.count * self.get_matrix_size(self.storage_dtype)

    cdef void set_threading(
            self, int thread_count, int product_thread_count, bint uses_blas) noexcept:
        cdef int role
        self.thread_count = thread_count
        self.first.thread_count, self.first.uses_blas = product_thread_count, uses_blas
        self.thread_memory_size = self.rule.get_workspace_size(&self.first)
        for role in range(FIRST_STATE, ROLE_COUNT):
            if self.first.states[role] != NULL and self.storage_dtype != self.first.dtype:
                self.thread_memory_size += round_up_to_cache_line(
                    self.get_matrix_size(self.first.dtype))

    cdef Py_ssize_t get_memory_size(self) noexcept:
        """Return the size of the `memory` argument of `step`, in bytes."""
        cdef Py_ssize_t size = 2 * round_up_to_cache_line(self.dense.size)
        size += round_up_to_cache_line(self.scratch_size)
        cdef int role
        for role in range(FIRST_STATE, ROLE_COUNT):
            if self.first.states[role] != NULL and self.keeps_unlisted_rows:
                size += round_up_to_cache_line(self.get_state_size())
        return size + self.thread_count * self.thread_memory_size

    cdef bint step(
            self, const Layout* operands, const Coefficients* c, KernelConfig config, double t,
            char* memory) noexcept nogil:
        """Return whether any element of the gradient or of the result was not finite."""
        cdef char* direction = allocate_from_arena(&memory, self.dense.size)
        cdef char* gradient = allocate_from_arena(&memory, self.dense.size)
        cdef char* scratch = allocate_from_arena(&memory, self.scratch_size)
        cdef bint has_nonfinite = False
        if can_use_given_gradient(&self.dense, &operands[<int>GRAD], c):
            gradient = operands[<int>GRAD].data
        else:
            has_nonfinite = make_dense(&self.dense, operands, c, gradient, scratch)

        cdef MatrixStep step = self.first
        cdef Py_ssize_t i
        step.t, step.c = t, c[0]
        step.c.options &= ~(SCALED | CLAMPED | PENALIZED | DECAYED | BFLOAT16_STATE)
        step.c.k[GRAD_MULTIPLIER] = 1  # as some kernel loops apply it without testing SCALED
        step.c.k[LR], step.c.k[PREFETCH_DISTANCE] = -1, 0
        for i in range(MAX_MATRIX_HYPERPARAMETERS):
            step.numbers[i] = config.get(FIRST_MATRIX_VALUE + i)
        for i in range(FIRST_STATE, ROLE_COUNT):
            if step.states[i] != NULL and self.keeps_unlisted_rows:
                step.states[i] = allocate_from_arena(&memory, self.get_state_size())
                memcpy(step.states[i], self.first.states[i], self.get_state_size())
        step.gradient, step.direction, step.workspace = gradient, direction, memory
        cdef StackDirections directions = StackDirections(<PyObject*>self, &step)
        run_in_parallel(compute_stack_direction, &directions, self.count, self.thread_count)
        has_nonfinite |= self.overflow_count.exchange(0) > 0
        for i in range(FIRST_STATE, ROLE_COUNT):
            if step.states[i] != NULL and self.keeps_unlisted_rows:
                self.copy_listed_rows(self.first.states[i], step.states[i])

        cdef Coefficients descent = make_addition_scalars(-c.k[LR])
        descent.options, descent.k[DECAY] = c.options & DECAYED, c.k[DECAY]
        has_nonfinite |= run_addition(
            &self.descent, &descent, operands[<int>PARAM].data, direction, scratch)
        return has_nonfinite

    cdef void compute_direction(
            self, MatrixStep step, Py_ssize_t i, int thread_index) noexcept nogil:
        """Compute the direction of matrix `i`. It is zero if the state could overflow."""
        cdef char* memory = step.workspace + thread_index * self.thread_memory_size
        cdef Py_ssize_t size = step.rows * step.columns
        cdef char* stored_states[ROLE_COUNT]
        cdef int n
        step.gradient += i * self.get_matrix_size(step.dtype)
        step.direction += i * self.get_matrix_size(step.dtype)
        step.norm = kernels.norm(<char*>step.gradient, size, step.dtype, 0, step.c.k)
        if not step.norm < step.max_state_value / 2:
            memset(step.direction, 0, self.get_matrix_size(step.dtype))
            self.overflow_count.fetch_add(1)
            return
        for n in range(MAX_EXTRA_STATES):
            if step.extra[n] != NULL:
                step.extra[n] += i * self.extra_sizes[n]
        for n in range(ROLE_COUNT):
            stored_states[n] = NULL
            if step.states[n] == NULL:
                continue
            step.states[n] += i * self.get_matrix_size(self.storage_dtype)
            if self.storage_dtype != step.dtype:
                stored_states[n] = step.states[n]
                step.states[n] = allocate_from_arena(&memory, self.get_matrix_size(step.dtype))
                kernels.load_bfloat16_state(step.states[n], stored_states[n], size, step.dtype)
        step.workspace = memory
        self.rule.compute_matrix_direction(&step)
        for n in range(ROLE_COUNT):
            if stored_states[n] != NULL:
                kernels.store_bfloat16_state(
                    stored_states[n], step.states[n], size, step.dtype, step.c.sparse_dither)

    cdef void copy_listed_rows(self, char* state, const char* new_state) noexcept nogil:
        """Copy the rows of lazy `Rows`. A row has several segments if `moved_axis` is not 0."""
        cdef PyObject* rows = self.descent.lazy_source
        cdef Extent axis = self.dense_layout.axes[0]
        cdef Py_ssize_t segment_size = self.get_state_size(), position, start
        if axis.length > 1:
            segment_size = axis.stride // get_itemsize(self.dense_layout.dtype)
            segment_size *= get_itemsize(self.storage_dtype)
        for position in range((<Source>rows).get_row_count()):
            start = (<Source>rows).get_row_index(position) * segment_size
            while start < self.get_state_size():
                memcpy(state + start, new_state + start, segment_size)
                start += axis.length * segment_size

    cdef MatrixStack copy_states(self, vector[vector[char]]* copies):
        """Return an unplanned stack that updates copies of the states, for a dry run."""
        cdef MatrixStack result = MatrixStack()
        cdef int n
        result.rule, result.first, result.count = self.rule, self.first, self.count
        result.extra_sizes, result.storage_dtype = self.extra_sizes, self.storage_dtype
        result.dense_layout = self.dense_layout
        result.set_threading(self.thread_count, self.first.thread_count, self.first.uses_blas)
        copies.resize(ROLE_COUNT + MAX_EXTRA_STATES)
        for n in range(ROLE_COUNT):
            point_to_copy(&result.first.states[n], self.get_state_size(), &copies[0][n])
        for n in range(MAX_EXTRA_STATES):
            point_to_copy(
                &result.first.extra[n], self.count * self.extra_sizes[n],
                &copies[0][ROLE_COUNT + n])
        return result


cdef void compute_stack_direction(void* context, Py_ssize_t i, int thread_index) noexcept nogil:
    cdef const StackDirections* directions = <StackDirections*>context
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    (<MatrixStack>directions.stack).compute_direction(directions.step[0], i, thread_index)
    set_float_mode(mode)


cdef int point_to_copy(char** data, Py_ssize_t size, vector[char]* copy) except -1:
    if data[0] != NULL:
        copy.assign(data[0], data[0] + size)
        data[0] = copy.data()
    return 0
