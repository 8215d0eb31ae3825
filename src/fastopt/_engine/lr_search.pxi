# The learning rate of a step, and the arithmetic of lr="auto". docs/auto-rate.md explains the
# search, and benchmarks/learning evaluates its constants.

cdef double UNSEARCHED_LR = 2e-4  # until the first non-zero gradient
cdef double LR_WARMUP_FRACTION = 0.05  # of `total_steps`, for a numeric learning rate
WARMUP_FRACTION = LR_WARMUP_FRACTION  # the same, for Python

# The schedule of the search, in steps.
cdef double SEARCH_FRACTION = 0.6, MAX_SEARCH_STEPS = 400
cdef double REFERENCE_LENGTH = 500  # of the run that the upper bound is stated for
cdef double DECAY_STEPS = 100, AVERAGED_DECAY_STEPS = 600  # without `total_steps`
cdef double LIMIT_GROWTH = 20  # logarithmic, over the rest of a run whose length was changed
cdef enum:
    DENSE_MEASUREMENT_STEPS = 16
    MEASUREMENT_INTERVAL = 4  # after those

# Of both searches.
cdef double ZERO_WEIGHT_SCALE = 0.85  # assumed for a model of zeros
cdef double SENSITIVE_SCALE_RATIO = 0.02  # below it, a few small weights set the weight scale
cdef double MIN_LR_RATIO = 0.001  # to the weight scale, without `total_steps`
cdef double AVERAGING_WEIGHT = 0.27  # of the latest measurement

# Of the displacement-based search. A ratio is a learning rate divided by the named length.
cdef double INITIAL_RATIO = 0.055  # to a small weight
cdef double SCALE_EXPONENT = 0.36  # of an array's weight scale, relative to the model's
cdef double GAIN = 0.53, GAIN_HALF_LIFE = 9.5, GAIN_EXPONENT = 1.7  # in measurements
cdef double DECREASE_VOTE = 0.63, OWN_VOTE_WEIGHT = 0.6
cdef double MIN_DISTANCE_RATIO = 9
cdef double MAX_WEIGHT_RATIO = 0.4, MAX_DISTANCE_RATIO = 1.2, ALIGNMENT_BONUS = 1.1
cdef double BOUND_WARMUP_FRACTION = 0.21, LENGTH_EXPONENT = 0.4
cdef double OVERSHOOT_PER_DISTANCE = 0.5, OVERSHOOT_PER_WEIGHT = 0.05  # which halves the lr
cdef double MAX_OVERSHOOT_DIVISOR = 4  # so that the weights can still return
cdef double MAX_SCALE_RATIO = 1e6
cdef double SCALE_PER_DISTANCE = 20  # for a model that has outgrown its initial weights

# Of the hypergradient search. A length is a step's, divided by the weight scale or the distance.
cdef double INITIAL_STEP_LENGTH = 0.001, MAX_STEP_LENGTH = 0.1
cdef double DIVERGENCE_GROWTH = 3  # of the gradient over its mean, against the last update
cdef double TARGET_LENGTH_PER_WEIGHT = 0.001, TARGET_LENGTH_PER_DISTANCE = 0.1
cdef double HYPERGRADIENT_GAIN = 0.5, HYPERGRADIENT_HALF_LIFE = 20, HYPERGRADIENT_LENGTH = 100


# The state of the search that all parameters share. Checkpoints store these field names.
cdef struct Search:
    bint is_started, is_finished
    double lr  # the geometric mean of the parameters' own, weighted by their sizes
    double upper_bound, min_lr
    double step_count, measurement_count
    double weight_scale  # the typical magnitude of the initial weights
    double mean_descent, max_gradient, distance, alignment
    double mean_gradient, mean_update_size  # for the hypergradient search
    double total_steps  # as of the last step, or 0 for None
    double lr_limit  # since a change of `total_steps`, or 0 for none

# Estimates of sums over weights w with gradients g, initial values w₀ and last measured values w′.
cdef struct StepStatistics:
    double descent  # Σ g·(w₀ − w)
    double update_descent  # Σ g·(w′ − w)
    double update_size  # Σ |g|·|w′ − w|
    double gradient_size  # Σ |g|

