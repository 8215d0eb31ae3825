# Hyperparameters as the engine reads them: values, kernel configurations, groups and step options.


# The valid values of a hyperparameter, and their conversion to the doubles that kernels read.


@cython.final
cdef class Domain:
    """The closed interval [`low`, `high`], or a tuple of `choices`.

    None is a valid value if `none_value` gives the number that represents it.
    """

    cdef readonly tuple choices
    cdef str description
    cdef double low, high
    cdef bint is_integer
    cdef object none_value

    def __init__(self, str description="", double low=1, double high=0, *, bint is_integer=False,
                 none_value=None, tuple choices=None):
        self.description = description or f"one of {', '.join(map(repr, choices))}"
        self.low, self.high, self.is_integer = low, high, is_integer
        self.none_value, self.choices = none_value, choices

    def __repr__(self):
        return self.description

    def validate(self, str name, value):
        """Validate `value` and return it as a built-in type, such as a float for a NumPy scalar."""
        cdef double x = self.read(name, value)
        return None if value is None and self.choices is None else self.to_python(x)

    cdef inline to_python(self, double x):
        if self.choices is not None:
            return self.choices[<int>x]
        return int(x) if self.is_integer else x

    cdef inline double read(self, str name, value) except? -1:
        """Validate `value` and return it as a double. For a choice, that is its index."""
        cdef Py_ssize_t i
        if self.choices is not None:
            # Literals are interned, so comparing identities nearly always finds the choice.
            for i in range(Py_SIZE(self.choices)):
                if <PyObject*>value == PyTuple_GET_ITEM(self.choices, i):
                    return i
            return self.find_choice(name, value)
        if value is None and self.none_value is not None:
            return PyFloat_AS_DOUBLE(self.none_value)
        cdef double x = to_double(name, value)
        if not self.low <= x <= self.high or (self.is_integer and x != floor(x)):
            raise self.make_error(name, value)
        return x

    cdef double find_choice(self, str name, value) except? -1:
        scalar = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if isinstance(scalar, np.ndarray) or scalar not in self.choices:
            raise self.make_error(name, value)
        return self.choices.index(scalar)

    cdef make_error(self, str name, value):
        return ValueError(f"{name} must be {self.description}, not {value!r}")


cdef inline double to_double(str name, value) except? -1:
    return PyFloat_AS_DOUBLE(value) if type(value) is float else convert_to_double(name, value)


cdef double convert_to_double(str name, value) except? -1:
    try:
        if isinstance(value, (int, float)) or not (
                np.iscomplexobj(value) or isinstance(value, np.str_)):
            return PyFloat_AsDouble(value)
    except OverflowError:
        return INFINITY
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be a real number, not {value!r}")


cdef Domain ANY_FINITE = Domain("finite", -DBL_MAX, DBL_MAX)
cdef Domain ANY_NONNEGATIVE = Domain("finite and >= 0", 0, DBL_MAX)
cdef Domain ANY_POSITIVE_COUNT = Domain("an integer >= 1", 1, DBL_MAX, is_integer=True)
cdef Domain ANY_FLAG = Domain("True or False", choices=(False, True))
# The same, for Python.
FINITE, NONNEGATIVE = ANY_FINITE, ANY_NONNEGATIVE
POSITIVE_COUNT, FLAG = ANY_POSITIVE_COUNT, ANY_FLAG


cdef bint parse_flag(str name, value) except -1:
    return ANY_FLAG.read(name, value) != 0


# The storage of a hyperparameter's value.


