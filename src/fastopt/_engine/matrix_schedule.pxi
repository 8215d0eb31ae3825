# Distributes the matrix stacks of a step over threads.
#
# Most stacks run concurrently, one per thread, and multiply on fastopt's own kernel. A stack that
# would leave the other threads idle runs exclusively instead, and is parallelized internally.
#
# BLAS and the kernel round differently, so the choice between them depends on shapes alone. No
# other choice here affects the result.

# In multiply-adds for one matrix. A matrix runs exclusively, on BLAS's threads, if it is large, or
# if it dominates the other matrices and BLAS can parallelize its products.
cdef double LARGE_MATRIX_COST = 1e9
cdef double MIN_DOMINANT_COST = 2.5e7
cdef double DOMINANT_COST_RATIO = 2  # to the total of the others

# Apple's BLAS uses a matrix coprocessor, which vector instructions cannot match.
cdef bint PREFERS_BLAS = sys.platform == "darwin"

cdef struct StackTask:
    PyObject* stack
    Py_ssize_t param_index
    double cost
    Py_ssize_t memory_size
    bint is_exclusive
    bint has_nonfinite
    # The arguments of `MatrixStack.step`.
    const Layout* operands
    const Coefficients* c
    PyObject* config
    double t
    char* memory


@cython.final
cdef class MatrixSchedule:
    """Call `prepare` when the stacks or the thread count change; `run` then cannot fail."""

    cdef vector[StackTask] tasks  # the concurrent ones first
    cdef Py_ssize_t concurrent_count
    cdef atomic[Py_ssize_t] next_task_index
    cdef WorkPartition partition  # of the concurrent tasks; a chunk is a thread's share
    cdef ThreadTuner tuner
    cdef int max_threads
    cdef double total_cost
    cdef cnp.ndarray memory  # it serves the concurrent tasks, and then each exclusive one
    cdef vector[Py_ssize_t] offsets  # into `memory`, for each chunk

    cdef int prepare(self, dict stacks) except -1:
        cdef MatrixStack stack
        cdef StackTask task
        memset(&task, 0, sizeof(task))
        self.max_threads, self.total_cost = pool.max_threads.load(), 0
        self.tasks.clear()
        for index, stack in stacks.items():
            task.stack, task.param_index = <PyObject*>stack, index
            task.cost = stack.count * stack.matrix_cost
            task.is_exclusive = stack.matrix_cost >= LARGE_MATRIX_COST or PREFERS_BLAS
            self.tasks.push_back(task)
            self.total_cost += task.cost
        sort(self.tasks.begin(), self.tasks.end(), costs_more)
        self.assign_threads()
        return self.allocate_workspaces()

    cdef void assign_threads(self) noexcept:
        """Choose the exclusive tasks. `tasks` must be sorted by decreasing cost."""
        cdef double concurrent_cost = 0, peer_count
        cdef StackTask* task
        cdef MatrixStack stack
        cdef size_t i
        for i in range(self.tasks.size()):
            if not self.tasks[i].is_exclusive:
                concurrent_cost += self.tasks[i].cost
        for i in range(self.tasks.size()):
            task, stack = &self.tasks[i], <MatrixStack>self.tasks[i].stack
            if (not task.is_exclusive and stack.count == 1 and task.cost >= MIN_DOMINANT_COST
                    and task.cost > DOMINANT_COST_RATIO * (concurrent_cost - task.cost)):
                task.is_exclusive = True
                concurrent_cost -= task.cost
            if task.is_exclusive:
                stack.set_threading(1, self.max_threads, PREFERS_BLAS or not stack.avoids_blas)

        # Divide a stack among the threads if it has more matrices than it has peers to run with.
        self.concurrent_count = 0
        for i in range(self.tasks.size()):
            task, stack = &self.tasks[i], <MatrixStack>self.tasks[i].stack
            if task.is_exclusive:
                continue
            peer_count = concurrent_cost / task.cost
            if task.cost >= DEFAULT_WAKE_COST and peer_count < min(
                    stack.count, 2 * self.max_threads):
                task.is_exclusive = True
                concurrent_cost -= task.cost
                stack.set_threading(<int>min(stack.count, self.max_threads), 1, False)
            else:
                self.concurrent_count += 1
                stack.set_threading(1, 1, False)
        # A multiply-add takes about as long as accessing one byte.
        self.partition = partition_work(<Py_ssize_t>concurrent_cost)
        self.partition.thread_count = <int>min(self.partition.thread_count, self.concurrent_count)
        self.partition.chunk_count = self.partition.thread_count

    cdef int allocate_workspaces(self) except -1:
        """Order the concurrent tasks by decreasing memory size, which also balances their costs.

        Each chunk's workspace then fits every task that it may claim if it fits its first one.
        """
        cdef Py_ssize_t total_size = 0, i
        for i in range(<Py_ssize_t>self.tasks.size()):
            self.tasks[i].memory_size = (<MatrixStack>self.tasks[i].stack).get_memory_size()
        sort(self.tasks.begin(), self.tasks.end(), runs_earlier)
        self.offsets.clear()
        for i in range(self.partition.chunk_count):
            self.offsets.push_back(total_size)
            total_size += self.tasks[i].memory_size
        for i in range(self.concurrent_count, <Py_ssize_t>self.tasks.size()):
            total_size = max(total_size, self.tasks[i].memory_size)
        return self.reserve_memory(total_size)

    cdef int reserve_memory(self, Py_ssize_t size) except -1:
        if self.memory is None or count_bytes(self.memory) < size + CACHE_LINE:
            self.memory = None  # free the old buffer first, to limit peak memory
            self.memory = np.empty(size + CACHE_LINE, np.uint8)
        return 0

    cdef void run(self) noexcept nogil:
        """The exclusive tasks run last, as BLAS's threads keep spinning after a product."""
        cdef size_t i
        if self.concurrent_count:
            self.next_task_index.store(self.partition.chunk_count)
            run_on_pool(run_concurrent_tasks, <void*>self, self.partition, &self.tuner)
        for i in range(self.concurrent_count, self.tasks.size()):
            self.run_task(i, 0)

    cdef inline void run_task(self, Py_ssize_t index, Py_ssize_t memory_offset) noexcept nogil:
        self.tasks[index].memory = self.get_memory(memory_offset)
        run_stack_task(&self.tasks[index], 0, 0)

    cdef inline char* get_memory(self, Py_ssize_t offset) noexcept nogil:
        return align_to_cache_line(self.memory.data) + offset


