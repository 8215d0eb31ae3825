# Types and constants that the engine shares with the kernel modules.

from libc.stdint cimport uint64_t


# Real dtypes in order of increasing width, followed by the complex dtypes.
cdef enum Dtype:
    UNSUPPORTED
    BFLOAT16  # for state only
    FLOAT16  # for gradients only
    FLOAT32
    FLOAT64
    COMPLEX = 8
    COMPLEX_BFLOAT16 = COMPLEX | BFLOAT16
    COMPLEX64 = COMPLEX | FLOAT32
    COMPLEX128 = COMPLEX | FLOAT64

cdef inline Dtype get_real_dtype(Dtype dtype) noexcept nogil:
    return <Dtype>(dtype & ~COMPLEX)

cdef inline int count_components(Dtype dtype) noexcept nogil:
    return 2 if dtype & COMPLEX else 1

cdef inline Dtype promote_to_double(Dtype dtype) noexcept nogil:
    return <Dtype>(dtype & COMPLEX | FLOAT64)

cdef inline int get_itemsize(Dtype dtype) noexcept nogil:
    cdef Dtype part = get_real_dtype(dtype)
    return count_components(dtype) * (8 if part == FLOAT64 else 4 if part == FLOAT32 else 2)

cdef enum:
    CACHE_LINE = 64

cdef inline Py_ssize_t round_up_to_cache_line(Py_ssize_t size) noexcept nogil:
    """Round `size` up to a multiple of CACHE_LINE."""
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE

cdef inline char* align_to_cache_line(char* memory) noexcept nogil:
    """Round the address `memory` up to a multiple of CACHE_LINE."""
    return memory + -<size_t>memory % CACHE_LINE

cdef inline char* allocate_from_arena(char** memory, Py_ssize_t size) noexcept nogil:
    """Allocate `size` bytes from the arena pointer `memory[0]`, and advance that pointer."""
    cdef char* block = memory[0]
    memory[0] += round_up_to_cache_line(size)
    return block

# Operand indices of an update. Each update rule names its own state arrays.
cdef enum:
    PARAM
    GRAD
    FIRST_STATE
    SECOND_STATE
    THIRD_STATE
    ROLE_COUNT

cdef enum:
    MAX_HYPERPARAMETERS = 6  # per kernel
    MAX_SCALAR_STATES = 3  # per parameter

# Indices of an update's coefficients. Suffix 1 is the first moment, and suffix 2 the second.
cdef enum:
    LR
    EPS
    BETA1
    GAIN1
    ONE_MINUS_BETA1  # 1 − β
    BETA2
    GAIN2
    GRAD_WEIGHT  # in an update that interpolates between gradient and velocity
    VELOCITY_WEIGHT  # schedule-free: the coefficient of the offset
    ITERATE_WEIGHT  # schedule-free: the weight of this step in the parameter average
    EDIT_GAIN  # schedule-free: β₁ / (1 − β₁), the change of the offset per edit of the weight
    WARMUP_FACTOR  # schedule-free: the warm-up factor, from 0 to 1
    GRAD_MULTIPLIER
    CLAMP_LIMIT
    POST_CLAMP_MULTIPLIER
    PENALTY  # λ, under L2 decay
    DECAY  # −lr·λ, under decoupled decay
    DITHER  # an integer below 2¹⁶, added to a state's bits before truncation to bfloat16
    PREFETCH_DISTANCE  # the prefetch distance for the parameter, in bytes; 0 disables prefetching
    ALLOW_NONFINITE  # 1 to store NaN and infinity, as NumPy does; 0 to skip such elements
    COEFFICIENT_COUNT

