# The compiled base class of `fastopt.Optimizer`. A Python `step` would take a sixth longer on a
# small array, and its extra reference would hide temporary arguments.


cdef class OptimizerBase:
    """A subclass provides the methods that raise `NotImplementedError` here."""

    cdef readonly Engine _engine
    cdef object config  # an `OptimizerConfig`, or None until `_validate_hyperparameters`
    cdef dict hyperparameters  # this and `options` are cached from `config`
    cdef StepOptions options
    # The hyperparameters that were assigned before validation.
    cdef readonly dict _unvalidated_values
    cdef readonly GroupView _view  # overrides attributes while a custom optimizer's method runs
    cdef readonly frozenset _averaged_identities  # of the arrays that hold the average, or None
    cdef object __weakref__

    def __cinit__(self):
        self._engine, self._unvalidated_values, self._view = Engine(), {}, GroupView()

    def _validate_hyperparameters(self):
        """Build the first config, and `_commit` it."""
        raise NotImplementedError

    def _assign(self, name, value):
        """Validate and assign a hyperparameter, and rebuild the config if necessary."""
        raise NotImplementedError

    def _build_engine_configuration(self, params):
        """Return the arguments of `Engine.configure`, and the indices that await a decay mask."""
        raise NotImplementedError

    def _make_initial_arrays(self, group, w, name):
        """Return a custom optimizer's initial state for the parameter `w`."""
        raise NotImplementedError

    def _convert_to_storage(self, arrays, state, group):
        """Return a custom optimizer's state arrays in the storage dtype of `group`."""
        raise NotImplementedError

    def step(self, params, grads, *, grad_scale=1.0):
        """Update `params` in place, given their gradients.

        A step that raises changes neither the parameters nor the optimizer's state.

        Parameters
        ----------
        params : ndarray or nested containers of ndarray
            A writable float or complex array, or lists, tuples, mappings and dataclasses of them.
            The structure, shapes and dtypes must stay the same until ``adapt`` is called.
        grads : array_like, Outer, Rows, None, or nested containers of these
            Gradients of the loss, in the structure of `params`. None skips a parameter.
        grad_scale : float, default 1.0
            Factor that multiplies every gradient, before clipping.

        Raises
        ------
        TypeError
            If a parameter is not a float32, float64 or complex array, or a gradient is not numeric.
        ValueError
            If structures or shapes do not match, or parameters are read-only or overlap in memory.
        FloatingPointError
            If the update is not finite and ``on_nonfinite="raise"``.
        RuntimeError
            If another step of this optimizer is running, or inside ``averaging``.

        Examples
        --------
        >>> params = {"W": np.ones(2), "b": np.ones(1)}
        >>> opt = fastopt.SGD(lr=0.5)
        >>> opt.step(params, {"W": np.array([1.0, 2.0]), "b": None})
        >>> params
        {'W': array([0.5, 0. ]), 'b': array([1.])}
        """
        cdef bint is_temporary = may_be_temporary(params)
        cdef double scale = ANY_FINITE.read("grad_scale", grad_scale)
        cdef Engine engine = self._engine
        begin_call(self, params)
        try:
            while not engine.try_step(params, grads, scale, is_temporary, self):
                configure_engine(self, params)
        finally:
            engine.work.arguments.release()
            engine.release()

    def _validate_step(self, params, grads):
        """Raise what `step` would for these arguments, and change nothing."""
        begin_call(self, params)
        try:
            while not self._engine.try_validate(params, grads):
                configure_engine(self, params)
        finally:
            self._engine.work.arguments.release()
            self._engine.release()

    @property
    def steps(self):
        """The number of steps taken. A step that was skipped or that raised does not count."""
        return self._engine.steps

    @property
    def last_norm(self):
        """The norm of all gradients of the last step, before ``clip_norm`` was applied.

        It is None unless ``clip_norm`` is set or ``on_nonfinite`` is "raise" or "skip".
        """
        return self._engine.last_norm

    @property
    def _config(self):
        if self.config is None:  # a subclass's __post_init__ need not call ours
            self._validate_hyperparameters()
        return self.config

    @property
    def _is_validated(self):
        return self.config is not None

    def _commit(self, config=None, state=None, dict attributes=None):
        """Store what has been validated. It is compiled so that Ctrl-C cannot interrupt it."""
        hyperparameters = None if config is None else config.hyperparameters
        options = None if config is None else config.options
        attribute_items = list((attributes or {}).items())
        with cython.critical_section(self):
            if config is not None:
                self.hyperparameters, self.options = hyperparameters, options
                self.config, self._unvalidated_values = config, {}
            if state is not None:
                self._engine.replace_state(state)
            for name, value in attribute_items:
                PyObject_GenericSetAttr(self, name, value)

    def _adjust(self, str name, value):
        """Assign `value` and return True if that needs no new config. Otherwise return False."""
        with cython.critical_section(self):
            hyperparameters = self.hyperparameters
        hyperparameter = None if hyperparameters is None else hyperparameters.get(name)
        return hyperparameter is not None and (<Hyperparameter>hyperparameter).adjust(value)


