# The base class of `Outer` and `Rows`: immutable values that support array arithmetic.

cdef enum:
    TERM_OVERHEAD = 512  # bytes of Python objects for each term of a sum

cdef object ADD = np.add, SUBTRACT = np.subtract, MULTIPLY = np.multiply, DIVIDE = np.divide
cdef object NEGATIVE = np.negative, POSITIVE = np.positive
# Indexed by the comparison codes of Python's C API.
cdef tuple COMPARISONS = (
    operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)


@cython.no_gc
cdef class StructuredGradient(Gradient):
    """A pair of owned arrays, a pair of borrowed objects, or a deferred sum of two such values.

    Invalid arrays are borrowed too. The error is then raised when the gradient is used, where it
    can name the parameter.
    """

    cdef object first, second
    cdef bint owns_data
    cdef Dtype element_dtype  # valid only if `owns_data`
    cdef tuple terms  # of a sum; merging is deferred, so that adding n terms takes O(n) time
    cdef Py_ssize_t bytes_held
    cdef Py_ssize_t bytes_needed  # by its most compact known form

    cdef StructuredGradient with_arrays(self, first, second):
        """Return an instance of the same class that owns these arrays."""
        raise NotImplementedError

    cdef StructuredGradient copy_borrowed(self, name):
        """Return an instance that owns copies of the borrowed arrays."""
        raise NotImplementedError

    cdef StructuredGradient join_terms(self, list terms, bint should_compact):
        """Return the sum of `terms` as one pair of arrays. Each term is one pair."""
        raise NotImplementedError

    cdef StructuredGradient apply_ufunc(self, ufunc, tuple others):
        """Return `ufunc(self, *others)` for one pair. The ufunc must scale all elements equally."""
        raise NotImplementedError

    cdef StructuredGradient make_empty_sum(self, StructuredGradient other):
        """Return an empty instance for the sum with `other`, or raise if they are incompatible."""
        raise NotImplementedError

    cdef bint has_known_shape(self) noexcept:
        return False

    cdef bint is_empty(self) except -1:
        """Return whether it adds nothing, and does not constrain the shape of other terms."""
        return False

    cdef int add_to(self, cnp.ndarray total, double sign) except -1:
        raise NotImplementedError

    cdef inline StructuredGradient ensure_owned(self, name):
        return self if self.owns_data else self.copy_borrowed(name)

    cdef inline list list_terms(self):
        """Return the terms of the sum in order. Each is one pair of arrays."""
        if self.terms is None:
            return [self]
        cdef list result = [], stack = [self]
        cdef StructuredGradient term
        while stack:
            term = stack.pop()
            if term.terms is None:
                result.append(term)
            else:
                stack += term.terms[::-1]
        return result

    cdef inline StructuredGradient as_pair(self):
        cdef StructuredGradient owned = self.ensure_owned("this")
        return owned if owned.terms is None else owned.join_terms(owned.list_terms(), False)

    def _validate_pair(self, name):
        """Validate it, and return it as one pair of owned arrays. Errors refer to it as `name`."""
        return self.ensure_owned(name).as_pair()

    def _get_pair(self):
        """Return (left, right), (None, product) or (indices, values). Do not modify them."""
        cdef StructuredGradient pair = self.as_pair()
        return pair.first, pair.second

    def copy(self):
        """Return an equal gradient that owns its data, also after ``copy=False``.

        Returns
        -------
        Outer or Rows
            A gradient that later writes to the original arrays do not affect.

        Examples
        --------
        >>> values = np.ones((1, 2))
        >>> rows = fastopt.Rows([0], values, copy=False).copy()
        >>> values[:] = 5
        >>> rows.values
        array([[1., 1.]])
        """
        return self.ensure_owned("this")

    def __add__(self, other):
        if has_custom_addition(other, self):
            return apply_dense(operator.add, self, other)
        return add_term(self, other, 1)

    def __radd__(self, other):
        if has_custom_addition(other, self):
            return apply_dense(operator.add, other, self)
        return add_term(self, other, 1)

    def __sub__(self, other):
        if has_custom_addition(other, self):
            return apply_dense(operator.sub, self, other)
        return add_term(self, other, -1)

    def __rsub__(self, other):
        if has_custom_addition(other, self):
            return apply_dense(operator.sub, other, self)
        return add_term(-self, other, 1)

    def __neg__(self):
        return self.as_pair().apply_ufunc(NEGATIVE, ())

    def __pos__(self):
        return self.ensure_owned("this")

    def __mul__(self, other):
        if is_number(other):
            return scale_gradient(self, MULTIPLY, other)
        return apply_dense(operator.mul, self, other)

    def __rmul__(self, other):
        if is_number(other):
            return scale_gradient(self, MULTIPLY, other)
        return apply_dense(operator.mul, other, self)

    def __truediv__(self, other):
        if is_number(other):
            return scale_gradient(self, DIVIDE, other)
        return apply_dense(operator.truediv, self, other)

    # The other operators need a dense array. `Outer` converts to one, and `Rows` raises.

    def __rtruediv__(self, other):
        return apply_dense(operator.truediv, other, self)

    def __floordiv__(self, other):
        return apply_dense(operator.floordiv, self, other)

    def __rfloordiv__(self, other):
        return apply_dense(operator.floordiv, other, self)

    def __mod__(self, other):
        return apply_dense(operator.mod, self, other)

    def __rmod__(self, other):
        return apply_dense(operator.mod, other, self)

    def __divmod__(self, other):
        return apply_dense(divmod, self, other)

    def __rdivmod__(self, other):
        return apply_dense(divmod, other, self)

    def __pow__(self, other):
        return apply_dense(operator.pow, self, other)

    def __rpow__(self, other):
        return apply_dense(operator.pow, other, self)

    def __matmul__(self, other):
        return apply_dense(operator.matmul, self, other)

    def __rmatmul__(self, other):
        return apply_dense(operator.matmul, other, self)

    def __abs__(self):
        return abs(np.asarray(self))

    def __richcmp__(self, other, int comparison):
        if other is None:  # so that `None in grads` works
            return NotImplemented
        return apply_dense(COMPARISONS[comparison], self, other)

    def __hash__(self):  # defining __richcmp__ would otherwise remove it
        return id(self) >> 4

    def __getitem__(self, key):
        raise TypeError(errors.format_unsupported(type(self).__name__, "no elements to index"))

    def __setitem__(self, key, value):
        raise errors.make_immutable_error(type(self).__name__)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **keywords):
        """Handle ufuncs, and operators whose left operand is a NumPy array or scalar."""
        for output in out or ():
            if isinstance(output, StructuredGradient):
                raise errors.make_immutable_error(type(self).__name__)
        if method == "__call__" and not keywords:
            result = try_structured_ufunc(ufunc, inputs, None if out is None else out[0])
            if result is not None:
                return result
        if method == "at" and inputs[0] is self:
            raise errors.make_immutable_error(type(self).__name__)
        arrays = [to_dense(x) for x in inputs]
        if out is not None:
            keywords["out"] = out
        return getattr(ufunc, method)(*arrays, **keywords)

    def __getattr__(self, name):
        raise AttributeError(
            errors.format_unsupported(type(self).__name__, f"no attribute {name!r}"))


