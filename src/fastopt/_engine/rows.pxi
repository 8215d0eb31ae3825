# Validates and sums the terms of a `Rows`. Each term holds indices and values.

cdef enum:
    ROW_OVERHEAD = 512  # looking up a row costs as much as writing this many gradient bytes
    ALLOCATION_ROW_COUNT = 64  # allocating an array costs as much as looking up this many rows


cdef StructuredGradient merge_terms(list terms):
    """Return the sum of `terms` with unique indices. No index may be negative."""
    cdef RowSums sums = RowSums.__new__(RowSums)
    cdef StructuredGradient first_term = terms[0]
    sum_terms(sums, terms, PY_SSIZE_T_MAX, get_row_width(first_term.second),
              promote_terms(terms, FLOAT32), False)
    return first_term.with_arrays(
        sums.copy_row_indices(), sums.copy_row_values(first_term.second.shape[1:]))


cdef inline Py_ssize_t get_row_width(cnp.ndarray table) noexcept:
    cdef Py_ssize_t width = 1
    cdef int axis
    for axis in range(1, table.ndim):
        width *= table.shape[axis]
    return width


cdef inline Py_ssize_t find_out_of_range(cnp.ndarray indices, Py_ssize_t height) noexcept:
    """Return the position of the first index outside [0, height), or −1."""
    cdef Py_ssize_t i
    for i in range(indices.shape[0]):
        if not 0 <= (<cnp.npy_intp*>indices.data)[i] < height:
            return i
    return -1


cdef inline Py_ssize_t validate_indices(
        list terms, Py_ssize_t height, GradientContext context) except -1:
    """Return the number of indices in `terms`. Raise if any is out of range."""
    cdef Py_ssize_t count = 0, position
    cdef StructuredGradient term
    for term in terms:
        position = find_out_of_range(<cnp.ndarray>term.first, height)
        if position >= 0:
            raise errors.make_row_index_error(
                context.get_name(GRAD), term.first, position, context.get_name(PARAM), height)
        count += (<cnp.ndarray>term.first).shape[0]
    return count


cdef inline Dtype promote_terms(list terms, Dtype dtype) except UNSUPPORTED:
    """Convert all terms to their common dtype with `dtype`, and return it."""
    cdef StructuredGradient term
    cdef Py_ssize_t i
    for term in terms:
        dtype = promote_dtypes(dtype, get_dtype(term.second))
    for i in range(len(terms)):
        term = <StructuredGradient>terms[i]
        if get_dtype(term.second) != dtype:
            terms[i] = term.with_arrays(term.first, term.second.astype(to_numpy_dtype(dtype)))
    return dtype


cdef inline int sum_terms(RowSums sums, list terms, Py_ssize_t height, Py_ssize_t width,
                          Dtype dtype, bint is_lazy) except -1:
    cdef StructuredGradient term = <StructuredGradient>terms[0]
    sums.begin(terms, min((<cnp.ndarray>term.first).shape[0], height), width, dtype, is_lazy)
    for term in terms:
        sums.add(<cnp.ndarray>term.first, <cnp.ndarray>term.second)
    sums.finish(height)
    return 0


cdef inline bint should_densify(
        Py_ssize_t count, Py_ssize_t height, Py_ssize_t row_bytes) noexcept:
    """Return whether looking up these narrow rows costs more than building the dense gradient."""
    cdef Py_ssize_t lookup_cost = (count - ALLOCATION_ROW_COUNT) * ROW_OVERHEAD
    return 0 < row_bytes < CACHE_LINE and lookup_cost > height * row_bytes


cdef compute_dense_sum(list terms, Dtype dtype, GradientContext context):
    """Return the sum of `terms` as an array that is only valid until the next step."""
    # Reuse the last step's memory: the page faults of new arrays cost ten times as much as the sum.
    cdef tuple shape = (2, *np.asarray(context.param).shape)  # as a subclass may misreport it
    if not (get_dtype(context.cache) == dtype and context.cache.shape == shape):
        context.cache = np.empty(shape, to_numpy_dtype(dtype))
    cdef cnp.ndarray buffers = context.cache
    memset(buffers.data, 0, count_bytes(buffers))
    cdef cnp.ndarray total = buffers[0], compensation = buffers[1]
    cdef cnp.ndarray indices, values
    cdef StructuredGradient term
    for term in terms:
        indices, values = term.first, term.second
        kernels.add_rows(total.data, compensation.data, <Py_ssize_t*>indices.data, values.data,
                         indices.shape[0], get_row_width(total), dtype)
    return total


