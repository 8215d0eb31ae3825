# The message with which ranks check that they agree. It can also carry small gradients.
#
# It uses the dissemination algorithm: in round k, each rank receives from the rank at distance
# 2**k. Unlike a collective, that lets an exiting rank send its messages in advance.

# A message's tag is the most severe outcome that its sender has seen so far.
cpdef enum:
    SAME
    DIFFERENT
    EXITED

cdef enum:
    HEADER_BYTES = 64  # keeps the payload aligned
    # Every receive accepts this much, as a rank that disagrees may send a message of any size.
    MAX_MESSAGE_BYTES = 1 << 20
    MAX_SHARED_BYTES = 1 << 22
    # Beyond what an allreduce sends; about what a link transfers in the round trips that are saved.
    MAX_EXTRA_BYTES = 1 << 15

# What is compared. A cached step fills all fields but `digest`, and other calls only that.
cdef struct Header:
    uint64_t digest, instance_number, steps, checksum
    double lr, current_lr, grad_scale

cdef object ANY_TAG = MPI.ANY_TAG, BYTE = MPI.BYTE
EXIT_TIMEOUT_SECONDS = 0.5


def compute_max_payload_bytes(rank_count, is_shared):
    """Return the size up to which every rank reads every payload, in place of an allreduce."""
    limit = MAX_SHARED_BYTES if is_shared else 2 * MAX_MESSAGE_BYTES // rank_count - HEADER_BYTES
    if rank_count > 2:
        # Per payload byte, a rank receives P − 1 bytes here, and 2·(P − 1)/P in an allreduce.
        limit = min(limit, MAX_EXTRA_BYTES * rank_count // ((rank_count - 1) * (rank_count - 2)))
    return max(limit - limit % HEADER_BYTES, 0)


@cython.final
cdef class SharedSlots:
    """Shared memory with two payload slots for each rank of a host, which are used alternately.

    A rank that has completed the next exchange knows that all ranks have read the previous slot.
    """

    cdef readonly object window
    cdef char* data
    cdef Py_ssize_t slot_bytes, parity

    def __init__(self, comm, Py_ssize_t slot_bytes):
        total_bytes = 2 * comm.size * slot_bytes
        self.window = MPI.Win.Allocate_shared(total_bytes if comm.rank == 0 else 0, 1, comm=comm)
        self.data = <char*><size_t>self.window.Shared_query(0)[0].address
        self.slot_bytes = slot_bytes

    cdef inline char* get_slot(self, Py_ssize_t rank) noexcept:
        return self.data + (2 * rank + self.parity) * self.slot_bytes


@cython.final
cdef class Exchange:
    """Compares the ranks' headers, and gives each rank the payloads of all.

    Within a host, the payloads go through `SharedSlots`, and the headers order the accesses.
    Otherwise they follow the headers, by Bruck's allgather: block k of the buffer receives the
    header and payload of the rank k before this one.
    """

    cdef readonly cnp.ndarray payload
    cdef Header* header
    cdef SharedSlots slots  # or None
    cdef Py_ssize_t block_bytes, rank, rank_count
    cdef list rounds
    cdef object channel, comm, status
    cdef bint sends_payload

    def __init__(self, channel, Py_ssize_t payload_bytes):
        self.channel, self.rank, self.rank_count = channel, channel.rank, channel.size
        self.comm = channel.comm
        self.status, self.block_bytes = MPI.Status(), HEADER_BYTES + payload_bytes
        self.slots = channel.shared_slots if payload_bytes else None
        self.sends_payload = payload_bytes > 0 and self.slots is None
        block_count = self.rank_count if self.sends_payload else 1
        cdef cnp.ndarray memory = np.empty(
            block_count * self.block_bytes + MAX_MESSAGE_BYTES + HEADER_BYTES, np.uint8)
        memory = memory[-<size_t>memory.data % HEADER_BYTES:]
        memory[:self.block_bytes] = 0
        self.header, self.payload = <Header*>memory.data, memory[HEADER_BYTES:self.block_bytes]
        self.rounds = []
        for target, source in channel.peers:
            send_bytes, offset = sizeof(Header), self.block_bytes
            if self.sends_payload:
                distance = (target - self.rank) % self.rank_count
                send_bytes = min(distance, self.rank_count - distance) * self.block_bytes
                offset = distance * self.block_bytes
            outgoing = (MPI.buffer(memory[:send_bytes]), BYTE)
            incoming = (MPI.buffer(memory[offset:offset + MAX_MESSAGE_BYTES]), BYTE)
            self.rounds.append((outgoing, target, incoming, source, offset))

    def compare_digest(self, uint64_t digest):
        """Send the whole payload, and return whether all ranks pass the same `digest`."""
        self.stage(self.payload, self.payload)
        memset(self.header, 0, sizeof(Header))
        self.header.digest = digest
        return self.compare_headers()

    cdef inline void stage(self, cnp.ndarray view, cnp.ndarray source) noexcept:
        """Send the C-contiguous `source` as this view of `payload`. The two may be one array."""
        cdef char* target = view.data
        if self.slots is not None:
            target = self.slots.get_slot(self.rank) + (view.data - self.payload.data)
        if target != source.data:
            memcpy(target, source.data, cnp.PyArray_NBYTES(source))

    cdef bint compare_headers(self) except -1:
        """Return whether all ranks have the same header. Raise if one has exited."""
        cdef int outcome = SAME
        cdef Py_ssize_t offset
        cdef list requests = []
        if self.channel.has_exited_peer:
            self.channel.raise_peer_exited(self)
        for outgoing, target, incoming, source, offset in self.rounds:
            if self.sends_payload:  # a blocking send could wait forever for an exited target
                requests.append(self.comm.Isend(outgoing, target, outcome))
                self.comm.Recv(incoming, source, ANY_TAG, self.status)
            else:
                self.comm.Sendrecv(
                    outgoing, target, outcome, incoming, source, ANY_TAG, self.status)
            outcome = max(outcome, <int>self.status.tag)
            if outcome == SAME and memcmp(<char*>self.header + offset, self.header, sizeof(Header)):
                outcome = DIFFERENT
            if outcome == EXITED and self.status.Get_count() == 0:
                self.channel.exited_sources.add(source)
        if outcome == EXITED:
            abandon_sends(requests)
            self.channel.raise_peer_exited(self)
        for request in requests:
            request.Wait()
        return outcome == SAME

    cpdef sum_payloads(self, list arrays):
        """Replace each of these views of `payload` with its sum over the gathered payloads.

        The terms are added in rank order, so that every rank computes the same bits.
        """
        cdef cnp.ndarray array
        cdef char* first
        cdef char* second
        cdef Py_ssize_t offset, rank
        if self.slots is None and self.rank > 1:  # the partial sums overwrite this rank's term
            memcpy(self.get_payload(self.rank), self.payload.data, self.payload.shape[0])
        for array in arrays:
            offset = array.data - self.payload.data
            first = self.get_payload(0) + offset
            for rank in range(1, self.rank_count):
                second = self.get_payload(rank) + offset
                if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT:
                    add_arrays(<float*>array.data, <float*>first, <float*>second, array.shape[0])
                else:
                    add_arrays(<double*>array.data, <double*>first, <double*>second, array.shape[0])
                first = array.data
        if self.slots is not None:
            self.slots.parity ^= 1

    cdef inline char* get_payload(self, Py_ssize_t rank) noexcept:
        if self.slots is not None:
            return self.slots.get_slot(rank)
        if rank == self.rank and rank > 1:
            return self.payload.data + self.rank_count * self.block_bytes  # a copy
        return self.payload.data + (
            (self.rank + self.rank_count - rank) % self.rank_count * self.block_bytes)


cdef void add_arrays(floating* out, floating* a, floating* b, Py_ssize_t size) noexcept:
    """`out` may be `a` or `b`."""
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = a[i] + b[i]


cdef int abandon_sends(list requests) except -1:
    """A large send to a rank that has exited never completes, but the other ranks need theirs."""
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    for request in requests:
        while not request.Test():
            if time.monotonic() > deadline:
                request.Free()
                break
    return 0
