# Gradients that are computed tile by tile, and never stored whole.


# The gradient of some rows of a table, with duplicate indices summed.


cdef enum:
    PREFETCH_ROWS = 4  # the rows are scattered, so the hardware cannot prefetch them
    PREFETCH_BYTES = 512

# One unique row.
cdef struct Row:
    Py_ssize_t index
    const char* values  # its only term, or NULL if it has several
    Py_ssize_t sum_offset  # the offset of their sum in `sums`, followed by its Kahan compensation
    Py_ssize_t next_in_bucket  # a position in `rows`, or −1

# The data that the tile functions read.
cdef struct RowList:
    const Row* rows
    const char* sums
    Py_ssize_t width  # of a row, in elements
    Dtype dtype
    const Py_ssize_t* buckets  # for each bucket of rows, the position of its first row, or −1
    int bucket_bits  # a bucket covers 2**bucket_bits rows of the table


cdef inline const char* get_row_values(const RowList* row_list, Py_ssize_t position) noexcept nogil:
    cdef const Row* row = row_list.rows + position
    return row.values if row.values != NULL else row_list.sums + row.sum_offset


@cython.final
cdef class RowSums(Source):
    """Call `begin`, `add` for each term, and `finish`. An instance is reused between steps."""

    cdef vector[Row] rows
    cdef vector[char] sums
    cdef vector[Py_ssize_t] slots  # hash table by row index: a position plus 1, or 0 if empty
    cdef int slot_bits
    cdef vector[Py_ssize_t] buckets
    cdef RowList row_list
    cdef object terms  # keeps alive the arrays that `rows` points into
    cdef Layout virtual_layout  # the layout of the gradient in the tile functions
    cdef Py_ssize_t planned_count, planned_height

    cdef inline int begin(self, terms, Py_ssize_t expected_count, Py_ssize_t width, Dtype dtype,
                          bint is_lazy) except -1:
        if width != self.row_list.width or dtype != self.row_list.dtype or is_lazy != self.is_lazy:
            self.is_planned = False
        self.terms, self.is_lazy = terms, is_lazy
        self.row_list.width, self.row_list.dtype = width, dtype
        self.rows.clear()
        self.sums.clear()
        self.slot_bits = 1
        return self.rehash(min(expected_count, 1 << 14))

    cdef inline int add(self, cnp.ndarray indices, cnp.ndarray values) except -1:
        cdef const cnp.npy_intp* row_indices = <cnp.npy_intp*>indices.data
        cdef Py_ssize_t i, row_bytes = self.row_list.width * get_itemsize(self.row_list.dtype)
        cdef size_t slot
        for i in range(indices.shape[0]):
            slot = self.find_slot(row_indices[i])
            if self.slots[slot]:
                self.add_duplicate(&self.rows[self.slots[slot] - 1], values.data + i * row_bytes)
                continue
            self.rows.push_back(Row(row_indices[i], values.data + i * row_bytes, 0, -1))
            self.slots[slot] = self.rows.size()
            if 2 * self.rows.size() > self.slots.size():
                self.rehash(2 * self.rows.size())
        return 0

    cdef int add_duplicate(self, Row* row, const char* values) except -1:
        cdef Py_ssize_t row_bytes = self.row_list.width * get_itemsize(self.row_list.dtype)
        if row_bytes == 0:
            return 0
        if row.values != NULL:
            row.sum_offset = self.sums.size()
            self.sums.resize(row.sum_offset + 2 * row_bytes)
            memcpy(&self.sums[row.sum_offset], row.values, row_bytes)
            row.values = NULL
        kernels.accumulate(&self.sums[row.sum_offset], &self.sums[row.sum_offset + row_bytes],
                           values, self.row_list.width, self.row_list.dtype)
        return 0

    cdef inline void finish(self, Py_ssize_t height) noexcept:
        self.row_list.rows, self.row_list.sums = self.rows.data(), self.sums.data()
        if height != self.planned_height or <Py_ssize_t>self.rows.size() != self.planned_count:
            self.is_planned = False
        if not self.is_planned:
            self.buckets.clear()
        elif not self.buckets.empty():
            self.build_buckets()

    cdef inline int rehash(self, Py_ssize_t capacity) except -1:
        cdef size_t position
        while 1LL << self.slot_bits <= 2 * capacity + 1:
            self.slot_bits += 1
        self.slots.resize(1ULL << self.slot_bits)
        memset(self.slots.data(), 0, self.slots.size() * sizeof(Py_ssize_t))
        for position in range(self.rows.size()):
            self.slots[self.find_slot(self.rows[position].index)] = position + 1
        return 0

    cdef inline size_t find_slot(self, Py_ssize_t row_index) noexcept:
        cdef size_t slot = hash_integer(row_index) >> (64 - self.slot_bits)
        while self.slots[slot] and self.rows[self.slots[slot] - 1].index != row_index:
            slot = (slot + 1) & (self.slots.size() - 1)
        return slot

    cdef void build_buckets(self) noexcept:
        """Build the bucket lists, by which a tile of the whole table finds its rows."""
        cdef size_t position, bucket
        for bucket in range(self.buckets.size()):
            self.buckets[bucket] = -1
        for position in range(self.rows.size()):
            bucket = self.rows[position].index >> self.row_list.bucket_bits
            self.rows[position].next_in_bucket = self.buckets[bucket]
            self.buckets[bucket] = position

    cdef Py_ssize_t get_row_count(self) noexcept nogil:
        return self.rows.size()

    cdef Py_ssize_t get_row_index(self, Py_ssize_t position) noexcept nogil:
        return self.rows[position].index

    cdef void read_elements(self, double* values, const Point* points, Py_ssize_t count) noexcept:
        cdef Dtype dtype = self.row_list.dtype
        cdef Py_ssize_t j, offset, position
        for j in range(count):
            position = self.slots[self.find_slot(points[j].row)] - 1
            offset = points[j].column * get_itemsize(dtype)
            offset += points[j].part * get_itemsize(get_real_dtype(dtype))
            values[j] = 0
            if position >= 0 and points[j].part < count_components(dtype):
                values[j] = read_real(get_row_values(&self.row_list, position) + offset, dtype)

    cdef copy_row_values(self, tuple row_shape):
        cdef cnp.ndarray result = np.empty(
            (self.rows.size(), *row_shape), to_numpy_dtype(self.row_list.dtype))
        cdef size_t position, row_bytes = self.row_list.width * get_itemsize(self.row_list.dtype)
        for position in range(self.rows.size()):
            memcpy(result.data + position * row_bytes, get_row_values(&self.row_list, position),
                   row_bytes)
        return result

    cdef int plan(self, Task* task, Layout* operands) except -1:
        """Plan for a virtual C-contiguous gradient. The tile functions look up its values."""
        cdef Layout* grad = &operands[<int>GRAD]
        cdef bint by_rows = self.is_lazy or task.may_skip_zeros
        self.virtual_layout = self.layout
        self.planned_height, self.planned_count = self.layout.axes[0].length, self.rows.size()
        if by_rows:
            self.virtual_layout.axes[0].length = self.rows.size()
        make_contiguous(&self.virtual_layout, self.row_list.dtype if by_rows else task.dtype)
        swap(grad[0], self.virtual_layout)
        try:
            if grad.size == 0:
                plan_arrays(task, operands)
            elif by_rows:
                plan_strided(task, operands, BY_ROWS)
                task.run_tile = run_row_tile
            else:
                self.plan_whole_table(task, operands)
        finally:
            swap(grad[0], self.virtual_layout)
        task.source = &self.row_list
        return 0

    cdef int plan_whole_table(self, Task* task, Layout* operands) except -1:
        plan_strided(task, operands, IN_GRADIENT_ORDER)
        task.run_tile = run_table_tile
        task.scratch_size += TILE_SIZE * get_itemsize(task.dtype) + CACHE_LINE
        self.row_list.bucket_bits = 0
        while self.row_list.width << (self.row_list.bucket_bits + 1) <= TILE_SIZE // 2:
            self.row_list.bucket_bits += 1
        self.buckets.resize((self.planned_height >> self.row_list.bucket_bits) + 1)
        self.row_list.buckets = self.buckets.data()
        self.build_buckets()
        return 0


