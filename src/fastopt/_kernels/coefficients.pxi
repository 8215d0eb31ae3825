# Computes each update rule's coefficients from its hyperparameters, in double precision.
#
# A struct lists the hyperparameters that a rule reads. A string is passed as its index in CHOICES,
# a bool as 0 or 1, and None as NaN. Coefficients are initialized to 0, except that `LR` is 1.

CHOICES = {
    "form": ("ewma", "sum", "scaled"),
    "eps_mode": ("inside", "outside", "hat"),
    "weighting": ("lr", "peak_lr"),
}
cdef enum:  # indices into the tuples of CHOICES
    EWMA_FORM = 0, SCALED_FORM = 2
    INSIDE_MODE = 0, HAT_MODE = 2
    BY_PEAK = 1

# Up to this β, rounding β to float32 changes 1 − β by a relative error of at most 3e-5.
cdef double NEAR_ONE_THRESHOLD = 1 - 2.0 ** -10

# Default ε for each `eps_mode`. Both values give the same lower bound on the divisor.
cdef struct DefaultEps:
    double inside, outside

cdef DefaultEps DEFAULT_EPS = DefaultEps(1e-16, 1e-8), ADAGRAD_EPS = DefaultEps(1e-20, 1e-10)


cdef inline void set_first_moment(Coefficients* out, double beta, double form) noexcept nogil:
    out.k[BETA1], out.k[ONE_MINUS_BETA1] = beta, 1 - beta
    out.k[GAIN1] = 1 - beta if form == EWMA_FORM else 1
    if beta > NEAR_ONE_THRESHOLD:
        out.options |= BETA1_NEAR_ONE
    if form == SCALED_FORM:
        out.apply_lr = apply_lr_to_gradient


cdef void apply_lr_to_gradient(Coefficients* out, double lr) noexcept nogil:
    out.k[GAIN1] *= lr
    out.k[DECAY] *= lr


cdef inline void set_eps(
        Coefficients* out, double eps, double eps_mode, DefaultEps defaults) noexcept nogil:
    if isnan(eps):
        eps = defaults.inside if eps_mode == INSIDE_MODE else defaults.outside
    out.k[EPS] = out.eps = out.negligible_square = eps
    if eps_mode != INSIDE_MODE:
        out.options |= EPS_OUTSIDE
        out.negligible_square = eps * eps


cdef inline void set_second_moment(
        Coefficients* out, double beta, double eps, double eps_mode) noexcept nogil:
    set_eps(out, eps, eps_mode, DEFAULT_EPS)
    out.k[BETA2], out.k[GAIN2] = beta, 1 - beta
    out.negligible_square *= 1 - beta
    if beta > NEAR_ONE_THRESHOLD:
        out.options |= BETA2_NEAR_ONE


cdef inline double compute_bias_correction(double beta, double t) noexcept nogil:
    """Return the bias correction 1 − βᵗ, without cancellation."""
    if beta == 0 or t * (1 - beta) > 40:  # 1 − βᵗ rounds to 1
        return 1
    cdef double exponent = t * log(beta)
    return 1 - exp(exponent) if exponent < -0.7 else -expm1(exponent)  # exp is faster


cdef inline void correct_second_moment(Coefficients* out, double eps_mode, double t) noexcept nogil:
    """With b = 1 − β₂ᵗ, √(s/b + ε) is √(s + εb)/√b, and √(s/b) + ε is (√s + ε√b)/√b."""
    cdef double b = compute_bias_correction(out.k[BETA2], t)
    out.k[LR] *= sqrt(b)
    if eps_mode != HAT_MODE:
        out.k[EPS] *= b if eps_mode == INSIDE_MODE else sqrt(b)


cdef void compute_descent_coefficients(
        const double* _hyper, double _t, Coefficients* _out) noexcept nogil:
    pass


cdef struct EwmaHyperparameters:
    double beta