@cython.final
cdef class Hyperparameter:
    """A mutable value that the optimizer's attribute and every `KernelConfig` refer to.

    Without a `domain`, the value may be any object.
    """

    cdef readonly object value
    cdef double number
    cdef str name
    cdef Domain domain
    cdef bint is_adjustable

    def __init__(self, str name, value, Domain domain=None, bint is_adjustable=False):
        self.name, self.domain, self.is_adjustable = name, domain, is_adjustable
        self.value, self.number = value, NAN
        if domain is not None:
            self.value = domain.validate(name, value)
            self.number = domain.read(name, self.value)
        else:
            self.value = value.item() if isinstance(value, np.generic) else value
            self.number = to_double_or_nan(self.value)

    def assign(self, value):
        """Call `adjust` from Python."""
        return self.adjust(value)

    cdef inline object get(self):
        with cython.critical_section(self):
            return self.value

    cdef bint adjust(self, value) except -1:
        """Assign `value` and return True, or return False if it needs a new config.

        A schedule may call this on every step, so it does not invalidate the plan.
        """
        cdef double number
        if not self.is_adjustable or value is None or isinstance(value, str) or callable(value):
            return False
        if self.domain is None:
            value = value.item() if isinstance(value, cnp.generic) else value
            number = to_double_or_nan(value)
        else:
            number = self.domain.read(self.name, value)
            changes_plan = disables_option(number) != disables_option(self.number)
            if self.get() is None or (changes_plan and self.name not in ("lr", "lr_scale")):
                return False
            value = self.domain.to_python(number)
        with cython.critical_section(self):
            self.value, self.number = value, number
        return True


cdef inline double to_double_or_nan(value) except? -1:
    return to_double("value", value) if isinstance(value, (float, int)) else NAN


cdef inline bint disables_option(double value) noexcept:
    """Return whether `value` is 0 or inf, which disables an option such as weight decay."""
    return value == 0 or value == INFINITY


# The interface between the stages and an update rule that operates on matrices.


cdef class MatrixRule:
    """`fastopt_core.pxd` has its compiled methods. A subclass sets these attributes."""

    hyperparameters = ()  # the names of the hyperparameters in addition to its kernel's
    extra_states = ()  # the names of the possible states in addition to its kernel's

    def get_extra_shapes(self, matrix_shape, numbers):
        """Return the shape of each extra state of a parameter, by name."""
        return {}

    def needs_matmul(self, extra_shapes):
        """Return False if the elementwise kernel alone updates the parameter."""
        return True

    def initialize_states(self, extra, gradients):
        """Initialize a parameter's zero-filled extra states, before its first step."""

    def transfer_state(self, state, old, new, extra_shapes, index):
        """Return `state` converted to the matrix shape `new`, where row i is old row `index[i]`.

        Return {} if no state can be kept, and None if all state is elementwise. `adapt` calls it.
        """
        return None

    cdef Py_ssize_t get_workspace_size(self, const MatrixStep* step) noexcept:
        return 0

    cdef double estimate_cost(self, const MatrixStep* step) noexcept:
        return 0

    cdef void compute_matrix_direction(self, MatrixStep* step) noexcept nogil:
        pass


# The engine sees an optimizer as a `Kernel`, and a `KernelConfig` for each parameter group.

# Indices into `KernelConfig.value_pointers`.
cdef enum:
    LR_SCALE
    WEIGHT_DECAY
    DECAY_IS_L2
    CLIP_VALUE
    GRAD_SCALE
    FIRST_KERNEL_VALUE  # followed by the kernel's other hyperparameters
    FIRST_MATRIX_VALUE = FIRST_KERNEL_VALUE + MAX_HYPERPARAMETERS
    VALUE_COUNT = FIRST_MATRIX_VALUE + MAX_MATRIX_HYPERPARAMETERS

cdef dict COMMON_VALUE_INDICES = {
    "lr_scale": LR_SCALE, "weight_decay": WEIGHT_DECAY, "decay_mode": DECAY_IS_L2,
    "clip_value": CLIP_VALUE, "grad_scale": GRAD_SCALE,
}


