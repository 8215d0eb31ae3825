# A checksum of the weights that is cheap enough for the ranks to compare at every step.

cdef enum:
    PARTITION_COUNT = 16  # a power of two
    MIN_BLOCK_BYTES = 64  # a cache line
    MAX_BLOCK_BYTES = 4096  # a page: spreads a partition over the array, with sequential reads


@cython.final
cdef class ReplicaChecksum:
    """Covers one partition of each array that the last step updated, rotating at each step.

    Arrays that are never updated, such as running statistics, may differ between ranks.
    """

    cdef readonly list ever_stepped
    cdef list stepped
    cdef dict row_indices
    cdef size_t step_count
    cdef size_t[::1] param_step_counts  # each selects its array's partition

    def __init__(self, Py_ssize_t param_count):
        self.param_step_counts = np.zeros(param_count, np.uintp)
        self.ever_stepped, self.stepped = [], []

    cpdef record_step(self, list stepped, dict row_indices):
        """`row_indices` has the updated rows of each parameter with `Rows`. It may be None."""
        cdef Py_ssize_t index
        self.step_count += 1
        for index in stepped:
            self.param_step_counts[index] += 1
        if stepped is not self.stepped:
            self.ever_stepped = sorted({*self.ever_stepped, *stepped})
        self.stepped, self.row_indices = stepped, row_indices

    cpdef uint64_t compute(self, list weights) except? 1:
        """The result depends on the arrays' memory layouts."""
        cdef uint64_t total = 0
        cdef Py_ssize_t index
        cdef size_t step_count
        if self.step_count & (self.step_count - 1) == 0:  # at powers of two, also read idle arrays
            for index in self.ever_stepped:
                total = 3 * total + hash_array(weights[index], 0, 1)
            return total
        for index in self.stepped:
            step_count = self.param_step_counts[index]
            if self.row_indices and index in self.row_indices:
                # One partition of a table can be far larger than the rows that a step updates.
                rows = select_partition(np.concatenate(self.row_indices[index]), step_count,
                                        PARTITION_COUNT)
                total = 3 * total + hash_array(weights[index][rows], 0, 1)
            else:
                total = 3 * total + hash_array(weights[index], step_count, PARTITION_COUNT)
        return total


cdef select_partition(array, size_t step_count, size_t partition_count):
    cdef size_t period = min(partition_count, <size_t>max(len(array), 1))
    return array[step_count % period::period]


cdef inline uint64_t hash_array(
        cnp.ndarray array, size_t step_count, size_t partition_count) except? 1:
    if cnp.PyArray_ISONESEGMENT(array):
        return hash_partition(array, step_count, partition_count)
    rows = select_partition(array, step_count, partition_count)
    return hash_partition(cnp.PyArray_NewCopy(rows, cnp.NPY_CORDER), 0, 1)


cdef inline uint64_t hash_partition(
        cnp.ndarray array, size_t step_count, size_t partition_count) noexcept:
    """A partition is every `period`-th block. A small array has fewer, some of them empty."""
    cdef size_t size = cnp.PyArray_ITEMSIZE(array), block = MIN_BLOCK_BYTES, period = 1
    cdef int axis
    for axis in range(array.ndim):
        size *= array.shape[axis]
    while period < partition_count and period * block < size:
        period *= 2
    while block < MAX_BLOCK_BYTES and period * block < size:
        block *= 2
    cdef uint64_t total = 0
    cdef size_t start = (step_count & (period - 1)) * block
    while start < size:
        total = 3 * total + hash_words(array.data + start, min(block, size - start) // 4)
        start += period * block
    return total


cdef inline uint64_t hash_words(const char* data, size_t count) noexcept:
    """Each word has its own odd weight, so changes do not cancel. Unlike a CRC, it vectorizes."""
    cdef uint64_t total = 0
    cdef uint32_t word, weight = 1
    cdef size_t i
    for i in range(count):
        memcpy(&word, data + 4 * i, 4)
        weight += 0x9E3779B6U
        total += <uint64_t>word * weight
    return total
