# The fast path of `DataParallel.step`, for a step with the same structure as the last one.

cpdef enum:
    COMPLETED
    INAPPLICABLE  # nothing was sent
    MISMATCHED  # the ranks have compared headers, which differ

cdef object MATMUL = np.matmul


@cython.final
cdef class CachedStep:
    """Reuses the routes and the hyperparameter check of a full step that has just succeeded.

    It changes nothing unless all ranks can take it. Otherwise they take a full step, which
    reports any error.
    """

    cdef object optimizer, sync, comm, treedef, sum_tree
    cdef object validate_step, take_step, config
    cdef object error_context  # ignores floating-point errors, which the step reports
    cdef list hyperparameters  # (hyperparameter, value) pairs, without lr
    cdef dict metadata
    cdef list templates, views, messages, stepped, last_grads
    cdef Exchange exchange
    cdef ReplicaChecksum checksum
    cdef uint64_t instance_number
    cdef bint is_inline

    def __init__(self, optimizer, sync, comm, ReplicaChecksum checksum not None,
                 uint64_t instance_number, list grads not None):
        self.optimizer, self.sync, self.comm, self.checksum = optimizer, sync, comm, checksum
        self.validate_step, self.take_step = sync.validate_step, optimizer.step
        self.config = optimizer._config
        self.hyperparameters = [
            (entry, entry.value) for name, entry in self.config.hyperparameters.items()
            if name != "lr"]
        self.instance_number = instance_number
        self.treedef, self.templates = sync.model.treedef, sync.model.templates
        self.views, self.messages = sync.bucket.views, sync.bucket.messages
        self.sum_tree, self.stepped = sync.sum_tree, sync.stepped
        self.exchange, self.is_inline = sync.exchange, sync.is_inline
        self.metadata = sync.metadata[self.exchange.rank]
        self.error_context = make_errstate_context()
        self.last_grads = [  # the static fields of a dataclass
            grad if template is None else None for grad, template in zip(grads, self.templates)]

    def run(self, params, grads, grad_scale):
        """Return COMPLETED, INAPPLICABLE or MISMATCHED."""
        try:
            if not self.prepare(params, grads, grad_scale):
                return INAPPLICABLE
        except Exception:  # the full step raises it again, on every rank
            return INAPPLICABLE
        if not self.exchange.compare_headers():
            return MISMATCHED
        if self.is_inline:
            self.exchange.sum_payloads(self.messages)
        else:
            self.sync.bucket.allreduce(self.comm)
        self.checksum.record_step(self.stepped, None)
        self.take_step(params, self.sum_tree,
                       grad_scale=self.exchange.header.grad_scale / self.exchange.rank_count)
        return COMPLETED

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef bint prepare(self, params, grads, grad_scale) except -1:
        """Validate the arguments, and fill the header and the gradient buffers."""
        cdef Py_ssize_t i
        if self.optimizer._config is not self.config:
            return False
        for hyperparameter, value in self.hyperparameters:  # numbers can change within a config
            if hyperparameter.value is not value:
                return False
        cdef list weights = self.treedef.get_leaves(params, "params", "the model")
        cdef list leaves = self.treedef.get_leaves(grads, "grads", "params")
        for i in range(len(weights)):
            view, gradient = self.views[i], leaves[i]
            # A view has its template's shape and dtype, and is more likely to be in the cache.
            if not matches_template(self.templates[i] if view is None else view, weights[i]):
                return False
            if is_contiguous_match(gradient, view):
                self.exchange.stage(<cnp.ndarray>view, <cnp.ndarray>gradient)
            elif not self.store_gradient(i, gradient):
                return False
        self.validate_step(params, self.sum_tree)

        cdef Header* header = self.exchange.header
        lr = self.optimizer.lr
        header.digest, header.instance_number = 0, self.instance_number
        header.steps, header.checksum = self.optimizer.steps, self.checksum.compute(weights)
        header.lr = -1 if callable(lr) else -2 if lr == "auto" else lr
        header.current_lr = self.optimizer.current_lr
        header.grad_scale = FINITE.validate("grad_scale", grad_scale)
        return True

    cdef bint store_gradient(self, Py_ssize_t index, gradient) except -1:
        """Write `gradient` to its buffer, or return False if its route could have changed."""
        view = self.views[index]
        if view is None:
            return gradient is None or gradient is self.last_grads[index]
        left, right = None, gradient
        if isinstance(gradient, Outer):
            gradient = gradient._validate_pair("this")
            left, right = gradient._get_pair()  # `left` is None if `right` is the product
        if left is None and is_contiguous_match(right, view):
            self.exchange.stage(<cnp.ndarray>view, <cnp.ndarray>right)
            return True
        if left is not None and self.has_planned_factors(index, left, right):
            self.error_context.run(MATMUL, left.T, right, view)
        elif not self.sync.try_store_converted(index, gradient):
            return False
        self.exchange.stage(<cnp.ndarray>view, <cnp.ndarray>view)
        return True

    cdef inline bint has_planned_factors(self, Py_ssize_t index, left, right) except -1:
        """Return whether these are arrays that fit the parameter, with the planned batch size."""
        cdef cnp.ndarray view = self.views[index]
        if not (view.ndim == 2 and is_factor(left, view, 0) and is_factor(right, view, 1)):
            return False
        planned = self.metadata.get(index)
        return (planned is not None and planned.kind == "factors"
                and planned.multiplication_count == len(left) * cnp.PyArray_SIZE(view)
                and planned.byte_count == left.nbytes + right.nbytes)


cdef inline bint is_contiguous_match(array, view) noexcept:
    return (cnp.PyArray_CheckExact(array) and has_same_type(view, array)
            and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>array))


cdef inline bint is_factor(factor, cnp.ndarray product, int axis) noexcept:
    return (cnp.PyArray_CheckExact(factor)
            and cnp.PyArray_TYPE(<cnp.ndarray>factor) == cnp.PyArray_TYPE(product)
            and (<cnp.ndarray>factor).shape[1] == product.shape[axis])


cdef inline bint matches_template(template, weight) except -1:
    return not is_trainable(weight) if template is None else has_same_type(template, weight)