@cython.final
cdef class Kernel:
    """A kernel registered in `_kernels/rules.pxi`, checked against an optimizer's declaration.

    `domains` has the declared hyperparameters. `states` maps each declared state to whether it is
    optional.
    """

    cdef RuleKernel code
    cdef readonly tuple hyperparameters, states, scalar_states  # their names, in the kernel's order
    cdef readonly tuple ordered_domains  # in the same order
    cdef dict value_indices  # by name, into `KernelConfig.value_pointers`

    def __init__(self, str name, dict domains, dict states, tuple scalar_states=()):
        if name not in kernel_module.registered_kernels:
            raise TypeError(f"there is no kernel {name!r}; register it in _kernels/rules.pxi")
        registration = kernel_module.registered_kernels[name]
        code, self.hyperparameters, self.states, self.scalar_states = registration
        self.code = (<RuleKernel*><char*>code)[0]
        mismatch = self.find_mismatch(domains, states, scalar_states)
        if mismatch is not None:
            raise TypeError(f"the declaration disagrees with the kernel {name!r}, which {mismatch}")
        self.ordered_domains = tuple([domains[key] for key in self.hyperparameters])
        self.value_indices = COMMON_VALUE_INDICES | {
            key: FIRST_KERNEL_VALUE + i for i, key in enumerate(self.hyperparameters)}

    cdef find_mismatch(self, dict domains, dict states, tuple scalar_states):
        cdef Traits traits = self.code.traits
        cdef int named_roles = ((1 << len(self.states)) - 1) << FIRST_STATE
        if named_roles != traits.states | traits.optional_states:
            return f"is registered with the states {self.states}, but has others in traits_of"
        if (len(self.hyperparameters) > MAX_HYPERPARAMETERS
                or len(self.scalar_states) > MAX_SCALAR_STATES):
            return "has more hyperparameters or scalar states than interface.pxd allows"
        for name in self.hyperparameters:
            if name not in domains:
                return f"reads the hyperparameter {name!r}"
            supported, declared = kernel_module.CHOICES.get(name), domains[name].choices
            if supported is not None and (not declared or declared != supported[:len(declared)]):
                return f"defines the choices of {name!r} as {supported}"
        for i, name in enumerate(self.states):
            is_optional = has_role(traits.optional_states, FIRST_STATE + i)
            if states.get(name, True) != is_optional:
                return f"has {name!r} {'only under an option' if is_optional else 'always'}"
        if states.keys() - set(self.states) or set(scalar_states) != set(self.scalar_states):
            return f"has the states {self.states + self.scalar_states}"
        return None


cdef Kernel DESCENT = Kernel("descent", {}, {})


cdef double UNUSED = 0  # the value of a hyperparameter that the optimizer does not have