cdef double run_row_tile(
        const Task* task, const Coefficients* c, Py_ssize_t tile_index,
        char* scratch) noexcept nogil:
    cdef const RowList* row_list = <const RowList*>task.source
    cdef const Axis* axis = task.axes.const_data()
    cdef Tile tile
    cdef Py_ssize_t position = locate_tile(&tile, task,
                                           tile_index), prefetch_position = position + PREFETCH_ROWS
    cdef Py_ssize_t row_offset = tile.origins[<int>GRAD] - task.data[<int>GRAD], prefetch_row
    cdef int role
    for role in range(ROLE_COUNT):
        if role == GRAD or not has_role(task.roles, role):
            continue
        if prefetch_position < axis.length:
            prefetch_row = row_list.rows[prefetch_position].index
            kernels.prefetch_range(
                tile.origins[role] + prefetch_row * axis.strides[role],
                min(tile.run_size * get_itemsize(task.dtypes[role]), PREFETCH_BYTES))
        tile.origins[role] += row_list.rows[position].index * axis.strides[role]
    tile.origins[<int>GRAD] = <char*>get_row_values(row_list, position) + row_offset
    cdef Coefficients row_scalars
    if c.options & BFLOAT16_STATE:
        row_scalars = c[0]
        row_scalars.k[DITHER], c = c.sparse_dither, &row_scalars
    return process_tile(&tile, c, scratch)


