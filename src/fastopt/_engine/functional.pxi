# The stages of a step for the step functions, which keep no state between calls.


cdef enum:
    MAX_POOLED_ARRAYS = 1024  # a larger plan is not cached; also the batch size of a norm

# The arguments of a step function.
cdef struct Call:
    PyObject* kernel
    double hyperparameters[MAX_HYPERPARAMETERS]
    double lr, t, penalty
    int states  # a bit mask of the state roles that have an array
    bint keeps_subnormals
    bint is_unguarded  # whether it stores NaN and infinity without a warning, as NumPy does

cdef list workspace_pool = []  # reused, so that a call allocates almost nothing
cdef tuple LABELS = ("param", "grad"), ADDITION_LABELS = ("the array", "the term")
cdef Coefficients UNSCALED
cdef double ONE = 1, UNBOUNDED = INFINITY
cdef long long planned_call_count = 0


def get_planned_call_count():
    """Return the number of calls that did not take the fast path."""
    return planned_call_count


cdef inline int read_call(
        Call* call, Kernel kernel, ObjectArray* values, double lr, double t) except -1:
    cdef Py_ssize_t i
    call.kernel, call.states = <PyObject*>kernel, kernel.code.traits.states
    call.lr, call.t, call.penalty = lr, t, 0
    call.keeps_subnormals = call.is_unguarded = False
    for i in range(Py_SIZE(kernel.ordered_domains)):
        call.hyperparameters[i] = (<Domain>PyTuple_GET_ITEM(kernel.ordered_domains, i)).read(
            <str>PyTuple_GET_ITEM(kernel.hyperparameters, i), <object>values.items[i])
    return 0


cdef int update_single_array(kernel, ObjectArray* operands, ObjectArray* values, lr, t) except -1:
    """`operands` has the caller's array for each role, and None for a state that is not in use."""
    cdef Call call
    cdef int role
    read_call(&call, <Kernel>kernel, values, ANY_NONNEGATIVE.read("lr", lr),
              ANY_POSITIVE_COUNT.read("t", t))
    for role in range(FIRST_STATE, ROLE_COUNT):
        if operands.items[role] != Py_None:
            call.states |= 1 << role
    return update_array(&call, operands.items, LABELS)


cdef inline int update_array(Call* call, PyObject** operands, tuple labels) except -1:
    cdef PyObject* param = operands[<int>PARAM]
    cdef bint is_temporary = may_be_temporary(<object>param)
    if not try_fast_path(call, operands, labels):
        update_with_plan(call, ARRAY_LEAF, operands, labels, False)
    if is_temporary and operands[<int>GRAD] != Py_None and is_unshared(<object>param, 2):
        watch_temporary(<object>param, labels[PARAM])
    return 0


cdef int update_tree(
        kernel, ObjectArray* operands, ObjectArray* values, tuple labels) except -1:
    """Apply a kernel that has no state and no learning rate to nested containers of arrays."""
    cdef Call call
    cdef PyObject* params = operands.items[<int>PARAM]
    read_call(&call, <Kernel>kernel, values, 0, 1)
    if cnp.PyArray_Check(<object>params):
        return update_array(&call, operands.items, labels)
    cdef bint is_temporary = may_be_temporary(<object>params)
    cdef TreeDef treedef = build_param_treedef(<object>params, labels[PARAM])
    return update_with_plan(&call, treedef, operands.items, labels, is_temporary)


cdef int step_with_penalty(kernel, tuple hyperparameters, double lr, double t, double penalty,
                           param, grad, tuple states) except -1:
    """Run a step function on grad + penalty·param, for the adapters."""
    cdef ObjectArray operands, values
    cdef Call call
    cdef Py_ssize_t i
    operands.items[<int>PARAM], operands.items[<int>GRAD] = <PyObject*>param, <PyObject*>grad
    for i in range(FIRST_STATE, ROLE_COUNT):
        operands.items[i] = Py_None
    for i in range(len(states)):
        operands.items[FIRST_STATE + i] = PyTuple_GET_ITEM(states, i)
    for i in range(len(hyperparameters)):
        values.items[i] = PyTuple_GET_ITEM(hyperparameters, i)
    read_call(&call, <Kernel?>kernel, &values, lr, t)
    call.penalty = penalty
    call.is_unguarded = True  # scikit-learn detects divergence by the weights
    if not try_fast_path(&call, operands.items, LABELS):
        update_with_plan(&call, ARRAY_LEAF, operands.items, LABELS, False)
    return 0