cdef try_structured_ufunc(ufunc, tuple inputs, out):
    """Apply `ufunc` without densifying a `StructuredGradient`, or return None."""
    cdef double sign = 1 if ufunc is ADD else -1
    first, last = inputs[0], inputs[-1]
    if ufunc is ADD or ufunc is SUBTRACT:
        if out is first:
            (<StructuredGradient?>last).add_to(out, sign)
            return out
        if isinstance(first, StructuredGradient):
            if has_custom_addition(last, first):
                return None
            result = add_term(first, last, sign)
        elif has_custom_addition(first, last):
            return None
        else:
            result = add_term(last if ufunc is ADD else -last, first, 1)
    elif ufunc is MULTIPLY and is_number(first):
        result = scale_gradient(last, MULTIPLY, first)
    elif (ufunc is MULTIPLY or ufunc is DIVIDE) and is_number(last):
        result = scale_gradient(first, ufunc, last)
    elif ufunc is NEGATIVE or ufunc is POSITIVE:
        result = -first if ufunc is NEGATIVE else +first
    else:
        return None
    if out is None:
        return result
    if isinstance(result, StructuredGradient):
        result = add_term(result, np.zeros_like(out), 1)
    np.copyto(out, result)
    return out


cdef inline bint is_number(obj) except -1:
    if isinstance(obj, (float, int, complex)):
        return True
    return cnp.PyArray_CheckScalar(obj) and obj.dtype.kind in "biufc"


