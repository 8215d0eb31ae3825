# Custom optimizers: calls `direction` for each parameter, and validates what it returns. The
# directions then replace the gradients, and the kernel is plain descent.

cdef extern from *:
    object PyArray_View(cnp.ndarray array, cnp.PyArray_Descr* dtype, PyTypeObject* subtype)

cdef enum:
    MIN_PARALLEL_CHECK_SIZE = 1 << 20  # bytes

# Options that the step applies around `direction`, each with the value that disables it.
cdef dict APPLIED_OPTIONS = {"weight_decay": 0, "clip_value": INFINITY, "clip_norm": INFINITY}


@cython.final
cdef class GroupView:
    """While a custom optimizer's method runs, its attributes have the values of one group."""

    cdef dict hyperparameters  # the group's, or None if no method is running
    cdef double step_lr  # of this parameter, or NaN outside `direction`
    cdef readonly unsigned long thread  # other threads see the optimizer's own values

    @property
    def lr(self):
        return None if isnan(self.step_lr) else self.step_lr

    def call(self, ParamGroup group not None, method, argument):
        """Return `method(argument)`, called with the hyperparameters of `group`."""
        self.enter(group, NAN)
        try:
            return method(argument)
        finally:
            self.exit()

    cdef inline void enter(self, ParamGroup group, double lr) noexcept:
        with cython.critical_section(self):
            self.hyperparameters, self.step_lr = group.hyperparameters, lr
            self.thread = PyThread_get_thread_ident()

    cdef inline void exit(self) noexcept:
        with cython.critical_section(self):
            self.thread, self.hyperparameters = 0, None

    cdef inline dict get_hyperparameters(self):
        """Return the group's hyperparameters on the method's thread, and otherwise None."""
        with cython.critical_section(self):
            is_active = self.thread == <unsigned long>PyThread_get_thread_ident()
            return self.hyperparameters if is_active else None


cdef int check_not_applied(str name, value) except -1:
    """Raise if `direction` reads an option that is enabled, as it would be applied twice."""
    if value is None or value == APPLIED_OPTIONS[name]:
        return 0
    # The methods that a dataclass generates read every field.
    if sys._getframe().f_code.co_name not in ("__repr__", "__eq__", "__hash__"):
        raise errors.make_applied_option_error(name)
    return 0


@cython.final
@cython.no_gc
cdef class Direction:
    """The result of one call to `direction`. No user code has a reference to its arrays."""

    cdef Py_ssize_t param_index
    cdef object values  # an array, or lazy `Rows`
    cdef dict arrays  # the new state


@cython.final
cdef class DirectionStage:
    """Calls a custom optimizer's `direction`, and holds the resources that steps reuse."""

    cdef Job check_job  # for `has_finite_norm`
    cdef object memory_handler  # or None until a step is large enough

    def __cinit__(self):
        self.check_job = Job()

    cdef list compute_directions(self, Workspace work, optimizer):
        """Return a `Direction` for each parameter with a gradient.

        A parameter whose new state is not finite is added to `work.nonfinite_indices`.
        """
        cdef list directions = []
        cdef GroupView view = optimizer._view
        cdef Py_ssize_t i
        method = optimizer.direction
        previous_handler = self.install_memory_handler(work.plan.update_job.partition.cost)
        try:
            for i in range(<Py_ssize_t>work.plan.keys.size()):
                if work.plan.keys[i].config != NULL and work.get_layout(i, PARAM).size:
                    directions.append(
                        compute_direction(work, i, optimizer, method, view, self.check_job))
        finally:
            if previous_handler is not None:
                PyDataMem_SetHandler(previous_handler)
        return directions

    cdef inline install_memory_handler(self, Py_ssize_t step_cost):
        """Return the previous handler, or None if the step is small or the user has set one."""
        if (step_cost < 2 * MIN_CACHED_BLOCK_SIZE
                or PyDataMem_GetHandler() is not <object>PyDataMem_DefaultHandler):
            return None
        if self.memory_handler is None:
            self.memory_handler = make_caching_handler()
        return PyDataMem_SetHandler(self.memory_handler)