@cython.final
cdef class KernelConfig:
    """The kernel and hyperparameters for one kind of parameter in one group.

    It holds a pointer into each `Hyperparameter`, so an assignment writes one number, regardless of
    the number of groups.
    """

    cdef Kernel kernel
    cdef readonly MatrixRule matrix_rule  # None for an elementwise optimizer
    cdef bint is_custom  # if so, the kernel applies plain descent to the result of `direction`
    cdef dict hyperparameters
    cdef const double* value_pointers[VALUE_COUNT]
    cdef int options  # kernel option bits: which states exist, and their dtype
    cdef readonly dict initial_values  # the fill value of each state array
    cdef bint allows_complex

    def __cinit__(self):
        cdef int index
        for index in range(VALUE_COUNT):
            self.value_pointers[index] = &UNUSED

    def __init__(
            self, Kernel kernel not None, dict hyperparameters not None,
            dict initial_values not None, bint in_bfloat16, MatrixRule matrix_rule=None,
            bint is_custom=False):
        cdef int index
        self.kernel, self.hyperparameters = kernel, hyperparameters
        self.initial_values = initial_values
        self.matrix_rule, self.is_custom = matrix_rule, is_custom
        self.allows_complex = (<Hyperparameter?>hyperparameters["allow_complex"]).number != 0
        for name, index in kernel.value_indices.items():
            self.value_pointers[index] = &(<Hyperparameter?>hyperparameters[name]).number
        for index, name in enumerate(() if matrix_rule is None else matrix_rule.hyperparameters):
            index += FIRST_MATRIX_VALUE
            self.value_pointers[index] = &(<Hyperparameter?>hyperparameters[name]).number
        for index, name in enumerate(kernel.states):
            if name in initial_values:
                self.options |= HAS_FIRST << index
        if in_bfloat16 and self.options:
            self.options |= BFLOAT16_STATE

    @property
    def eps(self):
        """The effective `eps`, which is the kernel's default if it was not specified."""
        cdef Coefficients c
        self.compute_coefficients(&c, 1)
        return c.eps

    cpdef dict get_extra_shapes(self, matrix_shape):
        """Return the shapes of the states that a parameter has in addition to the kernel's."""
        if self.matrix_rule is None:
            return {}
        names = self.matrix_rule.hyperparameters
        numbers = {name: self.hyperparameters[name].value for name in names}
        return self.matrix_rule.get_extra_shapes(matrix_shape, numbers)

    cdef inline double get(self, int index) noexcept nogil:
        return self.value_pointers[index][0]

    cdef inline void compute_coefficients(self, Coefficients* c, double t) noexcept:
        cdef double values[MAX_HYPERPARAMETERS]
        cdef int i
        for i in range(MAX_HYPERPARAMETERS):
            values[i] = self.get(FIRST_KERNEL_VALUE + i)
        compute_coefficients(c, self.kernel, values, t)

    cdef inline bint has_same_coefficients(self, KernelConfig other) noexcept:
        """Return whether both give the same coefficients at a learning rate of 1."""
        cdef int index
        if self.kernel is not other.kernel:
            return False
        for index in range(FIRST_KERNEL_VALUE, FIRST_MATRIX_VALUE):
            if (self.value_pointers[index] != other.value_pointers[index]
                    and self.get(index) != other.get(index)):
                return False
        return True

    cdef bint has_same_plan(self, KernelConfig other) noexcept:
        """Return whether tasks that were planned for `other` are valid for this config."""
        return (self.kernel is other.kernel and self.options == other.options
                and self.allows_complex == other.allows_complex
                and self.is_noop_on_zero_grad(True) == other.is_noop_on_zero_grad(True))

    cdef inline bint is_noop_on_zero_grad(self, bint decays) noexcept:
        """Return whether a zero gradient leaves a weight and its state unchanged."""
        cdef bint has_decay = decays and self.get(WEIGHT_DECAY) != 0
        return self.kernel.code.traits.is_noop_on_zero_grad and not has_decay

    cdef inline Dtype get_state_dtype(self, Dtype dtype, int role) noexcept:
        is_exact = has_role(self.kernel.code.traits.exact_states, role)
        if self.options & BFLOAT16_STATE and not is_exact:
            return <Dtype>(dtype & COMPLEX | BFLOAT16)
        return dtype


cdef Coefficients DEFAULT_SCALARS  # plain descent with lr = 1; copying is faster than clearing
DEFAULT_SCALARS.k[LR] = 1
DEFAULT_SCALARS.k[GRAD_MULTIPLIER] = DEFAULT_SCALARS.k[POST_CLAMP_MULTIPLIER] = 1
DEFAULT_SCALARS.negligible_square = INFINITY
DEFAULT_SCALARS.loops = DESCENT.code.loops


cdef inline void compute_coefficients(
        Coefficients* c, Kernel kernel, const double* hyperparameters, double t) noexcept:
    """Compute the coefficients of step `t` for lr = 1. `apply_lr` applies the learning rate."""
    c[0] = DEFAULT_SCALARS
    c.loops = kernel.code.loops
    kernel.code.compute_coefficients(hyperparameters, t, c)


cdef inline Coefficients make_addition_scalars(double factor) noexcept nogil:
    """Return the scalars for w += factor·g, which is descent with lr = −factor."""
    cdef Coefficients c = DEFAULT_SCALARS
    c.k[LR] = -factor
    return c


cdef inline void apply_lr(Coefficients* c, double lr) noexcept:
    if c.apply_lr != NULL:
        c.apply_lr(c, lr)
    else:
        c.k[LR] *= lr
        c.k[DECAY] *= lr


cdef inline unsigned int compute_steady_dither(uint64_t t) noexcept:
    """Return the dither that step `t` adds to a float32's bits before truncation to bfloat16.

    Multiples of the golden ratio are distributed more evenly than random numbers.
    """
    return (t * 0x9E3779B9ULL & 0xFFFFFFFFULL) >> 16


