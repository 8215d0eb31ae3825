# Flattens the containers of a call into lists of arrays and gradient sources.


# Nested containers, and their leaves in a fixed order.


cdef enum:
    MAX_DEPTH = 64


@cython.final
cdef class Leaves:
    """References to a tree's leaves, in a buffer that a step can reuse."""

    cdef vector[PyObject*] items

    cdef inline void put(self, Py_ssize_t i, item) noexcept:
        cdef PyObject* previous = self.items[i]
        Py_XINCREF(<PyObject*>item)
        self.items[i] = <PyObject*>item
        Py_XDECREF(previous)

    cdef inline void release(self) noexcept:
        cdef size_t i
        for i in range(self.items.size()):
            Py_CLEAR(self.items[i])

    def __dealloc__(self):
        self.release()


@cython.final
cdef class TreeDef:
    """The structure of nested containers, without the leaves, like JAX's `PyTreeDef`."""

    cdef readonly tuple path
    cdef readonly tuple keys  # None for a list or a leaf
    cdef readonly tuple children  # None for a leaf; an item is None if that child is a leaf
    cdef readonly Py_ssize_t size
    cdef readonly object kind
    cdef readonly tuple static  # a dataclass's static fields, which are not leaves; otherwise None
    cdef readonly tuple optional  # its other fields without arrays, which gradients may omit
    cdef set static_indices  # the indices of all leaves in the `optional` fields, or None
    cdef bint has_arrays, has_none
    cdef bint is_for_norm  # if so, it is used only with the tree that it was built from
    cdef list leaf_paths
    cdef tuple leaf_names
    cdef dict leaf_indices

    @property
    def is_ordered(self):
        """Whether its children can be matched to a list by index."""
        return self.keys is None or issubclass(self.kind, (tuple, containers.NamedTupleNode))

    cpdef bint is_static_field(self, Py_ssize_t i):
        """Return whether leaf `i` is skipped if its gradient equals it."""
        return self.static_indices is not None and i in self.static_indices

    cpdef list get_paths(self):
        """Return the path of each leaf, as a tuple of keys and indices."""
        with cython.critical_section(self):
            result = self.leaf_paths
        if result is None:
            result = [self.path] if self.children is None else []
            for i, child in enumerate(self.children or ()):
                key = i if self.keys is None else self.keys[i]
                result += [(*self.path, key)] if child is None else child.get_paths()
            with cython.critical_section(self):
                self.leaf_paths = result
        return result

    def get_dotted_paths(self):
        """Return the path of each leaf as a string, such as "layers.0.W"."""
        with cython.critical_section(self):
            if self.leaf_names is None:
                self.leaf_names = format_dotted_paths(self.get_paths())
            return self.leaf_names

    def get_leaf_index(self, path):
        """Return the index of the leaf at a tuple or dotted path, or None if it is not unique."""
        with cython.critical_section(self):
            indices_by_path = self.leaf_indices
        if indices_by_path is None:
            indices_by_path = {}
            for i, name in enumerate(self.get_dotted_paths()):
                indices_by_path[name] = None if name in indices_by_path else i
            indices_by_path.update({keys: i for i, keys in enumerate(self.get_paths())})
            with cython.critical_section(self):
                self.leaf_indices = indices_by_path
        return indices_by_path.get(path)

    def fill(self, leaves):
        """Unflatten: build containers of this structure from the iterator `leaves`."""
        if self.children is None:
            return next(leaves)
        items = [next(leaves) if child is None else child.fill(leaves) for child in self.children]
        if self.keys is None:
            return items
        kind = containers.NamedTupleNode if self.is_ordered else dict
        return kind(zip(self.keys, items))

    def matches(self, params):
        """Return whether `params` has these container types. Raise if its keys differ."""
        return self.flatten(params, Leaves(), "params", None)

    def get_leaves(self, tree, str label, str params_label=None):
        cdef Leaves leaves = Leaves()
        cdef Py_ssize_t i
        if not self.flatten(tree, leaves, label, params_label):
            raise RuntimeError(f"{label} changed during the call")
        return [<object>leaves.items[i] for i in range(self.size)]

    cdef inline bint flatten(self, tree, Leaves leaves, str label, str params_label) except -1:
        """Store the leaves of `tree` in `leaves`.

        If `params_label` is given, `tree` holds gradients, and None may replace a subtree.
        Otherwise it holds parameters. Then return False if their container types differ from this
        structure's, as they may have other field names.
        """
        if leaves.items.size() != <size_t>self.size:
            leaves.items.resize(self.size)
        if self.children is None:
            leaves.put(0, tree)
            return True
        return self.flatten_children(tree, leaves, 0, label, params_label)

    cdef bint flatten_children(self, tree, Leaves leaves, Py_ssize_t leaf_index, str label,
                               str params_label) except -1:
        cdef Py_ssize_t i, j, count = Py_SIZE(self.children), cursor = 0
        cdef bint is_dict = self.keys is not None and has_dict_storage(tree)
        cdef bint is_sequence = self.keys is None and type(tree) in (list, tuple)
        cdef PyObject* item
        if not is_sequence and params_label is None and type(tree) is not self.kind:
            return False
        cdef bint is_dataclass = self.static is not None and type(tree) is self.kind and (
            self.is_for_norm or are_static(tree, self.static))
        if not (is_dataclass or (is_dict and PyDict_Size(tree) == count)
                or (is_sequence and Py_SIZE(tree) == count)):
            tree, is_dict = get_ordered_children(self, tree, label, params_label), False

        with cython.critical_section(tree):
            for i in range(count):
                if is_dataclass:
                    field = getattr(tree, <object>PyTuple_GET_ITEM(self.keys, i), None)
                    item = <PyObject*>field
                elif is_dict:
                    item = get_dict_item(tree, PyTuple_GET_ITEM(self.keys, i), &cursor)
                elif i < PySequence_Fast_GET_SIZE(tree):
                    item = PySequence_Fast_GET_ITEM(tree, i)
                else:
                    item = NULL
                if item == NULL:
                    raise make_missing_key_error(self, tree, label, params_label)
                if PyTuple_GET_ITEM(self.children, i) == Py_None:
                    leaves.put(leaf_index, <object>item)
                    leaf_index += 1
                    continue
                child, branch = <TreeDef>PyTuple_GET_ITEM(self.children, i), <object>item
                if branch is None and params_label is not None:
                    for j in range(child.size):
                        leaves.put(leaf_index + j, None)
                elif not child.flatten_children(branch, leaves, leaf_index, label, params_label):
                    return False
                leaf_index += child.size
        return True


