# Executes tasks tile by tile on the thread pool. It reads no Python object, and cannot fail.


# Thread autotuning: decides whether waking the workers speeds up a recurring job.
#
# The job's own duration is not enough: a worker also takes a core from BLAS, and leaves weights in
# the wrong core's cache for the forward pass. So a trial alternates blocks of jobs with and without
# workers, and compares the intervals between job starts.

cdef enum:
    DEFAULT_WAKE_COST = 4 << 20  # bytes accessed, from which a new job starts with workers
    BLOCK_LENGTH = 4  # jobs; the first is not timed, as it moves the weights between caches
    PAIR_COUNT = 5  # of blocks in a trial
    MIN_TRIAL_INTERVAL = 64  # jobs between trials; doubles while the decision is unchanged
    MAX_TRIAL_INTERVAL = 2048

# In seconds. A job, or a burst of jobs, of this duration outweighs the cost of waking workers.
cdef double LONG_DURATION = 400e-6

cdef struct ThreadTuner:
    Py_ssize_t cost  # of the job that was tuned
    bint wakes
    int trial_interval
    int step_index  # negative between trials; counts from 0 during a trial
    double start_time, duration  # of the last job
    double savings[PAIR_COUNT]  # the time that waking saved in each pair of blocks


cdef inline bint should_wake(ThreadTuner* tuner, Py_ssize_t cost, double now) noexcept nogil:
    if not tuner.cost // 2 < cost < tuner.cost * 2:
        tuner.cost, tuner.wakes, tuner.duration = cost, cost >= DEFAULT_WAKE_COST, 0
        tuner.trial_interval, tuner.step_index = MIN_TRIAL_INTERVAL, -MIN_TRIAL_INTERVAL
    if tuner.step_index >= 0 and tuner.step_index % BLOCK_LENGTH:
        tuner.savings[tuner.step_index // (2 * BLOCK_LENGTH)] += (now - tuner.start_time) * (
            -1 if should_wake_in_trial(tuner.step_index) else 1)
    tuner.start_time = now
    tuner.step_index += 1
    if tuner.step_index == 0 and tuner.wakes and tuner.duration > LONG_DURATION:
        tuner.step_index = -MIN_TRIAL_INTERVAL
    elif tuner.step_index == 0:
        memset(tuner.savings, 0, sizeof(tuner.savings))
    elif tuner.step_index == 2 * BLOCK_LENGTH * PAIR_COUNT:
        finish_trial(tuner)
    return should_wake_in_trial(tuner.step_index) if tuner.step_index >= 0 else tuner.wakes


cdef inline bint should_wake_in_trial(int step_index) noexcept nogil:
    return step_index // BLOCK_LENGTH % 2


cdef void finish_trial(ThreadTuner* tuner) noexcept nogil:
    """Decide by a vote of the block pairs, so that one timing outlier has no effect."""
    cdef int pair, win_count = 0
    for pair in range(PAIR_COUNT):
        win_count += tuner.savings[pair] > 0
    cdef bint wakes = win_count >= PAIR_COUNT - 1 - tuner.wakes
    tuner.trial_interval = min(2 * tuner.trial_interval,
                               MAX_TRIAL_INTERVAL) if wakes == tuner.wakes else MIN_TRIAL_INTERVAL
    tuner.wakes, tuner.step_index = wakes, -tuner.trial_interval


def simulate_thread_tuner(Py_ssize_t cost, int job_count, period):
    """Run the tuner on a mock clock, for tests.

    `period(job, wakes)` returns the time until the next job.
    """
    cdef ThreadTuner tuner
    cdef double now = 0
    memset(&tuner, 0, sizeof(tuner))
    decisions = []
    for job in range(job_count):
        decisions.append(should_wake(&tuner, cost, now))
        now += period(job, decisions[-1])
    return decisions


# The thread count of a job.

ctypedef void (*Work)(void* context, Py_ssize_t chunk, int thread_index) noexcept nogil

# How a job is partitioned. Its cost is the number of bytes that it accesses.
cdef struct WorkPartition:
    Py_ssize_t cost
    Py_ssize_t chunk_count
    int thread_count


cdef extern from "pool.h" namespace "pool" nogil:
    const int MAX_THREADS

    cppclass Pool:
        long generation
        atomic[int] max_threads
        void run(
            Work work, void* context, Py_ssize_t chunk_count, int thread_count, bint is_reversed)
        void set_affinity(vector[int] cpus)
        void begin_step()
        void end_step()

    cppclass Burst:
        double start_time, end_time
        bint is_reversed

    Pool& get_instance() except +
    Burst& get_thread_burst()
    double get_time()


