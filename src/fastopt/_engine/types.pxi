# The types that the stages of a step pass to one another.


# Selects the instruction set. Only the selected kernel module is imported.

cdef Kernels kernels


cdef extern from "cpu.h":
    bint has_avx2()
    bint has_avx512()


cdef dict CPU_SUPPORT = {"baseline": True, "avx2": has_avx2(), "avx512": has_avx512()}

# A build for several architectures, or for one that setup.py does not know, has only the baseline.
AVAILABLE_ISAS = tuple([
    name for name, is_supported in CPU_SUPPORT.items()
    if is_supported and importlib.util.find_spec(f"fastopt._kernels.{name}")
])
SELECTED_ISA = os.environ.get("FASTOPT_ISA") or AVAILABLE_ISAS[-1]
if SELECTED_ISA not in AVAILABLE_ISAS:
    raise ValueError(
        f"FASTOPT_ISA is {SELECTED_ISA!r}, but only these instruction sets are available: "
        f"{', '.join(AVAILABLE_ISAS)}"
    )

cdef object kernel_module = importlib.import_module(f"fastopt._kernels.{SELECTED_ISA}")
kernels = (<Kernels*>PyCapsule_GetPointer(kernel_module.table, "fastopt.kernels"))[0]


cdef const Kernels* get_kernels() noexcept:
    return &kernels


# Integer hashing, for hash tables, sampling and stochastic rounding.


cdef inline uint64_t hash_integer(uint64_t x) noexcept nogil:
    """Return a bijective hash of `x`. The high bits are the best mixed."""
    x *= 0x9E3779B97F4A7C15ULL
    return (x ^ x >> 32) * 0xD6E8FEB86659FD93ULL


# Array metadata. Validation and planning read a `Layout`, never the array, and a step runs only
# while each array still matches its recorded layout.


cdef enum:
    CONTIGUOUS = cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_F_CONTIGUOUS
    WRITABLE = cnp.NPY_ARRAY_WRITEABLE

cdef struct Extent:
    Py_ssize_t length
    Py_ssize_t stride

# The half-open address range [low, high) of an array's bytes.
cdef struct Span:
    size_t low
    size_t high

cdef struct Layout:
    PyTypeObject* type  # NULL until the layout is recorded
    char* data
    Dtype dtype  # also UNSUPPORTED for an object that is not an array
    int flags
    vector[Extent] axes
    Py_ssize_t size
    Span bounds  # as offsets from `data`


cdef inline Dtype get_dtype(obj) noexcept:
    if not (cnp.PyArray_Check(obj) and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj)):
        return UNSUPPORTED
    cdef int type_number = cnp.PyArray_TYPE(<cnp.ndarray>obj)
    if type_number == cnp.NPY_FLOAT:
        return FLOAT32
    if type_number == cnp.NPY_DOUBLE:
        return FLOAT64
    if type_number == cnp.NPY_CFLOAT:
        return COMPLEX64
    if type_number == cnp.NPY_CDOUBLE:
        return COMPLEX128
    return FLOAT16 if type_number == cnp.NPY_FLOAT16 else UNSUPPORTED


cdef to_numpy_dtype(Dtype dtype):
    """Convert a trainable dtype. bfloat16 maps to the unsigned dtype that stores its bits."""
    if get_real_dtype(dtype) == BFLOAT16:
        return cnp.PyArray_DescrFromType(cnp.NPY_UINT32 if dtype & COMPLEX else cnp.NPY_UINT16)
    if dtype & COMPLEX:
        return cnp.PyArray_DescrFromType(cnp.NPY_CFLOAT if dtype == COMPLEX64 else cnp.NPY_CDOUBLE)
    return cnp.PyArray_DescrFromType(cnp.NPY_FLOAT if dtype == FLOAT32 else cnp.NPY_DOUBLE)


cdef inline bint is_trainable(Dtype dtype) noexcept:
    return get_real_dtype(dtype) >= FLOAT32


cdef inline Dtype promote_dtypes(Dtype a, Dtype b) noexcept:
    return <Dtype>(max(get_real_dtype(a), get_real_dtype(b)) | ((a | b) & COMPLEX))