# Option flags of an update.
cdef enum:
    HAS_FIRST = 1 << FIRST_STATE
    HAS_SECOND = 1 << SECOND_STATE
    HAS_THIRD = 1 << THIRD_STATE
    HAS_STATE = HAS_FIRST | HAS_SECOND | HAS_THIRD
    EPS_OUTSIDE = 1 << 5
    NESTEROV = 1 << 6
    BETA1_NEAR_ONE = 1 << 7  # β is so near 1 that rounding it would change 1 − β
    BETA2_NEAR_ONE = 1 << 8
    SCALED = 1 << 9  # multiply the gradient by SCALE, which is 1 if the flag is clear
    CLAMPED = 1 << 10  # clamp the gradient to ±LIMIT, and then multiply it by SHRINK
    PENALIZED = 1 << 11
    DECAYED = 1 << 12
    PROPAGATE_INFINITY = 1 << 13  # for a norm: propagate an infinite gradient even if it is clamped
    FLOAT64_GRADIENT = 1 << 14  # convert a float64 gradient for a float32 parameter in the loop
    BFLOAT16_STATE = 1 << 15
    UNRECTIFIED = 1 << 16  # omit the division by the second moment, in RAdam's first steps

cdef inline bint has_role(int roles, int role) noexcept nogil:
    """Return whether the bit mask `roles`, or the HAS_STATE part of the options, has `role`."""
    return roles >> role & 1

# The elementwise loop of one update rule and one dtype.
ctypedef bint (*UpdateLoop)(
    void* rule, char** data, Py_ssize_t size, int options, const double* k) noexcept nogil

cdef struct Loops:
    UpdateLoop float32
    UpdateLoop float64

cdef struct Coefficients

# Applies the learning rate to the result of a `ComputeCoefficients`.
ctypedef void (*ApplyLr)(Coefficients* c, double lr) noexcept nogil

# The inputs of one step of one parameter, other than the arrays.
cdef struct Coefficients:
    Loops loops
    int options
    double k[COEFFICIENT_COUNT]
    double sparse_dither  # replaces DITHER when only some rows are updated
    double scalar_states[MAX_SCALAR_STATES]
    ApplyLr apply_lr  # NULL if the learning rate only multiplies `LR` and DECAY
    double eps  # the specified or default ε; 0 if the update rule has none
    double negligible_square  # a second-moment term below this is negligible relative to ε

# Computes the coefficients of step `t` for lr = 1. `hyperparameters` is in the kernel's order.
ctypedef void (*ComputeCoefficients)(
        const double* hyperparameters, double t, Coefficients* c) noexcept nogil

# Static properties of an update rule. Each int field is a mask of option flags.
cdef struct Traits:
    int states  # states that are always present
    int optional_states
    int exact_states  # states that keep the parameter's dtype under BFLOAT_STATE
    int bounded_states  # states that are finite if the parameter and the other states are
    int default_options  # other flags that are set in the most specialized loop
    int dual_option  # a flag for which both values have a fully specialized loop
    int common_option  # the next most common flag
    bint is_noop_on_zero_grad  # whether a zero gradient changes nothing, except for weight decay

cdef struct RuleKernel:
    Loops loops
    ComputeCoefficients compute_coefficients
    Traits traits

cdef inline bint update_contiguous(
        const Coefficients* c, char** data, Py_ssize_t size, Dtype dtype,
        int options) noexcept nogil:
    """Update `size` contiguous elements, and return whether any result was not finite."""
    cdef UpdateLoop loop = c.loops.float32 if get_real_dtype(dtype) == FLOAT32 else c.loops.float64
    return loop(NULL, data, size * count_components(dtype), c.options | options, c.k)

# A 2-D view, with strides in bytes.
cdef struct StridedView:
    char* data
    Py_ssize_t row  # the stride between rows
    Py_ssize_t column  # the stride between columns
    Dtype dtype

cdef enum:
    STRIP = 48  # a factor is packed as [strip][batch][STRIP]. Every vector width divides it.
    PANEL = 6  # the number of rows in one register tile of a product
    STREAMS = 3  # arrays that are prefetched during a product: the parameter and two states

cdef inline size_t get_packed_offset(size_t index, Py_ssize_t depth) noexcept nogil:
    """Return the offset of element `index` of the first sample in a packed factor."""
    return index // STRIP * STRIP * depth + index % STRIP

