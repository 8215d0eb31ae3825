# The stages of a step that combine the arguments, the plan and the executor.


# The objects that the stages of a call use. An optimizer owns one, and the functions share a pool.


@cython.final
cdef class Workspace:
    cdef Arguments arguments
    cdef Validator validator
    cdef Plan plan
    cdef vector[Py_ssize_t] nonfinite_indices  # the parameters found non-finite before the update

    def __cinit__(self):
        self.arguments, self.validator, self.plan = Arguments(), Validator(), Plan()

    cdef inline int start(
            self, list groups, group_indices, list states, Py_ssize_t count) except -1:
        """Discard the plan, and prepare for `count` parameters."""
        self.validator.reset(count)
        return self.plan.start(groups, group_indices, states, count)

    cdef inline int check_and_plan(self) except -1:
        """Validate the arguments and update the plan.

        No Python code may run between this call and the update. Planning allocates, so a finalizer
        or a signal handler may modify an array. Validation therefore repeats until nothing has
        changed.
        """
        cdef bint must_revalidate = True
        while must_revalidate:
            must_revalidate = self.validator.validate(self.arguments)
            self.plan.revise(self.validator, self.arguments)
        return 0

    cdef inline Layout* get_layout(self, Py_ssize_t i, int role) noexcept:
        return &self.validator.operands[i].layouts[role]

    cdef inline void run(self) noexcept:
        if self.plan.stacks:
            run_with_matrices(self)
        else:
            self.plan.update_job.run(self.plan.table.rows.data())

    cdef inline bint has_nonfinite(self) noexcept:
        return self.plan.update_job.has_nonfinite or not self.nonfinite_indices.empty()

    cdef int warn_of_nonfinite(self) except -1:
        indices = {*self.plan.update_job.list_nonfinite_tasks(), *<list>self.nonfinite_indices}
        return warn_nonfinite(self.arguments.format_names(sorted(indices)))


cdef int warn_nonfinite(str names) except -1:
    errors.warn(
        f"NaN, infinity or overflow in the update of {names}; the affected elements were skipped",
        RuntimeWarning)
    return 0


# Dense gradients, for stages that run Python code.


cdef get_dense_gradient(Workspace work, Py_ssize_t i):
    """Return gradient `i` scaled, clipped and with the L2 penalty added.

    The result is C-contiguous, in the parameter's dtype.
    """
    cdef Layout* operands = work.validator.operands[i].layouts
    cdef const Coefficients* c = work.plan.get_scalars(i)
    cdef Layout dense_layout = operands[<int>PARAM]
    cdef DenseGradient dense
    cdef vector[char] scratch
    grad = work.arguments.get(i, GRAD)
    make_dense_layout(&dense_layout, 0)
    scratch.resize(plan_dense(&dense, &dense_layout, operands, grad) + CACHE_LINE)
    if can_use_given_gradient(&dense, &operands[<int>GRAD], c):
        return grad

    cdef cnp.ndarray result = np.empty(get_shape(&dense_layout), to_numpy_dtype(dense_layout.dtype))
    check_layouts_unchanged(work, i)
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    cdef bint has_nonfinite = make_dense(
        &dense, operands, c, result.data, align_to_cache_line(scratch.data()))
    set_float_mode(mode)
    if has_nonfinite:
        work.nonfinite_indices.push_back(i)
    return result


cdef int check_layouts_unchanged(Workspace work, Py_ssize_t i) except -1:
    """Call this before reading a parameter's arrays, if Python code may have run."""
    grad = work.arguments.get(i, GRAD)
    if not (has_layout_and_data(work.get_layout(i, PARAM), work.arguments.get(i, PARAM))
            and (isinstance(grad, Source) or has_layout_and_data(work.get_layout(i, GRAD), grad))):
        raise RuntimeError(f"{work.arguments.get_name(i, PARAM)} changed during the call")
    return 0


cdef inline bint has_layout_and_data(Layout* layout, array) noexcept:
    return has_layout(layout, array) and cnp.PyArray_BYTES(<cnp.ndarray>array) == layout.data


# The parameters that are updated as matrices.


