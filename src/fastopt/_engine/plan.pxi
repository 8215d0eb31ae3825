# Converts layouts to tasks, and hyperparameters to scalars.


# Binds a parameter's state to the array that is passed for it.


cdef int check_unchanged(
        ParamState state, Arguments arguments, Py_ssize_t i, Layout* layout) except -1:
    if state.dtype is None:
        return 0
    if not is_trainable(layout.dtype):
        raise errors.make_not_trainable_error(arguments.get(i, PARAM), arguments.get_name(i, PARAM))
    dtype, shape = to_numpy_dtype(layout.dtype), get_shape(layout)
    if shape != state.shape or dtype != state.dtype:
        raise errors.make_changed_param_error(
            arguments.get_name(i, PARAM), shape, dtype, state.shape, state.dtype)
    return 0


cdef ParamState bind_state(
        ParamState state, ParamGroup group, Arguments arguments, Py_ssize_t i, Layout* layout):
    """Return a copy of `state` with the parameter's dtype, shape and matrix shape."""
    if layout.dtype & COMPLEX and not group.elementwise.allows_complex:
        raise errors.make_complex_param_error(arguments.get_name(i, PARAM))
    cdef ParamState result = state.copy()
    if group.for_matrices is not None:
        result = group.reset_if_reshaped(result, arguments.get_name(i, PARAM))
    if result.shape is None:
        result.dtype, result.shape = to_numpy_dtype(layout.dtype), get_shape(layout)
        if group.for_matrices is not None:
            result.matrix_shape = group.resolve_matrix_shape(
                result.shape, state, arguments.get_name(i, PARAM))
    return result


cdef int ensure_state_arrays(
        ParamState state, KernelConfig config, Arguments arguments, Py_ssize_t i,
        Layout* layout) except -1:
    """Create or convert each state array that the kernel needs, in the memory order of `layout`."""
    cdef Dtype storage_dtype
    cdef double initial_value
    for name, initial_value in config.initial_values.items():
        storage_dtype = config.get_state_dtype(
            layout.dtype, FIRST_STATE + config.kernel.states.index(name))
        if initial_value > FLT_MAX and get_real_dtype(storage_dtype) != FLOAT64:
            raise errors.make_initial_value_error(initial_value, arguments.get_name(i, PARAM))
        values = state.arrays.get(name)
        is_aligned = state.owner is not None or state.is_external
        if values is not None and is_aligned and has_storage_layout(values, layout, storage_dtype):
            continue
        if values is None and name == "last_weights":
            values = arguments.get(i, PARAM)
        elif values is None:
            values = conversion.make_fill_value(initial_value, state.dtype)
        array = state.arrays[name] = allocate_state(layout, storage_dtype)
        array[...] = conversion.convert_state(values, state.dtype, array.dtype)
    for name in config.kernel.scalar_states:
        if name not in state.arrays:
            state.arrays[name] = np.zeros(())
    return 0


cdef int replace_array(
        ParamState state, dict indices_by_identity, Arguments arguments, Py_ssize_t i) except -1:
    """Bind `state` to a new array. Raise if that is another parameter, or one it replaced."""
    cdef cnp.ndarray param = arguments.get(i, PARAM)
    check_not_moved(param, indices_by_identity, arguments.get_name(i, PARAM))
    cdef size_t address = <size_t>param.data
    if state.owner is not None and state.arrays and address != state.address:
        previous = state.owner()
        if state.previous_owners is not None and address in state.previous_owners:
            raise errors.make_alternating_arrays_error(
                arguments.get_name(i, PARAM), previous is get_owner(param))
        if previous is not None:
            if state.previous_owners is None:
                state.previous_owners = weakref.WeakValueDictionary()
            state.previous_owners[state.address] = previous
    return state.track_array(param)