cdef inline bint should_defer_to(obj) except -1:
    """Return whether `obj` opts out of ufuncs with `__array_ufunc__ = None`."""
    return getattr(type(obj), "__array_ufunc__", True) is None


cdef inline bint has_custom_addition(term, StructuredGradient value) except -1:
    """Return whether `term`, such as a sparse matrix, may define its own sum with an array."""
    if isinstance(term, StructuredGradient) or cnp.PyArray_CheckExact(term) or is_number(term):
        return False
    if should_defer_to(term):
        return True
    return value.has_known_shape() and not isinstance(term, (list, tuple, cnp.ndarray))


cdef apply_dense(operation, left, right):
    """Apply an operator to dense operands. Unlike a ufunc, it respects reflected methods."""
    if should_defer_to(left) or should_defer_to(right):
        return NotImplemented
    return operation(to_dense(left), to_dense(right))


cdef inline to_dense(operand):
    return np.asarray(operand) if isinstance(operand, StructuredGradient) else operand


cdef inline scale_gradient(StructuredGradient value, ufunc, number):
    return value.as_pair().apply_ufunc(ufunc, (number,))


cdef add_term(StructuredGradient value, other, double sign):
    """Return value + sign·other."""
    if isinstance(other, StructuredGradient):
        other = other if sign == 1 else -other
        if value.has_known_shape() == (<StructuredGradient>other).has_known_shape():
            return make_deferred_sum(value.ensure_owned("the first term"),
                                     (<StructuredGradient>other).ensure_owned("the second term"))
        # Only the `Outer` has a shape, so it is the one that is converted to an array.
        if value.has_known_shape():
            value, other = other, value
        return add_term(value, np.asarray(other), 1)
    if is_number(other) and not cnp.PyArray_Check(other) and other == 0:  # the start value of sum()
        return value.ensure_owned("this")
    if is_number(other) and value.has_known_shape():
        return np.asarray(value) + other if sign == 1 else np.asarray(value) - other

    value = value.ensure_owned("the term")
    if is_contiguous(other) and promote_dtypes(get_dtype(other),
                                               value.element_dtype) == get_dtype(other):
        total = copy_contiguous(other, cnp.PyArray_NDIM(other), cnp.PyArray_DIMS(other))
    else:
        array = conversion.as_numbers(other, "the other term")
        total = array.astype(np.promote_types(array.dtype, to_numpy_dtype(value.element_dtype)))
    if sign == -1:
        NEGATIVE(total, total)
    value.add_to(total, 1)
    return total


cdef StructuredGradient make_deferred_sum(StructuredGradient a, StructuredGradient b):
    """Return a deferred sum. Its terms are merged once they use 1.5 times the memory they need."""
    cdef StructuredGradient total = a.make_empty_sum(b)
    if a.is_empty() or b.is_empty():
        return b if a.is_empty() else a
    total.owns_data, total.terms = True, (a, b)
    total.element_dtype = promote_dtypes(a.element_dtype, b.element_dtype)
    total.bytes_held = a.bytes_held + b.bytes_held + TERM_OVERHEAD
    total.bytes_needed = max(a.bytes_needed, b.bytes_needed)
    if 2 * total.bytes_held > 3 * total.bytes_needed + 16 * TERM_OVERHEAD:
        return total.join_terms(total.list_terms(), True)
    return total


cdef cnp.ndarray copy_contiguous(cnp.ndarray array, int ndim, cnp.npy_intp* shape):
    """Copy a C-contiguous array. NumPy's copy takes three times as long on a small one."""
    cdef cnp.ndarray copy = cnp.PyArray_SimpleNew(ndim, shape, cnp.PyArray_TYPE(array))
    memcpy(copy.data, array.data, count_bytes(array))
    return copy


cdef inline bint is_contiguous(obj) noexcept:
    """Return whether `obj` is a C-contiguous ndarray of a trainable dtype."""
    return (cnp.PyArray_CheckExact(obj) and is_trainable(get_dtype(obj))
            and cnp.PyArray_IS_C_CONTIGUOUS(obj))


cdef copy_read_only(array):
    """Return a read-only copy. A view would expose the writable array as its `base`."""
    copy = array.copy()
    if cnp.PyArray_Check(copy):
        copy.flags.writeable = False
    return copy