cdef double run_table_tile(
        const Task* task, const Coefficients* c, Py_ssize_t tile_index,
        char* scratch) noexcept nogil:
    """Build this tile of the dense gradient in `scratch`, and run the kernel on it."""
    cdef const RowList* row_list = <const RowList*>task.source
    cdef Py_ssize_t itemsize = get_itemsize(task.dtype), size = 1, width = row_list.width
    cdef Tile tile
    cdef size_t a
    locate_tile(&tile, task, tile_index)
    for a in range(task.axes.size()):
        size *= tile.extents[a]
    # In elements of the whole gradient.
    cdef Py_ssize_t start = (tile.origins[<int>GRAD] - task.data[<int>GRAD]) // itemsize
    cdef Py_ssize_t stop = start + size, row_start, low, high, bucket, position
    cdef const char* values

    cdef char* part = scratch + task.staging_size + <size_t>tile.origins[<int>PARAM] % CACHE_LINE
    memset(part, 0, size * itemsize)
    for bucket in range(start // width >> row_list.bucket_bits,
                        ((stop - 1) // width >> row_list.bucket_bits) + 1):
        position = row_list.buckets[bucket]
        while position >= 0:
            row_start = row_list.rows[position].index * width
            low, high = max(start, row_start), min(stop, row_start + width)
            if low < high:
                values = get_row_values(row_list,
                                        position) + (low - row_start) * get_itemsize(row_list.dtype)
                copy_elements(
                    part + (low - start) * itemsize, task.dtype, values, row_list.dtype, high - low)
            position = row_list.rows[position].next_in_bucket
    tile.origins[<int>GRAD] = part
    return process_tile(&tile, c, scratch)


cdef inline void copy_elements(char* target, Dtype target_dtype, const char* source,
                               Dtype source_dtype, Py_ssize_t count) noexcept nogil:
    if target_dtype == source_dtype:
        memcpy(target, source, count * get_itemsize(target_dtype))
    else:
        kernels.copy(
            StridedView(target, 0, get_itemsize(target_dtype), target_dtype),
            StridedView(<char*>source, 0, get_itemsize(source_dtype), source_dtype), 1, count)


# The product of an Outer's factors, computed tile by tile in the cache and never stored.

cdef enum:
    # Whole rows give the best memory bandwidth, so a tile is narrower only beyond these sizes.
    MAX_FACTOR_BYTES = 512 << 10  # of the right factor
    MAX_ROW_BYTES = 32 << 10

ctypedef void (*Multiply)(char* out, const Block* block, Dtype dtype) noexcept nogil

cdef struct Multiplication:
    Block full_block  # with the factor for the parameter's slower axis on the left
    Multiply multiply


cdef class Product(Source):
    cdef Multiplication multiplication
    cdef int outer_axis
    cdef Dtype dtype

    cdef int plan(self, Task* task, Layout* operands) except -1:
        cdef Block* full_block = &self.multiplication.full_block
        cdef Py_ssize_t size = get_itemsize(self.dtype)
        cdef Py_ssize_t rows = full_block.rows, columns = full_block.columns
        cdef Py_ssize_t element_cost = bind_operands(task, operands)
        cdef Py_ssize_t width = min(MAX_FACTOR_BYTES // full_block.depth, MAX_ROW_BYTES) // size
        cdef Py_ssize_t parts = (columns - 1) // max(width, STRIP) + 1
        width = min(columns, ((columns - 1) // parts // STRIP + 1) * STRIP)
        cdef Py_ssize_t height = max(TILE_SIZE // (PANEL * width), 1) * PANEL
        cdef int role
        task.axes.clear()
        task.axes.resize(3)
        for role in range(ROLE_COUNT):
            if has_role(task.roles, role):
                task.axes[1].strides[role] = operands[role].axes[self.outer_axis].stride
                task.axes[2].strides[role] = operands[role].axes[1 - self.outer_axis].stride
        task.axes[1].strides[<int>GRAD], task.axes[2].strides[<int>GRAD] = width * size, size
        task.axes[0].length = task.axes[0].tile_length = task.axes[0].tile_count = 1
        task.axes[1].length, task.axes[1].tile_length = rows, min(rows, height)
        task.axes[2].length, task.axes[2].tile_length = columns, width
        task.axes[1].tile_count = (rows - 1) // height + 1
        task.axes[2].tile_count = (columns - 1) // width + 1
        task.tile_count, task.transpose_axis = task.axes[1].tile_count * task.axes[2].tile_count, 1
        task.dtypes[<int>GRAD] = self.dtype
        choose_staging(task)
        plan_buffers(task)
        task.scratch_size += (height * width + STRIP) * size // CACHE_LINE * CACHE_LINE + CACHE_LINE
        # The gradient is computed instead of read. Eight multiplications cost about one read.
        element_cost += full_block.depth * size // 8 - get_itemsize(operands[<int>GRAD].dtype)
        task.tile_cost = rows * columns // task.tile_count * element_cost
        task.run_tile, task.source = run_product_tile, &self.multiplication
        return 0


cdef inline int find_outer_axis(Layout* matrix) noexcept:
    """Return the axis with the larger stride. The other has length 1 only if both do."""
    if matrix.axes[0].length == 1 or matrix.axes[1].length == 1:
        return 0 if matrix.axes[0].length == 1 else 1
    return 1 if llabs(matrix.axes[0].stride) < llabs(matrix.axes[1].stride) else 0


cdef inline Stream make_stream(const Tile* tile, int role) noexcept nogil:
    """Return the memory to prefetch for `role`, or the weights if there is no such state."""
    cdef const Task* task = tile.task
    role = role if has_role(task.roles, role) else PARAM
    return Stream(
        tile.origins[role], task.axes.const_data()[1].strides[role],
        get_itemsize(task.dtypes[role]))


cdef double run_product_tile(
        const Task* task, const Coefficients* c, Py_ssize_t tile_index,
        char* scratch) noexcept nogil:
    cdef const Axis* axes = task.axes.const_data()
    cdef const Multiplication* multiplication = <const Multiplication*>task.source
    cdef Block block = multiplication.full_block
    cdef Tile tile
    # Traverse tiles column by column, so that their part of the right factor stays cached.
    block.row, block.column = tile_index % axes[1].tile_count, tile_index // axes[1].tile_count
    locate_tile(&tile, task, block.row * axes[2].tile_count + block.column)
    block.row, block.column = block.row * axes[1].tile_length, block.column * axes[2].tile_length
    block.rows, block.columns, block.stride = tile.extents[1], tile.extents[2], axes[2].tile_length

    cdef Stream streams[STREAMS]
    if task.kind == UPDATE and not task.staged_roles:
        streams[0] = make_stream(&tile, PARAM)
        streams[1] = make_stream(&tile, FIRST_STATE)
        streams[2] = make_stream(&tile, SECOND_STATE)
        block.streams = streams
    tile.origins[<int>GRAD] = scratch + task.staging_size
    multiplication.multiply(tile.origins[<int>GRAD], &block, task.dtypes[<int>GRAD])
    return process_tile(&tile, c, scratch)


@cython.final
cdef class DenseProduct(Product):
    """The product of two dense factors. It is reused between steps, as is its task."""

    cdef Layout layouts[2]
    cdef vector[char] memory

    cdef bint pack(self, param, left, right) except -1:
        """Pack the factors into strips, or return False if the kernel does not support them."""
        cdef Block* full_block = &self.multiplication.full_block
        cdef Py_ssize_t[2] sizes
        cdef char* packed[2]
        cdef int side
        self.copy_layout_of(param)
        record_layout(&self.layouts[0], left)
        record_layout(&self.layouts[1], right)
        cdef Dtype dtype = max(
            self.layout.dtype, self.layouts[0].dtype, self.layouts[1].dtype)
        if self.layout.axes.size() != 2 or dtype > FLOAT64:
            return False
        for side in range(2):
            if not (self.layouts[side].axes.size() == 2 and self.layouts[side].size
                    and self.layouts[side].axes[1].length == self.layout.axes[side].length
                    and self.layouts[side].axes[0].length == self.layouts[0].axes[0].length):
                return False

        cdef Py_ssize_t depth = self.layouts[0].axes[0].length
        cdef Py_ssize_t strip_bytes = STRIP * depth * get_itemsize(dtype)
        for side in range(2):
            sizes[side] = (self.layout.axes[side].length + STRIP - 1) // STRIP * strip_bytes
        self.memory.resize(sizes[0] + sizes[1] + CACHE_LINE)
        packed[0] = self.memory.data() + -<size_t>self.memory.data() % CACHE_LINE
        packed[1] = packed[0] + sizes[0]
        for side in range(2):
            pack_strips(packed[side], dtype, &self.layouts[side])

        side = find_outer_axis(&self.layout)
        cdef Py_ssize_t rows = self.layout.axes[side].length
        cdef Py_ssize_t columns = self.layout.axes[1 - side].length
        if not (side == self.outer_axis and dtype == self.dtype and rows == full_block.rows
                and columns == full_block.columns and depth == full_block.depth):
            self.is_planned = False
        self.outer_axis, self.dtype, self.multiplication.multiply = side, dtype, kernels.multiply
        full_block[0] = Block(packed[side], packed[1 - side], depth, 0, rows, 0, columns, 0, NULL)
        return True

    cdef void read_elements(self, double* values, const Point* points, Py_ssize_t count) noexcept:
        cdef const Block* full_block = &self.multiplication.full_block
        cdef const char* row_factor = full_block.right if self.outer_axis else full_block.left
        cdef const char* column_factor = full_block.left if self.outer_axis else full_block.right
        if self.dtype == FLOAT32:
            compute_packed_dots(
                values, points, count, <float*>row_factor, <float*>column_factor, full_block.depth)
        else:
            compute_packed_dots(values, points, count, <double*>row_factor, <double*>column_factor,
                                full_block.depth)


cdef inline void compute_packed_dots(
        double* values, const Point* points, Py_ssize_t count, const cython.floating* row_factor,
        const cython.floating* column_factor, Py_ssize_t depth) noexcept:
    cdef cython.floating total
    cdef Py_ssize_t i, j, row, column
    for j in range(count):
        row = get_packed_offset(points[j].row, depth)
        column = get_packed_offset(points[j].column, depth)
        total = 0
        for i in range(depth):
            total += row_factor[row + i * STRIP] * column_factor[column + i * STRIP]
        values[j] = total


cdef void pack_strips(char* packed, Dtype dtype, Layout* factor) noexcept:
    """Copy `factor` into strips. The padding is not initialized, as its products are unused."""
    cdef Extent samples = factor.axes[0], features = factor.axes[1]
    cdef Py_ssize_t size = get_itemsize(dtype), start = 0
    while start < features.length:
        kernels.copy(
            StridedView(packed, STRIP * size, size, dtype),
            StridedView(factor.data + start * features.stride, samples.stride, features.stride,
                        factor.dtype),
            samples.length, min(STRIP, features.length - start))
        packed, start = packed + STRIP * samples.length * size, start + STRIP


# The product of a sparse factor, such as a batch of word counts, and a dense one.

# Row r of the product sums weights[j] · right[samples[j]], for j from starts[r] to starts[r + 1].
cdef struct SparseTerms:
    const cnp.npy_intp* starts
    const cnp.npy_intp* samples
    const double* weights
    Py_ssize_t row_bytes  # of the dense factor


@cython.final
cdef class SparseProduct(Product):
    cdef SparseTerms terms
    cdef tuple arrays

    cdef bint pack(self, param, left, right) except -1:
        """Copy the factors, or return False if storing the product is faster."""
        self.copy_layout_of(param)
        if self.layout.axes.size() != 2 or get_shape(&self.layout) != (
                left.shape[1], right.shape[1]):
            return False
        self.outer_axis = find_outer_axis(&self.layout)
        left, right = (right, left) if self.outer_axis else (left, right)
        self.arrays = factors.copy_sparse_terms(left, right, to_numpy_dtype(self.layout.dtype))
        if self.arrays is None:
            return False
        cdef cnp.ndarray starts, samples, weights, dense
        starts, samples, weights, dense = self.arrays
        self.terms = SparseTerms(<cnp.npy_intp*>starts.data, <cnp.npy_intp*>samples.data,
                                 <double*>weights.data, dense.shape[1] * dense.itemsize)
        cdef Py_ssize_t rows = starts.shape[0] - 1, depth = samples.shape[0] // rows + 1
        self.dtype, self.multiplication.multiply = get_dtype(dense), multiply_sparse
        self.multiplication.full_block = Block(
            <char*>&self.terms, dense.data, depth, 0, rows, 0, dense.shape[1], 0, NULL)
        return True

    cdef void read_elements(self, double* values, const Point* points, Py_ssize_t count) noexcept:
        cdef const char* dense = self.multiplication.full_block.right
        cdef Py_ssize_t i, j, row, column, offset
        for i in range(count):
            row, column, values[i] = points[i].row, points[i].column, 0
            if self.outer_axis:
                swap(row, column)
            for j in range(self.terms.starts[row], self.terms.starts[row + 1]):
                offset = self.terms.samples[j] * self.terms.row_bytes
                offset += column * get_itemsize(self.dtype)
                values[i] += self.terms.weights[j] * read_real(dense + offset, self.dtype)


cdef void multiply_sparse(char* out, const Block* block, Dtype dtype) noexcept nogil:
    cdef const SparseTerms* terms = <const SparseTerms*>block.left
    cdef Py_ssize_t size = get_itemsize(dtype), row, j
    cdef char* data[ROLE_COUNT]
    cdef Coefficients c = make_addition_scalars(1)
    c.k[ALLOW_NONFINITE] = 1  # so that a non-finite factor reaches the update, which reports it
    memset(data, 0, sizeof(data))
    memset(out, 0, block.rows * block.stride * size)
    for row in range(block.rows):
        data[<int>PARAM] = out + row * block.stride * size
        for j in range(terms.starts[block.row + row], terms.starts[block.row + row + 1]):
            data[<int>GRAD] = (
                <char*>block.right + terms.samples[j] * terms.row_bytes + block.column * size)
            c.k[LR] = -terms.weights[j]
            update_contiguous(&c, data, block.columns, dtype, 0)