cdef struct StepLr:
    double value  # before the upper bound and any `lr_scale`
    double maximum


cdef inline double compute_param_lr(StepLr lr, int lr_level) noexcept:
    return min(lr.value * exp2(lr_level / 2.0) if lr_level else lr.value, lr.maximum)


cdef inline int compute_lr_level(ParamSearch param, double search_lr) noexcept:
    """Round to a power of √2, so that parameters can share their rows of scalars."""
    if param is None or param.fields.lr == search_lr:
        return 0
    return <int>floor(2 * (log2(param.fields.lr) - log2(search_lr)) + 0.5)


cdef inline StepLr compute_step_lr(
        StepOptions options, const Search* search, long long steps) except *:
    if options.is_auto:
        return compute_auto_lr(options, search, steps)
    lr = options.lr.get()
    if type(lr) is float:
        return StepLr(<double>lr * compute_schedule_factor(options, steps), INFINITY)
    return StepLr(ANY_NONNEGATIVE.read("the lr from the schedule", lr(steps)), INFINITY)


cdef inline double compute_schedule_factor(StepOptions options, long long steps) noexcept:
    """Return what `total_steps` multiplies a numeric learning rate by."""
    cdef double total = options.total_steps.number
    if total == INFINITY:
        return 1
    cdef double taken = min(<double>steps, total - 1), warmup = LR_WARMUP_FRACTION * total
    if options.warmup_steps is not None and options.warmup_steps.number > 0:
        return (total - taken) / total
    return min((taken + 1) / warmup, (total - taken) / (total - warmup), 1.0)


cdef StepLr compute_auto_lr(StepOptions options, const Search* search, long long steps) noexcept:
    cdef double lr = search.lr if search.is_started else UNSEARCHED_LR
    cdef double total = options.total_steps.number, max_lr = options.max_lr.number
    cdef double value = decay_lr(options, search, lr, total, steps)
    cdef double maximum = decay_lr(options, search, max_lr, total, steps)
    cdef double factor = min(get_lr_limit(options, search, steps) / min(value, maximum), 1.0)
    return StepLr(factor * value, factor * maximum)


cdef inline double decay_lr(StepOptions options, const Search* search, double lr, double total,
                            long long steps) noexcept:
    """Decay linearly over `total` steps, or without a known length toward `min_lr`."""
    if total != INFINITY:
        return lr * ((total - min(<double>steps, total - 1)) / total)
    if options.lr_factor == 0:
        return lr
    cdef double divisor = 1 + search.step_count / DECAY_STEPS
    if options.averages_weights:
        divisor = sqrt(1 + search.step_count / AVERAGED_DECAY_STEPS)
    return max(lr / divisor, min(lr, search.min_lr))


cdef inline double get_lr_limit(
        StepOptions options, const Search* search, long long steps) noexcept:
    """After a change of `total_steps`, the learning rate continues from its last value."""
    cdef double limit = search.lr_limit or INFINITY, last_total = search.total_steps or INFINITY
    if not search.is_started or last_total == options.total_steps.number:
        return limit
    cdef double lr = min(search.lr, options.max_lr.number)
    return min(limit, decay_lr(options, search, lr, last_total, steps))


cdef inline void advance_lr_limit(StepOptions options, Search* search, long long steps) noexcept:
    """Raise the limit gradually, and remove it once it has no effect."""
    cdef double limit = get_lr_limit(options, search, steps), total = options.total_steps.number
    search.total_steps = 0 if total == INFINITY else total
    cdef double remaining = REFERENCE_LENGTH if total == INFINITY else total - steps
    limit *= 1 + LIMIT_GROWTH / max(remaining, REFERENCE_LENGTH / 10)
    search.lr_limit = limit if limit < search.lr else 0


cdef inline double get_run_length(StepOptions options) noexcept:
    cdef double total = options.total_steps.number
    return 2 * REFERENCE_LENGTH if total == INFINITY else total


cdef inline double get_search_length(StepOptions options) noexcept:
    return min(SEARCH_FRACTION * get_run_length(options), MAX_SEARCH_STEPS)


cdef inline bint is_measurement_due(const ParamSearchFields* param, StepOptions options) noexcept:
    if param.is_finished:
        return False
    if options.lr_factor == 0 or param.step_count < DENSE_MEASUREMENT_STEPS:
        return True
    return <long long>param.step_count % MEASUREMENT_INTERVAL == 0


