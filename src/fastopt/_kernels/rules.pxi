# Combines each update rule with its coefficient function, and registers the kernel by name.

# Tag types, so that Cython specializes the loops for each update rule.
cdef struct Descent
cdef struct Ewma
cdef struct Momentum
cdef struct RMSProp
cdef struct Adagrad
cdef struct Adam
cdef struct Adadelta
cdef struct Adamax
cdef struct NAdam
cdef struct Lion
cdef struct ScheduleFree

ctypedef fused UpdateRule:
    Descent
    Ewma
    Momentum
    RMSProp
    Adagrad
    Adam
    Adadelta
    Adamax
    NAdam
    Lion
    ScheduleFree


cdef inline Vec[real] apply_rule(
        UpdateRule* _rule, Vec[real] w, Vec[real] g, Vec[real]* x, Vec[real]* k,
        int options) noexcept nogil:
    """Apply the update rule, and return the new parameter. `x` holds the operands, by role."""
    if UpdateRule is Descent:
        return apply_update(w, g, k, options)
    elif UpdateRule is Ewma:
        return update_first_moment(w, g, k, options)
    elif UpdateRule is Momentum:
        return step_momentum(w, g, x[FIRST_STATE], k, options)
    elif UpdateRule is RMSProp:
        return step_rmsprop(w, g, x[FIRST_STATE], x[SECOND_STATE], x[THIRD_STATE], k, options)
    elif UpdateRule is Adagrad:
        return step_adagrad(w, g, x[FIRST_STATE], k, options)
    elif UpdateRule is Adam:
        return step_adam(w, g, x[FIRST_STATE], x[SECOND_STATE], x[THIRD_STATE], k, options)
    elif UpdateRule is Adadelta:
        return step_adadelta(w, g, x[FIRST_STATE], x[SECOND_STATE], k, options)
    elif UpdateRule is Adamax:
        return step_adamax(w, g, x[FIRST_STATE], x[SECOND_STATE], k, options)
    elif UpdateRule is NAdam:
        return step_nadam(w, g, x[FIRST_STATE], x[SECOND_STATE], k, options)
    elif UpdateRule is Lion:
        return step_lion(w, g, x[FIRST_STATE], k, options)
    elif UpdateRule is ScheduleFree:
        return step_schedule_free(w, g, x[FIRST_STATE], x[SECOND_STATE], x[THIRD_STATE], k, options)


cdef inline Traits get_traits(UpdateRule* _rule) noexcept nogil:
    """Return the static properties of the update rule. The default is no state."""
    cdef Traits traits = Traits(
        states=0, optional_states=0, exact_states=0, bounded_states=0, default_options=0,
        dual_option=0, common_option=0, is_noop_on_zero_grad=False)
    if UpdateRule is Descent:
        traits.is_noop_on_zero_grad = True
    elif UpdateRule is Ewma:
        traits.default_options = BETA1_NEAR_ONE
    elif UpdateRule is Momentum:
        traits.states, traits.common_option = HAS_FIRST, NESTEROV
    elif UpdateRule is RMSProp:
        traits.states, traits.optional_states = HAS_FIRST, HAS_SECOND | HAS_THIRD
        traits.dual_option, traits.common_option = EPS_OUTSIDE, HAS_SECOND
    elif UpdateRule is Adagrad:
        traits.states, traits.dual_option = HAS_FIRST, EPS_OUTSIDE
        traits.is_noop_on_zero_grad = True
    elif UpdateRule is Adam:
        traits.states, traits.optional_states = HAS_FIRST | HAS_SECOND, HAS_THIRD
        traits.dual_option, traits.common_option = EPS_OUTSIDE, HAS_THIRD
        traits.bounded_states = HAS_SECOND | HAS_THIRD
    elif UpdateRule is Adadelta:
        traits.states = HAS_FIRST | HAS_SECOND
    elif UpdateRule is Adamax or UpdateRule is NAdam:
        traits.states, traits.dual_option = HAS_FIRST | HAS_SECOND, EPS_OUTSIDE
        traits.bounded_states = HAS_SECOND
    elif UpdateRule is ScheduleFree:
        traits.states, traits.dual_option = HAS_STATE, EPS_OUTSIDE
        traits.exact_states = traits.bounded_states = HAS_THIRD
    elif UpdateRule is Lion:
        traits.states = HAS_FIRST
    return traits


