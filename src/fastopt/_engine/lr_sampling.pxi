# The stages of a step under lr="auto": select a sample of each parameter, read it before the
# update, and advance the search after it. A sample does not depend on memory layouts.

cdef enum:
    MODEL_SAMPLE_SIZE = 128  # real numbers per step, on average

cdef double SPARSE_FRACTION = 0.25  # of non-zero gradients, below which only those are sampled


@cython.final
cdef class SearchStage:
    """It holds what one step has measured, so that nothing changes before the commit."""

    cdef Workspace work
    cdef vector[Py_ssize_t] order  # of the parameters by path, so that a dict's order has no effect
    cdef vector[Py_ssize_t] active_indices  # of those that are searching in this step
    cdef StepStatistics total  # over the parameters that this step measures
    cdef long long idle_revision  # the plan's, when no parameter was left to search; or -1

    def __init__(self, Workspace work, TreeDef treedef):
        self.work, self.idle_revision = work, -1
        self.order = sorted(range(treedef.size), key=treedef.get_dotted_paths().__getitem__)

    cdef bint prepare(self, Search* search, StepOptions options) except -1:
        """Give each measured parameter a sample. Return whether that ran any Python code."""
        cdef Plan plan = self.work.plan
        cdef ParamSearch param
        cdef list unsampled_indices = None
        cdef bint is_idle = True
        cdef Py_ssize_t i
        self.active_indices.clear()
        if self.idle_revision == plan.revisions:
            return False
        for i in self.order:
            if plan.keys[i].config == NULL or not self.work.get_layout(i, PARAM).size:
                continue
            param = (<ParamState>plan.states[i]).search
            if param is not None and param.fields.is_finished:
                continue
            is_idle = False
            if (<KernelConfig>plan.keys[i].config).get(LR_SCALE) == 0:
                continue
            self.active_indices.push_back(i)
            plan.samples[i].is_measured = param is None or is_measurement_due(
                &param.fields, options)
            if plan.samples[i].is_measured and needs_sample(param):
                unsampled_indices = unsampled_indices or []
                unsampled_indices.append(i)
        if is_idle:
            self.idle_revision = plan.revisions
        if unsampled_indices is None:
            return False
        self.select_samples(unsampled_indices, search, options)
        return True

    cdef int select_samples(
            self, list param_indices, Search* search, StepOptions options) except -1:
        cdef Plan plan = self.work.plan
        cdef ParamState state
        cdef ParamSearch param
        cdef Py_ssize_t i
        # Parameters share the sample by the roots of their sizes, so that small ones are seen too.
        cdef double sample_size = MODEL_SAMPLE_SIZE, total_roots = 0
        if options.lr_factor:
            sample_size *= MEASUREMENT_INTERVAL
        for i in self.active_indices:
            total_roots += sqrt(<double>count_reals(self.work.get_layout(i, PARAM)))

        searches, has_gradient = {}, False
        for i in param_indices:
            param = searches[i] = select_sample(self.work, i, sample_size / total_roots)
            has_gradient |= param.fields.has_seen_gradient
        if not (search.is_started or has_gradient):
            self.active_indices.clear()
            return 0
        new_indices = [i for i in param_indices if plan.states[i].search is None]
        if new_indices:
            start_searches(self.work, new_indices, searches, search, options)

        plan.states = plan.states.copy()  # the engine's own changes only at the commit
        for i, param in searches.items():
            state = plan.states[i] = plan.states[i].with_search(param)
            plan.keys[i].steps = &state.steps
        self.update_levels(search)
        return assign_table_rows(plan)

    cdef int measure(self) except -1:
        """Read the weights, and the gradients as the optimizer will see them, and sum them up."""
        cdef ParamSearch param
        cdef Sample* sample
        cdef Py_ssize_t i
        self.total = StepStatistics(0, 0, 0, 0)
        for i in self.active_indices:
            sample = &self.work.plan.samples[i]
            if not sample.is_measured:
                continue
            param = (<ParamState>self.work.plan.states[i]).search
            read_sample(self.work, i, param.indices)
            apply_gradient_options(self.work, i)
            sample.sums = compute_statistics(sample, param)
            self.total.descent += sample.sums.descent
            self.total.update_descent += sample.sums.update_descent
            self.total.update_size += sample.sums.update_size
            self.total.gradient_size += sample.sums.gradient_size
        return 0

    cdef int advance(self, Search* search, StepOptions options) except -1:
        """After the update, compute each parameter's next learning rate."""
        cdef Plan plan = self.work.plan
        cdef StepStatistics total = self.total
        cdef bint is_measured = False, has_sparse = False
        cdef ParamSearch param
        cdef Py_ssize_t i
        for i in self.active_indices:
            if plan.samples[i].is_measured:
                param = (<ParamState>plan.states[i]).search
                record_weights(&plan.samples[i], param)
                is_measured, has_sparse = True, has_sparse or param.fields.is_sparse
        if is_measured:
            # A sparse gradient may well miss the sample, so only a dense zero says nothing.
            is_zero = total.gradient_size == 0 and not (has_sparse or search.is_finished)
            if is_zero or not isfinite(total.descent + total.update_size + total.gradient_size):
                return 0
            self.update_learning_rates(search, &total, options)

        for i in self.active_indices:
            param = (<ParamState>plan.states[i]).search
            param.fields.step_count += 1
            if param.fields.step_count >= (
                    get_search_length(options) if options.lr_factor else MAX_SEARCH_STEPS):
                param.fields.is_finished = True
            if param.fields.is_finished:
                param.indices = param.weights = None
                plan.samples[i] = EMPTY_SAMPLE
                if not (search.is_finished or options.lr_factor):
                    search.upper_bound = search.lr
                search.is_finished = True
        search.step_count += search.is_finished or not self.active_indices.empty()
        return 0

    cdef int update_learning_rates(
            self, Search* search, const StepStatistics* total, StepOptions options) except -1:
        cdef Plan plan = self.work.plan
        cdef HypergradientChange change = HypergradientChange(vote=0, factor=1)
        cdef ParamSearchFields* param
        cdef Py_ssize_t i
        if not search.is_finished:
            update_distance(&search.mean_descent, &search.max_gradient, &search.distance, total,
                            search.measurement_count)
            if options.lr_factor:
                update_upper_bound(search, total, options)
        if not options.lr_factor and total.gradient_size > 0:
            change = compute_hypergradient_change(search, total)
        search.measurement_count += 1

        for i in self.active_indices:
            if not plan.samples[i].is_measured:
                continue
            param = &(<ParamState>plan.states[i]).search.fields
            if options.lr_factor:
                update_by_displacement(param, &plan.samples[i].sums, compute_vote(total), search)
            else:
                update_by_hypergradient(param, change, search.upper_bound or INFINITY)
            param.candidate_lr = clamp(
                param.candidate_lr, DBL_MIN, min(options.max_lr.number / param.scale_factor, 1e300))
            param.lr = clamp(param.lr, DBL_MIN, min(options.max_lr.number, 1e300))
        return self.update_levels(search)

    cdef int update_levels(self, Search* search) except -1:
        """Recompute the model's learning rate, and each parameter's level relative to it."""
        cdef Plan plan = self.work.plan
        cdef ParamSearch param
        cdef Py_ssize_t i
        cdef int level
        cdef bint has_changed = False
        if not search.is_finished:
            plan.search_lr = search.lr = self.compute_mean_lr()
        for i in self.order:
            level = compute_lr_level((<ParamState>plan.states[i]).search, search.lr)
            has_changed |= level != plan.keys[i].lr_level
            plan.keys[i].lr_level = level
        return assign_table_rows(plan) if has_changed else 0

    cdef double compute_mean_lr(self) noexcept:
        """Return the geometric mean, which is exact if all parameters have the same value."""
        cdef double first_lr = 0, log_ratios = 0, total_size = 0, size
        cdef ParamSearch param
        cdef Py_ssize_t i
        for i in self.order:
            param = (<ParamState>self.work.plan.states[i]).search
            if param is None:
                continue
            first_lr, size = first_lr or param.fields.lr, self.work.get_layout(i, PARAM).size
            total_size += size
            if param.fields.lr != first_lr:
                log_ratios += size * (log(param.fields.lr) - log(first_lr))
        return first_lr * exp(log_ratios / total_size)