cdef inline double clamp(double x, double low, double high) noexcept:
    return min(max(x, low), high)


cdef inline void update_distance(
        double* mean_descent, double* max_gradient, double* distance, const StepStatistics* sums,
        double measurement_count) noexcept:
    """Estimate how far the weights have moved downhill, up to their real displacement."""
    cdef double weight = max(AVERAGING_WEIGHT, 1 / (measurement_count + 1))
    mean_descent[0] += weight * (sums.descent - mean_descent[0])
    max_gradient[0] = max(max_gradient[0], sums.gradient_size)
    if max_gradient[0] > 0:
        distance[0] = max(distance[0], mean_descent[0] / max_gradient[0])


# The displacement-based search, for optimizers whose step does not grow with the gradient.

cdef inline double compute_vote(const StepStatistics* sums) noexcept:
    """Return the direction in which the candidate learning rate should change."""
    if sums.descent >= 0:  # downhill leads away from the initial weights
        return 1
    return -DECREASE_VOTE if sums.update_descent < 0 else 0


cdef inline bint has_outgrown_initial_weights(const Search* search) noexcept:
    """If so, they were near zero, and the distance is the only scale."""
    return search.distance > search.weight_scale


cdef inline double estimate_scale(const Search* search) noexcept:
    """Return the typical magnitude that the trained weights are expected to have."""
    if not has_outgrown_initial_weights(search):
        return search.weight_scale
    return max(search.weight_scale, min(SCALE_PER_DISTANCE * search.distance, ZERO_WEIGHT_SCALE))


cdef void update_upper_bound(
        Search* search, const StepStatistics* sums, StepOptions options) noexcept:
    cdef double length = get_run_length(options)
    cdef double alignment = sums.update_descent / sums.update_size if sums.update_size else 0
    search.alignment += max(AVERAGING_WEIGHT, 1 / (search.measurement_count + 1)) * (
        alignment - search.alignment)
    cdef double warmup_steps = min(BOUND_WARMUP_FRACTION * length, MAX_SEARCH_STEPS)
    cdef double warmup = sqrt(min((search.step_count + 2) / warmup_steps, 1.0))
    cdef double length_factor = pow(REFERENCE_LENGTH / length, LENGTH_EXPONENT)
    cdef double from_weights = MAX_WEIGHT_RATIO * warmup * estimate_scale(search) * length_factor
    cdef double from_distance = MAX_DISTANCE_RATIO * search.distance * max(length_factor, 1.0)
    from_distance *= 1 + ALIGNMENT_BONUS * max(search.alignment, 0.0) ** 2
    # Under a constant gradient, the distance and the bound would raise each other to overflow.
    cdef double limit = MAX_SCALE_RATIO * max(search.weight_scale, ZERO_WEIGHT_SCALE)
    cdef double bound = min(max(from_weights, from_distance), limit)
    search.upper_bound = max(search.upper_bound, options.lr_factor * bound)


cdef inline double compute_overshoot_divisor(const Search* search) noexcept:
    """Damp the learning rate while downhill leads back toward the initial weights."""
    if search.mean_descent >= 0:
        return 1
    cdef double overshoot = -search.mean_descent / search.max_gradient
    cdef double tolerance = (
        OVERSHOOT_PER_DISTANCE * search.distance + OVERSHOOT_PER_WEIGHT * estimate_scale(search))
    return min(1 + overshoot / tolerance, MAX_OVERSHOOT_DIVISOR)


cdef void update_by_displacement(
        ParamSearchFields* param, const StepStatistics* sums, double model_vote,
        const Search* search) noexcept:
    cdef double vote = OWN_VOTE_WEIGHT * compute_vote(sums) + (1 - OWN_VOTE_WEIGHT) * model_vote
    cdef double gain = GAIN / (1 + pow(param.measurement_count / GAIN_HALF_LIFE, GAIN_EXPONENT))
    param.candidate_lr *= exp(gain * vote)
    update_distance(
        &param.mean_descent, &param.max_gradient, &param.distance, sums, param.measurement_count)
    cdef double lower_bound = MIN_DISTANCE_RATIO * param.distance
    if has_outgrown_initial_weights(search):
        lower_bound = max(lower_bound, MIN_DISTANCE_RATIO * search.distance)
    cdef double lr = min(max(param.candidate_lr, lower_bound), search.upper_bound)
    param.lr = param.scale_factor * lr / compute_overshoot_divisor(search)
    param.measurement_count += 1