cdef inline int begin_call(OptimizerBase self, params) except -1:
    """Lock the engine, and configure it if a hyperparameter has been replaced."""
    if self.config is None:
        self._validate_hyperparameters()
    if self._averaged_identities is not None:
        raise errors.make_averaging_error("call step()")
    self._engine.acquire(False)
    try:
        if self._engine.options is not self.options:
            configure_engine(self, params)
    except BaseException:
        self._engine.release()
        raise
    return 0


cdef int configure_engine(OptimizerBase self, params) except -1:
    options, treedef, groups, indices, states, pending = self._build_engine_configuration(params)
    return self._engine.apply_configuration(options, treedef, groups, indices, states, pending)


@cython.final
cdef class Attribute:
    """A descriptor for a hyperparameter. On the class it returns the default, as in a dataclass."""

    cdef str name
    cdef tuple default  # empty if there is none
    cdef bint is_applied_option

    def __init__(self, str name, *default):
        self.name, self.default = name, default
        self.is_applied_option = name in APPLIED_OPTIONS

    def __get__(self, instance, owner):
        cdef OptimizerBase optimizer = instance
        if optimizer is None:
            return self.get_default()
        cdef dict group_hyperparameters = optimizer._view.get_hyperparameters()
        if group_hyperparameters is not None:
            value = (<Hyperparameter?>group_hyperparameters[self.name]).get()
            if self.is_applied_option:
                check_not_applied(self.name, value)
            return value
        with cython.critical_section(optimizer):
            config, hyperparameters = optimizer.config, optimizer.hyperparameters
        if config is None:
            values = optimizer._unvalidated_values
            return values[self.name] if self.name in values else self.get_default()
        value = (<Hyperparameter?>hyperparameters[self.name]).get()
        return config.derived_values.get(self.name) if value is None else value

    def __set__(self, OptimizerBase instance not None, value):
        instance._assign(self.name, value)

    cdef get_default(self):
        if not self.default:
            raise AttributeError(f"{self.name} has no default")
        return self.default[0]


# The context manager of `opt.averaging(params)`. It is compiled so that Ctrl-C cannot interrupt it.


@cython.final
@cython.no_gc_clear
cdef class AveragingContext:
    """`compute_averages()` returns an (array, average) pair for each array to be overwritten."""

    cdef OptimizerBase optimizer
    cdef object compute_averages
    cdef list backups  # (array, original values) pairs, or None unless this context is active

    def __init__(self, OptimizerBase optimizer not None, compute_averages):
        self.optimizer, self.compute_averages = optimizer, compute_averages

    def __enter__(self):
        if self.optimizer._averaged_identities is not None:
            self.compute_averages()  # which raises unless the outer block has the same arrays
            return None
        self.optimizer._engine.acquire(False)
        try:
            pairs = self.compute_averages()
            identities = frozenset([compute_identity(array) for array, _ in pairs])
            self.optimizer._averaged_identities = identities
            self.backups = []
            while pairs:
                array, average = pairs.pop()
                self.backups.append((array, cnp.PyArray_NewCopy(array, cnp.NPY_KEEPORDER)))
                cnp.PyArray_CopyInto(array, average)
        except BaseException:
            self.restore_weights()
            raise
        finally:
            self.optimizer._engine.release()

    def __exit__(self, *_):
        self.restore_weights()

    def __dealloc__(self):
        self.restore_weights()  # if a signal arrived between `__enter__` and the block

    cdef int restore_weights(self) except -1:
        backups, self.backups = self.backups, None
        if backups is None:
            return 0
        self.optimizer._averaged_identities = None
        errors_raised = []
        for array, original in backups:
            try:
                cnp.PyArray_CopyInto(array, original)
            except ValueError as error:  # the block has made this array read-only or reshaped it
                errors_raised.append(error)
        if errors_raised:
            raise errors_raised[0]
        return 0
