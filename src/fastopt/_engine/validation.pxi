# Records the layout of each array, and rejects arrays that cannot be updated.


# The memory that a step writes. No byte may be written twice, or also be read as a gradient.
#
# Sorting the arrays by address decides nearly every case. Only arrays whose spans intersect, such
# as the columns of one matrix, need the exact test.

cdef struct WrittenArray:
    Span span
    PyObject* array
    Py_ssize_t tag
    bint may_overlap_itself


cdef inline bint intersects_written(WrittenMemory written, Span span, size_t* hint) noexcept:
    """Return whether `span` intersects a written region. `find_overlap` must have run.

    `hint` caches the index of the preceding region, as gradients often keep their addresses.
    """
    cdef Span* regions = written.regions.data()
    if not (hint[0] + 1 < written.regions.size()
            and regions[hint[0]].low < span.high <= regions[hint[0] + 1].low):
        hint[0] = written.find_preceding_region(span)
    return span.low < regions[hint[0]].high


@cython.final
cdef class WrittenMemory:
    cdef vector[WrittenArray] arrays
    cdef vector[Span] regions

    cdef int add(self, Layout* layout, array, Py_ssize_t tag) except -1:
        cdef WrittenArray written
        if layout.size:
            written.span, written.array = get_span(layout), <PyObject*>array
            written.tag, written.may_overlap_itself = tag, may_overlap_itself(layout)
            self.arrays.push_back(written)
        return 0

    cdef list find_overlap(self):
        """Return the tags of two overlapping arrays, or None. Self-overlap gives one tag twice."""
        cdef size_t first = 0, stop
        cdef Span region
        sort(self.arrays.begin(), self.arrays.end(), starts_before)
        self.regions.assign(1, Span(0, 0))  # a sentinel at each end of the address space
        while first < self.arrays.size():
            region, stop = self.arrays[first].span, first + 1
            while stop < self.arrays.size() and self.arrays[stop].span.low < region.high:
                region.high = max(region.high, self.arrays[stop].span.high)
                stop += 1
            if stop > first + 1 or self.arrays[first].may_overlap_itself:
                overlap_tags = self.find_exact_overlap(first, stop)
                if overlap_tags is not None:
                    return overlap_tags
            self.regions.push_back(region)
            first = stop
        self.regions.push_back(Span(<size_t>-1, <size_t>-1))
        return None

    cdef list find_exact_overlap(self, size_t first, size_t stop):
        cdef size_t i
        overlap_tags = find_first_overlap(
            [<object>self.arrays[i].array for i in range(first, stop)],
            any([self.arrays[i].may_overlap_itself for i in range(first, stop)]))
        if overlap_tags is None:
            return None
        return sorted([self.arrays[first + i].tag for i in overlap_tags])

    cdef size_t find_preceding_region(self, Span span) noexcept:
        """Return the index of the last region that starts before `span` ends."""
        cdef size_t count = self.regions.size() - 1, i = 0, half
        while count > 1:
            half = count // 2
            i += half if self.regions[i + half].low < span.high else 0
            count -= half
        return i


cdef inline bint starts_before(const WrittenArray& a, const WrittenArray& b) noexcept nogil:
    return a.span.low < b.span.low


cdef inline bint may_overlap_itself(Layout* layout) noexcept:
    """Return False if each stride exceeds the extent of the inner axes, as in any slice."""
    if layout.flags & CONTIGUOUS:
        return False
    cdef Extent* axes = layout.axes.data()
    cdef Py_ssize_t inner_extent
    cdef size_t axis, other
    for axis in range(layout.axes.size()):
        inner_extent = get_itemsize(layout.dtype)
        for other in range(layout.axes.size()):
            if other != axis and llabs(axes[other].stride) <= llabs(axes[axis].stride):
                inner_extent += (axes[other].length - 1) * llabs(axes[other].stride)
        if axes[axis].length > 1 and llabs(axes[axis].stride) < inner_extent:
            return True
    return False