cdef inline double read_real(const char* address, Dtype dtype) noexcept nogil:
    """Read a real number, or one part of a complex number. `address` need not be aligned."""
    cdef float as_float
    cdef double as_double
    if get_real_dtype(dtype) == FLOAT32:
        memcpy(&as_float, address, sizeof(float))
        return as_float
    if get_real_dtype(dtype) == FLOAT64:
        memcpy(&as_double, address, sizeof(double))
    else:
        kernels.copy(
            StridedView(<char*>&as_double, 0, 8, FLOAT64), StridedView(<char*>address, 0, 2, dtype),
            1, 1)
    return as_double


cdef inline bint is_native_array(obj) noexcept:
    """Return whether `obj` is an ndarray that the kernels can read without conversion."""
    return cnp.PyArray_CheckExact(obj) and get_dtype(obj) != UNSUPPORTED


cdef inline Extent get_extent(cnp.ndarray array, int axis) noexcept:
    """Normalize the stride of an axis of length 1, which is arbitrary in NumPy, to 0."""
    cdef Py_ssize_t length = cnp.PyArray_DIM(array, axis)
    return Extent(length, cnp.PyArray_STRIDE(array, axis) if length > 1 else 0)


cdef inline int record_layout(Layout* layout, obj) except -1:
    return record_layout_as(layout, obj, get_dtype(obj))


cdef int record_layout_as(Layout* layout, obj, Dtype dtype) except -1:
    cdef Py_ssize_t last_offset, axis
    layout.type, layout.dtype, layout.size = Py_TYPE(obj), dtype, 0
    layout.axes.clear()
    if layout.dtype == UNSUPPORTED:
        return 0
    layout.data = cnp.PyArray_BYTES(<cnp.ndarray>obj)
    layout.flags = cnp.PyArray_FLAGS(<cnp.ndarray>obj)
    layout.axes.resize(cnp.PyArray_NDIM(<cnp.ndarray>obj))
    layout.size, layout.bounds = 1, Span(0, get_itemsize(layout.dtype))
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>obj)):
        layout.axes[axis] = get_extent(<cnp.ndarray>obj, axis)
        layout.size *= layout.axes[axis].length
        last_offset = (layout.axes[axis].length - 1) * layout.axes[axis].stride
        layout.bounds.low += min(last_offset, 0)
        layout.bounds.high += max(last_offset, 0)
    return 0


cdef void make_contiguous(Layout* layout, Dtype dtype) noexcept:
    """Change `layout` to a C-contiguous layout of `dtype` with the same shape."""
    cdef int axis
    layout.dtype, layout.flags, layout.size = dtype, cnp.NPY_ARRAY_C_CONTIGUOUS, 1
    for axis in range(<int>layout.axes.size() - 1, -1, -1):
        layout.axes[axis].stride = layout.size * get_itemsize(dtype)
        layout.size *= layout.axes[axis].length


cdef inline bint has_layout(Layout* layout, obj) noexcept:
    """Return whether `obj` has this layout, at any address."""
    cdef int axis
    cdef Extent extent
    if Py_TYPE(obj) != layout.type or get_dtype(obj) != layout.dtype:
        return False
    if layout.dtype == UNSUPPORTED:
        return True
    if <size_t>cnp.PyArray_NDIM(<cnp.ndarray>obj) != layout.axes.size():
        return False
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>obj)):
        extent = get_extent(<cnp.ndarray>obj, axis)
        if extent.length != layout.axes[axis].length or extent.stride != layout.axes[axis].stride:
            return False
    return True


cdef inline bint has_layout_and_address(Layout* layout, obj) noexcept:
    """Return whether `obj` has this layout, its address and its writable flag."""
    if not has_layout(layout, obj):
        return False
    if layout.dtype == UNSUPPORTED:
        return True
    return (cnp.PyArray_BYTES(<cnp.ndarray>obj) == layout.data
            and cnp.PyArray_FLAGS(<cnp.ndarray>obj) & WRITABLE == layout.flags & WRITABLE)


cdef Py_ssize_t compute_dense_stride(Layout* layout, size_t axis) noexcept:
    """Return the stride, in elements, of a contiguous array in this layout's memory order."""
    cdef Py_ssize_t stride = 1, axis_stride = llabs(layout.axes[axis].stride), other_stride
    cdef size_t other
    for other in range(layout.axes.size()):
        other_stride = llabs(layout.axes[other].stride)
        if other_stride < axis_stride or (other_stride == axis_stride and other > axis):
            stride *= layout.axes[other].length
    return stride