# An array to prefetch, because the update that follows the product writes it.
cdef struct Stream:
    const char* data
    Py_ssize_t stride  # between rows, in bytes
    Py_ssize_t itemsize

# A block of left.T @ right. `row` is a multiple of `PANEL`, and `column` of `STRIP`.
cdef struct Block:
    const char* left
    const char* right
    Py_ssize_t depth
    Py_ssize_t row, rows
    Py_ssize_t column, columns
    Py_ssize_t stride  # of the result's rows, in elements
    const Stream* streams  # NULL, or `STREAMS` arrays with as many rows as the block

cdef enum Activation:
    IDENTITY
    LOGISTIC
    TANH
    RELU

cdef enum:
    MAX_VECTOR_BYTES = 64  # bytes

# A hidden layer's buffers for one batch. Each row has `stride` elements, and its size in bytes is a
# multiple of `MAX_VECTOR_BYTES`.
cdef struct HiddenLayer:
    char* outputs  # shape (samples, stride)
    char* deltas  # shape (samples, stride)
    char* biases  # shape (stride,)
    char* bias_gradients  # shape (stride,)
    Py_ssize_t samples, stride
    Activation activation
    Dtype dtype

cdef struct Kernels:
    # Returns the L2 norm of `size` contiguous elements, after scaling and clamping.
    double (*norm)(
        char* data, Py_ssize_t size, Dtype dtype, int options, const double* k) noexcept nogil
    # Copies a block, and converts it if the dtypes differ.
    void (*copy)(
        StridedView target, StridedView source, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil
    # total += x, by Kahan summation with the running error in `compensation`.
    void (*accumulate)(
        char* total, char* compensation, const char* x, Py_ssize_t size, Dtype dtype) noexcept nogil
    # table[indices[i]] += rows[i], for `count` rows of `width` contiguous elements. `compensation`
    # has the table's shape and enables Kahan summation, or is NULL.
    void (*add_rows)(
        char* table, char* compensation, const Py_ssize_t* indices, const char* rows,
        Py_ssize_t count, Py_ssize_t width, Dtype dtype) noexcept nogil
    # Convert `size` contiguous elements of state from and to bfloat16.
    void (*load_bfloat16_state)(
        char* values, const char* stored, Py_ssize_t size, Dtype dtype) noexcept nogil
    void (*store_bfloat16_state)(
        char* stored, const char* values, Py_ssize_t size, Dtype dtype,
        double dither) noexcept nogil
    # Computes `block`. Writes a multiple of `PANEL` rows, and up to `STRIP` elements past the last.
    void (*multiply)(char* out, const Block* block, Dtype dtype) noexcept nogil
    int max_fused_batch_size  # the largest batch size at which that is faster than BLAS
    # Prefetches `size` bytes.
    void (*prefetch_range)(const char* data, Py_ssize_t size) noexcept nogil
    # out = left @ right, for factors that fit in the cache. `out` and `right` have contiguous rows.
    void (*multiply_small)(
        StridedView out, StridedView left, StridedView right, Py_ssize_t rows, Py_ssize_t depth,
        Py_ssize_t columns) noexcept nogil
    # out += left @ right, under the same conditions.
    void (*multiply_add_small)(
        StridedView out, StridedView left, StridedView right, Py_ssize_t rows, Py_ssize_t depth,
        Py_ssize_t columns) noexcept nogil
    int small_product_row_bytes  # the width of one register tile of `multiply_small`
    # outputs = activation(outputs + biases)
    void (*activate)(const HiddenLayer* units) noexcept nogil
    # deltas *= the activation's derivative, and bias_gradients = deltas.sum(axis=0). If `column` is
    # not NULL, deltas is first set to outer(column, row).
    void (*backpropagate)(
        const HiddenLayer* units, const char* column, const char* row) noexcept nogil

cdef extern from "float_mode.h" nogil:
    const uint64_t IEEE_MODE
    const uint64_t FLUSHING_MODE
    uint64_t swap_float_mode(uint64_t mode)
    void set_float_mode(uint64_t mode)