cdef inline RowSums acquire_row_sums(GradientContext context):
    """Return the last step's `RowSums`, or a new one, with the layout of the parameter."""
    if type(context.cache) is not RowSums:
        context.cache = RowSums.__new__(RowSums)
    cdef RowSums sums = <RowSums>context.cache
    sums.copy_layout_of(context.param)
    return sums


# A row-sparse gradient, as row indices and values.


@cython.no_gc
cdef class Rows(StructuredGradient):
    """Rows(indices, values, *, lazy=False, copy=True)\n--\n
    A gradient that is zero except in some rows, such as that of an embedding table.

    The step is the same as with the dense gradient, which is never stored::

        grad = np.zeros_like(param)
        np.add.at(grad, indices, values)

    A ``Rows`` is immutable. It can be added, subtracted, and multiplied or divided by a number.
    ``np.zeros_like(param) + rows`` computes the dense gradient.

    Parameters
    ----------
    indices : int or array_like of int
        Row indices in ``[0, len(param))``, of any shape. Duplicates are summed.
    values : array_like
        Gradient of ``param[indices]``, with the same shape.
    lazy : bool, default False
        Whether to leave all other rows and their state unchanged, as ``torch.optim.SparseAdam``
        does. The step is cheaper, but a rare row learns more slowly under an optimizer with
        momentum.
    copy : bool, default True
        Whether to copy the arrays. If False, they are read when the gradient is used, and must
        not be modified before then.

    Notes
    -----
    Invalid indices or values raise ``TypeError`` or ``ValueError`` when the gradient is used, so
    that the message can name the parameter.

    Examples
    --------
    >>> table = np.zeros((3, 2))
    >>> fastopt.SGD(lr=1.0).step(table, fastopt.Rows([0, 2, 2], np.ones((3, 2))))
    >>> table
    array([[-1., -1.],
           [ 0.,  0.],
           [-2., -2.]])
    """

    cdef readonly bint lazy

    def __init__(self, indices, values, *, bint lazy=False, bint copy=True):
        self.first, self.second, self.lazy = indices, values, lazy
        self.owns_data, self.terms = False, None
        if copy:
            try:
                self.copy_from(indices, values, "this")
            except (TypeError, ValueError):
                pass  # it is raised again when the gradient is used

    @property
    def indices(self):
        """The row indices, as a read-only copy of shape ``(count,)``."""
        return copy_read_only(self.as_pair().first)

    @property
    def values(self):
        """The rows, as a read-only copy of shape ``(count, *param.shape[1:])``."""
        return copy_read_only(self.as_pair().second)

    def __array__(self, dtype=None, copy=None):
        raise TypeError(errors.format_rows_shape_message())

    def __reduce__(self):
        cdef StructuredGradient pair = self.as_pair() if self.owns_data else self
        constructor = functools.partial(type(self), lazy=self.lazy)
        return constructor, (pair.first, pair.second), pair.bytes_needed or None

    def __setstate__(self, bytes_needed):
        self.bytes_needed = bytes_needed

    def __repr__(self):
        cdef StructuredGradient pair = self.as_pair() if self.owns_data else self
        return f"Rows({pair.first!r}, {pair.second!r}{', lazy=True' if self.lazy else ''})"

    cdef inline int copy_from(self, indices, values, name) except -1:
        cdef cnp.npy_intp shape[MAX_AXES]
        cdef cnp.ndarray row_indices = copy_contiguous_indices(indices)
        cdef int index_ndim = (<cnp.ndarray>indices).ndim if cnp.PyArray_Check(indices) else 0, axis
        if row_indices is None or not (
                is_contiguous(values) and has_leading_shape(values, indices, index_ndim)):
            row_indices, values = conversion.copy_rows(indices, values, name)
            return self.set_arrays(row_indices, values)
        shape[0] = row_indices.shape[0]
        for axis in range(index_ndim, (<cnp.ndarray>values).ndim):
            shape[1 + axis - index_ndim] = (<cnp.ndarray>values).shape[axis]
        values = copy_contiguous(values, 1 + (<cnp.ndarray>values).ndim - index_ndim, shape)
        return self.set_arrays(row_indices, values)

    cdef inline int set_arrays(self, cnp.ndarray row_indices, cnp.ndarray values) except -1:
        """Take ownership of two C-contiguous arrays with one leading axis."""
        self.first, self.second, self.owns_data = row_indices, values, True
        self.element_dtype = get_dtype(values)
        self.bytes_held = self.bytes_needed = (
            row_indices.shape[0] * sizeof(cnp.npy_intp) + count_bytes(values))
        return 0

    cdef Rows make_empty(self):
        cdef Rows rows = Rows.__new__(Rows)
        rows.lazy = self.lazy
        return rows

    cdef StructuredGradient with_arrays(self, row_indices, values):
        cdef Rows rows = self.make_empty()
        rows.set_arrays(row_indices, values)
        return rows

    cdef StructuredGradient with_equivalent_arrays(self, row_indices, values):
        """Call `with_arrays`, but keep `bytes_needed`, so that the next merge is not postponed."""
        cdef StructuredGradient rows = self.with_arrays(row_indices, values)
        rows.bytes_needed = self.bytes_needed
        return rows

    cdef StructuredGradient copy_borrowed(self, name):
        cdef Rows rows = self.make_empty()
        rows.copy_from(self.first, self.second, name)
        return rows

    cdef StructuredGradient join_terms(self, list terms, bint should_compact):
        cdef StructuredGradient term
        if should_compact and all([term.first.min() >= 0 for term in terms]):  # or the step raises
            return merge_terms(terms)
        row_indices = np.concatenate([term.first for term in terms])
        values = np.concatenate([term.second for term in terms])
        if should_compact:  # it cannot be merged, so `bytes_needed` is its full size
            return self.with_arrays(row_indices, values)
        return self.with_equivalent_arrays(row_indices, values)

    cdef StructuredGradient apply_ufunc(self, ufunc, tuple others):
        values = ufunc(self.second, *others)
        return self.with_equivalent_arrays(self.first, values.astype(
            conversion.get_arithmetic_dtype(values.dtype), copy=False))

    cdef StructuredGradient make_empty_sum(self, StructuredGradient other):
        if self.lazy != (<Rows>other).lazy:
            raise ValueError("lazy Rows and plain Rows cannot be added, as they step differently; "
                             "pass lazy=True to both or to neither")
        if (self.is_empty() or other.is_empty()
                or self.get_row_shape() == (<Rows>other).get_row_shape()):
            return self.make_empty()
        raise ValueError(
            "these Rows cannot be added, as they are for tables of other shapes: "
            f"their rows have {self.get_row_shape()} and {(<Rows>other).get_row_shape()}")

    cdef bint is_empty(self) except -1:
        return self.terms is None and (<cnp.ndarray>self.first).shape[0] == 0

    cdef inline cnp.ndarray get_term_values(self):
        """Return the values of one term, for their row shape."""
        cdef StructuredGradient term = self
        while term.terms is not None:
            term = term.terms[1]
        return term.second

    cdef tuple get_row_shape(self):
        return (<object>self.get_term_values()).shape[1:]

    cdef int add_to(self, cnp.ndarray total, double sign) except -1:
        cdef Rows rows = self.ensure_owned("the term").as_pair()
        cdef cnp.ndarray row_indices = rows.first, values = rows.second
        if not rows.is_compatible(total):
            raise rows.make_shape_error("the term", total, "the array")
        invalid_position = find_out_of_range(row_indices, total.shape[0])
        if invalid_position >= 0:
            raise errors.make_row_index_error(
                "the term", row_indices, invalid_position, "the array", total.shape[0])
        if row_indices.shape[0] == 0:
            return 0
        if sign == -1:
            values = NEGATIVE(values)
        if get_dtype(values) != get_dtype(total) and is_contiguous(total):
            values = values.astype(total.dtype, casting="same_kind")
        if is_contiguous(total) and cnp.PyArray_ISCARRAY(total):
            kernels.add_rows(total.data, NULL, <Py_ssize_t*>row_indices.data, values.data,
                             row_indices.shape[0], get_row_width(total), get_dtype(total))
        else:
            ADD(total[:0], values[:0], out=total[:0])  # `at` would cast floats to integers
            ADD.at(total, row_indices, values)
        return 0

    cdef inline bint is_compatible(self, cnp.ndarray table) except -1:
        cdef cnp.ndarray values = self.get_term_values()
        cdef int axis
        if table.ndim == 0 or self.is_empty():
            return table.ndim > 0
        if values.ndim != table.ndim:
            return False
        for axis in range(1, table.ndim):
            if values.shape[axis] != table.shape[axis]:
                return False
        return True

    cdef make_shape_error(self, name, table, table_name):
        return errors.make_rows_shape_error(
            name, self.as_pair().second.shape, table_name, np.asarray(table).shape)

    cdef get_single_row(self, Py_ssize_t* row_index, bint is_noop_on_zero_grad):
        if not (self.owns_data and self.terms is None and (is_noop_on_zero_grad or self.lazy)
                and (<cnp.ndarray>self.first).shape[0] == 1):
            return None
        row_index[0] = (<cnp.npy_intp*>(<cnp.ndarray>self.first).data)[0]
        return self.second

    cdef read(self, GradientContext context):
        cdef Rows rows = self if self.owns_data else self.copy_borrowed(context.get_name(GRAD))
        cdef cnp.ndarray table = context.param
        if table is None:
            return sum_duplicates(rows, context)
        if not rows.is_compatible(table):
            raise rows.make_shape_error(context.get_name(GRAD), table, context.get_name(PARAM))
        cdef RowSums sums
        cdef Dtype table_dtype = get_dtype(table)
        cdef Py_ssize_t height = table.shape[0], width = get_row_width(table)

        cdef Py_ssize_t row_index = -1
        values = rows.get_single_row(&row_index, True)
        if get_dtype(values) == table_dtype and 0 <= row_index < height:
            # Fast path for a single row, where building a list of terms would be a significant
            # cost.
            sums = acquire_row_sums(context)
            sums.begin(rows, 1, width, table_dtype, rows.lazy)
            sums.add(<cnp.ndarray>rows.first, <cnp.ndarray>values)
            sums.finish(height)
            return sums

        cdef list terms = rows.list_terms()
        cdef Py_ssize_t count = validate_indices(terms, height, context)
        cdef Dtype dtype = promote_terms(terms, table_dtype)
        if dtype & COMPLEX and not table_dtype & COMPLEX:
            raise errors.make_complex_gradient_error(
                context.get_name(GRAD), context.get_name(PARAM))
        if not rows.lazy and should_densify(count, height, width * get_itemsize(dtype)):
            return compute_dense_sum(terms, dtype, context)
        sums = acquire_row_sums(context)
        sum_terms(sums, terms, height, width, dtype, rows.lazy)
        return sums


