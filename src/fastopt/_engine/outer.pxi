# A dense layer's gradient as two factors, and the heuristics for when to multiply them.

cdef enum:
    TINY_LAYER_SIZE = 2048  # elements; up to this, even one sample's product is cheaper to store
    # Elements; up to this, np.dot is faster, although it zeroes its output.
    SMALL_LAYER_SIZE = 16_384
    WIDE_LAYER_LENGTH = 256  # rows and columns; from this, copying the factors is relatively cheap

cdef object ERRSTATE_CONTEXT = contextvars.Context().run(factors.make_errstate_context)


@cython.no_gc
cdef class Outer(StructuredGradient):
    """Outer(left, right, *, copy=True)\n--\n
    The gradient ``left.T @ right`` of a dense layer, stored as its two factors.

    For ``y = x @ W``, pass ``Outer(x, dy)`` in place of ``x.T @ dy``. Where that is faster, the
    step computes the product tile by tile and applies each tile at once, so the product is never
    written to memory. The product is summed over all leading axes::

        grad[i, j] = sum(left[..., i] * right[..., j])

    An ``Outer`` is immutable. It can be added, subtracted, transposed, and multiplied or divided
    by a number. ``np.asarray(outer)`` computes the dense gradient.

    Parameters
    ----------
    left : array_like or SciPy sparse matrix
        Factor of shape ``(..., m)``, for a parameter of shape ``(m, n)``.
    right : array_like or SciPy sparse matrix
        Factor of shape ``(..., n)``, with the same leading axes. Two vectors give ``np.outer``.
    copy : bool, default True
        Whether to store a copy of the factors, or their product where that is cheaper. If False,
        the factors are read when the gradient is used, and must not be modified before then.

    Notes
    -----
    Invalid factors raise ``TypeError`` or ``ValueError`` when the gradient is used, so that the
    message can name the parameter.

    Examples
    --------
    >>> W = np.zeros((2, 3))
    >>> x, dy = np.array([[1.0, 2.0]]), np.array([[1.0, 2.0, 3.0]])
    >>> fastopt.SGD(lr=1.0).step(W, fastopt.Outer(x, dy))
    >>> W
    array([[-1., -2., -3.],
           [-2., -4., -6.]])
    """

    # If it stores the product, that is `second`, and `first` is None.
    cdef Py_ssize_t m, n

    def __init__(self, left, right, *, bint copy=True):
        self.first, self.second, self.owns_data, self.terms = left, right, False, None
        if copy:
            try:
                self.copy_from(left, right, "this")
            except (TypeError, ValueError):
                pass  # it is raised again when the gradient is used

    @property
    def left(self):
        """The left factor, as a read-only copy of shape ``(batch_size, m)``.

        It is an identity matrix if only the product is stored.
        """
        cdef Outer pair = self.as_pair()
        left = np.eye(pair.m, dtype=self.dtype) if pair.first is None else pair.first
        return copy_read_only(left)

    @property
    def right(self):
        """The right factor, as a read-only copy of shape ``(batch_size, n)``.

        It is the product if only that is stored.
        """
        return copy_read_only(self.as_pair().second)

    @property
    def shape(self):
        """The shape of the product, ``(m, n)``."""
        cdef Outer outer = self.ensure_validated("this")
        return outer.m, outer.n

    @property
    def ndim(self):
        """The number of axes of the product, which is 2."""
        return 2

    @property
    def dtype(self):
        """The dtype of the product."""
        return to_numpy_dtype(self.ensure_validated("this").element_dtype)

    @property
    def T(self):
        """The transpose, ``Outer(right, left)``."""
        if not self.owns_data:
            return Outer(self.second, self.first, copy=False)
        cdef Outer pair = self.as_pair()
        if pair.first is None:
            return self.with_arrays(None, pair.second.T)
        return self.with_arrays(pair.second, pair.first)

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("an array of an Outer is always a new one")
        cdef Outer pair = self.borrow_pair("this")
        if pair.first is None:
            return np.array(pair.second, dtype)
        return np.asarray(multiply_factors(pair.first, pair.second, None), dtype)

    def __reduce__(self):
        if not self.owns_data:
            return type(self), (self.first, self.second)
        return reconstruct_outer, self._get_pair()

    def __repr__(self):
        cdef StructuredGradient pair = self.as_pair() if self.owns_data else self
        if self.owns_data and pair.first is None:
            return f"Outer(whose product is {pair.second!r})"
        return f"Outer({pair.first!r}, {pair.second!r})"

    cdef inline int copy_from(self, left, right, name) except -1:
        if not are_native_factors(left, right):
            left, right = factors.as_matrices(left, right, name, False)
        if not (cnp.PyArray_Check(left) and cnp.PyArray_Check(right)):
            left, right = factors.as_matrices(left, right, name, True)
            return self.set_arrays(left, right)
        if should_store_factors(left, right):
            return self.set_arrays(copy_factor(left), copy_factor(right))
        if (<cnp.ndarray>left).ndim == 1:
            left, right = copy_factor(left), copy_factor(right)
        return self.set_arrays(None, multiply_factors(left, right, None))

    cdef inline int set_arrays(self, left, right) except -1:
        """Store two matrices of the same dtype, or None and the product."""
        self.first, self.second, self.owns_data = left, right, True
        if cnp.PyArray_Check(right) and (left is None or cnp.PyArray_Check(left)):
            self.element_dtype, self.n = get_dtype(right), (<cnp.ndarray>right).shape[1]
            self.m = (<cnp.ndarray>right).shape[0] if left is None else (<cnp.ndarray>left).shape[1]
            self.bytes_held = count_bytes(right) + (0 if left is None else count_bytes(left))
        else:
            self.element_dtype = get_dtype(np.empty(0, left.dtype))
            self.m, self.n = left.shape[1], right.shape[1]
            self.bytes_held = factors.count_bytes(left) + factors.count_bytes(right)
        self.bytes_needed = self.m * self.n * get_itemsize(self.element_dtype)
        return 0

    cdef inline Outer ensure_validated(self, name):
        """Return an `Outer` with a valid shape and dtype. It may share the borrowed arrays."""
        if self.owns_data:
            return self
        left, right = self.first, self.second
        if not (are_native_factors(left, right) and (<cnp.ndarray>left).ndim == 2):
            left, right = factors.as_matrices(left, right, name, False)
        return self.with_arrays(left, right)

    cdef inline Outer borrow_pair(self, name):
        """Return one pair of arrays for immediate use. They may be borrowed."""
        return self.ensure_validated(name).as_pair()

    cdef bint has_known_shape(self) noexcept:
        return True

    cdef StructuredGradient with_arrays(self, left, right):
        cdef Outer outer = Outer.__new__(Outer)
        outer.set_arrays(left, right)
        return outer

    cdef StructuredGradient copy_borrowed(self, name):
        cdef Outer outer = Outer.__new__(Outer)
        outer.copy_from(self.first, self.second, name)
        return outer

    cdef StructuredGradient join_terms(self, list terms, bint should_compact):
        cdef StructuredGradient term
        cdef Outer stacked = None
        products = [term.second for term in terms if term.first is None]
        terms = [term for term in terms if term.first is not None]
        if terms:
            dtype = to_numpy_dtype(self.element_dtype)
            stacked = self.with_arrays(factors.stack_rows([term.first for term in terms], dtype),
                                       factors.stack_rows([term.second for term in terms], dtype))
        if not (products or should_compact):
            return stacked
        if terms:
            products.append(multiply_factors(stacked.first, stacked.second, None))
        return self.with_arrays(None, factors.sum_products(products))

    cdef StructuredGradient apply_ufunc(self, ufunc, tuple others):
        """Scale the smaller factor, and share the other one."""
        if self.first is None or self.n <= self.m:
            left, right = factors.scale_factor(self.first, self.second, ufunc, others)
        else:
            right, left = factors.scale_factor(self.second, self.first, ufunc, others)
        return self.with_arrays(left, right)

    cdef StructuredGradient make_empty_sum(self, StructuredGradient other):
        if self.m != (<Outer>other).m or self.n != (<Outer>other).n:
            raise ValueError("these Outers cannot be added, as they are for parameters of other "
                             f"shapes, {self.shape} and {other.shape}")
        cdef Outer total = Outer.__new__(Outer)
        total.m, total.n = self.m, self.n
        return total

    cdef int add_to(self, cnp.ndarray total, double sign) except -1:
        cdef Outer pair = self.borrow_pair("the term")
        if not has_shape(total, pair.m, pair.n):
            raise errors.make_outer_shape_error(
                "the term", pair.shape, "the array", np.asarray(total).shape)
        if is_native_array(total) and is_trainable(get_dtype(total)):
            return add_to_array(total, pair.second if pair.first is None else pair, sign)
        (ADD if sign == 1 else SUBTRACT)(total, np.asarray(pair), total)
        return 0

    cdef read(self, GradientContext context):
        cdef Outer pair = self if self.owns_data else self.ensure_validated(context.get_name(GRAD))
        pair = pair.as_pair()
        cdef cnp.ndarray param = context.param
        if param is not None and not has_shape(param, pair.m, pair.n):
            raise errors.make_outer_shape_error(
                context.get_name(GRAD), pair.shape, context.get_name(PARAM),
                np.asarray(param).shape)
        if pair.first is None:
            return pair.second
        if param is None:
            return multiply_factors(pair.first, pair.second, None)
        if cnp.PyArray_Check(pair.first) and cnp.PyArray_Check(pair.second):
            return read_dense(pair, context)
        sparse = SparseProduct()
        if sparse.pack(param, pair.first, pair.second):
            return sparse
        return multiply_factors(pair.first, pair.second, None)