cdef Sample EMPTY_SAMPLE


cdef inline bint needs_sample(ParamSearch param) noexcept:
    return param is None or param.indices is None or not param.fields.has_seen_gradient


cdef inline Py_ssize_t count_reals(const Layout* layout) noexcept:
    return layout.size * count_components(layout.dtype)


cdef ParamSearch select_sample(Workspace work, Py_ssize_t i, double samples_per_root):
    """Return the parameter's search with a new sample, which is left read in the plan."""
    cdef Sample* sample = &work.plan.samples[i]
    cdef Layout* layout = work.get_layout(i, PARAM)
    cdef Py_ssize_t real_count = count_reals(layout), parts = count_components(layout.dtype), j
    cdef Py_ssize_t count = <Py_ssize_t>(samples_per_root * sqrt(<double>real_count)) + 1
    cdef ParamSearch old = work.plan.states[i].search, new = ParamSearch.__new__(ParamSearch)
    if old is not None:
        new.fields = old.fields
    new.indices = draw_stratified(real_count, count)
    cdef double nonzero_fraction = read_new_sample(work, i, new.indices)
    new.fields.is_sparse = False
    if nonzero_fraction < SPARSE_FRACTION:
        nonzero_indices = find_nonzero_gradients(work, i)
        if nonzero_indices.size:
            real_count = parts * nonzero_indices.size
            drawn = draw_stratified(real_count, count)
            new.indices = parts * nonzero_indices[drawn // parts] + drawn % parts
            new.fields.is_sparse = True
            nonzero_fraction = read_new_sample(work, i, new.indices)
    new.fields.has_seen_gradient = nonzero_fraction > 0

    count = new.indices.shape[0]
    new.fields.elements_per_sample = real_count / <double>count
    new.weights = np.empty((2, count))
    for j in range(2):
        memcpy(<double*>new.weights.data + j * count, sample.weights.data(), count * sizeof(double))
    return new


cdef cnp.ndarray draw_stratified(Py_ssize_t size, Py_ssize_t count):
    """Cut range(size) into `count` equal parts, and take a pseudorandom index from each."""
    count = min(count, size)
    cdef cnp.ndarray indices = np.empty(count, np.intp)
    cdef Py_ssize_t j, start, stop
    for j in range(count):
        start, stop = j * size // count, (j + 1) * size // count
        (<cnp.npy_intp*>indices.data)[j] = start + (hash_integer(j + 1) >> 16) % (stop - start)
    return indices


cdef find_nonzero_gradients(Workspace work, Py_ssize_t i):
    """Return their flat indices in ascending order. Only an `Outer` becomes a dense array."""
    grad = work.arguments.get(i, GRAD)
    if not isinstance(grad, Source):
        return np.flatnonzero(grad != 0)
    if (<Source>grad).get_row_count() < 0:
        return np.flatnonzero(get_dense_gradient(work, i))
    shape = get_shape(work.get_layout(i, PARAM))
    width = work.get_layout(i, PARAM).size // shape[0]
    positions, columns = np.nonzero((<Source>grad).copy_row_values(shape[1:]).reshape(-1, width))
    return np.sort((<Source>grad).copy_row_indices()[positions] * width + columns)


cdef double read_new_sample(Workspace work, Py_ssize_t i, cnp.ndarray indices) except -1:
    """Return the fraction of its gradients that are finite and not zero."""
    cdef Sample* sample = &work.plan.samples[i]
    cdef Py_ssize_t nonzero_count = 0
    cdef double gradient
    check_layouts_unchanged(work, i)
    sample.points.clear()
    read_sample(work, i, indices)
    for gradient in sample.gradients:
        nonzero_count += gradient != 0 and isfinite(gradient)
    return nonzero_count / <double>indices.shape[0]


cdef double compute_sensitive_scale(Workspace work, list param_indices, dict searches) except -1:
    """Return the mean magnitude of the non-zero weights, weighted by their gradients."""
    cdef double weighted_sum = 0, total_weight = 0, weight, w
    cdef Sample* sample
    cdef Py_ssize_t i
    cdef size_t j
    for i in param_indices:
        sample = &work.plan.samples[i]
        for j in range(sample.weights.size()):
            w = fabs(sample.weights[j])
            weight = (<ParamSearch>searches[i]).fields.elements_per_sample
            weight *= fabs(sample.gradients[j])
            if w > 0 and isfinite(weight * w):
                weighted_sum += weight * w
                total_weight += weight
    return weighted_sum / total_weight if weighted_sum > 0 else INFINITY


cdef int start_searches(Workspace work, list param_indices, dict searches, Search* search,
                        StepOptions options) except -1:
    """Choose the first learning rate of parameters that get their first gradient together."""
    cdef ParamSearchFields* param
    cdef Sample* sample
    cdef vector[double] scales, magnitudes
    cdef double root_sum = 0, nonzero_size = 0, gradient_size = 0, total_size = 0, roots, size, x
    cdef Py_ssize_t i, n
    for i in param_indices:
        param, sample, roots = &(<ParamSearch>searches[i]).fields, &work.plan.samples[i], 0
        apply_gradient_options(work, i)
        for x in sample.weights:
            roots += sqrt(fabs(x)) if isfinite(x) else 0  # so that outliers have little effect
        for x in sample.gradients:
            gradient_size += param.elements_per_sample * fabs(x) if isfinite(x) else 0
        size = param.elements_per_sample * sample.weights.size()
        scales.push_back((roots / sample.weights.size()) ** 2)
        root_sum += size * sqrt(scales.back())
        nonzero_size += size if scales.back() > 0 else 0
        total_size += size
    cdef bint is_first = not search.is_started
    if is_first:
        search.is_started = True
        search.weight_scale = (root_sum / nonzero_size) ** 2 if nonzero_size else ZERO_WEIGHT_SCALE
        search.total_steps = 0 if options.total_steps.number == INFINITY else (
            options.total_steps.number)

    for n, i in enumerate(param_indices):
        param = &(<ParamSearch>searches[i]).fields
        param.scale_factor = 1
        if options.lr_factor and scales[n] > 0:
            param.scale_factor = pow(scales[n] / search.weight_scale, SCALE_EXPONENT)
        for x in work.plan.samples[i].weights:
            if x != 0 and isfinite(x):
                magnitudes.push_back(fabs(x) / param.scale_factor)

    if is_first:
        sensitive_scale = compute_sensitive_scale(work, param_indices, searches)
        if sensitive_scale < SENSITIVE_SCALE_RATIO * search.weight_scale:
            search.weight_scale = sensitive_scale
        search.min_lr = MIN_LR_RATIO * search.weight_scale

    # The first step must be small for the smallest weights too.
    cdef double small_weight = search.weight_scale / 5
    if not magnitudes.empty():
        n = (magnitudes.size() - 1) // 10
        nth_element(magnitudes.begin(), magnitudes.begin() + n, magnitudes.end())
        small_weight = magnitudes[n]
    cdef double lr = INITIAL_RATIO * small_weight * options.lr_factor
    if not options.lr_factor:
        lr = INITIAL_STEP_LENGTH * small_weight / max(gradient_size / total_size, 1.0)
    for i in param_indices:
        param = &(<ParamSearch>searches[i]).fields
        param.candidate_lr = clamp(lr, DBL_MIN, search.upper_bound or INFINITY)
        param.lr = max(param.scale_factor * param.candidate_lr, DBL_MIN)
    return 0


cdef int read_sample(Workspace work, Py_ssize_t i, cnp.ndarray indices) except -1:
    cdef Sample* sample = &work.plan.samples[i]
    cdef const Layout* param = work.get_layout(i, PARAM)
    cdef const Layout* grad_layout = work.get_layout(i, GRAD)
    cdef Py_ssize_t j, count = indices.shape[0]
    if sample.points.empty():
        locate_points(sample, <const cnp.npy_intp*>indices.data, count, param)
    read_numbers(sample.weights.data(), param, sample.param_offsets.data(), count)

    grad = work.arguments.get(i, GRAD)
    if cnp.PyArray_CheckExact(grad):
        if sample.grad_offsets.empty():
            compute_offsets(&sample.grad_offsets, sample, grad_layout)
        read_numbers(sample.gradients.data(), grad_layout, sample.grad_offsets.data(), count)
        for j in range(count if (param.dtype ^ grad_layout.dtype) & COMPLEX else 0):
            if sample.points[j].part:
                sample.gradients[j] = 0
    else:
        (<Source>grad).read_elements(sample.gradients.data(), sample.points.data(), count)
    if grad_layout.dtype != param.dtype and get_real_dtype(param.dtype) == FLOAT32:
        for j in range(count):
            sample.gradients[j] = <float>sample.gradients[j]
    return 0


cdef inline void apply_gradient_options(Workspace work, Py_ssize_t i) noexcept:
    cdef const Coefficients* c = work.plan.get_scalars(i)
    if not c.options & (SCALED | CLAMPED | PENALIZED):
        return
    cdef double* g = work.plan.samples[i].gradients.data()
    cdef const double* w = work.plan.samples[i].weights.data()
    cdef double scale = c.k[GRAD_MULTIPLIER], limit = c.k[CLAMP_LIMIT]
    cdef double shrink = c.k[POST_CLAMP_MULTIPLIER], penalty = c.k[PENALTY]
    cdef bint is_lazy = has_lazy_rows(<object>work.arguments.borrow(i, GRAD))
    cdef size_t j
    for j in range(work.plan.samples[i].gradients.size()):
        if g[j] != 0 or not is_lazy:
            g[j] = clamp(scale * g[j], -limit, limit) * shrink + penalty * w[j]


cdef inline bint is_informative(double w, double g) noexcept:
    """The update skips a non-finite gradient, so that counts as zero."""
    return g != 0 and fabs(g) + fabs(w) < INFINITY


cdef inline void record_weights(const Sample* sample, ParamSearch param) noexcept:
    cdef Py_ssize_t count = sample.weights.size(), j
    cdef double* last = <double*>param.weights.data + count
    for j in range(count):
        if is_informative(sample.weights.const_data()[j], sample.gradients.const_data()[j]):
            last[j] = sample.weights.const_data()[j]


cdef inline StepStatistics compute_statistics(const Sample* sample, ParamSearch param) noexcept:
    cdef Py_ssize_t count = sample.weights.size(), j
    cdef const double* initial = <const double*>param.weights.data
    cdef const double* last = initial + count
    cdef StepStatistics sums = StepStatistics(0, 0, 0, 0)
    cdef double g, w, update_descent
    for j in range(count):
        g, w = sample.gradients.const_data()[j], sample.weights.const_data()[j]
        if is_informative(w, g):
            update_descent = g * (last[j] - w)
            sums.descent += g * (initial[j] - w)
            sums.update_descent += update_descent
            sums.update_size += fabs(update_descent)
            sums.gradient_size += fabs(g)
    cdef double weight = param.fields.elements_per_sample
    return StepStatistics(
        weight * sums.descent, weight * sums.update_descent, weight * sums.update_size,
        weight * sums.gradient_size * param.fields.scale_factor)


cdef int locate_points(Sample* sample, const cnp.npy_intp* indices, Py_ssize_t count,
                       const Layout* param) except -1:
    cdef Py_ssize_t height = param.axes.const_data()[0].length if param.axes.size() else 1
    cdef Py_ssize_t width = param.size // height, parts = count_components(param.dtype), element, j
    sample.weights.resize(count)
    sample.gradients.resize(count)
    sample.param_offsets.reserve(count)
    sample.grad_offsets.clear()
    sample.points.resize(count)
    for j in range(count):
        element = indices[j] // parts
        sample.points[j] = Point(element // width, element % width, indices[j] % parts)
    return compute_offsets(&sample.param_offsets, sample, param)


cdef int compute_offsets(
        vector[Py_ssize_t]* offsets, const Sample* sample, const Layout* array) except -1:
    cdef const Extent* axes = array.axes.const_data()
    cdef Py_ssize_t part_size = get_itemsize(get_real_dtype(array.dtype)), offset, column
    cdef size_t j
    cdef int axis
    cdef Point point
    offsets.resize(sample.points.size())
    for j in range(sample.points.size()):
        point = sample.points.const_data()[j]
        offset = point.part * part_size if array.dtype & COMPLEX else 0
        column = point.column
        for axis in range(<int>array.axes.size() - 1, 0, -1):
            offset += column % axes[axis].length * axes[axis].stride
            column //= axes[axis].length
        if array.axes.size():
            offset += point.row * axes[0].stride
        offsets[0][j] = offset
    return 0


cdef inline void read_numbers(
        double* values, const Layout* array, const Py_ssize_t* offsets, Py_ssize_t count) noexcept:
    """With a loop for each common dtype, in which reading a number is one instruction."""
    if get_real_dtype(array.dtype) == FLOAT32:
        read_as(FLOAT32, values, array.data, offsets, count)
    elif get_real_dtype(array.dtype) == FLOAT64:
        read_as(FLOAT64, values, array.data, offsets, count)
    else:
        read_as(array.dtype, values, array.data, offsets, count)


cdef inline void read_as(Dtype dtype, double* values, const char* data, const Py_ssize_t* offsets,
                         Py_ssize_t count) noexcept:
    cdef Py_ssize_t j
    for j in range(count):
        values[j] = read_real(data + offsets[j], dtype)