# The hypergradient search, for optimizers such as SGD. They diverge just above the learning rate at
# which the gradient turns against the last update, so all parameters move toward that value.

cdef struct HypergradientChange:
    double vote  # positive to increase the learning rate
    double factor  # to apply at once


cdef inline double compute_divergence_factor(
        const Search* search, const StepStatistics* sums) noexcept:
    """Return 1, or less if the gradient has grown sharply and opposes the last update."""
    cdef double growth = sums.gradient_size / (search.mean_gradient or sums.gradient_size)
    cdef bint is_opposed = sums.update_descent < -sums.update_size / 2
    if is_opposed and DIVERGENCE_GROWTH < growth < INFINITY:
        return DIVERGENCE_GROWTH / 2 / growth
    return 1


cdef HypergradientChange compute_hypergradient_change(
        Search* search, const StepStatistics* sums) noexcept:
    cdef HypergradientChange change = HypergradientChange(
        vote=0, factor=compute_divergence_factor(search, sums))
    cdef double weight = max(0.1, 1 / (search.measurement_count + 1))
    search.mean_gradient += weight * (sums.gradient_size - search.mean_gradient)
    search.mean_update_size += weight * (sums.update_size - search.mean_update_size)
    # The limits let the means recover from one outlier.
    search.mean_gradient = min(search.mean_gradient, 10 * sums.gradient_size)
    search.mean_update_size = min(search.mean_update_size, 10 * sums.update_size)
    if sums.update_size == 0:  # the updates are lost in rounding
        change.vote = 1
        return change

    # A small gradient has a small vote, or it would outvote a few large ones.
    cdef double alignment = sums.update_descent / max(sums.update_size, search.mean_update_size)
    cdef double step_length = sums.update_size / sums.gradient_size
    cdef double target_length = TARGET_LENGTH_PER_WEIGHT * search.weight_scale
    target_length += TARGET_LENGTH_PER_DISTANCE * search.distance
    change.vote = alignment + 0.5 * clamp(log(target_length / step_length), 0, 1)
    cdef double max_length = MAX_STEP_LENGTH * max(search.weight_scale, search.distance)
    change.factor = min(change.factor, max_length / step_length)
    return change


cdef void update_by_hypergradient(
        ParamSearchFields* param, HypergradientChange change, double upper_bound) noexcept:
    cdef double age = param.measurement_count / HYPERGRADIENT_HALF_LIFE
    cdef double gain = HYPERGRADIENT_GAIN / (1 + age ** 2)
    param.candidate_lr *= change.factor * exp(gain * change.vote)
    param.measurement_count += 1 - 0.7 * clamp(change.vote, 0, 1)  # slower while it increases
    param.is_finished = param.measurement_count >= HYPERGRADIENT_LENGTH
    param.lr = min(param.candidate_lr * (0.5 if param.is_finished else 1), upper_bound)


def validate_search(dict fields not None):
    """Check the `Search` of a checkpoint."""
    cdef Search search = fields
    return validate_fields(fields, search)


def validate_param_search(dict fields not None):
    cdef ParamSearchFields param = fields
    return validate_fields(fields, param)


cdef dict validate_fields(dict given, dict parsed):
    if parsed.keys() != given.keys() or not all([isfinite(x) for x in parsed.values()]):
        raise ValueError(f"expected a finite number for each of {list(parsed)}")
    if not parsed["lr"] > 0:
        raise ValueError(f"expected a learning rate above 0, not {parsed['lr']}")
    return parsed


# The sample of one parameter, as the current arrays lay it out.
cdef struct Sample:
    vector[Point] points  # or empty, if they must be computed from the indices
    vector[Py_ssize_t] param_offsets, grad_offsets  # in bytes; the second may be empty too
    vector[double] weights, gradients  # before the step
    StepStatistics sums
    bint is_measured  # in this step