cdef inline bint have_same_shape(Layout* a, Layout* b) noexcept:
    cdef size_t axis
    if a.axes.size() != b.axes.size():
        return False
    for axis in range(a.axes.size()):
        if a.axes[axis].length != b.axes[axis].length:
            return False
    return True


cdef inline tuple get_shape(Layout* layout):
    cdef size_t axis
    return tuple([layout.axes[axis].length for axis in range(layout.axes.size())])


cdef inline Span get_span(Layout* layout) noexcept:
    if layout.size == 0:
        return Span(0, 0)
    return Span(<size_t>layout.data + layout.bounds.low, <size_t>layout.data + layout.bounds.high)


cdef inline Py_ssize_t count_elements(cnp.ndarray array) noexcept:
    cdef Py_ssize_t size = 1, axis
    for axis in range(array.ndim):
        size *= array.shape[axis]
    return size


cdef inline Py_ssize_t count_bytes(cnp.ndarray array) noexcept:
    return count_elements(array) * cnp.PyArray_ITEMSIZE(array)


cdef inline PyObject* borrow_owner(PyObject* array) noexcept:
    """Return a borrowed reference to the base array that owns the memory of `array`."""
    cdef PyObject* base = cnp.PyArray_BASE(<cnp.ndarray>array)
    while base != NULL and cnp.PyArray_Check(<object>base):
        array, base = base, cnp.PyArray_BASE(<cnp.ndarray>base)
    return array


cdef inline get_owner(array):
    return <object>borrow_owner(<PyObject*>array)


cdef extern from *:
    ctypedef struct PyArrayObject_fields:
        PyObject* weakreflist


cdef inline bint owns_data_without_weakrefs(PyObject* owner) noexcept:
    """Return whether an array owns its memory and has no weak references."""
    return (cnp.PyArray_CHKFLAGS(<cnp.ndarray>owner, cnp.NPY_ARRAY_OWNDATA)
            and (<PyArrayObject_fields*>owner).weakreflist == NULL)


# Tasks, which the plan passes to the executor.


cdef enum:
    TILE_SIZE = 4096  # elements, so that a buffer stays in L1
    MAX_AXES = 66  # NumPy's 64, and the two that a plan may add

cdef enum TaskKind:
    UPDATE
    DRY_RUN  # an update whose results are discarded
    NORM  # computes the gradient's norm

cdef struct Axis:
    Py_ssize_t length
    Py_ssize_t tile_length
    Py_ssize_t tile_count
    Py_ssize_t strides[ROLE_COUNT]  # in bytes
    Py_ssize_t buffer_stride  # in elements

# Returns the tile's norm, or for an update whether it encountered NaN or infinity.
ctypedef double (*TileFunction)(
    const Task* task, const Coefficients* c, Py_ssize_t number, char* scratch) noexcept nogil

# The work on one parameter, split into tiles that can run in any order.
cdef struct Task:
    TileFunction run_tile  # NULL if the operands are contiguous and need no staging
    char* data[ROLE_COUNT]
    Py_ssize_t size
    Py_ssize_t tile_count  # 0 if there is nothing to do
    Py_ssize_t tile_cost  # in bytes accessed
    Py_ssize_t cost_offset  # the total cost of the preceding tasks in the job
    Py_ssize_t tile_offset
    int scalars_row  # the index into `ScalarTable.rows`
    int options  # the kernel options that depend on the arrays
    int roles  # a bit mask of the operands
    TaskKind kind
    bint may_skip_zeros  # whether elements with a zero gradient may be skipped
    Dtype dtype  # of the arithmetic
    Dtype dtypes[ROLE_COUNT]  # as stored

    # For `run_tile`.
    const void* source
    vector[Axis] axes
    int transpose_axis  # the axis that pairs with the last one in a transpose
    int run_axis  # one kernel call covers the axes from this one on
    int staged_roles  # a bit mask of the operands that are copied to a buffer
    Py_ssize_t buffer_size
    Py_ssize_t staging_size  # in bytes, of all staging buffers
    Py_ssize_t scratch_size  # in bytes, of the staging buffers and the gradient source's buffers


cdef inline Dtype get_staged_dtype(const Task* task, int role) noexcept nogil:
    return task.dtype if role == GRAD else task.dtypes[role]


