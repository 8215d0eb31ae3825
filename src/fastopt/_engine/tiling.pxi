# Splits arrays of any layout into tiles.
#
# A tile is an n-dimensional block of elements. The kernel needs contiguous runs in the parameter's
# dtype. An operand with another layout is staged: copied to a contiguous buffer, and copied back if
# it is written. This one mechanism handles transposed, sliced, reversed, broadcast and converted
# arrays.


cdef enum:
    # A transposed tile has long runs along both axes: columns of this many bytes, and whole rows up
    # to this many elements. Narrow tiles get more rows, until they fill the L1 cache.
    TRANSPOSED_HEIGHT = 256
    TRANSPOSED_WIDTH = 2048
    L1_BYTES = 32 << 10
    MIN_RUN_SIZE = 48  # below this, staging costs less than a kernel call for each run
    TILE_OVERHEAD = 1024  # in bytes accessed


# How a task's tiles are shaped.
cdef enum TilingMode:
    FOR_SPEED  # to match the operands' memory orders
    BY_ROWS  # each tile is within one row, which `run_tile` looks up
    IN_GRADIENT_ORDER  # each tile is a contiguous part of the gradient


cdef inline int plan_gradient(Task* task, Layout* operands, grad) except -1:
    if isinstance(grad, Source):
        return (<Source>grad).plan(task, operands)
    return plan_arrays(task, operands)


cdef int plan_arrays(Task* task, Layout* operands) except -1:
    """Plan a task whose kind, roles and dtype are set, for operands of the same shape."""
    cdef int role, common_order = CONTIGUOUS
    for role in range(ROLE_COUNT):
        if has_role(task.roles, role):
            common_order &= operands[role].flags
    cdef Layout* grad = &operands[<int>GRAD]
    cdef bint is_wide = (
        task.kind == UPDATE and grad.dtype != task.dtype
        and grad.dtype == promote_to_double(task.dtype))
    cdef bint is_flat = (
        common_order and task.kind != DRY_RUN and (grad.dtype == task.dtype or is_wide))
    if grad.size and not is_flat:
        return plan_strided(task, operands, FOR_SPEED)
    cdef Py_ssize_t tile_size = get_flat_tile_size(task.kind)
    task.tile_cost = tile_size * bind_operands(task, operands)
    task.tile_count = (task.size + tile_size - 1) // tile_size
    if is_wide:
        task.options |= FLOAT64_GRADIENT
    task.run_tile = NULL
    task.scratch_size = 0
    return 0


cdef int plan_strided(Task* task, Layout* operands, TilingMode tiling) except -1:
    cdef Py_ssize_t element_cost = bind_operands(task, operands)
    order_axes(task, operands, tiling)
    merge_axes(task)
    choose_tile_shape(task, tiling)
    choose_staging(task)
    plan_buffers(task)
    task.tile_cost = TILE_OVERHEAD + task.size // task.tile_count * element_cost
    task.run_tile = run_strided_tile
    return 0


cdef Py_ssize_t bind_operands(Task* task, Layout* operands) noexcept:
    """Set the task's data pointers and dtypes. Return the sum of the operands' item sizes."""
    cdef int role, size = 0
    for role in range(ROLE_COUNT):
        task.data[role] = NULL
        task.dtypes[role] = UNSUPPORTED
        if has_role(task.roles, role):
            task.data[role], task.dtypes[role] = operands[role].data, operands[role].dtype
            size += get_itemsize(operands[role].dtype)
    task.size = operands[<int>GRAD].size
    return size