cdef sum_duplicates(Rows rows, GradientContext context):
    """Return the values summed by index, which have the norm of the dense gradient."""
    cdef list terms = rows.list_terms()
    validate_indices(terms, PY_SSIZE_T_MAX, context)
    return merge_terms(terms).second


cdef inline cnp.ndarray copy_contiguous_indices(indices):
    """Return a flat copy of an integer or a C-contiguous intp array, or else None."""
    cdef cnp.npy_intp count = 1
    cdef cnp.ndarray row_indices
    if cnp.PyArray_CheckExact(indices):
        row_indices = <cnp.ndarray>indices
        if (cnp.PyArray_TYPE(row_indices) != cnp.NPY_INTP
                or not cnp.PyArray_ISCARRAY_RO(row_indices)):
            return None
        count = count_elements(row_indices)
        return copy_contiguous(row_indices, 1, &count)
    if type(indices) is not int and not isinstance(indices, cnp.integer):
        return None
    try:
        row_index = <Py_ssize_t>indices
    except OverflowError:
        return None
    row_indices = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INTP)
    (<cnp.npy_intp*>row_indices.data)[0] = row_index
    return row_indices


cdef inline bint has_leading_shape(cnp.ndarray values, indices, int index_ndim) noexcept:
    """Return whether the shape of `values` starts with the `index_ndim` axes of `indices`."""
    cdef int axis
    if values.ndim < index_ndim:
        return False
    for axis in range(index_ndim):
        if values.shape[axis] != (<cnp.ndarray>indices).shape[axis]:
            return False
    return True


(<PyTypeObject*>Rows).tp_name = "fastopt.Rows"  # the name in Python's error messages