cdef object ORDERED_DICT = collections.OrderedDict, DEFAULT_DICT = collections.defaultdict


cdef inline bint has_dict_storage(tree) noexcept:
    """Return whether the dict C API reads the items of `tree`. A subclass may override them."""
    return PyAnyDict_CheckExact(tree) or type(tree) is ORDERED_DICT or type(tree) is DEFAULT_DICT


cdef tuple format_dotted_paths(list paths):
    return tuple([".".join(map(str, path)) for path in paths])


cdef get_ordered_children(TreeDef node, tree, str label, str params_label):
    """Return the children of `tree` as a list or a tuple, in the order of `node`."""
    if (type(tree) is node.kind and node.keys is not None and PyTuple_Check(tree)
            and len(tree) == len(node.keys)):
        return tree
    return containers.align_children(node, tree, label, params_label)


cdef inline bint are_static(instance, tuple names) except -1:
    for name in names:
        value = getattr(instance, name, None)
        if not (value is None or type(value) is str or type(value) is int
                or type(value) is bool or containers.is_static(value)):
            return False
    return True


cdef make_missing_key_error(TreeDef node, tree, str label, str params_label):
    # Raises, unless the key was reinserted.
    containers.align_children(node, tree, label, params_label)
    return RuntimeError(f"{errors.format_path(label, node.path)} changed during the call")