cdef void run_stack_task(void* context, Py_ssize_t _chunk, int _thread_index) noexcept nogil:
    cdef StackTask* task = <StackTask*>context
    cdef uint64_t mode = swap_float_mode(FLUSHING_MODE)
    task.has_nonfinite = (<MatrixStack>task.stack).step(
        task.operands, task.c, <KernelConfig>task.config, task.t, task.memory)
    set_float_mode(mode)


cdef bint costs_more(const StackTask& a, const StackTask& b) noexcept nogil:
    return a.cost > b.cost if a.cost != b.cost else a.param_index < b.param_index


cdef bint runs_earlier(const StackTask& a, const StackTask& b) noexcept nogil:
    if a.is_exclusive != b.is_exclusive:
        return b.is_exclusive
    return a.memory_size > b.memory_size if a.memory_size != b.memory_size else costs_more(a, b)


cdef void run_concurrent_tasks(void* schedule, Py_ssize_t chunk, int _thread_index) noexcept nogil:
    """Run task number `chunk`, then claim the next unclaimed task until none is left."""
    cdef Py_ssize_t i = chunk
    while i < (<MatrixSchedule>schedule).concurrent_count:
        (<MatrixSchedule>schedule).run_task(i, (<MatrixSchedule>schedule).offsets[chunk])
        i = (<MatrixSchedule>schedule).next_task_index.fetch_add(1)
