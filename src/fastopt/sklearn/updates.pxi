# The optimizer steps that consume a batch's gradients.


cdef class Update:
    cdef readonly bint fuses_products  # whether a large layer's gradient is best passed as `Outer`

    cdef int step(self, list params, list grads, double penalty) except -1:
        """Update `params`, which holds the coefs and then the intercepts.

        `grads` excludes the L2 term, penalty·coefs.
        """
        raise NotImplementedError


@cython.final
cdef class KernelUpdate(Update):
    """Runs an engine kernel. `states` has a tuple of state arrays for each parameter."""

    cdef object kernel
    cdef tuple hyperparameters
    cdef list states
    cdef double lr
    cdef readonly long long steps

    def __init__(self, kernel, tuple hyperparameters, double lr, list states, long long steps):
        self.kernel, self.hyperparameters, self.states = kernel, hyperparameters, states
        self.lr, self.steps, self.fuses_products = lr, steps, True

    cpdef int step_param(self, Py_ssize_t i, param, grad, double penalty) except -1:
        return step_with_penalty(self.kernel, self.hyperparameters, self.lr, self.steps + 1,
                                 penalty, param, grad, self.states[i])

    cdef int step(self, list params, list grads, double penalty) except -1:
        cdef Py_ssize_t layer_count = len(params) // 2, i
        for i in range(len(params)):
            self.step_param(i, params[i], grads[i], penalty if i < layer_count else 0)
        self.steps += 1
        return 0


@cython.final
cdef class CallbackUpdate(Update):
    """Calls `function(params, grads)` with the L2 term added to `grads`."""

    cdef object function

    def __init__(self, function):
        self.function = function

    cdef int step(self, list params, list grads, double penalty) except -1:
        cdef Py_ssize_t i
        if penalty:
            for i in range(len(params) // 2):
                grads[i] = np.asarray(grads[i]) if isinstance(grads[i], Outer) else grads[i]
                add_to_array(grads[i], params[i], penalty)
        self.function(params, grads)
        return 0