cdef inline PyObject* get_dict_item(mapping, PyObject* key, Py_ssize_t* cursor) except? NULL:
    """Look up `key`. While the keys are in the expected order, iterating is faster than hashing."""
    cdef PyObject* next_key
    cdef PyObject* item
    if cursor[0] >= 0 and PyDict_Next(mapping, cursor, &next_key, &item) and next_key == key:
        return item
    cursor[0] = -1
    return PyDict_GetItemWithError(mapping, <object>key)


cdef TreeDef make_leaf(bint has_arrays, bint has_none):
    cdef TreeDef leaf = TreeDef()
    leaf.path, leaf.size, leaf.has_arrays, leaf.has_none = (), 1, has_arrays, has_none
    return leaf


cdef TreeDef ARRAY_LEAF = make_leaf(True, False)
cdef TreeDef NONE_LEAF = make_leaf(False, True)
cdef TreeDef OTHER_LEAF = make_leaf(False, False)


cpdef TreeDef build_treedef(tree, str label, bint for_norm=False):
    """With `for_norm`, the tree holds gradients, and there are no parameters to compare with."""
    return build_branch(tree, label, (), for_norm)


cdef TreeDef build_branch(tree, str label, tuple path, bint for_norm):
    if cnp.PyArray_Check(tree):
        return ARRAY_LEAF
    # Copy the container, so that no other thread can modify it.
    items = tree.copy() if type(tree) in (list, dict, frozendict) else containers.get_children(tree)
    if items is None:
        return NONE_LEAF if tree is None else OTHER_LEAF
    if len(path) == MAX_DEPTH:
        raise ValueError(
            f"{errors.format_path(label, path[:3])}... is cyclic or is nested over {MAX_DEPTH} "
            "deep; pass the arrays in a flat list or dict"
        )
    cdef TreeDef branch = TreeDef.__new__(TreeDef), child
    cdef list children = []
    cdef bint may_have_static_fields = type(items) is containers.DataclassNode and not for_norm
    branch.path, branch.kind, branch.optional, branch.is_for_norm = path, type(tree), (), for_norm
    if type(items) is containers.DataclassNode:
        branch.static = items.drop_static(tree if for_norm else None)
    branch.keys = None if type(items) is list else tuple(items)
    for key, item in enumerate(items) if branch.keys is None else items.items():
        child = ARRAY_LEAF if cnp.PyArray_Check(item) else build_branch(
            item, label, (*path, key), for_norm)
        if may_have_static_fields and not child.has_arrays and item is not None:
            # Treat the field as one leaf, so that its structure may change, unless it contains a
            # None, which may become a parameter later.
            child = child if child.has_none else OTHER_LEAF
            branch.optional += (key,)
            add_static_indices(branch, range(child.size))
        elif child.static_indices is not None:
            add_static_indices(branch, child.static_indices)
        branch.size += child.size
        branch.has_arrays |= child.has_arrays
        branch.has_none |= child.has_none
        children.append(None if child.children is None else child)
    branch.children = tuple(children)
    return branch


cdef int add_static_indices(TreeDef branch, indices) except -1:
    """Add `indices`, which are relative to the next child of `branch`."""
    if branch.static_indices is None:
        branch.static_indices = set()
    branch.static_indices.update([branch.size + i for i in indices])
    return 0


# One call's parameters and gradients, as flat lists of arrays and sources.