cpdef inline unsigned int compute_aperiodic_dither(uint64_t t) noexcept:
    """Return the dither for an element that may change on only some steps.

    The steady dither nearly repeats after 377, 610, ... steps, which would bias the rounding. This
    one restarts from a random offset every 32 steps, which adds some noise.
    """
    return ((hash_integer(t // 32) >> 48) + compute_steady_dither(t)) & 0xFFFF


# The arguments of `Engine.configure`.

# The checks of the gradients that precede the update.
cdef struct GradientCheck:
    bint needs_norm
    bint clips_each  # whether each gradient is clipped by its own norm
    bint is_strict  # whether a non-finite value cancels the whole step


@cython.final
cdef class ParamGroup:
    """Parameters with the same hyperparameters. A parameter's shape selects its kernel config."""

    cdef readonly dict hyperparameters  # a `Hyperparameter` for each name
    cdef readonly bint in_bfloat16
    cdef readonly KernelConfig elementwise
    cdef KernelConfig for_matrices  # None for an elementwise optimizer, as is `shape_resolver`
    cdef object shape_resolver

    def __init__(self, dict hyperparameters, bint in_bfloat16, KernelConfig elementwise not None,
                 KernelConfig for_matrices=None):
        self.hyperparameters, self.in_bfloat16 = hyperparameters, in_bfloat16
        self.elementwise, self.for_matrices = elementwise, for_matrices
        if for_matrices is not None:
            self.shape_resolver = MatrixShapeResolver.from_hyperparameters(hyperparameters)

    cpdef resolve_matrix_shape(self, tuple shape, ParamState old, name):
        """Return the matrices that an array of `shape` represents, or None."""
        if self.shape_resolver is None:
            return None
        return self.shape_resolver.resolve(shape, old.matrix_shape, name)

    cpdef ParamState reset_if_reshaped(self, ParamState state, name):
        """Return `state`, or an empty one if this group gives its array another matrix shape."""
        if state.shape is None:
            return state
        matrix_shape = self.resolve_matrix_shape(state.shape, state, name)
        return state if matrix_shape == state.matrix_shape else state.reset_state()

    cpdef KernelConfig get_kernel_config(self, matrix_shape):
        return self.elementwise if matrix_shape is None else self.for_matrices

    cdef bint has_same_plan(self, ParamGroup other) except -1:
        if self.shape_resolver != other.shape_resolver:
            return False
        return self.elementwise.has_same_plan(other.elementwise) and (
            self.for_matrices is None or self.for_matrices.has_same_plan(other.for_matrices))


@cython.final
cdef class StepOptions:
    """The options that apply to all parameters. Only `Hyperparameter.adjust` changes a value.

    `lr_factor` scales the upper bound of the displacement-based search. If it is 0, the optimizer
    gets the hypergradient search.
    """

    cdef Hyperparameter lr, max_lr, total_steps, clip_norm
    cdef Hyperparameter warmup_steps  # None unless the optimizer has this hyperparameter
    cdef readonly bint is_auto
    cdef double lr_factor
    cdef bint averages_weights
    cdef GradientCheck gradient_check
    cdef str on_nonfinite

    def __init__(self, dict hyperparameters not None, double lr_factor, bint averages_weights):
        self.lr, self.max_lr = hyperparameters["lr"], hyperparameters["max_lr"]
        self.total_steps = hyperparameters["total_steps"]
        self.clip_norm = hyperparameters["clip_norm"]
        self.warmup_steps = hyperparameters.get("warmup_steps")
        self.is_auto = isinstance(self.lr.value, str)
        self.lr_factor, self.averages_weights = lr_factor, averages_weights
        self.on_nonfinite = hyperparameters["on_nonfinite"].value
        cdef bint is_strict = self.on_nonfinite != "warn"
        self.gradient_check = GradientCheck(
            needs_norm=is_strict or self.clip_norm.number != INFINITY,
            clips_each=hyperparameters["clip_by"].value == "each", is_strict=is_strict)