cdef inline read_dense(Outer pair, GradientContext context):
    """Return a `DenseProduct` or an array, and reuse the last step's if it is compatible."""
    cdef cnp.ndarray param = context.param
    cdef Py_ssize_t batch_size = (<cnp.ndarray>pair.first).shape[0]
    cdef bint is_fused = should_fuse(pair.m, pair.n, batch_size, context.is_read_twice)
    if is_fused and not (pair.element_dtype | get_dtype(param)) & COMPLEX:
        if type(context.cache) is not DenseProduct:
            context.cache = DenseProduct.__new__(DenseProduct)
        if (<DenseProduct>context.cache).pack(param, pair.first, pair.second):
            return context.cache
    if pair.m * pair.n <= SMALL_LAYER_SIZE:
        return multiply_factors(pair.first, pair.second, None)
    cdef bint in_c_order = cnp.PyArray_FLAGS(param) & CONTIGUOUS != cnp.NPY_ARRAY_F_CONTIGUOUS
    if not (get_dtype(context.cache) == pair.element_dtype
            and has_shape(context.cache, pair.m, pair.n)
            and cnp.PyArray_IS_C_CONTIGUOUS(context.cache) == in_c_order):
        context.cache = np.empty(
            pair.shape, to_numpy_dtype(pair.element_dtype), "C" if in_c_order else "F")
    return multiply_factors(pair.first, pair.second, context.cache)