@cython.final
cdef class Arguments:
    cdef TreeDef treedef
    cdef tuple labels  # for the parameters and the gradients
    cdef Leaves params, grads
    cdef bint has_params  # False if only a norm is computed
    cdef bint is_read_twice  # whether the norm is computed before the update
    cdef list caches  # each parameter's `GradientContext.cache`, or None to cache nothing
    cdef GradientContext context

    # The state arrays that the caller of a step function passes, for a single parameter.
    cdef int caller_state_roles  # a bit mask of roles
    cdef PyObject** states  # by role
    cdef tuple state_names

    def __cinit__(self):
        self.labels, self.has_params = ("params", "grads"), True
        self.params, self.grads, self.context = Leaves(), Leaves(), GradientContext()

    cdef inline PyObject* borrow(self, Py_ssize_t i, int role) noexcept:
        if role >= FIRST_STATE:
            return self.states[role]
        return self.params.items[i] if role == PARAM else self.grads.items[i]

    cdef inline object get(self, Py_ssize_t i, int role):
        return <object>self.borrow(i, role) if self.has_params or role == GRAD else None

    cdef inline void release(self) noexcept:
        self.params.release()
        self.grads.release()

    cdef inline bint flatten_arguments(self, TreeDef treedef, params, grads) except -1:
        """Hold the leaves until `release`. Return False if `params` needs a new `TreeDef`."""
        cdef Py_ssize_t i
        self.treedef = treedef
        cdef PyObject* label = PyTuple_GET_ITEM(self.labels, PARAM)
        if self.has_params and not treedef.flatten(params, self.params, <str>label, None):
            return False
        treedef.flatten(grads, self.grads, <str>PyTuple_GET_ITEM(self.labels, GRAD), <str>label)
        for i in range(treedef.size):
            if not (is_native_array(<object>self.grads.items[i]) or self.grads.items[i] == Py_None):
                self.convert(i)
        return True

    cdef int convert(self, Py_ssize_t i) except -1:
        """Replace a gradient with an array that the kernels can read, a `Source` or None."""
        param, grad = self.get(i, PARAM), self.get(i, GRAD)
        if self.has_params and not is_trainable(get_dtype(param)):
            if self.treedef.is_static_field(i) and containers.is_same_static_value(param, grad):
                self.grads.put(i, None)
            return 0  # otherwise the validator reports the parameter

        if isinstance(grad, Gradient):
            grad = self.read(i, param, grad)
        else:
            array = convert_python_floats(grad)
            grad = conversion.as_numbers(grad, self.get_name(i, GRAD)) if array is None else array
        if not (is_native_array(grad) or isinstance(grad, Source)):
            grad = conversion.copy_as(grad, self.get_gradient_dtype(i, grad))
        self.grads.put(i, grad)
        return 0

    cdef inline read(self, Py_ssize_t i, param, Gradient grad):
        cdef GradientContext context = self.context
        context.labels, context.treedef, context.index = self.labels, self.treedef, i
        if self.caches is not None:
            if len(self.caches) != self.treedef.size:
                self.caches = [None] * self.treedef.size
            context.cache = self.caches[i]
        context.param, context.is_read_twice = param, self.is_read_twice
        try:
            result = grad.read(context)
            if self.caches is not None:
                self.caches[i] = context.cache
        finally:
            context.param = context.cache = context.treedef = None
        return result

    cdef get_gradient_dtype(self, Py_ssize_t i, cnp.ndarray values):
        """Return the dtype to convert gradient `i` to: its parameter's, if it has one."""
        cdef Dtype dtype = get_dtype(self.get(i, PARAM) if self.has_params else values)
        if not is_trainable(dtype):
            dtype = COMPLEX128 if cnp.PyArray_ISCOMPLEX(values) else FLOAT64
        if cnp.PyArray_ISCOMPLEX(values) and not dtype & COMPLEX:
            raise errors.make_complex_gradient_error(
                self.get_name(i, GRAD), self.get_name(i, PARAM))
        return to_numpy_dtype(dtype)

    cdef get_name(self, Py_ssize_t i, int role):
        label = self.labels[role] if role < FIRST_STATE else self.state_names[role - FIRST_STATE]
        return errors.Name(label, self.treedef, i)

    cdef str format_names(self, list indices):
        return errors.format_names([self.get_name(i, PARAM) for i in indices])


