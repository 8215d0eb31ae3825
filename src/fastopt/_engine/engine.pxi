# The engine owns an optimizer's state and runs its steps. `try_step` lists the stages in order.


@cython.final
cdef class Engine:
    """A client calls `configure` before the first step, and again only after a change.

    A configuration is committed with its first step, so a step that raises changes nothing.
    """

    # The committed state.
    cdef readonly long long steps
    cdef readonly TreeDef treedef
    cdef readonly list states
    cdef Search search
    cdef double last_lr, norm  # NaN and −1 respectively, if there is no value
    cdef long long skipped_step_count
    # The steps in which non-finite elements were skipped.
    cdef readonly long long guarded_step_count
    cdef double warned_total_steps  # the last `total_steps` that was reported as exceeded

    # The configuration. The plan holds the groups and the uncommitted states.
    cdef readonly StepOptions options  # or None, if the engine must be configured
    cdef TreeDef planned_treedef
    cdef object planned_group_indices
    cdef list pending_mask_indices
    cdef Workspace work
    cdef SearchStage search_stage  # under lr="auto", and otherwise None
    cdef DirectionStage direction_stage

    cdef unsigned long owner_thread
    cdef long owner_generation  # see `Pool.generation`: the lock is released in a forked child

    def __cinit__(self):
        self.direction_stage = DirectionStage()
        self.replace_state((0, None, [], None, None))

    def configure(self, StepOptions options not None, TreeDef treedef not None,
                  list groups not None, group_indices, list states not None):
        """Give parameter i the group `groups[group_indices[i]]` and the state `states[i]`.

        `group_indices` may be None if there is one group.
        """
        self.acquire(False)
        try:
            self.apply_configuration(options, treedef, groups, group_indices, states, None)
        finally:
            self.release()

    def step(self, params, grads, optimizer=None):
        """Take a step, or change nothing and return False if the engine must be configured.

        `optimizer` is needed only if it is a custom optimizer, to call its methods.
        """
        self.acquire(False)
        try:
            return self.try_step(params, grads, 1, False, optimizer)
        finally:
            self.work.arguments.release()
            self.release()

    def get_state(self):
        """Return the fields of an `OptimizerState`."""
        with cython.critical_section(self):
            last_lr = None if isnan(self.last_lr) else self.last_lr
            search = self.search if self.search.is_started else None
            return self.steps, self.treedef, self.states, last_lr, search

    def commit_state(self, state):
        """Replace the state with an `OptimizerState`, and discard the configuration."""
        self.run_exclusive(lambda: self.replace_state(state))

    def compute_next_lr(self, StepOptions options not None):
        return compute_param_lr(compute_step_lr(options, &self.search, self.steps), 0)

    @property
    def last_norm(self):
        return None if self.norm == -1 else self.norm

    @property
    def plan_revision_count(self):
        return self.work.plan.revisions

    def run_exclusive(self, action, bint is_read_only=False):
        """Call `action` while no other step can begin.

        A step changes nothing until its last Python code has run, so a callback or a signal
        handler that only reads may enter on the thread of a step.
        """
        if not self.acquire(is_read_only):
            return action()
        try:
            return action()
        finally:
            self.release()

    cdef inline bint acquire(self, bint is_reentrant) except -1:
        """Return False if this thread holds the lock already."""
        cdef unsigned long thread = PyThread_get_thread_ident()
        with cython.critical_section(self):
            if self.owner_generation != pool.generation:
                self.owner_generation, self.owner_thread = pool.generation, thread
                return True
            if is_reentrant and self.owner_thread == thread:
                return False
        raise RuntimeError(
            "this optimizer is in the middle of a step; "
            "use one optimizer per thread, or a lock")

    cdef inline void release(self) noexcept:
        with cython.critical_section(self):
            self.owner_generation = 0

    cdef int replace_state(self, state) except -1:
        cdef Workspace work = Workspace()
        work.arguments.caches = []
        with cython.critical_section(self):
            self.steps, self.treedef, self.states, last_lr, search = state
            memset(&self.search, 0, sizeof(Search))
            if search is not None:
                self.search = search
            self.last_lr = NAN if last_lr is None else last_lr
            self.norm, self.skipped_step_count, self.warned_total_steps = -1, 0, 0
            self.guarded_step_count = 0
            self.work, self.options = work, None
        return 0

    cdef int apply_configuration(self, StepOptions options, TreeDef treedef, list groups,
                                 group_indices, list states, list pending_mask_indices) except -1:
        """`try_step` returns False once a leaf in `pending_mask_indices` becomes trainable."""
        cdef Plan plan = self.work.plan
        cdef GradientCheck old_check = plan.gradient_check, new_check = options.gradient_check
        cdef bint may_keep_tasks = (
            self.options is not None and treedef is self.planned_treedef and states is plan.states
            and new_check.needs_norm == old_check.needs_norm
            and new_check.is_strict == old_check.is_strict
            and options.is_auto == self.options.is_auto
            and group_indices == self.planned_group_indices)
        self.options, plan.gradient_check = None, new_check
        if not (may_keep_tasks and plan.try_replace_groups(groups)):
            self.search_stage = SearchStage(self.work, treedef) if options.is_auto else None
            plan.samples.resize(treedef.size if options.is_auto else 0)
            plan.search_lr = self.search.lr
            self.work.start(groups, group_indices, states, treedef.size)
        self.planned_treedef, self.planned_group_indices = treedef, group_indices
        self.options, self.pending_mask_indices = options, pending_mask_indices
        return 0

    cdef inline bint try_flatten(self, params, grads) except -1:
        """Flatten the arguments, or return False if the configuration does not match them."""
        cdef Arguments arguments = self.work.arguments
        if self.options is None:
            return False
        arguments.is_read_twice = self.options.gradient_check.needs_norm
        if not arguments.flatten_arguments(self.planned_treedef, params, grads):
            return False
        if self.pending_mask_indices:
            for i in self.pending_mask_indices:
                if is_trainable(get_dtype(arguments.get(i, PARAM))):
                    return False
        return True

    cdef bint try_step(self, params, grads, double grad_scale, bint is_temporary,
                       optimizer) except -1:
        if not self.try_flatten(params, grads):
            return False
        cdef Workspace work = self.work
        cdef Plan plan = work.plan
        cdef StepOptions options = self.options
        cdef SearchStage search_stage = self.search_stage
        cdef Search search = self.search
        cdef double norm = -1, max_norm = options.clip_norm.number, factor
        cdef list directions = None, nonfinite_indices
        self.options = None  # until the commit, as an error may leave the plan inconsistent
        work.nonfinite_indices.clear()
        if is_temporary:
            watch_temporary_leaves(work.arguments)
        cdef StepLr lr = compute_step_lr(options, &search, self.steps)
        if self.steps >= options.total_steps.number:
            self.warn_total_steps_exceeded(options, lr)

        work.check_and_plan()
        plan.fill(work.arguments, lr, grad_scale)
        if plan.gradient_check.needs_norm:
            norm = compute_global_norm(plan)
            if not isfinite(norm):
                return self.reject_step(options, plan.norm_job.list_nonfinite_tasks(), norm)
            clip_gradients(plan, norm, max_norm)
        if search_stage is not None:
            if search_stage.prepare(&search, options):  # which may choose the first learning rate
                lr = compute_auto_lr(options, &search, self.steps)
                work.check_and_plan()
                plan.fill(work.arguments, lr, grad_scale)
                clip_gradients(plan, norm, max_norm)
            search_stage.measure()
            factor = 1 if options.lr_factor else compute_divergence_factor(
                &search, &search_stage.total)
            if factor < 1:  # the next step would be too late
                lr = StepLr(factor * lr.value, factor * lr.maximum)
                plan.fill(work.arguments, lr, grad_scale)
                clip_gradients(plan, norm, max_norm)
        if plan.stacks:
            initialize_matrices(work)
        if plan.is_custom:
            directions = self.direction_stage.compute_directions(work, optimizer)
            if plan.gradient_check.is_strict and not work.nonfinite_indices.empty():
                return self.reject_step(options, sorted({*<list>work.nonfinite_indices}), norm)
            set_directions(work, directions)
        if plan.gradient_check.is_strict and (
                directions or plan.table.could_overflow(min(norm, max_norm))):
            nonfinite_indices = run_dry_step(work)
            if nonfinite_indices:
                return self.reject_step(options, nonfinite_indices, norm)

        _replaced = self.commit(options, compute_param_lr(lr, 0), norm, directions)
        work.run()
        if search_stage is not None:
            advance_lr_limit(options, &search, self.steps - 1)
            search_stage.advance(&search, options)
            self.search = search
        if work.has_nonfinite():
            self.guarded_step_count += 1
            work.warn_of_nonfinite()
        return True

    cdef bint try_validate(self, params, grads) except -1:
        """Raise what `try_step` would for these arguments, and change nothing."""
        if not self.try_flatten(params, grads):
            return False
        options, self.options = self.options, None
        self.work.check_and_plan()
        self.work.plan.fill(self.work.arguments, StepLr(1, INFINITY), 1)
        if self.work.plan.states is self.states:
            self.options = options
        return True

    cdef inline commit(self, StepOptions options, double lr, double norm, list directions):
        """Adopt the plan's states, and increment the step counts.

        Return the replaced objects. The caller keeps them alive until after the update, so that no
        finalizer runs before it.
        """
        cdef Plan plan = self.work.plan
        cdef Py_ssize_t i
        cdef int n
        cdef Direction direction
        cdef ParamState state
        replaced = None
        with cython.critical_section(self):
            if plan.states is not self.states or self.planned_treedef is not self.treedef:
                replaced = self.treedef, self.states
                self.treedef, self.states = self.planned_treedef, plan.states
            self.steps += 1
            self.last_lr, self.norm, self.options = lr, norm, options
        for i in range(<Py_ssize_t>plan.keys.size()):
            if plan.keys[i].config != NULL:
                (<ParamState>PyList_GET_ITEM(plan.states, i)).steps += 1
        for i in range(<Py_ssize_t>plan.keys.size() if plan.has_scalar_states else 0):
            for n in range(MAX_SCALAR_STATES):
                if plan.keys[i].scalar_states[n] != NULL:
                    store_scalar(
                        plan.keys[i].scalar_states[n], plan.get_scalars(i).scalar_states[n])
        if directions is not None:
            for direction in directions:  # the old arrays have no finalizers
                state = plan.states[direction.param_index]
                state.arrays, state.is_initialized = direction.arrays, True
        return replaced

    cdef int warn_total_steps_exceeded(self, StepOptions options, StepLr lr) except -1:
        if self.warned_total_steps != options.total_steps.number:
            self.warned_total_steps = options.total_steps.number
            errors.warn(
                f"this run has taken its total_steps, {options.total_steps.get()}, so the "
                f"learning rate stays at its last value, {compute_param_lr(lr, 0):.3g}; "
                "assign a larger total_steps to continue training")
        return 0

    cdef bint reject_step(self, StepOptions options, list indices, double norm) except -1:
        """Raise, warn or skip silently, according to `on_nonfinite`."""
        names = self.work.arguments.format_names(indices) or "params as a whole"
        message = f"NaN, infinity or overflow in the gradient of {names}; nothing was updated"
        if options.on_nonfinite == "raise":
            raise FloatingPointError(message)
        self.norm = norm
        if options.on_nonfinite == "warn":
            self.skipped_step_count += 1
            if str(self.skipped_step_count).rstrip("0") in ("1", "2", "5"):  # 1, 2, 5, 10, 20, ...
                errors.warn(
                    f"{message} (steps skipped so far: {self.skipped_step_count})", RuntimeWarning)
        return True