cdef inline Py_ssize_t get_flat_tile_size(TaskKind kind) noexcept nogil:
    """Return the tile size for contiguous operands. Adjacent tiles of an update are merged."""
    return TILE_SIZE if kind == NORM else 16


# The interface between the stages and structured gradients.

# The coordinates of a real number, in an array viewed as rows along its first axis.
cdef struct Point:
    Py_ssize_t row, column
    int part  # 0 for the real part, 1 for the imaginary part


@cython.final
cdef class GradientContext:
    """The parameter that a gradient is being read for."""

    cdef object param  # None for a norm
    cdef object cache  # buffers from this parameter's previous gradient, for reuse
    cdef bint is_read_twice  # whether the norm is computed before the update
    cdef tuple labels  # for the parameters and the gradients
    cdef object treedef
    cdef Py_ssize_t index

    cdef get_name(self, int role):
        return errors.Name(self.labels[role], self.treedef, self.index)


cdef class Gradient:
    """The base class of the objects that a user can pass in place of a gradient array."""

    cdef read(self, GradientContext context):
        """Return an array or a `Source`. It is called while the arguments are flattened."""
        raise NotImplementedError

    cdef get_single_row(self, Py_ssize_t* row_index, bint is_noop_on_zero_grad):
        """If only one row will change, store its index in `row_index` and return its values.

        Otherwise return None. `is_noop_on_zero_grad` says whether the optimizer leaves a row with a
        zero gradient unchanged.
        """
        return None


cdef class Source:
    """A gradient that is computed tile by tile. It owns its data, so user code cannot modify it."""

    cdef Layout layout  # the dtype and shape of the dense gradient, with a size of 0
    cdef bint is_planned  # cleared when its task must be planned again
    cdef bint is_lazy  # whether only the listed rows may change

    cdef inline int copy_layout_of(self, param) except -1:
        record_layout(&self.layout, param)
        self.layout.type = NULL
        self.layout.size = 0
        self.layout.data = <char*><void*>self  # identifies this object to the validator
        return 0

    cdef int plan(self, Task* task, Layout* operands) except -1:
        """Split the task into tiles, and set a `run_tile` that supplies the gradient."""
        raise NotImplementedError

    cdef Py_ssize_t get_row_count(self) noexcept nogil:
        """Return the number of listed rows, or −1 if it has no row list. Other rows are zero."""
        return -1

    cdef Py_ssize_t get_row_index(self, Py_ssize_t position) noexcept nogil:
        return -1

    cdef void read_elements(self, double* values, const Point* points, Py_ssize_t count) noexcept:
        """Read single elements of the gradient."""

    cdef copy_row_values(self, tuple row_shape):
        """Return a copy of the values of the listed rows."""
        raise NotImplementedError

    cdef copy_row_indices(self):
        """Return the indices of the listed rows."""
        cdef cnp.ndarray result = np.empty(self.get_row_count(), np.intp)
        cdef Py_ssize_t position
        for position in range(self.get_row_count()):
            (<cnp.npy_intp*>result.data)[position] = self.get_row_index(position)
        return result


cdef inline bint has_lazy_rows(grad) noexcept:
    return isinstance(grad, Source) and (<Source>grad).is_lazy


# The optimizer state of one parameter.

# The state of one parameter's learning rate search. Checkpoints store these field names.
cdef struct ParamSearchFields:
    double lr, candidate_lr
    double scale_factor  # from the size of its weights, relative to the model's
    double step_count, measurement_count
    double mean_descent, max_gradient, distance
    double elements_per_sample
    bint has_seen_gradient, is_sparse, is_finished


@cython.final
cdef class ParamSearch:
    """`indices` selects the sampled real numbers, in C order. It is None if there is no sample.

    `weights` has a row of their initial values, and a row of their last measured values.
    """

    cdef public ParamSearchFields fields
    cdef readonly cnp.ndarray indices, weights

    def __init__(self, ParamSearchFields fields, cnp.ndarray indices=None,
                 cnp.ndarray weights=None):
        self.fields, self.indices, self.weights = fields, indices, weights