cdef Direction compute_direction(
        Workspace work, Py_ssize_t i, optimizer, method, GroupView view, Job check_job):
    cdef ParamGroup group = work.plan.groups[work.plan.group_indices[i]]
    cdef ParamState state = work.plan.states[i]
    cdef dict old_arrays = state.arrays
    param = work.arguments.get(i, PARAM)
    if not (old_arrays or state.is_initialized):
        old_arrays = optimizer._make_initial_arrays(group, param, work.arguments.get_name(i, PARAM))
    elif group.in_bfloat16:
        old_arrays = conversion.decode_arrays(old_arrays, state.dtype)
    for array in old_arrays.values():
        cnp.PyArray_CLEARFLAGS(<cnp.ndarray?>array, WRITABLE)

    g = make_read_only_view(read_gradient(work, i, check_job))
    w = make_read_only_view(param)
    view.enter(group, work.plan.get_scalars(i).k[LR])
    try:
        result = method(w, g, old_arrays.copy(), state.steps + 1)
    except Exception as error:
        errors.add_direction_note(error, optimizer, work.arguments.get_name(i, PARAM))
        raise
    finally:
        view.exit()
    cdef Direction direction = unpack_result(result, optimizer)
    direction.param_index = i
    result = None  # so that `take_arrays` can see which arrays have no other reference
    take_arrays(direction, w, old_arrays, optimizer, work)

    grad = work.arguments.get(i, GRAD)
    if has_lazy_rows(grad):
        restrict_to_rows(direction, (<Source>grad).copy_row_indices(), old_arrays, state.shape)
    if group.in_bfloat16:
        direction.arrays = optimizer._convert_to_storage(direction.arrays, state, group)
    cdef bint is_strict = work.plan.gradient_check.is_strict
    if has_new_nonfinite(direction.arrays, old_arrays, is_strict, check_job):
        work.nonfinite_indices.push_back(i)
        direction.values = np.zeros_like(w)
        direction.arrays = optimizer._convert_to_storage(old_arrays, state, group)
    return direction


cdef inline read_gradient(Workspace work, Py_ssize_t i, Job check_job):
    """Return `get_dense_gradient`, without planning any task if the gradient is used as it is."""
    check_layouts_unchanged(work, i)
    grad = work.arguments.get(i, GRAD)
    if (is_contiguous(grad) and get_dtype(grad) == work.get_layout(i, PARAM).dtype
            and not work.plan.get_scalars(i).options & (SCALED | CLAMPED | PENALIZED)
            and has_finite_norm(<cnp.ndarray>grad, check_job)):
        return grad
    return get_dense_gradient(work, i)


cdef bint has_finite_norm(cnp.ndarray array, Job job) except -1:
    """Return True if `array` is certainly finite. It must be a contiguous trainable array."""
    if not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_ALIGNED):
        return False
    if count_bytes(array) >= MIN_PARALLEL_CHECK_SIZE:
        job.tasks.resize(1)
        plan_norm(&job.tasks[0], array)
        job.prepare()
        job.run(&DEFAULT_SCALARS)
        return not job.has_nonfinite
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)  # subnormal squares would be slow
    cdef double norm = kernels.norm(
        array.data, count_elements(array), get_dtype(array), 0, DEFAULT_SCALARS.k)
    set_float_mode(mode)
    return isfinite(norm)


cdef inline make_read_only_view(array):
    cdef cnp.ndarray view = PyArray_View(<cnp.ndarray>array, NULL, <PyTypeObject*>cnp.ndarray)
    cnp.PyArray_CLEARFLAGS(view, WRITABLE)
    return view


cdef inline Direction unpack_result(result, optimizer):
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise errors.make_direction_result_error(optimizer, result)
    cdef Direction direction = Direction.__new__(Direction)
    direction.values, new_state = result
    if type(new_state) is not dict and not isinstance(new_state, Mapping):
        raise errors.make_direction_result_error(optimizer, result)
    direction.arrays = <dict>new_state if type(new_state) is dict else dict(new_state)
    return direction