# In bytes accessed.
cdef enum:
    MIN_PARALLEL_COST = 256 << 10  # if a worker is awake; a smaller job also keeps the GIL
    SMALL_CHUNK = 128 << 10
    LARGE_CHUNK = 1 << 20
    CHUNKS_PER_THREAD = 16
    MAX_CACHED_COST = 32 << 20

cdef Pool* pool = &get_instance()
cdef double MAX_BURST_GAP = 12e-6  # seconds between jobs


def set_num_threads(n):
    """Set the maximum number of threads that a step may use, for the whole process.

    Parameters
    ----------
    n : int
        Thread count, including the calling thread. A value above 256 is reduced to 256.

    Raises
    ------
    ValueError
        If `n` is less than 1.

    Examples
    --------
    >>> previous = fastopt.get_num_threads()
    >>> fastopt.set_num_threads(1)
    >>> fastopt.get_num_threads()
    1
    >>> fastopt.set_num_threads(previous)
    """
    count = operator.index(n)
    if count < 1:
        raise ValueError(f"the number of threads must be 1 or more, not {n!r}")
    pool.max_threads.store(min(count, MAX_THREADS))


def get_num_threads():
    """Return the maximum number of threads that a step may use.

    Returns
    -------
    int
        Thread count, including the calling thread.

    Examples
    --------
    >>> fastopt.get_num_threads() >= 1
    True
    """
    return pool.max_threads.load()


def set_worker_affinity(cpus):
    """Set the CPU affinity of the workers, independently of the calling thread's."""
    pool.set_affinity(cpus)