registered_kernels = {}


cdef int register_kernel(
        str name, UpdateRule* rule, void* compute_coefficients, dict hyperparameters, tuple states,
        tuple scalar_states) except -1:
    """Register a kernel. Cython converts the `hyperparameters` struct to a dict in field order."""
    cdef RuleKernel kernel
    kernel.loops = Loops(
        <UpdateLoop>dispatch_loop[UpdateRule, float], <UpdateLoop>dispatch_loop[UpdateRule, double])
    kernel.compute_coefficients = <ComputeCoefficients>compute_coefficients
    kernel.traits = get_traits(rule)
    kernel_bytes = (<char*>&kernel)[:sizeof(kernel)]
    registered_kernels[name] = kernel_bytes, tuple(hyperparameters), states, scalar_states
    return 0


register_kernel("descent", <Descent*>NULL, <void*>compute_descent_coefficients, {}, (), ())
register_kernel(
    "ewma", <Ewma*>NULL, <void*>compute_ewma_coefficients, EwmaHyperparameters(0), (), ())
register_kernel(
    "momentum", <Momentum*>NULL, <void*>compute_momentum_coefficients,
    MomentumHyperparameters(0, 0, 0), ("velocity",), ())
register_kernel(
    "downhill_momentum", <Momentum*>NULL, <void*>compute_downhill_momentum_coefficients,
    MomentumHyperparameters(0, 0, 0), ("velocity",), ())
register_kernel(
    "rmsprop", <RMSProp*>NULL, <void*>compute_rmsprop_coefficients,
    RMSPropHyperparameters(0, 0, 0, 0, 0), ("square_avg", "velocity", "grad_avg"), ())
register_kernel(
    "adagrad", <Adagrad*>NULL, <void*>compute_adagrad_coefficients, AdagradHyperparameters(0, 0),
    ("square_sum",), ())
register_kernel(
    "adam", <Adam*>NULL, <void*>compute_adam_coefficients, AdamHyperparameters(0, 0, 0, 0),
    ("square_avg", "velocity", "max_square_avg"), ())
register_kernel(
    "radam", <Adam*>NULL, <void*>compute_radam_coefficients, RAdamHyperparameters(0, 0, 0, 0, 0),
    ("square_avg", "velocity", "max_square_avg"), ())
register_kernel(
    "adadelta", <Adadelta*>NULL, <void*>compute_adadelta_coefficients,
    AdadeltaHyperparameters(0, 0), ("square_avg", "step_square_avg"), ())
register_kernel(
    "adamax", <Adamax*>NULL, <void*>compute_adamax_coefficients, AdamHyperparameters(0, 0, 0, 0),
    ("max_abs", "velocity"), ())
register_kernel(
    "nadam", <NAdam*>NULL, <void*>compute_nadam_coefficients, NAdamHyperparameters(0, 0, 0, 0, 0),
    ("square_avg", "velocity"), ())
register_kernel(
    "running_nadam", <NAdam*>NULL, <void*>compute_running_nadam_coefficients,
    NAdamHyperparameters(0, 0, 0, 0, 0), ("square_avg", "velocity"), ("mu_product",))
register_kernel(
    "lion", <Lion*>NULL, <void*>compute_lion_coefficients, LionHyperparameters(0, 0), ("velocity",),
    ())
register_kernel(
    "schedule_free", <ScheduleFree*>NULL, <void*>compute_schedule_free_coefficients,
    ScheduleFreeHyperparameters(0, 0, 0, 0, 0, 0), ("square_avg", "offset", "last_weights"),
    ("lr_square_sum", "peak_lr", "last_beta1"))