cdef int order_axes(Task* task, Layout* operands, TilingMode tiling) except -1:
    """List the axes longer than 1, in the memory order of the parameter or the gradient.

    Axis 0 is reserved for BY_ROWS, and otherwise has length 1.
    """
    cdef Layout* grad = &operands[<int>GRAD]
    cdef int role, insertion_index
    cdef int leading_role = GRAD if task.kind == NORM or tiling == IN_GRADIENT_ORDER else PARAM
    cdef size_t source
    cdef Axis axis
    task.axes.clear()
    task.axes.resize(1)
    task.axes[0].length = 1
    for source in range(grad.axes.size()):
        axis.length = grad.axes[source].length
        for role in range(ROLE_COUNT):
            axis.strides[role] = 0
            if has_role(task.roles, role):
                axis.strides[role] = operands[role].axes[source].stride
        if source == 0 and tiling == BY_ROWS:
            task.axes[0] = axis
        elif axis.length > 1:
            insertion_index = task.axes.size()
            while insertion_index > 1 and (
                    llabs(task.axes[insertion_index - 1].strides[leading_role])
                    < llabs(axis.strides[leading_role])):
                insertion_index -= 1
            task.axes.insert(task.axes.begin() + insertion_index, axis)
    if task.axes.size() == 1:
        task.axes.resize(2)
        task.axes[1].length = 1
    return 0


cdef inline int find_noncontiguous_roles(Axis* outer) noexcept:
    """Return a bit mask of the operands in which `outer` and the next axis cannot be merged."""
    cdef int role, noncontiguous = 0
    for role in range(ROLE_COUNT):
        if outer.strides[role] != outer[1].strides[role] * outer[1].length:
            noncontiguous |= 1 << role
    return noncontiguous


cdef void merge_axes(Task* task) noexcept:
    cdef int a
    for a in range(<int>task.axes.size() - 2, 0, -1):
        if not find_noncontiguous_roles(&task.axes[a]):
            task.axes[a + 1].length *= task.axes[a].length
            task.axes.erase(task.axes.begin() + a)


cdef int find_inner_axis(Task* task, int role) noexcept:
    cdef int last = task.axes.size() - 1, best = last, a
    for a in range(1, last):
        if 0 < llabs(task.axes[a].strides[role]) < llabs(task.axes[best].strides[role]):
            best = a
    return best