cdef inline WorkPartition partition_work(Py_ssize_t cost) noexcept:
    if cost < MIN_PARALLEL_COST:
        return WorkPartition(cost, 1, 1)
    # Dispatching to n threads takes time ∝ n and their work ∝ cost / n, so the best n is ∝ √cost.
    cdef int thread_count = <int>min(
        max(sqrt(<double>(cost // MIN_PARALLEL_COST)), 2), pool.max_threads.load())
    cdef Py_ssize_t thread_cost = cost // thread_count
    cdef Py_ssize_t chunk_cost = min(
        max(thread_cost // CHUNKS_PER_THREAD, SMALL_CHUNK), LARGE_CHUNK)
    return WorkPartition(cost, max(thread_cost // chunk_cost, 1) * thread_count, thread_count)


cdef inline bint is_in_long_burst(Burst* burst, double now, Py_ssize_t cost) noexcept nogil:
    # A large job evicts Python's cached data.
    if now - burst.end_time > MAX_BURST_GAP + cost * 1e-12:
        burst.start_time = now
    return now - burst.start_time > LONG_DURATION


cdef inline int get_prefetch_distance(Py_ssize_t cost) noexcept:
    """Return how many bytes ahead to prefetch the weights for writing.

    Between steps, BLAS reads the weights on every core, and a store must wait for those copies to
    be invalidated. Prefetching saves up to a third of the time, but adds as much if no other core
    has a copy.
    """
    if cost < MIN_PARALLEL_COST or is_in_long_burst(&get_thread_burst(), get_time(), cost):
        return 0
    return 2048


cdef inline void run_on_pool(
        Work work, void* context, WorkPartition partition, ThreadTuner* tuner) noexcept nogil:
    """Release the GIL, if it is held and the job is large."""
    if partition.cost < MIN_PARALLEL_COST:
        work(context, 0, 0)
        return
    cdef Burst* burst = &get_thread_burst()
    cdef double start = get_time()
    # During a long burst of jobs the workers never sleep, so using them costs almost nothing.
    cdef bint is_awake = is_in_long_burst(burst, start, partition.cost)
    cdef bint uses_workers = is_awake or should_wake(tuner, partition.cost, start)
    # Reverse the traversal order, as the data that the last job accessed last is still cached. If
    # the job exceeds the cache, the cache retains the first part instead, and reversing costs up to
    # 20%.
    burst.is_reversed = partition.cost < MAX_CACHED_COST and not burst.is_reversed
    pool.begin_step()  # with the GIL held, so that no other thread can fork first
    with nogil:
        pool.run(work, context, partition.chunk_count,
                 partition.thread_count if uses_workers else 1, burst.is_reversed)
        pool.end_step()
        burst.end_time = get_time()
    if not is_awake:
        tuner.duration = burst.end_time - start


cdef inline void run_serial(Work work, void* context, Py_ssize_t cost) noexcept:
    """Run on the calling thread, and release the GIL if the job is large."""
    if cost < MIN_PARALLEL_COST:
        work(context, 0, 0)
        return
    pool.begin_step()
    with nogil:
        work(context, 0, 0)
        pool.end_step()


cdef void run_on_all_threads(Work work, void* context, Py_ssize_t chunk_count) noexcept:
    """Run on all threads without the GIL. Each chunk must be large enough to justify a thread."""
    pool.begin_step()
    with nogil:
        pool.run(work, context, chunk_count, <int>min(chunk_count, pool.max_threads.load()), False)
        pool.end_step()


cdef void run_in_parallel(
        Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil:
    """Run chunks from within a job. They run serially if that job occupies the pool."""
    pool.run(work, context, chunk_count, <int>min(chunk_count, thread_count), True)


# Runs one tile of any layout: copy to the staging buffers, run the kernel, copy back.

cdef struct Tile:
    const Task* task
    Py_ssize_t run_size
    Py_ssize_t extents[MAX_AXES]
    char* origins[ROLE_COUNT]


cdef double run_strided_tile(
        const Task* task, const Coefficients* c, Py_ssize_t tile_index,
        char* scratch) noexcept nogil:
    cdef Tile tile
    locate_tile(&tile, task, tile_index)
    return process_tile(&tile, c, scratch)


cdef Py_ssize_t locate_tile(Tile* tile, const Task* task, Py_ssize_t tile_index) noexcept nogil:
    """Position `tile` on every axis but the first, and return its index on the first axis."""
    cdef const Axis* axis
    cdef Py_ssize_t start
    cdef int a, role
    tile.task, tile.origins = task, <char**>task.data
    tile.run_size = tile.extents[0] = 1
    for a in range(<int>task.axes.size() - 1, 0, -1):
        axis, start = task.axes.const_data() + a, 0
        if axis.tile_count > 1:
            start = tile_index % axis.tile_count * axis.tile_length
            tile_index //= axis.tile_count
            for role in range(ROLE_COUNT):
                tile.origins[role] += start * axis.strides[role]
        tile.extents[a] = min(axis.tile_length, axis.length - start)
        if a >= task.run_axis:
            tile.run_size *= tile.extents[a]
    return tile_index


cdef double process_tile(const Tile* tile, const Coefficients* c, char* scratch) noexcept nogil:
    cdef const Task* task = tile.task
    cdef char* data[ROLE_COUNT]
    cdef size_t offset = 0  # the arrays' offset in a cache line, so that one peel loop aligns all
    cdef int role
    if task.staged_roles:
        for role in range(ROLE_COUNT):
            if has_role(task.roles & ~task.staged_roles, role) and task.dtypes[role] == task.dtype:
                offset = <size_t>tile.origins[role] % CACHE_LINE
    for role in range(ROLE_COUNT):
        data[role] = tile.origins[role]
        if has_role(task.staged_roles, role):
            data[role] = scratch + offset
            scratch += task.buffer_size
            copy_operand(tile, 1, role, tile.origins[role], data[role], False)
    cdef double result = run_kernel_over_axes(tile, c, 1, data)
    for role in range(ROLE_COUNT):
        if task.kind == UPDATE and has_role(task.staged_roles, role) and role != GRAD:
            copy_operand(tile, 1, role, tile.origins[role], data[role], True)
    return result


cdef void copy_operand(const Tile* tile, int a, int role, char* data, char* buffer,
                       bint is_write_back) noexcept nogil:
    """Copy an operand's axes from `a` on to its buffer, or from it if `is_write_back`."""
    cdef const Task* task = tile.task
    cdef const Axis* axes = task.axes.const_data()
    cdef Dtype dtype = get_staged_dtype(task, role)
    cdef int last = task.axes.size() - 1, transpose_axis = task.transpose_axis
    cdef int itemsize = get_itemsize(dtype)
    cdef StridedView array_plane, buffer_plane
    cdef Py_ssize_t i
    if a == last:
        array_plane = StridedView(
            data, axes[transpose_axis].strides[role], axes[a].strides[role], task.dtypes[role])
        buffer_plane = StridedView(
            buffer, axes[transpose_axis].buffer_stride * itemsize, itemsize, dtype)
        if is_write_back:
            array_plane, buffer_plane = buffer_plane, array_plane
        kernels.copy(buffer_plane, array_plane, tile.extents[transpose_axis], tile.extents[last])
        return
    for i in range(1 if a == transpose_axis else tile.extents[a]):
        copy_operand(tile, a + 1, role, data + i * axes[a].strides[role],
                     buffer + i * axes[a].buffer_stride * itemsize, is_write_back)


cdef double run_kernel_over_axes(
        const Tile* tile, const Coefficients* c, int a, char** data) noexcept nogil:
    """Run the kernel over the axes from `a` on."""
    cdef const Task* task = tile.task
    if a == task.run_axis:
        return run_kernel(task, c, data, tile.run_size)
    cdef const Axis* axis = task.axes.const_data() + a
    cdef Py_ssize_t strides[ROLE_COUNT]
    cdef char* inner[ROLE_COUNT]
    cdef double total = 0, result
    cdef Py_ssize_t _
    cdef int role
    for role in range(ROLE_COUNT):
        inner[role], strides[role] = data[role], axis.strides[role]
        if has_role(task.staged_roles, role):
            strides[role] = axis.buffer_stride * get_itemsize(get_staged_dtype(task, role))
    for _ in range(tile.extents[a]):
        result = run_kernel_over_axes(tile, c, a + 1, inner)
        total = hypot(total, result) if result else total
        for role in range(ROLE_COUNT):
            inner[role] += strides[role]
    return total


cdef inline double run_kernel(
        const Task* task, const Coefficients* c, char** data, Py_ssize_t size) noexcept nogil:
    if task.kind == NORM:
        return kernels.norm(data[<int>GRAD], size, task.dtype, c.options | task.options, c.k)
    return update_contiguous(c, data, size, task.dtype, task.options)


# A job is one pass over many tasks, with a single call to the pool.


cdef enum:
    TASK_OVERHEAD = 256  # in bytes accessed
    SCRATCH_PADDING = 32 << 10  # keeps hardware prefetching out of the next thread's scratch


@cython.final
cdef class Job:
    """Fill `tasks`, then call `prepare`, which allocates the memory that `run` needs."""

    cdef vector[Task] tasks  # one for each parameter
    cdef const Coefficients* scalars
    cdef WorkPartition partition
    cdef Py_ssize_t scratch_size
    cdef vector[char] scratch, flags
    cdef vector[double] norms
    cdef ThreadTuner tuner
    cdef bint keeps_subnormals
    cdef bint has_nonfinite  # whether the last run encountered NaN or infinity

    cdef int prepare(self) except -1:
        cdef Py_ssize_t cost = 0, tile_count = 0, norms = 0
        cdef Task* task
        cdef size_t i
        self.scratch_size = 0
        for i in range(self.tasks.size()):
            task = &self.tasks[i]
            task.cost_offset, task.tile_offset = cost, tile_count
            if task.tile_count:
                # Tiles are assigned to chunks by cost, so one of zero cost would never run.
                task.tile_cost = max(task.tile_cost, 1)
                cost += TASK_OVERHEAD + task.tile_count * task.tile_cost
                tile_count += task.tile_count
                norms = tile_count if task.kind == NORM else 0
                self.scratch_size = max(self.scratch_size, task.scratch_size)
        self.norms.resize(norms)
        return self.repartition(cost)

    cdef int repartition(self, Py_ssize_t cost) except -1:
        """Partition the work for the current thread limit."""
        cdef WorkPartition partition = partition_work(cost)
        if (partition.cost != self.partition.cost
                or partition.thread_count != self.partition.thread_count):
            self.partition = partition  # a needless write would invalidate the workers' caches
        if self.scratch_size:
            self.scratch.resize((self.scratch_size + SCRATCH_PADDING) * partition.thread_count
                                - SCRATCH_PADDING + CACHE_LINE)
        # Each thread has its own flags, so that no two threads write to the same one.
        self.flags.resize(self.tasks.size() * partition.thread_count)
        return 0

    cdef void run(self, const Coefficients* scalars) noexcept nogil:
        cdef char has_any_flag = False, flag
        if self.has_nonfinite:
            memset(self.flags.data(), 0, self.flags.size())
        if self.scalars != scalars:
            self.scalars = scalars
        run_on_pool(run_job_chunk, <void*>self, self.partition, &self.tuner)
        for flag in self.flags:
            has_any_flag |= flag
        if self.has_nonfinite != has_any_flag:
            self.has_nonfinite = has_any_flag

    cdef list list_nonfinite_tasks(self):
        cdef size_t i
        return sorted({i % self.tasks.size() for i in range(self.flags.size()) if self.flags[i]})

    cdef inline double compute_norm(self) noexcept:
        return combine_norms(self.norms.data(), self.norms.size())

    cdef inline double compute_task_norm(self, size_t i) noexcept:
        return combine_norms(
            self.norms.data() + self.tasks[i].tile_offset, self.tasks[i].tile_count)

    cdef void run_chunk(self, Py_ssize_t chunk, int thread_index) noexcept nogil:
        """Run the tiles that begin within this chunk's range of the job's cost."""
        cdef Py_ssize_t count = self.tasks.size(), i = 0, stop = count, middle
        cdef Py_ssize_t chunk_cost = self.partition.cost, low, high
        cdef Task* task
        cdef bint has_nonfinite
        if self.partition.chunk_count > 1:
            chunk_cost = chunk_cost // self.partition.chunk_count + 1
        low, high = chunk * chunk_cost, (chunk + 1) * chunk_cost
        while stop - i > 1 and low > 0:
            middle = (i + stop) // 2
            if self.tasks[middle].cost_offset <= low:
                i = middle
            else:
                stop = middle
        while i < count and self.tasks[i].cost_offset < high:
            task = &self.tasks[i]
            if (task.tile_count and task.run_tile == NULL and task.kind != NORM
                    and low <= task.cost_offset <= high - task.tile_count * task.tile_cost):
                has_nonfinite = update_contiguous(  # the whole array is in this chunk
                    self.scalars + task.scalars_row, task.data, task.size, task.dtype, task.options)
            else:
                has_nonfinite = run_tiles(self, task, low, high, thread_index)
            if has_nonfinite:
                self.flags[thread_index * count + i] = True
            i += 1


cdef double combine_norms(const double* norms, Py_ssize_t count) noexcept:
    """Combine the norms of tiles in fixed point, so that the result is independent of their order.
    """
    cdef double max_norm = 0, nonfinite = 0, square
    cdef uint64_t integer_sum = 0, fraction_sum = 0, integer_part
    cdef Py_ssize_t i
    if count == 1:
        return norms[0]
    for i in range(count):
        max_norm = max(max_norm, norms[i])
        if not isfinite(norms[i]):
            nonfinite += norms[i]
    if nonfinite != 0 or max_norm == 0:
        return nonfinite
    for i in range(count):
        square = (norms[i] / max_norm) * (norms[i] / max_norm) * 2.0 ** 32
        integer_part = <uint64_t>square
        integer_sum += integer_part
        fraction_sum += <uint64_t>((square - integer_part) * 2.0 ** 32)
    return max_norm * sqrt((integer_sum + fraction_sum / 2.0 ** 32) / 2.0 ** 32)


cdef bint run_tiles(Job job, const Task* task, Py_ssize_t low, Py_ssize_t high,
                    int thread_index) noexcept nogil:
    """Run the tiles in the cost range [low, high). Return whether any value was not finite."""
    cdef Py_ssize_t tile = count_tiles_before(task, low), stop = count_tiles_before(task, high)
    cdef Py_ssize_t tile_count = 1
    cdef const Coefficients* c = job.scalars + task.scalars_row
    cdef char* scratch = job.scratch.data()
    cdef bint has_nonfinite = False
    cdef double result
    if task.scratch_size:
        scratch += -<size_t>scratch % CACHE_LINE
        scratch += thread_index * (job.scratch_size + SCRATCH_PADDING)
    while tile < stop:
        if task.run_tile:
            result = task.run_tile(task, c, tile, scratch)
        else:
            tile_count = 1 if task.kind == NORM else stop - tile
            result = run_flat_tiles(task, c, tile, tile_count)
        if task.kind == NORM:
            job.norms[task.tile_offset + tile] = result
            result = not isfinite(result)
        has_nonfinite |= result != 0
        tile += tile_count
    return has_nonfinite


cdef inline Py_ssize_t count_tiles_before(const Task* task, Py_ssize_t cost) noexcept nogil:
    cost -= task.cost_offset
    if cost <= 0:
        return 0
    if cost >= task.tile_count * task.tile_cost:
        return task.tile_count
    return (cost + task.tile_cost - 1) // task.tile_cost


cdef inline double run_flat_tiles(
        const Task* task, const Coefficients* c, Py_ssize_t first,
        Py_ssize_t tile_count) noexcept nogil:
    cdef Py_ssize_t start = first * get_flat_tile_size(task.kind)
    cdef Py_ssize_t size = min(tile_count * get_flat_tile_size(task.kind), task.size - start)
    cdef char* data[ROLE_COUNT]
    cdef int role
    for role in range(ROLE_COUNT):
        data[role] = task.data[role]
        if has_role(task.roles, role):
            data[role] += start * get_itemsize(task.dtypes[role])
    return run_kernel(task, c, data, size)


cdef void run_job_chunk(void* job, Py_ssize_t chunk, int thread_index) noexcept nogil:
    # Subnormal state can slow a core tenfold, and zero gradients decay every moment to subnormals.
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    if (<Job>job).keeps_subnormals:
        set_float_mode(IEEE_MODE)
    (<Job>job).run_chunk(chunk, thread_index)
    set_float_mode(mode)