cdef int add_to_array(total, gradient, double factor) except -1:
    """Compute total += factor·gradient, which is descent with lr = −factor."""
    cdef Call call
    cdef PyObject* operands[ROLE_COUNT]
    operands[<int>PARAM], operands[<int>GRAD] = <PyObject*>total, <PyObject*>gradient
    read_call(&call, DESCENT, NULL, -factor, 1)
    call.keeps_subnormals = call.is_unguarded = True
    if not try_fast_path(&call, operands, ADDITION_LABELS):
        update_with_plan(&call, ARRAY_LEAF, operands, ADDITION_LABELS, False)
    return 0


cdef int update_with_plan(Call* call, TreeDef treedef, PyObject** operands, tuple labels,
                          bint is_temporary) except -1:
    global planned_call_count
    planned_call_count += 1
    cdef Workspace work = acquire_workspace(labels, True)
    cdef Arguments arguments = work.arguments
    arguments.caller_state_roles, arguments.states = call.states, operands
    arguments.state_names = (<Kernel>call.kernel).states
    try:
        if not arguments.flatten_arguments(
                treedef, <object>operands[<int>PARAM], <object>operands[<int>GRAD]):
            raise RuntimeError(f"{labels[PARAM]} changed during the call")
        write_kernel_config((<ParamGroup>work.plan.groups[0]).elementwise, call)
        work.plan.steps = <long long>min(call.t, 2.0 ** 62) - 1
        work.plan.update_job.keeps_subnormals = call.keeps_subnormals
        work.start(work.plan.groups, None, None, treedef.size)
        work.check_and_plan()
        work.plan.fill(arguments, StepLr(call.lr, INFINITY), 1)
        if call.is_unguarded:
            work.plan.get_scalars(0).k[ALLOW_NONFINITE] = 1
        work.run()
        if work.has_nonfinite() and not call.is_unguarded:
            work.warn_of_nonfinite()
        return watch_temporary_leaves(arguments) if is_temporary else 0
    finally:
        release_workspace(work, treedef)


cdef inline void write_kernel_config(KernelConfig config, const Call* call) noexcept:
    cdef Py_ssize_t i
    config.kernel, config.options = <Kernel>call.kernel, call.states
    config.value_pointers[LR_SCALE], config.value_pointers[CLIP_VALUE] = &ONE, &UNBOUNDED
    config.value_pointers[GRAD_SCALE] = &ONE
    config.value_pointers[WEIGHT_DECAY], config.value_pointers[DECAY_IS_L2] = &call.penalty, &ONE
    for i in range(MAX_HYPERPARAMETERS):
        config.value_pointers[FIRST_KERNEL_VALUE + i] = &call.hyperparameters[i]


cdef inline Workspace acquire_workspace(tuple labels, bint has_params):
    cdef Workspace work
    try:
        work = <Workspace>workspace_pool.pop()
    except IndexError:
        work = Workspace()
        work.plan.groups = [ParamGroup(None, False, KernelConfig.__new__(KernelConfig))]
    work.arguments.labels, work.arguments.has_params = labels, has_params
    return work


cdef inline int release_workspace(Workspace work, TreeDef treedef) except -1:
    work.arguments.release()
    work.arguments.treedef = None
    if treedef.size <= MAX_POOLED_ARRAYS:
        workspace_pool.append(work)
    return 0