cdef multiply_factors(left, right, out):
    """Return left.T @ right. The routine depends only on the shapes, so resuming is bit-exact."""
    if not (cnp.PyArray_Check(left) and cnp.PyArray_Check(right)
            and (<cnp.ndarray>left).shape[1] * (<cnp.ndarray>right).shape[1] <= SMALL_LAYER_SIZE):
        return factors.multiply(left, right, out)
    context = PyContext_Copy(ERRSTATE_CONTEXT)
    PyContext_Enter(context)
    try:
        return cnp.PyArray_MatrixProduct(cnp.PyArray_SwapAxes(left, 0, 1), right)
    finally:
        PyContext_Exit(context)


def reconstruct_outer(left, right):
    """Unpickle an `Outer`. `left` may be None."""
    if left is not None:
        return Outer(left, right)
    cdef Outer outer = Outer.__new__(Outer)
    outer.set_arrays(None, np.array(right))
    return outer


restored_outer = reconstruct_outer  # as pickles of format versions 3 and 4 name it


cdef inline bint are_native_factors(left, right) noexcept:
    """Return whether these are two vectors or two matrices that need no conversion."""
    if not (is_native_array(left) and is_native_array(right)
            and get_dtype(left) == get_dtype(right) != FLOAT16):
        return False
    if (<cnp.ndarray>left).ndim == (<cnp.ndarray>right).ndim == 1:
        return True
    return ((<cnp.ndarray>left).ndim == (<cnp.ndarray>right).ndim == 2
            and (<cnp.ndarray>left).shape[0] == (<cnp.ndarray>right).shape[0])


cdef inline copy_factor(cnp.ndarray factor):
    """Return a two-dimensional copy of `factor`."""
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = factor.shape[0] if factor.ndim == 2 else 1, factor.shape[factor.ndim - 1]
    if cnp.PyArray_IS_C_CONTIGUOUS(factor):
        return copy_contiguous(factor, 2, shape)
    return cnp.PyArray_NewCopy(factor, cnp.NPY_KEEPORDER).reshape(shape[0], shape[1])


cdef inline bint has_shape(cnp.ndarray array, cnp.npy_intp m, cnp.npy_intp n) noexcept:
    return array.ndim == 2 and array.shape[0] == m and array.shape[1] == n


cdef inline bint should_store_factors(cnp.ndarray left, cnp.ndarray right) noexcept:
    cdef Py_ssize_t batch_size = left.shape[0] if left.ndim == 2 else 1
    cdef Py_ssize_t m = left.shape[left.ndim - 1], n = right.shape[right.ndim - 1]
    if should_fuse(m, n, batch_size, False):
        return True
    return min(m, n) >= WIDE_LAYER_LENGTH and 4 * batch_size * (m + n) < m * n


cdef inline bint should_fuse(
        Py_ssize_t m, Py_ssize_t n, Py_ssize_t batch_size, bint is_read_twice) noexcept:
    """Return False for a large batch or a small or thin layer, where BLAS is faster."""
    cdef Py_ssize_t depth = 2 * batch_size if is_read_twice else batch_size
    if batch_size == 1:
        return m * n > TINY_LAYER_SIZE
    return (depth <= kernels.max_fused_batch_size and m * n > SMALL_LAYER_SIZE and min(m, n) >= 32
            and 2 * depth * (m + n) <= m * n)


(<PyTypeObject*>Outer).tp_name = "fastopt.Outer"  # the name in Python's error messages