cdef void compute_ewma_coefficients(
        const EwmaHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    set_first_moment(out, hyper.beta, EWMA_FORM)
    if hyper.beta >= 0.5:  # this form is exact if the average already equals the new value
        out.options |= BETA1_NEAR_ONE


cdef struct MomentumHyperparameters:
    double beta, form, nesterov

cdef void compute_momentum_coefficients(
        const MomentumHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    set_first_moment(out, hyper.beta, hyper.form)
    if hyper.nesterov:
        out.options |= NESTEROV


cdef void compute_downhill_momentum_coefficients(
        const MomentumHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    """Use scikit-learn's sign convention for the velocity: v = βv − lr·g; w += v."""
    compute_momentum_coefficients(hyper, t, out)
    out.k[GAIN1], out.k[LR] = -out.k[GAIN1], -1


cdef struct RMSPropHyperparameters:
    double beta, eps, eps_mode, momentum, form

cdef void compute_rmsprop_coefficients(
        const RMSPropHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    set_second_moment(out, hyper.beta, hyper.eps, hyper.eps_mode)
    if hyper.momentum:
        set_first_moment(out, hyper.momentum, hyper.form)


cdef struct AdagradHyperparameters:
    double eps, eps_mode

cdef void compute_adagrad_coefficients(
        const AdagradHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    set_eps(out, hyper.eps, hyper.eps_mode, ADAGRAD_EPS)


cdef struct AdadeltaHyperparameters:
    double beta, eps

cdef void compute_adadelta_coefficients(
        const AdadeltaHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    set_second_moment(out, hyper.beta, hyper.eps, INSIDE_MODE)


cdef struct AdamHyperparameters:
    double beta1, beta2, eps, eps_mode

cdef void compute_adam_coefficients(
        const AdamHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    set_first_moment(out, hyper.beta1, EWMA_FORM)
    set_second_moment(out, hyper.beta2, hyper.eps, hyper.eps_mode)
    correct_second_moment(out, hyper.eps_mode, t)
    out.k[LR] /= compute_bias_correction(hyper.beta1, t)


cdef void compute_adamax_coefficients(
        const AdamHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    set_first_moment(out, hyper.beta1, EWMA_FORM)
    set_eps(out, hyper.eps, hyper.eps_mode, DEFAULT_EPS)
    out.k[BETA2] = hyper.beta2
    out.k[LR] /= compute_bias_correction(hyper.beta1, t)


cdef struct NAdamHyperparameters:
    double beta1, beta2, eps, eps_mode, momentum_decay

cdef void compute_nadam_coefficients(
        const NAdamHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    # μ at step i is β₁(1 − deficit), and the product of μ up to step t is β₁ᵗ · ramp_product.
    cdef double ramp_decay = 0.96 ** hyper.momentum_decay, deficit = ramp_decay / 2
    cdef double ramp_product = 1, i = 1
    cdef double bias_correction = compute_bias_correction(hyper.beta1, t)
    cdef double power = 1 - bias_correction
    while i <= t and deficit > 1e-17 and ramp_product * power > 1e-17:
        ramp_product *= 1 - deficit
        deficit *= ramp_decay
        i += 1
    cdef double one_minus_product = bias_correction + power * (1 - ramp_product)

    set_nadam_weights(hyper, t, out, ramp_decay)
    correct_nadam_bias(out, one_minus_product)


cdef inline void set_nadam_weights(
        const NAdamHyperparameters* hyper, double t, Coefficients* out,
        double ramp_decay) noexcept nogil:
    """Set `GRAD_WEIGHT` to 1 − μₜ and `VELOCITY_WEIGHT` to μₜ₊₁, before bias correction."""
    cdef double deficit = 0.96 ** (t * hyper.momentum_decay) / 2
    out.k[GRAD_WEIGHT] = 1 - hyper.beta1 * (1 - deficit)
    out.k[VELOCITY_WEIGHT] = hyper.beta1 * (1 - deficit * ramp_decay)
    set_first_moment(out, hyper.beta1, EWMA_FORM)
    set_second_moment(out, hyper.beta2, hyper.eps, hyper.eps_mode)
    correct_second_moment(out, hyper.eps_mode, t)


cdef inline void correct_nadam_bias(Coefficients* out, double one_minus_product) noexcept nogil:
    cdef double next_mu = out.k[VELOCITY_WEIGHT]
    out.k[GRAD_WEIGHT] /= one_minus_product
    out.k[VELOCITY_WEIGHT] = next_mu / (1 - next_mu + next_mu * one_minus_product)


cdef enum:  # index into NAdam's scalar states
    MU_PRODUCT

cdef void compute_running_nadam_coefficients(
        const NAdamHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    """Keep a running product of μ, as PyTorch does, which matters if β₁ changes between steps."""
    set_nadam_weights(hyper, t, out, 0.96 ** hyper.momentum_decay)
    out.apply_lr = update_mu_product
    if t == 1:
        out.apply_lr = start_mu_product


cdef void start_mu_product(Coefficients* out, double lr) noexcept nogil:
    out.scalar_states[MU_PRODUCT] = 1
    update_mu_product(out, lr)


cdef void update_mu_product(Coefficients* out, double lr) noexcept nogil:
    out.scalar_states[MU_PRODUCT] *= 1 - out.k[GRAD_WEIGHT]
    correct_nadam_bias(out, 1 - out.scalar_states[MU_PRODUCT])
    out.k[LR] *= lr
    out.k[DECAY] *= lr


cdef inline double compute_langevin(double x) noexcept nogil:
    """Return coth x − 1/x for x <= 1, by its continued fraction."""
    cdef double divisor = 21
    cdef int odd
    for odd in range(19, 1, -2):
        divisor = odd + x * x / divisor
    return x / divisor


cdef inline double compute_sma_length(double beta, double t) noexcept nogil:
    """Return RAdam's ρ = (1 + β)/(1 − β) − 2tβᵗ/(1 − βᵗ)."""
    cdef double max_length = (1 + beta) / (1 - beta)
    if beta == 0 or t * (1 - beta) > 50:
        return max_length
    cdef double x = -log(beta)
    if t * x > 2:
        return max_length - 2 * t / expm1(t * x)
    # For small t, both terms are near 2/x. This form cancels that part analytically.
    return t + (compute_langevin(x / 2) - t * compute_langevin(t * x / 2))


cdef struct RAdamHyperparameters:
    double beta1, beta2, eps, eps_mode, threshold

cdef void compute_radam_coefficients(
        const RAdamHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    cdef double n = (1 + hyper.beta2) / (1 - hyper.beta2), rho = compute_sma_length(hyper.beta2, t)
    set_first_moment(out, hyper.beta1, EWMA_FORM)
    set_second_moment(out, hyper.beta2, hyper.eps, hyper.eps_mode)
    if rho > hyper.threshold:
        out.k[LR] = sqrt((rho - 4) * (rho - 2) * n / ((n - 4) * (n - 2) * rho))
        correct_second_moment(out, hyper.eps_mode, t)
    else:
        out.options |= UNRECTIFIED
    out.k[LR] /= compute_bias_correction(hyper.beta1, t)


cdef struct LionHyperparameters:
    double beta1, beta2

cdef void compute_lion_coefficients(
        const LionHyperparameters* hyper, double _t, Coefficients* out) noexcept nogil:
    out.k[VELOCITY_WEIGHT], out.k[GRAD_WEIGHT] = hyper.beta1, 1 - hyper.beta1
    set_first_moment(out, hyper.beta2, EWMA_FORM)


cdef struct ScheduleFreeHyperparameters:
    double beta1, beta2, eps, eps_mode, warmup_steps, weighting

cdef enum:  # indices into schedule-free's scalar states
    LR_SQUARE_SUM, PEAK_LR, LAST_BETA1

cdef void compute_schedule_free_coefficients(
        const ScheduleFreeHyperparameters* hyper, double t, Coefficients* out) noexcept nogil:
    set_second_moment(out, hyper.beta2, hyper.eps, hyper.eps_mode)
    correct_second_moment(out, hyper.eps_mode, t)
    out.k[BETA1] = hyper.beta1
    out.k[WARMUP_FACTOR] = t / hyper.warmup_steps if t < hyper.warmup_steps else 1
    if hyper.weighting == BY_PEAK:
        out.apply_lr = average_by_peak_lr
    else:
        out.apply_lr = average_by_lr


cdef inline void apply_schedule_free_lr(Coefficients* out, double lr, bint by_peak) noexcept nogil:
    lr *= out.k[WARMUP_FACTOR]
    out.k[LR] *= lr
    out.k[DECAY] *= lr
    out.scalar_states[PEAK_LR] = max(out.scalar_states[PEAK_LR], lr)
    cdef double weight = (out.scalar_states[PEAK_LR] if by_peak else lr) ** 2
    out.scalar_states[LR_SQUARE_SUM] += weight
    out.k[ITERATE_WEIGHT] = weight / out.scalar_states[LR_SQUARE_SUM] if weight else 0

    # The offset is β₁(z − x), so a change of β₁ rescales it and moves the parameter.
    cdef double last_beta1 = out.scalar_states[LAST_BETA1]
    cdef double beta1_ratio = out.k[BETA1] / last_beta1 if last_beta1 else 1
    cdef double averaging_weight = out.k[ITERATE_WEIGHT]
    out.k[VELOCITY_WEIGHT] = averaging_weight + (1 - averaging_weight) * (1 - beta1_ratio)
    out.k[EDIT_GAIN] = out.scalar_states[LAST_BETA1] / (1 - out.scalar_states[LAST_BETA1])
    out.scalar_states[LAST_BETA1] = out.k[BETA1]


cdef void average_by_lr(Coefficients* out, double lr) noexcept nogil:
    apply_schedule_free_lr(out, lr, False)


cdef void average_by_peak_lr(Coefficients* out, double lr) noexcept nogil:
    apply_schedule_free_lr(out, lr, True)