cdef inline bint try_fast_path(Call* call, PyObject** operands, tuple labels) except -1:
    """Call the kernel directly if all operands are small and contiguous, or return False.

    A step function is called once per array, and on a small array validation and planning would
    cost more than the update.
    """
    cdef PyObject* param = operands[<int>PARAM]
    cdef Dtype dtype = get_dtype(<object>param)
    if not is_trainable(dtype):
        return False
    cdef Py_ssize_t size = count_elements(<cnp.ndarray>param)
    cdef Py_ssize_t byte_count = size * get_itemsize(dtype)
    cdef Py_ssize_t cost, row = -1
    cdef int role, other
    grad = <object>operands[<int>GRAD]
    if not cnp.PyArray_CheckExact(grad) and isinstance(grad, Gradient):
        grad = (<Gradient>grad).get_single_row(
            &row, (<Kernel>call.kernel).code.traits.is_noop_on_zero_grad)
        if not ((<cnp.ndarray>param).ndim and 0 <= row < (<cnp.ndarray>param).shape[0]):
            return False
        size //= (<cnp.ndarray>param).shape[0]
    if not matches_param(<PyObject*>grad, param, dtype, False, 0 if row == -1 else 1):
        return False

    cdef char* data[ROLE_COUNT]
    cost = size * get_itemsize(dtype)
    for role in range(ROLE_COUNT):
        data[role] = NULL
        if role != PARAM and not has_role(call.states, role):
            continue
        cost += size * get_itemsize(dtype)
        if cost >= MIN_PARALLEL_COST or not matches_param(operands[role], param, dtype, True, 0):
            return False
        data[role] = cnp.PyArray_BYTES(<cnp.ndarray>operands[role])
        if row == -1 and have_overlap(data[role], cnp.PyArray_BYTES(<cnp.ndarray>grad), byte_count):
            return False
        if row != -1:
            data[role] += row * size * get_itemsize(dtype)
        for other in range(role):
            if have_overlap(data[role], data[other], byte_count):
                return False
    data[<int>GRAD] = cnp.PyArray_BYTES(<cnp.ndarray>grad)

    cdef Coefficients c
    compute_coefficients(&c, <Kernel>call.kernel, call.hyperparameters, call.t)
    if not has_valid_eps(&c, get_real_dtype(dtype) == FLOAT32):
        return False
    if call.penalty:
        c.k[PENALTY] = call.penalty
        c.options |= PENALIZED
    apply_lr(&c, call.lr)
    c.k[ALLOW_NONFINITE] = call.is_unguarded
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    if call.keeps_subnormals:
        set_float_mode(IEEE_MODE)
    cdef bint nonfinite = update_contiguous(&c, data, size, dtype, call.states)
    set_float_mode(mode)
    if nonfinite and not call.is_unguarded:
        warn_nonfinite(labels[PARAM])
    return True


cdef inline bint have_overlap(const char* a, const char* b, Py_ssize_t size) noexcept:
    return llabs(<Py_ssize_t>a - <Py_ssize_t>b) < size


cdef inline bint matches_param(
        PyObject* array, PyObject* param, Dtype dtype, bint is_written, int first_axis) noexcept:
    """Return whether `array` is a C-contiguous ndarray with the parameter's dtype and shape."""
    cdef int required_flags = cnp.NPY_ARRAY_C_CONTIGUOUS | (WRITABLE if is_written else 0), axis
    if not (cnp.PyArray_CheckExact(<object>array) and get_dtype(<object>array) == dtype
            and cnp.PyArray_CHKFLAGS(<cnp.ndarray>array, required_flags)
            and (<cnp.ndarray>array).ndim == (<cnp.ndarray>param).ndim):
        return False
    for axis in range(first_axis, (<cnp.ndarray>param).ndim):
        if (<cnp.ndarray>array).shape[axis] != (<cnp.ndarray>param).shape[axis]:
            return False
    return True


cdef double compute_tree_norm(grads) except? -1:
    cdef TreeDef treedef = build_treedef(grads, "grads", True)
    cdef Workspace work = acquire_workspace(("params", "grads"), False)
    try:
        work.arguments.flatten_arguments(treedef, None, grads)
        return compute_norm_in_batches(work.arguments, work.plan.norm_job, treedef.size)
    finally:
        release_workspace(work, treedef)


cdef double compute_norm_in_batches(Arguments arguments, Job job, Py_ssize_t count) except? -1:
    cdef Py_ssize_t i, start = 0
    cdef double norm = 0
    while start < count:
        job.tasks.resize(min(MAX_POOLED_ARRAYS, count - start))
        for i in range(<Py_ssize_t>job.tasks.size()):
            plan_norm(&job.tasks[i], arguments.get(start + i, GRAD))
        job.prepare()
        job.run(&UNSCALED)
        norm = hypot(norm, job.compute_norm()) if start else job.compute_norm()
        start += MAX_POOLED_ARRAYS
    return norm