cdef bint has_storage_layout(cnp.ndarray array, Layout* layout, Dtype storage_dtype) except -1:
    """Return whether a state array has `storage_dtype` and the parameter's memory order."""
    cdef size_t axis
    if cnp.PyArray_TYPE(array) != (<cnp.dtype>to_numpy_dtype(storage_dtype)).type_num:
        return False
    for axis in range(layout.axes.size()):
        if layout.axes[axis].length > 1 and (
                array.strides[axis]
                != compute_dense_stride(layout, axis) * get_itemsize(storage_dtype)):
            return False
    return True


cdef allocate_state(Layout* layout, Dtype storage_dtype):
    """Allocate with the parameter's order and cache line offset, so one peel loop aligns both."""
    cdef size_t axis, itemsize = get_itemsize(storage_dtype)
    cdef cnp.ndarray memory = np.empty(layout.size * itemsize + CACHE_LINE, np.uint8)
    cdef size_t lane_offset = (
        <size_t>layout.data % CACHE_LINE // get_itemsize(get_real_dtype(layout.dtype)))
    cdef size_t byte_offset = lane_offset * get_itemsize(get_real_dtype(storage_dtype))
    cdef size_t offset = (byte_offset - <size_t>memory.data) % CACHE_LINE
    strides = [compute_dense_stride(layout, axis) * itemsize for axis in range(layout.axes.size())]
    return np.ndarray(get_shape(layout), to_numpy_dtype(storage_dtype), memory, offset, strides)


# The scalars of a step. Parameters with equal scalars share a table row, which is computed once.

# Everything that a row depends on, except the step's learning rate and `grad_scale`.
cdef struct RowKey:
    PyObject* config
    const long long* steps  # the step count of one of the parameters that share the row
    PyObject* scalar_states[MAX_SCALAR_STATES]  # that parameter's 0-d arrays, or NULL
    int lr_level  # under lr="auto", its learning rate is the model's times √2 to this power
    bint decays
    bint has_float32_range  # whether any of them has float32 or bfloat16 state


# If the gradient norm times the learning rate is below this, a float32 update cannot overflow.
cdef double SAFE_NORM = 1e15


@cython.final
cdef class ScalarTable:
    cdef vector[RowKey] keys
    cdef vector[Coefficients] rows

    cdef inline int fill(self, StepLr lr, double grad_scale, int prefetch_distance) noexcept:
        """Compute every row. Return the index of one whose ε is too small for its dtype, or -1."""
        cdef RowKey* keys = self.keys.data()
        cdef Coefficients* rows = self.rows.data()
        cdef int row, count = self.keys.size(), invalid_row = -1
        for row in range(count):
            # Coefficients need logarithms and roots, and most groups differ only in lr or decay.
            if row > 0 and have_same_coefficients(&keys[row], &keys[row - 1]):
                rows[row] = rows[row - 1]
            else:
                (<KernelConfig>keys[row].config).compute_coefficients(
                    &rows[row], keys[row].steps[0] + 1)
        for row in range(count):
            complete_scalars(&rows[row], &keys[row], lr, grad_scale)
            rows[row].k[PREFETCH_DISTANCE] = prefetch_distance
            if not has_valid_eps(&rows[row], keys[row].has_float32_range):
                invalid_row = row
        return invalid_row

    cdef void rescale(self, size_t row, double norm, double target) noexcept:
        """Rescale a row's gradients from `norm` to `target`."""
        cdef Coefficients* c = &self.rows[row]
        cdef double factor = target / norm, prescale
        c.options |= SCALED
        if not c.options & CLAMPED and fabs(c.k[GRAD_MULTIPLIER]) * factor >= 2.0 ** -60:
            c.k[GRAD_MULTIPLIER] *= factor
            return
        # A factor below float32's range would be flushed to zero, so split it in two.
        prescale = 2.0 ** -60 if factor < 2.0 ** -60 else 1
        c.k[GRAD_MULTIPLIER] *= prescale
        c.k[CLAMP_LIMIT] *= prescale
        c.k[POST_CLAMP_MULTIPLIER] = target / (norm * prescale)
        c.options |= CLAMPED

    cdef bint could_overflow(self, double norm) noexcept:
        """Return False if gradients of this norm cannot overflow weights of ordinary magnitude."""
        cdef double* k
        cdef size_t row
        for row in range(self.rows.size()):
            k = self.rows[row].k
            if not (max(norm, 1) * max(k[LR], k[GAIN1], 1) < SAFE_NORM
                    and k[PENALTY] <= 1 and fabs(k[DECAY]) <= 1):
                return True
        return False


cdef inline bint have_same_coefficients(const RowKey* a, const RowKey* b) noexcept:
    return (a.steps[0] == b.steps[0]
            and (<KernelConfig>a.config).has_same_coefficients(<KernelConfig>b.config))


cdef inline double load_scalar(PyObject* array) noexcept:
    return read_real(cnp.PyArray_BYTES(<cnp.ndarray>array), get_dtype(<object>array))


cdef inline void store_scalar(PyObject* array, double value) noexcept:
    if get_dtype(<object>array) == FLOAT32:
        (<float*>cnp.PyArray_DATA(<cnp.ndarray>array))[0] = <float>value
    else:
        (<double*>cnp.PyArray_DATA(<cnp.ndarray>array))[0] = value


cdef inline bint can_share_row(const RowKey* a, const RowKey* b) noexcept:
    cdef int i
    if a.config != b.config or a.steps[0] != b.steps[0]:
        return False
    if a.decays != b.decays or a.lr_level != b.lr_level:
        return False
    for i in range(MAX_SCALAR_STATES):
        if a.scalar_states[i] != NULL and (
                load_scalar(a.scalar_states[i]) != load_scalar(b.scalar_states[i])):
            return False
    return True


cdef inline bint has_valid_eps(const Coefficients* c, bint has_float32_range) noexcept:
    """Return whether the error from flushing subnormal second moments is negligible beside ε."""
    return c.negligible_square >= (FLT_MIN if has_float32_range else DBL_MIN)


cdef inline void complete_scalars(Coefficients* c, const RowKey* key, StepLr lr,
                                  double grad_scale) noexcept:
    """Apply the options that all optimizers share, and the learning rate."""
    cdef double decay = (<KernelConfig>key.config).get(WEIGHT_DECAY) if key.decays else 0
    cdef int i
    c.options |= (<KernelConfig>key.config).options
    c.k[GRAD_MULTIPLIER] = grad_scale * (<KernelConfig>key.config).get(GRAD_SCALE)
    if c.k[GRAD_MULTIPLIER] != 1:
        c.options |= SCALED
    c.k[CLAMP_LIMIT] = (<KernelConfig>key.config).get(CLIP_VALUE)
    if c.k[CLAMP_LIMIT] != INFINITY:
        c.options |= CLAMPED
    if decay != 0 and (<KernelConfig>key.config).get(DECAY_IS_L2):
        c.k[PENALTY] = decay
        c.options |= PENALIZED
    elif decay != 0:
        c.k[DECAY] = -decay
        c.options |= DECAYED
    if c.options & BFLOAT16_STATE:
        c.k[DITHER] = c.sparse_dither = compute_aperiodic_dither(key.steps[0] + 1)
        if not (<KernelConfig>key.config).kernel.code.traits.is_noop_on_zero_grad:
            c.k[DITHER] = compute_steady_dither(key.steps[0] + 1)
    for i in range(MAX_SCALAR_STATES):
        if key.scalar_states[i] != NULL:
            c.scalar_states[i] = load_scalar(key.scalar_states[i])
    apply_lr(c, compute_param_lr(lr, key.lr_level) * (<KernelConfig>key.config).get(LR_SCALE))


# The tasks and scalars of a call. A task is reused while the layouts of its arrays are unchanged.


@cython.final
cdef class Plan:
    """Call `start`, then `revise` and `fill` for each step. After an error, call `start` again."""

    cdef list groups
    cdef vector[int] group_indices  # for each parameter
    cdef list states  # for each parameter, or None if the caller owns the state
    cdef long long steps  # the step count, if the caller owns the state
    cdef dict indices_by_identity  # of the last step's arrays, computed only if one is replaced
    cdef GradientCheck gradient_check
    cdef vector[RowKey] keys  # for each parameter; `config` is NULL if it has no gradient
    cdef ScalarTable table
    cdef Job update_job, norm_job
    cdef dict stacks  # the `MatrixStack` of each parameter that has a matrix rule, by index
    cdef MatrixSchedule matrix_schedule  # created with `stacks`
    cdef vector[Sample] samples  # each parameter's under lr="auto", and otherwise empty
    cdef vector[int] latest_rows  # scratch for `assign_table_rows`
    cdef double search_lr  # which each `lr_level` is relative to
    cdef bint is_custom, has_scalar_states
    cdef long long revisions  # the number of times that a task has been planned

    def __cinit__(self):
        self.table, self.update_job, self.norm_job = ScalarTable(), Job(), Job()

    cdef int start(self, list groups, group_indices, list states, Py_ssize_t count) except -1:
        self.groups, self.states, self.stacks = groups, states, None
        self.is_custom = self.has_scalar_states = False
        if group_indices is None:
            self.group_indices.assign(count, 0)
        else:
            self.group_indices = group_indices
        self.keys.resize(count)
        self.update_job.tasks.resize(count)
        self.norm_job.tasks.resize(count if self.gradient_check.needs_norm else 0)
        return 0

    cdef bint try_replace_groups(self, list groups) except -1:
        """Replace the groups, or return False if that would invalidate the tasks."""
        cdef ParamGroup group
        cdef ParamState state
        cdef size_t i
        for i in range(<size_t>len(groups)):
            if not (<ParamGroup>groups[i]).has_same_plan(self.groups[i]):
                return False
        self.groups = groups
        for i in range(self.keys.size()):
            if self.keys[i].config != NULL:
                group, state = groups[self.group_indices[i]], self.states[i]
                config = group.get_kernel_config(state.matrix_shape)
                self.keys[i].config = <PyObject*>config
        assign_table_rows(self)
        return True

    cdef inline Coefficients* get_scalars(self, Py_ssize_t i) noexcept:
        return &self.table.rows[self.update_job.tasks[i].scalars_row]

    cdef inline int revise(self, Validator validator, Arguments arguments) except -1:
        """Update the tasks of the parameters that the last validation listed."""
        cdef Py_ssize_t i
        cdef char* address
        for i in validator.moved:
            address = validator.operands[i].layouts[<int>GRAD].data
            self.update_job.tasks[i].data[<int>GRAD] = address
            if self.gradient_check.needs_norm:
                self.norm_job.tasks[i].data[<int>GRAD] = address
        if not validator.changed.empty():
            plan_changed(self, validator, arguments)
        return 0

    cdef inline int fill(self, Arguments arguments, StepLr lr, double grad_scale) except -1:
        """Compute the scalars, and allocate the scratch memory of the threads."""
        cdef int row = self.table.fill(
            lr, grad_scale, get_prefetch_distance(self.update_job.partition.cost))
        if row >= 0:
            raise make_eps_error(self, arguments, row)
        if self.gradient_check.needs_norm:
            self.norm_job.repartition(self.norm_job.partition.cost)
        if self.stacks and self.matrix_schedule.max_threads != pool.max_threads.load():
            self.matrix_schedule.prepare(self.stacks)
        return self.update_job.repartition(self.update_job.partition.cost)


cdef int plan_changed(Plan self, Validator validator, Arguments arguments) except -1:
    cdef Py_ssize_t i
    cdef Operands* operands
    cdef list old_states = self.states
    cdef bint has_bound = False
    self.indices_by_identity = None
    for i in validator.changed:
        operands = &validator.operands[i]
        if not operands.is_bound:
            if self.states is not None and not has_bound:
                self.states = old_states.copy()  # the engine's list changes only at the commit
            bind_parameter(self, arguments, i, operands, old_states)
            has_bound = True
        if not self.samples.empty():
            self.samples[i].grad_offsets.clear()
        plan_task(self, arguments, i, operands.layouts, &self.update_job.tasks[i], UPDATE)
        if self.gradient_check.needs_norm:
            plan_task(self, arguments, i, operands.layouts, &self.norm_job.tasks[i], NORM)
        if self.stacks and i in self.stacks:
            (<MatrixStack>self.stacks[i]).plan(operands.layouts, arguments.get(i, GRAD), UPDATE)
        self.revisions += 1
    if has_bound:
        assign_table_rows(self)
    if self.gradient_check.needs_norm:
        self.norm_job.prepare()
    if self.stacks:
        self.matrix_schedule.prepare(self.stacks)
    return self.update_job.prepare()


cdef int bind_parameter(Plan self, Arguments arguments, Py_ssize_t i, Operands* operands,
                        list old_states) except -1:
    """Set a parameter's kernel config, state and row key."""
    cdef Layout* layout = &operands.layouts[<int>PARAM]
    cdef RowKey* key = &self.keys[i]
    cdef ParamGroup group = self.groups[self.group_indices[i]]
    memset(key, 0, sizeof(RowKey))
    operands.is_bound = True
    if self.stacks:
        self.stacks.pop(i, None)
    if self.states is not None:
        check_unchanged(self.states[i], arguments, i, layout)
    if arguments.get(i, GRAD) is None:
        return 0
    key.has_float32_range = (
        get_real_dtype(group.elementwise.get_state_dtype(layout.dtype, FIRST_STATE)) != FLOAT64)
    if self.states is None:
        key.config, key.steps, key.decays = <PyObject*>group.elementwise, &self.steps, True
        return 0

    cdef ParamState state = bind_state(self.states[i], group, arguments, i, layout)
    cdef KernelConfig config = group.get_kernel_config(state.matrix_shape)
    self.states[i] = state
    if not (config.matrix_rule is not None and bind_stack(self, arguments, i, layout, config)):
        bind_kernel(self, arguments, i, operands.layouts, config)
    if layout.size and (state.arrays or config.is_custom):
        if not (state.fingerprint == compute_identity(arguments.get(i, PARAM))
                and state.has_live_array()):
            if self.indices_by_identity is None:
                self.indices_by_identity = index_by_identity(old_states)
            replace_array(state, self.indices_by_identity, arguments, i)
        operands.has_weakref = True
    key.config, key.steps, key.decays = <PyObject*>config, &state.steps, state.decays is not False
    if not self.samples.empty():
        self.samples[i].points.clear()
        key.lr_level = compute_lr_level(state.search, self.search_lr)
    self.is_custom |= config.is_custom
    return 0


cdef int bind_kernel(
        Plan self, Arguments arguments, Py_ssize_t i, Layout* operands,
        KernelConfig config) except -1:
    cdef ParamState state = self.states[i]
    cdef Dtype storage_dtype
    cdef int n
    ensure_state_arrays(state, config, arguments, i, &operands[<int>PARAM])
    for n, name in enumerate(config.kernel.states):
        if has_role(config.options, FIRST_STATE + n):
            storage_dtype = config.get_state_dtype(operands[<int>PARAM].dtype, FIRST_STATE + n)
            record_layout_as(&operands[FIRST_STATE + n], state.arrays[name], storage_dtype)
    for n, name in enumerate(config.kernel.scalar_states):
        self.keys[i].scalar_states[n] = PyDict_GetItemWithError(state.arrays, name)
        self.has_scalar_states = True
    return 0


cdef bint bind_stack(
        Plan self, Arguments arguments, Py_ssize_t i, Layout* layout,
        KernelConfig config) except -1:
    """Create the parameter's `MatrixStack`, or return False if the kernel alone updates it."""
    cdef ParamState state = self.states[i]
    extra_shapes = config.get_extra_shapes(state.matrix_shape)
    if not config.matrix_rule.needs_matmul(extra_shapes):
        return False
    cdef MatrixStack stack = MatrixStack()
    stack.dense_layout = layout[0]
    make_dense_layout(&stack.dense_layout, state.matrix_shape.moved_axis)
    ensure_state_arrays(state, config, arguments, i, &stack.dense_layout)
    stack.bind(state, config, extra_shapes, arguments.get_name(i, PARAM))
    if self.stacks is None:
        self.stacks, self.matrix_schedule = {}, MatrixSchedule()
    self.stacks[i] = stack
    return True


cdef int plan_task(Plan self, Arguments arguments, Py_ssize_t i, Layout* operands, Task* task,
                   TaskKind kind) except -1:
    cdef RowKey* key = &self.keys[i]
    task.kind, task.dtype, task.tile_count = kind, operands[<int>PARAM].dtype, 0
    task.roles = task.options = 0
    if key.config == NULL or (kind != NORM and self.stacks and i in self.stacks):
        return 0
    if key.scalar_states[0] != NULL and has_lazy_rows(arguments.get(i, GRAD)):
        raise errors.make_lazy_rows_error(arguments.get_name(i, GRAD))
    if kind == NORM:
        task.roles, task.may_skip_zeros = 1 << GRAD, True
        task.options = PROPAGATE_INFINITY if self.gradient_check.is_strict else 0
    else:
        task.roles = 1 << PARAM | 1 << GRAD | ((<KernelConfig>key.config).options & HAS_STATE)
        task.may_skip_zeros = (<KernelConfig>key.config).is_noop_on_zero_grad(key.decays)
    return plan_gradient(task, operands, arguments.get(i, GRAD))


cdef int plan_norm(Task* task, array) except -1:
    """Plan the norm of an array that belongs to no parameter."""
    cdef Layout operands[ROLE_COUNT]
    record_layout(&operands[<int>GRAD], array)
    task.kind, task.roles, task.options, task.scalars_row = NORM, 1 << GRAD, 0, 0
    task.dtype = operands[<int>GRAD].dtype if is_trainable(operands[<int>GRAD].dtype) else FLOAT64
    return plan_arrays(task, operands)


cdef enum:
    KINDS_PER_GROUP = 4  # of parameter: with or without decay, matrix or elementwise
    LEVEL_BUCKETS = 32  # a power of two


cdef int assign_table_rows(Plan self) except -1:
    """Assign each task a table row. Reuse the last row of its group and kind if it is equal."""
    cdef vector[RowKey]* keys = &self.table.keys
    cdef int level_count = 1 if self.samples.empty() else LEVEL_BUCKETS, kind
    cdef RowKey* key
    cdef int* row
    cdef bint is_matrix
    cdef size_t i
    self.latest_rows.assign(KINDS_PER_GROUP * len(self.groups) * level_count, -1)
    keys.clear()
    for i in range(self.keys.size()):
        key = &self.keys[i]
        if key.config == NULL:
            continue
        is_matrix = (<KernelConfig>key.config).matrix_rule is not None
        kind = KINDS_PER_GROUP * self.group_indices[i] + 2 * is_matrix + key.decays
        row = &self.latest_rows[kind * level_count + (key.lr_level & (level_count - 1))]
        if (row[0] < 0 or self.gradient_check.clips_each
                or not can_share_row(key, &keys[0][row[0]])):
            row[0] = keys.size()
            keys.push_back(key[0])
        keys[0][row[0]].has_float32_range |= key.has_float32_range
        self.update_job.tasks[i].scalars_row = row[0]
        if self.gradient_check.needs_norm:
            self.norm_job.tasks[i].scalars_row = row[0]
    self.table.rows.resize(keys.size())
    return 0


cdef make_eps_error(Plan self, Arguments arguments, int row):
    cdef Coefficients* c = &self.table.rows[row]
    cdef size_t i = 0
    while (self.keys[i].config == NULL or self.update_job.tasks[i].scalars_row != row
           or has_valid_eps(c, self.keys[i].has_float32_range)):
        i += 1
    cdef bint has_float32_range = self.keys[i].has_float32_range
    cdef double min_value = (FLT_MIN if has_float32_range else DBL_MIN) / (c.k[GAIN2] or 1)
    return errors.make_eps_error(c.eps, sqrt(min_value) if c.options & EPS_OUTSIDE else min_value,
                                 arguments.get_name(i, PARAM), 32 if has_float32_range else 64)
