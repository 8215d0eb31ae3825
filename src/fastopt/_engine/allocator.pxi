# A caching allocator for the arrays that NumPy creates in a custom optimizer's `direction`.
#
# A step frees the old state and the directions at once. malloc then returns that memory to the
# operating system, and the next step's page faults can take longer than its arithmetic. Blocks are
# also aligned to cache lines, which speeds up NumPy's vectorized loops.

cdef extern from *:
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept nogil
        void* (*calloc)(void* ctx, size_t count, size_t itemsize) noexcept nogil
        void* (*realloc)(void* ctx, void* data, size_t size) noexcept nogil
        void (*free)(void* ctx, void* data, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(handler)

# In bytes.
cdef enum:
    MIN_CACHED_BLOCK_SIZE = 16 << 10
    MAX_CACHE_SIZE = 64 << 20  # the most that glibc's malloc keeps, too
    BLOCK_PADDING = 2 * CACHE_LINE  # for the header and the alignment

# It is stored just before the data of each block.
cdef struct BlockHeader:
    void* allocation
    size_t size

cdef PyDataMemAllocator* numpy_allocator = &(<PyDataMem_Handler*>PyCapsule_GetPointer(
    <object>PyDataMem_DefaultHandler, "mem_handler")).allocator


@cython.final
cdef class BlockCache:
    """Freed blocks, oldest first. The handler's capsule owns it, and each array holds that."""

    cdef PyDataMem_Handler handler
    cdef vector[void*] blocks
    cdef size_t total_size
    cdef cython.pymutex lock

    def __cinit__(self):
        # So that `put` cannot fail.
        self.blocks.reserve(MAX_CACHE_SIZE // MIN_CACHED_BLOCK_SIZE + 1)

    def __dealloc__(self):
        cdef void* data
        for data in self.blocks:
            release_block(data)

    cdef void* take(self, size_t size) noexcept nogil:
        """Return the most recently freed block of this size, or NULL."""
        cdef void* data = NULL
        cdef Py_ssize_t i
        with self.lock:
            for i in range(<Py_ssize_t>self.blocks.size() - 1, -1, -1):
                if get_header(self.blocks[i]).size == size:
                    data = self.blocks[i]
                    self.blocks.erase(self.blocks.begin() + i)
                    self.total_size -= size
                    break
        return data

    cdef void put(self, void* data) noexcept nogil:
        with self.lock:
            self.blocks.push_back(data)
            self.total_size += get_header(data).size
            while self.total_size > MAX_CACHE_SIZE:
                self.total_size -= get_header(self.blocks.front()).size
                release_block(self.blocks.front())
                self.blocks.erase(self.blocks.begin())


cdef make_caching_handler():
    """Return a capsule for `PyDataMem_SetHandler`, with a cache of its own."""
    cdef BlockCache cache = BlockCache()
    strcpy(cache.handler.name, "fastopt_block_cache")
    cache.handler.version = 1
    cache.handler.allocator = PyDataMemAllocator(
        <void*>cache, allocate_block, allocate_zeroed_block, reallocate_block, free_block)
    capsule = PyCapsule_New(&cache.handler, "mem_handler", release_cache)
    Py_XINCREF(<PyObject*>cache)
    return capsule


cdef void release_cache(capsule) noexcept:
    cdef void* handler = PyCapsule_GetPointer(capsule, "mem_handler")
    Py_XDECREF(<PyObject*>(<PyDataMem_Handler*>handler).allocator.ctx)


cdef inline BlockHeader* get_header(void* data) noexcept nogil:
    return <BlockHeader*>data - 1


cdef inline bint is_cacheable(size_t size) noexcept nogil:
    return MIN_CACHED_BLOCK_SIZE <= size <= MAX_CACHE_SIZE


cdef inline void* make_block(void* allocation, size_t size) noexcept nogil:
    if allocation == NULL:
        return NULL
    cdef void* data = align_to_cache_line(<char*>allocation + sizeof(BlockHeader))
    get_header(data)[0] = BlockHeader(allocation, size)
    return data


cdef inline void release_block(void* data) noexcept nogil:
    cdef BlockHeader header = get_header(data)[0]
    numpy_allocator.free(numpy_allocator.ctx, header.allocation, header.size + BLOCK_PADDING)


cdef void* allocate_block(void* cache, size_t size) noexcept nogil:
    cdef void* data = (<BlockCache>cache).take(size) if is_cacheable(size) else NULL
    if data != NULL:
        return data
    return make_block(numpy_allocator.malloc(numpy_allocator.ctx, size + BLOCK_PADDING), size)


cdef void* allocate_zeroed_block(void* _cache, size_t count, size_t itemsize) noexcept nogil:
    cdef size_t size = count * itemsize
    return make_block(numpy_allocator.calloc(numpy_allocator.ctx, size + BLOCK_PADDING, 1), size)


cdef void* reallocate_block(void* cache, void* data, size_t size) noexcept nogil:
    cdef void* new_data = allocate_block(cache, size)
    if data != NULL and new_data != NULL:
        memcpy(new_data, data, min(size, get_header(data).size))
        free_block(cache, data, 0)
    return new_data


cdef void free_block(void* cache, void* data, size_t _size) noexcept nogil:
    if data != NULL and is_cacheable(get_header(data).size):
        (<BlockCache>cache).put(data)
    elif data != NULL:
        release_block(data)