# Compares a call's arrays with their recorded layouts, and validates those that differ.

# The recorded metadata of one parameter's arrays.
cdef struct Operands:
    Layout layouts[ROLE_COUNT]
    size_t hint  # for `intersects_written`
    bint is_bound  # whether its state is bound to it; the plan sets this and the next
    bint has_weakref  # whether its state holds a weak reference to it


@cython.final
cdef class Validator:
    cdef vector[Operands] operands  # for each parameter
    cdef vector[Py_ssize_t] changed, moved  # parameter indices; see `validate`
    cdef WrittenMemory written_memory

    def __cinit__(self):
        self.written_memory = WrittenMemory()

    cdef int reset(self, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        self.operands.resize(count)
        for i in range(count):
            self.operands[i].layouts[<int>PARAM].type = NULL
            self.operands[i].has_weakref = False
        return 0

    cdef bint validate(self, Arguments arguments) except -1:
        """List in `changed` the parameters to replan, and in `moved` those with a new gradient
        address.

        Return whether validation must be repeated. If not, no Python code has run since each array
        was compared with its layout.
        """
        cdef Py_ssize_t i, count = self.operands.size()
        cdef bint has_same_outputs, had_no_grad, have_outputs_changed = False
        cdef Operands* operands
        cdef Layout* last_grad
        cdef PyObject* grad
        self.changed.clear()
        self.moved.clear()
        for i in range(count):
            operands, grad = &self.operands[i], arguments.borrow(i, GRAD)
            last_grad = &operands.layouts[<int>GRAD]
            has_same_outputs = are_outputs_unchanged(arguments, i, operands)
            if has_same_outputs and has_layout(last_grad, <object>grad):
                if grad != Py_None and last_grad.data != cnp.PyArray_BYTES(<cnp.ndarray>grad):
                    last_grad.data = cnp.PyArray_BYTES(<cnp.ndarray>grad)
                    self.moved.push_back(i)
            elif not (has_same_outputs and is_same_source(last_grad, <object>grad)):
                had_no_grad = last_grad.dtype == UNSUPPORTED
                if not has_same_outputs or had_no_grad != (grad == Py_None):
                    have_outputs_changed = True
                    operands.is_bound = operands.has_weakref = False
                check_operands(arguments, i, operands.layouts)
                self.changed.push_back(i)

        cdef bint must_revalidate = not self.changed.empty()
        if have_outputs_changed:
            check_overlap(self, arguments)
            for i in range(count):
                copy_if_written(self, arguments, i)
        else:
            for i in self.changed:
                copy_if_written(self, arguments, i)
            for i in self.moved:
                must_revalidate |= copy_if_written(self, arguments, i)
        return must_revalidate


cdef inline bint is_same_source(Layout* layout, grad) noexcept:
    return (isinstance(grad, Source) and (<Source>grad).is_planned and layout.type == NULL
            and layout.data == (<Source>grad).layout.data)


cdef inline bint are_outputs_unchanged(
        Arguments arguments, Py_ssize_t i, Operands* operands) noexcept:
    cdef PyObject* param = arguments.borrow(i, PARAM)
    cdef int role
    if arguments.caller_state_roles:
        for role in range(FIRST_STATE, ROLE_COUNT):
            if has_role(arguments.caller_state_roles, role) and not has_layout_and_address(
                    &operands.layouts[role], <object>arguments.borrow(i, role)):
                return False
    if not has_layout_and_address(&operands.layouts[<int>PARAM], <object>param):
        return False
    # A new array may have the address of a freed one.
    return not (operands.has_weakref and owns_data_without_weakrefs(borrow_owner(param)))


cdef int check_operands(Arguments arguments, Py_ssize_t i, Layout* layouts) except -1:
    """Record the layouts of one parameter's arrays, and raise if any cannot be updated."""
    cdef Layout* param_layout = &layouts[<int>PARAM]
    cdef Layout* grad_layout = &layouts[<int>GRAD]
    cdef int role
    param, grad = arguments.get(i, PARAM), arguments.get(i, GRAD)
    record_layout(param_layout, param)
    if isinstance(grad, Source):
        grad_layout[0] = (<Source>grad).layout
        (<Source>grad).is_planned = True
    else:
        record_layout(grad_layout, grad)
    if grad is not None or arguments.caller_state_roles:
        check_output(arguments, i, PARAM, param_layout, grad is not None)
    for role in range(FIRST_STATE, ROLE_COUNT):
        if has_role(arguments.caller_state_roles, role):
            record_layout(&layouts[role], arguments.get(i, role))
            check_output(arguments, i, role, &layouts[role], True)
            check_shape(arguments, i, role, layouts)
            if layouts[role].dtype != param_layout.dtype:
                raise errors.make_state_dtype_error(
                    arguments.get_name(i, role), arguments.get(i, role),
                    arguments.get_name(i, PARAM), param)
    if grad is not None:
        if grad_layout.dtype == UNSUPPORTED:
            raise RuntimeError(f"{arguments.get_name(i, GRAD)} changed during the call")
        if grad_layout.dtype & COMPLEX and not param_layout.dtype & COMPLEX:
            raise errors.make_complex_gradient_error(
                arguments.get_name(i, GRAD), arguments.get_name(i, PARAM))
        check_shape(arguments, i, GRAD, layouts)
    return 0


cdef inline int check_output(Arguments arguments, Py_ssize_t i, int role, Layout* layout,
                             bint must_be_writable) except -1:
    array = arguments.get(i, role)
    if not is_trainable(layout.dtype):
        raise errors.make_not_trainable_error(array, arguments.get_name(i, role))
    if not cnp.PyArray_CheckExact(array):
        errors.check_not_masked(array, arguments.get_name(i, role))
    if must_be_writable and not layout.flags & WRITABLE:
        raise ValueError(
            f"{arguments.get_name(i, role)} is read-only; it must be writable, "
            "so keep and pass a copy")
    return 0


cdef inline int check_shape(Arguments arguments, Py_ssize_t i, int role, Layout* layouts) except -1:
    if not have_same_shape(&layouts[role], &layouts[<int>PARAM]):
        raise errors.make_shape_error(arguments.get_name(i, role), get_shape(&layouts[role]),
                                      arguments.get_name(i, PARAM), get_shape(&layouts[<int>PARAM]))
    return 0


cdef int check_overlap(Validator self, Arguments arguments) except -1:
    cdef Py_ssize_t i
    cdef int role
    self.written_memory.arrays.clear()
    for i in range(<Py_ssize_t>self.operands.size()):
        if arguments.get(i, GRAD) is None:
            continue
        for role in range(ROLE_COUNT):
            if role == PARAM or has_role(arguments.caller_state_roles, role):
                self.written_memory.add(
                    &self.operands[i].layouts[role], arguments.get(i, role), i * ROLE_COUNT + role)
    overlap_tags = self.written_memory.find_overlap()
    if overlap_tags is not None:
        raise errors.make_overlap_error(
            *[arguments.get_name(tag // ROLE_COUNT, tag % ROLE_COUNT) for tag in overlap_tags])
    return 0


cdef inline bint copy_if_written(Validator self, Arguments arguments, Py_ssize_t i) except -1:
    """Replace a gradient that the step would overwrite with a copy."""
    cdef Operands* operands = &self.operands[i]
    if not intersects_written(
            self.written_memory, get_span(&operands.layouts[<int>GRAD]), &operands.hint):
        return False
    arguments.grads.put(i, cnp.PyArray_NewCopy(arguments.get(i, GRAD), cnp.NPY_KEEPORDER))
    operands.layouts[<int>GRAD].type = NULL
    return True