cdef inline int take_arrays(
        Direction direction, cnp.ndarray w, dict old_arrays, optimizer, Workspace work) except -1:
    """Validate the arrays, and copy those that user code could still modify.

    `direction` may return its arguments, or a buffer that it reuses.
    """
    cdef Py_ssize_t cursor = 0
    cdef PyObject* key
    cdef PyObject* value
    cdef bint is_direction, is_direction_taken = False
    if Py_REFCNT(direction.arrays) > 1:
        direction.arrays = direction.arrays.copy()
    if len(direction.arrays) != len(old_arrays):
        raise make_state_names_error(direction, old_arrays, optimizer, work)
    while PyDict_Next(direction.arrays, &cursor, &key, &value):
        old = old_arrays.get(<object>key)
        if old is None:
            raise make_state_names_error(direction, old_arrays, optimizer, work)
        if value == <PyObject*>old:
            continue
        is_direction = value == <PyObject*>direction.values and not is_direction_taken
        if can_take(value, <cnp.ndarray>old, 1 + is_direction):
            is_direction_taken |= is_direction and matches_array(value, w)
        else:
            direction.arrays[<object>key] = conversion.copy_result(
                <object>value, old, optimizer, f"{<object>key!r}",
                work.arguments.get_name(direction.param_index, PARAM))
    if not (is_direction_taken or can_take(<PyObject*>direction.values, w, 1)):
        direction.values = conversion.copy_result(
            direction.values, w, optimizer, "a direction",
            work.arguments.get_name(direction.param_index, PARAM))
    return 0


cdef make_state_names_error(Direction direction, dict old_arrays, optimizer, Workspace work):
    name = work.arguments.get_name(direction.param_index, PARAM)
    return errors.make_state_names_error(optimizer, name, list(direction.arrays), list(old_arrays))


cdef inline bint can_take(
        PyObject* array, cnp.ndarray template, Py_ssize_t reference_count) noexcept:
    """Return whether `array` is valid as it is, and only our references can reach its memory."""
    return (Py_REFCNT(<object>array) == reference_count and matches_array(array, template)
            and owns_data_without_weakrefs(array))


cdef inline bint matches_array(PyObject* array, cnp.ndarray template) noexcept:
    """Return whether `array` is a C-contiguous ndarray with the dtype and shape of `template`."""
    return (cnp.PyArray_CheckExact(<object>array)
            and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array)
            and cnp.PyArray_EquivArrTypes(<cnp.ndarray>array, template)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>array, template))


cdef int restrict_to_rows(Direction direction, rows, dict old_arrays, tuple shape) except -1:
    """Under lazy `Rows`, the other rows keep their weights and their elementwise state."""
    for key, array in direction.arrays.items():
        if array.shape == shape:
            merged = direction.arrays[key] = old_arrays[key].copy()
            merged[rows] = array[rows]
    direction.values = Rows(rows, direction.values[rows], lazy=True)
    return 0


cdef inline bint has_new_nonfinite(
        dict arrays, dict old_arrays, bint is_strict, Job check_job) except -1:
    """Unless `is_strict`, a state may keep a non-finite value that it already had."""
    for key, array in arrays.items():
        if is_contiguous(array) and has_finite_norm(<cnp.ndarray>array, check_job):
            continue
        if cnp.PyArray_ISSIGNED(<cnp.ndarray>array):  # such as a counter
            continue
        if conversion.has_nonfinite(array, old_arrays[key], is_strict):
            return True
    return False


cdef int set_directions(Workspace work, list directions) except -1:
    """Replace each gradient with its direction. Only lr and decoupled weight decay still apply."""
    cdef Direction direction
    cdef Coefficients* c
    for direction in directions:
        work.arguments.grads.put(direction.param_index, direction.values)
        if not is_native_array(direction.values):
            work.arguments.convert(direction.param_index)
        c = work.plan.get_scalars(direction.param_index)
        c.options &= DECAYED
        c.k[GRAD_MULTIPLIER] = 1
    return work.check_and_plan()