@cython.final
cdef class ParamState:
    """The state of one parameter. Only a committed step mutates it; other code makes a copy."""

    cdef readonly object dtype, shape  # the parameter's, or None before its first gradient
    cdef readonly long long steps
    cdef readonly object decays  # the result of `decay_mask`, or None if it has not been evaluated
    cdef readonly dict arrays  # by name
    cdef readonly object matrix_shape  # the `MatrixShape` that `arrays` were created for, or None
    cdef readonly ParamSearch search  # its lr="auto" state, or None before the search starts
    cdef bint is_external  # whether the client owns the arrays, so that they must not be realigned
    cdef bint is_initialized  # whether a custom optimizer has set `arrays`, which may be empty

    # The parameter array of the last step.
    cdef object owner  # a weak reference to the owner of that array's memory, or None
    cdef size_t address
    cdef uint64_t fingerprint  # the result of `compute_identity`, valid while the owner is alive
    cdef object previous_owners  # the live owners of earlier parameter arrays, by address

    def __init__(self, dtype=None, shape=None, long long steps=0, decays=None, dict arrays=None,
                 matrix_shape=None, ParamSearch search=None, bint is_external=False):
        self.dtype, self.shape, self.steps, self.decays = dtype, shape, steps, decays
        self.arrays, self.matrix_shape, self.search = arrays or {}, matrix_shape, search
        self.is_external = is_external

    @property
    def identity(self):
        """The identity of the last step's parameter array, or None if that has been freed."""
        return self.fingerprint if self.has_live_array() else None

    cdef inline bint has_live_array(self) except -1:
        return self.owner is not None and self.owner() is not None

    cpdef ParamState copy(self):
        """Return a copy with a new `arrays` dict that refers to the same arrays."""
        cdef ParamState result = ParamState.__new__(ParamState)
        result.dtype, result.shape, result.steps = self.dtype, self.shape, self.steps
        result.decays, result.arrays = self.decays, self.arrays.copy()
        result.matrix_shape, result.is_external = self.matrix_shape, self.is_external
        result.copy_tracking(self)
        result.previous_owners, result.search = self.previous_owners, self.search
        return result

    cpdef ParamState reset_state(self):
        """Return an empty state that keeps only `decays`."""
        return ParamState(decays=self.decays)

    cpdef ParamState with_decay_flag(self, decays):
        cdef ParamState result = self.copy()
        result.decays = decays
        return result

    def replace_arrays(self, dict arrays not None):
        cdef ParamState result = self.copy()
        result.arrays = arrays
        return result

    def with_search(self, ParamSearch search):
        cdef ParamState result = self.copy()
        result.search = search
        return result

    def with_identity_of(self, array_or_state):
        """Return a copy that belongs to the given array, or to the array of the given state."""
        cdef ParamState result = self.copy()
        result.previous_owners = None
        if isinstance(array_or_state, ParamState):
            result.copy_tracking(array_or_state)
        else:
            result.track_array(array_or_state)
        return result

    cdef int track_array(self, cnp.ndarray array) except -1:
        self.owner = PyWeakref_NewRef(get_owner(array), None)
        self.address, self.fingerprint = <size_t>array.data, compute_identity(array)
        return 0

    cdef inline void copy_tracking(self, ParamState other) noexcept:
        self.owner, self.address, self.fingerprint = other.owner, other.address, other.fingerprint


cpdef inline uint64_t compute_identity(cnp.ndarray array) noexcept:
    """Return a hash that is equal for any two views of the same elements in the same order."""
    cdef size_t owner = <size_t>borrow_owner(<PyObject*>array)
    cdef uint64_t identity = hash_integer(hash_integer(<size_t>array.data) ^ owner)
    cdef Extent extent
    cdef int axis
    for axis in range(array.ndim):
        extent = get_extent(array, axis)
        identity = hash_integer(hash_integer(identity ^ extent.length) ^ extent.stride)
    return identity


cpdef dict index_by_identity(list states):
    """Map the identity of each live parameter array that has state to its index."""
    cdef ParamState state
    cdef dict indices_by_identity = {}
    for i, state in enumerate(states):
        if state.arrays and state.has_live_array():
            indices_by_identity[state.fingerprint] = i
    return indices_by_identity


cpdef int check_not_moved(cnp.ndarray param, dict indices_by_identity, name) except -1:
    """Raise if `param` was last stepped at an index other than `name.index`."""
    index = indices_by_identity.get(compute_identity(param), name.index)
    if index != name.index:
        raise errors.make_moved_param_error(name, errors.Name(name.label, name.treedef, index))
    return 0