cdef int initialize_matrices(Workspace work) except -1:
    """Initialize the extra states, in Python. They are not yet committed, so this may raise."""
    cdef ParamState state
    cdef MatrixStack stack
    cdef bint has_initialized = False
    for i, stack in work.plan.stacks.items():
        state = work.plan.states[i]
        if state.steps == 0 and stack.rule.extra_states:
            stack.rule.initialize_states(
                state.arrays, state.matrix_shape.to_matrices(get_dense_gradient(work, i)))
            has_initialized = True
    return work.check_and_plan() if has_initialized else 0


cdef void run_with_matrices(Workspace work) noexcept:
    """Update all parameters. The GIL is released once, so that no fork can split the step."""
    cdef Plan plan = work.plan
    cdef vector[StackTask]* tasks = &plan.matrix_schedule.tasks
    cdef size_t i
    for i in range(tasks.size()):
        set_step_arguments(&tasks[0][i], work)
    run_serial(run_all_updates, <void*>plan,
               plan.update_job.partition.cost + <Py_ssize_t>plan.matrix_schedule.total_cost)
    for i in range(tasks.size()):
        if tasks[0][i].has_nonfinite:
            plan.update_job.flags[tasks[0][i].param_index] = plan.update_job.has_nonfinite = True


cdef void run_all_updates(void* plan, Py_ssize_t _chunk, int _thread_index) noexcept nogil:
    (<Plan>plan).update_job.run((<Plan>plan).table.rows.data())
    (<Plan>plan).matrix_schedule.run()


cdef inline void set_step_arguments(StackTask* task, Workspace work) noexcept:
    cdef Py_ssize_t i = task.param_index
    task.operands, task.c = &work.validator.operands[i].layouts[0], work.plan.get_scalars(i)
    task.config, task.t = work.plan.keys[i].config, work.plan.keys[i].steps[0]


cdef list run_dry_matrix_steps(Workspace work):
    """Update copies of the matrices. Return the indices of those that would not be finite."""
    cdef MatrixSchedule schedule = work.plan.matrix_schedule
    cdef vector[vector[char]] copies
    cdef list nonfinite_indices = []
    cdef MatrixStack stack, copy
    cdef StackTask task
    cdef Py_ssize_t i
    for i, stack in work.plan.stacks.items():
        copy = stack.copy_states(&copies)
        copy.plan(work.validator.operands[i].layouts, work.arguments.get(i, GRAD), DRY_RUN)
        schedule.reserve_memory(copy.get_memory_size())
        task.stack, task.param_index = <PyObject*>copy, i
        set_step_arguments(&task, work)
        task.t += 1  # the step is not yet committed
        task.memory = schedule.get_memory(0)
        run_serial(run_stack_task, &task, <Py_ssize_t>(stack.count * stack.matrix_cost))
        if task.has_nonfinite:
            nonfinite_indices.append(i)
    return nonfinite_indices


# The read-only passes that precede an update: the gradient norm, and the dry run.


cdef inline double compute_global_norm(Plan plan) noexcept:
    """Return the norm of all gradients, after `grad_scale` and `clip_value`."""
    plan.norm_job.run(plan.table.rows.data())
    return plan.norm_job.compute_norm()


cdef inline void clip_gradients(Plan plan, double norm, double max_norm) noexcept:
    """Set the scalars so that the norm of the gradients is at most `max_norm`."""
    cdef size_t i
    if norm <= max_norm:  # then each parameter's norm is within the limit too
        return
    if not plan.gradient_check.clips_each:
        for i in range(plan.table.rows.size()):
            plan.table.rescale(i, norm, max_norm)
        return
    for i in range(plan.norm_job.tasks.size()):
        norm = plan.norm_job.compute_task_norm(i)
        if norm > max_norm:
            plan.table.rescale(plan.norm_job.tasks[i].scalars_row, norm, max_norm)


cdef list run_dry_step(Workspace work):
    """Run the update on copies. Return the indices of the parameters that would not be finite."""
    cdef Plan plan = work.plan
    cdef Job job = Job.__new__(Job)
    cdef size_t i
    job.tasks.resize(plan.update_job.tasks.size())
    for i in range(job.tasks.size()):
        plan_task(
            plan, work.arguments, i, work.validator.operands[i].layouts, &job.tasks[i], DRY_RUN)
        job.tasks[i].scalars_row = plan.update_job.tasks[i].scalars_row
    job.prepare()
    job.run(plan.table.rows.data())
    return job.list_nonfinite_tasks() + (run_dry_matrix_steps(work) if plan.stacks else [])