cdef convert_python_floats(obj):
    """Convert a float or a flat sequence of numbers faster than NumPy does, or return None."""
    cdef cnp.npy_intp count, i
    cdef cnp.ndarray array
    if isinstance(obj, float):
        array = cnp.PyArray_SimpleNew(0, NULL, cnp.NPY_DOUBLE)
        (<double*>array.data)[0] = PyFloat_AS_DOUBLE(obj)
        return array
    if type(obj) not in (list, tuple):
        return None
    items = tuple(obj)  # a copy that no other thread can modify
    count = len(items)
    array = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_DOUBLE)
    for i in range(count):
        item = items[i]
        if isinstance(item, float):
            (<double*>array.data)[i] = PyFloat_AS_DOUBLE(item)
        elif type(item) is int and -2 ** 53 < item < 2 ** 53:
            (<double*>array.data)[i] = item
        else:
            return None
    return array


cpdef TreeDef build_param_treedef(params, str label):
    cdef TreeDef treedef = build_treedef(params, label)
    if treedef.has_arrays:
        return treedef
    if not treedef.size:
        raise ValueError(f"{label} is empty: it holds no arrays, so no parameters to update")
    raise errors.make_not_trainable_error(
        treedef.get_leaves(params, label)[0], errors.Name(label, treedef, 0))


# Warns if a step updates a temporary copy, as in step(E[[1, 3]], g).
#
# Reference counts only select candidates, since a tuple or a compiled caller may hold the only
# reference. The warning is issued if the array is freed while the caller is still at the call site.

cdef extern from *:
    """
    // For an argument, of which Cython holds one reference.
    static inline int may_be_temporary(PyObject* argument) {
      if (Py_REFCNT(argument) != 2) return 0;
      Py_DECREF(argument);
      int result = PyUnstable_Object_IsUniqueReferencedTemporary(argument);
      Py_INCREF(argument);
      return result;
    }
    """
    bint may_be_temporary(argument)


cdef inline bint is_unshared(array, Py_ssize_t reference_count) noexcept:
    """Return whether releasing `reference_count` references would free the array's memory."""
    cdef PyObject* base = <PyObject*>array
    while Py_REFCNT(<object>base) <= reference_count and cnp.PyArray_Check(<object>base):
        if cnp.PyArray_BASE(<cnp.ndarray>base) == NULL:
            # a weakly referenced array has outlived an earlier call
            return owns_data_without_weakrefs(base)
        base, reference_count = cnp.PyArray_BASE(<cnp.ndarray>base), 1
    return False


cdef int watch_temporary_leaves(Arguments arguments) except -1:
    cdef Py_ssize_t i, reference_count = 3 if arguments.treedef.children is None else 2
    for i in range(arguments.treedef.size):
        if arguments.borrow(i, GRAD) != Py_None and is_unshared(
                <object>arguments.borrow(i, PARAM), reference_count):
            watch_temporary(arguments.get(i, PARAM), arguments.get_name(i, PARAM))
    return 0


cdef int watch_temporary(array, name) except -1:
    if cnp.PyArray_SIZE(array):
        finalizer = weakref.finalize(
            get_owner(array), warn_if_freed_at_call_site, get_call_site(), name)
        finalizer.atexit = False
    return 0


cdef get_call_site():
    cdef PyObject* frame = <PyObject*>PyEval_GetFrame()
    return None if frame == NULL else (<size_t>frame, (<object>frame).f_lasti)


def warn_if_freed_at_call_site(call_site, name):
    frame = sys._getframe().f_back  # skip the frame of weakref.finalize
    if frame is not None and call_site == (id(frame), frame.f_lasti):
        warnings.warn(
            f"{name} was a temporary copy, so its update is lost; pass the array that you keep, "
            "or a view of it: fastopt.Rows in place of E[indices], W.T in place of W.T.ravel(), "
            "and a dataclass itself in place of asdict()", stacklevel=2)