cdef void choose_tile_shape(Task* task, TilingMode tiling) noexcept:
    """Choose the tile lengths: first for a transposed operand, then from the last axis outward."""
    cdef Axis* axes = task.axes.data()
    cdef int last = task.axes.size() - 1, itemsize = get_itemsize(task.dtype), a, role
    cdef Py_ssize_t max_size = TILE_SIZE, size = 1, row_size = 1
    for a in range(last + 1):
        axes[a].tile_length = 1
    task.transpose_axis = last - 1
    for role in range(GRAD, ROLE_COUNT):
        if tiling != IN_GRADIENT_ORDER and find_inner_axis(task, role) != last:
            task.transpose_axis = find_inner_axis(task, role)
            for a in range(task.transpose_axis + 1, last + 1):
                row_size *= axes[a].length
            size = min(axes[task.transpose_axis].length, TRANSPOSED_HEIGHT // itemsize)
            axes[task.transpose_axis].tile_length = size
            max_size = max(size * min(row_size, TRANSPOSED_WIDTH), L1_BYTES // itemsize)
            break
    task.tile_count = axes[0].tile_count = axes[0].length
    for a in range(last, 0, -1):
        size //= axes[a].tile_length
        axes[a].tile_length = min(axes[a].length, max_size // size)
        size *= axes[a].tile_length
        axes[a].tile_count = (axes[a].length + axes[a].tile_length - 1) // axes[a].tile_length
        task.tile_count *= axes[a].tile_count


cdef void choose_staging(Task* task) noexcept:
    """Choose the axes that one kernel call covers, and stage the operands with gaps in them."""
    cdef Axis* axes = task.axes.data()
    cdef int last = task.axes.size() - 1, itemsize = get_itemsize(task.dtype), role, noncontiguous
    cdef Py_ssize_t run_size = axes[last].tile_length
    task.staged_roles = 0
    for role in range(ROLE_COUNT):
        noncontiguous = (
            axes[last].length > 1 and axes[last].strides[role] != get_itemsize(task.dtypes[role]))
        if noncontiguous or task.kind == DRY_RUN or task.dtypes[role] != get_staged_dtype(
                task, role):
            task.staged_roles |= task.roles & 1 << role

    task.run_axis = last
    while task.run_axis > 1 and axes[task.run_axis].tile_count == 1:
        noncontiguous = find_noncontiguous_roles(&axes[task.run_axis - 1])
        if run_size >= MIN_RUN_SIZE and (
                noncontiguous & ~task.staged_roles or causes_cache_conflicts(run_size * itemsize)):
            break
        task.staged_roles |= noncontiguous
        task.run_axis -= 1
        run_size *= axes[task.run_axis].tile_length


cdef inline bint causes_cache_conflicts(Py_ssize_t stride) noexcept:
    """Return whether rows with this stride map to only a few cache sets."""
    return stride % (16 * CACHE_LINE) == 0


cdef void plan_buffers(Task* task) noexcept:
    cdef Py_ssize_t stride = 1, itemsize = get_itemsize(task.dtype)
    cdef int a, role
    for a in range(<int>task.axes.size() - 1, -1, -1):
        task.axes[a].buffer_stride = stride
        stride *= task.axes[a].tile_length
        if a == task.run_axis and causes_cache_conflicts(stride * itemsize):
            stride += CACHE_LINE // itemsize
    # Rounded up, plus one cache line for the offset that `process_tile` adds.
    task.buffer_size = (stride * itemsize // CACHE_LINE + 2) * CACHE_LINE
    task.staging_size = 0
    for role in range(ROLE_COUNT):
        if has_role(task.staged_roles, role):
            task.staging_size += task.buffer_size
    task.scratch_size = task.staging_size


# For custom and matrix optimizers: tasks that build a dense gradient and apply a direction.

# total += factor·term, on the calling thread. Under lazy `Rows` the task covers a single row.
cdef struct Addition:
    Task task
    PyObject* lazy_source  # or NULL
    Py_ssize_t total_row_stride, term_row_stride  # in bytes

# Builds a contiguous gradient that is scaled and clipped, with the L2 penalty added.
cdef struct DenseGradient:
    Addition gradient, penalty
    Py_ssize_t size  # in bytes
    bint is_input_dense  # whether the input is already contiguous, in the parameter's dtype


cdef int make_dense_layout(Layout* layout, int first_axis) except -1:
    """Change `layout` to C order with `first_axis` moved to the front. Keep its shape and dtype."""
    cdef size_t axis
    make_contiguous(layout, layout.dtype)
    layout.data = NULL
    if first_axis:
        layout.axes[first_axis].stride = PY_SSIZE_T_MAX
        strides = [compute_dense_stride(layout, axis) for axis in range(layout.axes.size())]
        for axis in range(layout.axes.size()):
            layout.axes[axis].stride = strides[axis] * get_itemsize(layout.dtype)
        layout.flags = 0
    return 0


cdef int plan_addition(Addition* addition, Layout* total, Layout* term, source, lazy_source,
                       TaskKind kind) except -1:
    """The term is `source` if that is a `Source`, and otherwise an array."""
    cdef Layout operands[ROLE_COUNT]
    cdef Task* task = &addition.task
    cdef int role
    operands[<int>PARAM], operands[<int>GRAD] = total[0], term[0]
    task.kind, task.dtype, task.may_skip_zeros = kind, total.dtype, True
    task.roles, task.options = 1 << PARAM | 1 << GRAD, 0
    addition.lazy_source = NULL
    addition.total_row_stride = addition.term_row_stride = 0
    if has_lazy_rows(lazy_source):
        addition.lazy_source = <PyObject*>lazy_source
        addition.total_row_stride = total.axes[0].stride
        addition.term_row_stride = term.axes[0].stride
        for role in range(FIRST_STATE):
            operands[role].size //= operands[role].axes[0].length
            operands[role].axes[0].length = 1
            operands[role].flags &= ~cnp.NPY_ARRAY_F_CONTIGUOUS
    return plan_gradient(task, operands, source)


cdef bint run_addition(Addition* addition, const Coefficients* c, char* total, const char* term,
                       char* scratch) noexcept nogil:
    """Skip the elements whose sum is not finite, and return whether there were any."""
    cdef Task* task = &addition.task
    cdef Py_ssize_t position, row = 0, tile, rows = 1
    cdef bint has_nonfinite = False
    if addition.lazy_source != NULL:
        rows = (<Source>addition.lazy_source).get_row_count()
    for position in range(rows):
        if addition.lazy_source != NULL:
            row = (<Source>addition.lazy_source).get_row_index(position)
        task.data[<int>PARAM] = total + row * addition.total_row_stride
        task.data[<int>GRAD] = <char*>term + row * addition.term_row_stride
        if task.run_tile == NULL:
            has_nonfinite |= update_contiguous(c, task.data, task.size, task.dtype, task.options)
            continue
        for tile in range(task.tile_count):
            has_nonfinite |= task.run_tile(task, c, tile, scratch) != 0
    return has_nonfinite


cdef Py_ssize_t plan_dense(
        DenseGradient* dense, Layout* dense_layout, Layout* operands, grad) except -1:
    """Return the scratch size in bytes."""
    cdef Layout* grad_layout = &operands[<int>GRAD]
    dense.size = dense_layout.size * get_itemsize(dense_layout.dtype)
    dense.is_input_dense = (
        not isinstance(grad, Source) and grad_layout.dtype == dense_layout.dtype
        and dense_layout.flags & grad_layout.flags & cnp.NPY_ARRAY_C_CONTIGUOUS)
    plan_addition(&dense.gradient, dense_layout, grad_layout, grad, None, UPDATE)
    plan_addition(&dense.penalty, dense_layout, &operands[<int>PARAM], None, grad, UPDATE)
    return max(dense.gradient.task.scratch_size, dense.penalty.task.scratch_size)


cdef inline bint can_use_given_gradient(
        const DenseGradient* dense, const Layout* grad_layout,
        const Coefficients* c) noexcept nogil:
    cdef size_t alignment = get_itemsize(get_real_dtype(grad_layout.dtype))
    cdef bint is_aligned = <size_t>grad_layout.data % alignment == 0
    if not (dense.is_input_dense and is_aligned) or c.options & (SCALED | CLAMPED | PENALIZED):
        return False
    return isfinite(kernels.norm(grad_layout.data, grad_layout.size, grad_layout.dtype, 0, c.k))


cdef bint make_dense(
        DenseGradient* dense, const Layout* operands, const Coefficients* c, char* result,
        char* scratch) noexcept nogil:
    """Write 0 for the elements that are not finite, and return whether there were any."""
    cdef Coefficients clipping = make_addition_scalars(1)
    cdef Coefficients penalty = make_addition_scalars(c.k[PENALTY])
    clipping.options = c.options & (SCALED | CLAMPED)
    clipping.k[GRAD_MULTIPLIER] = c.k[GRAD_MULTIPLIER]
    clipping.k[CLAMP_LIMIT] = c.k[CLAMP_LIMIT]
    clipping.k[POST_CLAMP_MULTIPLIER] = c.k[POST_CLAMP_MULTIPLIER]
    memset(result, 0, dense.size)
    cdef bint has_nonfinite = run_addition(
        &dense.gradient, &clipping, result, operands[<int>GRAD].data, scratch)
    if c.options & PENALIZED:
        has_nonfinite |= run_addition(
            &dense.penalty, &penalty, result, operands[<int>PARAM].data, scratch)
    return has_nonfinite
