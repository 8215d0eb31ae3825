cdef extern from "vector.h" nogil:
    enum: VECTOR_BYTES "FASTOPT_VECTOR_BYTES"
    enum: TRANSPOSE_BYTES
    enum: PRODUCT_VECTORS

    cppclass Vec[T]:
        Vec operator+(Vec)
        Vec operator-(Vec)
        Vec operator*(Vec)
        Vec operator/(Vec)
        Vec operator|(Vec)

    Vec[T] splat[T](T x)
    Vec[T] load[T](const T* p)
    void store[T](T* p, Vec[T] x)
    # The first n lanes, for 0 < n < width. The other lanes load as zero.
    Vec[T] load_partial[T](const T* p, Py_ssize_t n)
    void store_partial[T](T* p, Vec[T] x, Py_ssize_t n)
    Vec[T] load_bfloat16[T](const void* p, Vec[T] like)
    void store_bfloat16[T](void* p, Vec[T] x, Vec[T] dither)
    Vec[float] narrow_to_float(Vec[double] low, Vec[double] high)

    Vec[T] square_root[T](Vec[T] x)
    Vec[T] muladd[T](Vec[T] a, Vec[T] b, Vec[T] c)  # a·b + c
    Vec[T] subtract_product[T](Vec[T] c, Vec[T] a, Vec[T] b)  # c − a·b
    # w − c·y / √x, and w − c·y / (√x + eps)
    Vec[T] subtract_over_root[T](Vec[T] w, Vec[T] c, Vec[T] y, Vec[T] x)
    Vec[T] subtract_over_root_plus[T](Vec[T] w, Vec[T] c, Vec[T] y, Vec[T] x, Vec[T] eps)
    Vec[T] minimum[T](Vec[T] x, Vec[T] upper)
    Vec[T] maximum[T](Vec[T] x, Vec[T] lower)
    Vec[T] select_if_less[T](Vec[T] a, Vec[T] b, Vec[T] x)  # x where a < b, and otherwise 0
    Vec[T] zero_nonfinite[T](Vec[T] x)  # x, or 0 for NaN and infinity
    Vec[T] select_if_finite[T](Vec[T] probe, Vec[T] x, Vec[T] fallback)
    bint any_nonfinite[T](Vec[T] x)

    const bint HAS_AVX512  # required by the next two functions
    Vec[T] load_float16[T](const void* p, Vec[T] like)  # from float16
    # Copies the 4-byte lanes in `source_mask` to those in `target_mask`. It is faster if `is_full`
    # allows a full vector load.
    void move_lanes(
        void* target, unsigned target_mask, const void* source, unsigned source_mask, bint is_full)

    void transpose[T, U](T* target, Py_ssize_t target_stride,
                         U* source, Py_ssize_t source_stride)
    void prefetch(const char* p)
    void prefetch_for_write(const void* p)  # no-op for 16-byte vectors, which gain nothing from it
