// Vector primitives for SSE2, AVX2 and AVX-512. Include vector.h, not this.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push  // GCC 12 warns of its own AVX-512 header (its bug 105593)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(_MSC_VER)
#include <intrin.h>
#else
#include <immintrin.h>
#endif

#if FASTOPT_VECTOR_BYTES == 64
#define X86(op) _mm512_##op
#elif FASTOPT_VECTOR_BYTES == 32
#define X86(op) _mm256_##op
#else
#define X86(op) _mm_##op
#endif
#define INTRINSIC(op, ...)                                     \
  if constexpr (is_float32<T>) return {X86(op##_ps)(__VA_ARGS__)}; \
  else return {X86(op##_pd)(__VA_ARGS__)}

namespace {

// The width of a product's register tile, in vectors, for 32 or 16 registers.
constexpr int PRODUCT_VECTORS = FASTOPT_VECTOR_BYTES == 64 ? 3 : 2;

template <class T> struct Vec;
template <> struct Vec<float> { decltype(X86(setzero_ps)()) raw; };
template <> struct Vec<double> { decltype(X86(setzero_pd)()) raw; };

VECTOR_OP Vec<T> splat(T x) { INTRINSIC(set1, x); }
VECTOR_OP Vec<T> load(const T* p) { INTRINSIC(loadu, p); }
VECTOR_OP Vec<T> operator+(Vec<T> a, Vec<T> b) { INTRINSIC(add, a.raw, b.raw); }
VECTOR_OP Vec<T> operator-(Vec<T> a, Vec<T> b) { INTRINSIC(sub, a.raw, b.raw); }
VECTOR_OP Vec<T> operator*(Vec<T> a, Vec<T> b) { INTRINSIC(mul, a.raw, b.raw); }
VECTOR_OP Vec<T> operator/(Vec<T> a, Vec<T> b) { INTRINSIC(div, a.raw, b.raw); }
VECTOR_OP Vec<T> operator|(Vec<T> a, Vec<T> b) { INTRINSIC(or, a.raw, b.raw); }
VECTOR_OP Vec<T> square_root(Vec<T> x) { INTRINSIC(sqrt, x.raw); }

// min and max return their second operand when either is NaN, so a NaN x survives.
VECTOR_OP Vec<T> minimum(Vec<T> x, Vec<T> upper) { INTRINSIC(min, upper.raw, x.raw); }
VECTOR_OP Vec<T> maximum(Vec<T> x, Vec<T> lower) { INTRINSIC(max, lower.raw, x.raw); }

VECTOR_OP void store(T* p, Vec<T> x) {
  if constexpr (is_float32<T>) X86(storeu_ps)(p, x.raw);
  else X86(storeu_pd)(p, x.raw);
}

#if FASTOPT_VECTOR_BYTES == 16
VECTOR_OP Vec<T> muladd(Vec<T> a, Vec<T> b, Vec<T> c) { return a * b + c; }
VECTOR_OP Vec<T> subtract_product(Vec<T> c, Vec<T> a, Vec<T> b) { return c - a * b; }
#else
VECTOR_OP Vec<T> muladd(Vec<T> a, Vec<T> b, Vec<T> c) { INTRINSIC(fmadd, a.raw, b.raw, c.raw); }
VECTOR_OP Vec<T> subtract_product(Vec<T> c, Vec<T> a, Vec<T> b) {
  INTRINSIC(fnmadd, a.raw, b.raw, c.raw);
}
#endif

#if FASTOPT_VECTOR_BYTES == 64

template <class T> constexpr Method EPS_INSIDE_METHOD = Method::ESTIMATE_RSQRT;
template <class T> constexpr Method EPS_OUTSIDE_METHOD = Method::ESTIMATE_RSQRT;
VECTOR_OP Vec<T> estimate_rsqrt(Vec<T> x) { INTRINSIC(rsqrt14, x.raw); }

VECTOR_OP Vec<T> select_if_less(Vec<T> a, Vec<T> b, Vec<T> x) {
  if constexpr (is_float32<T>)
    return {_mm512_maskz_mov_ps(_mm512_cmplt_ps_mask(a.raw, b.raw), x.raw)};
  else return {_mm512_maskz_mov_pd(_mm512_cmplt_pd_mask(a.raw, b.raw), x.raw)};
}

VECTOR_OP bool any_nonfinite(Vec<T> x) {
  constexpr int NAN_OR_INFINITY = 0x99;
  if constexpr (is_float32<T>) return _mm512_fpclass_ps_mask(x.raw, NAN_OR_INFINITY);
  else return _mm512_fpclass_pd_mask(x.raw, NAN_OR_INFINITY);
}

FORCE_INLINE Vec<float> narrow_to_float(Vec<double> low, Vec<double> high) {
  __m512 first = _mm512_castps256_ps512(_mm512_cvtpd_ps(low.raw));
  return {_mm512_insertf32x8(first, _mm512_cvtpd_ps(high.raw), 1)};
}

VECTOR_OP Vec<T> load_partial(const T* p, ptrdiff_t n) { INTRINSIC(maskz_loadu, (1u << n) - 1, p); }
VECTOR_OP void store_partial(T* p, Vec<T> x, ptrdiff_t n) {
  if constexpr (is_float32<T>) _mm512_mask_storeu_ps(p, (1u << n) - 1, x.raw);
  else _mm512_mask_storeu_pd(p, (1u << n) - 1, x.raw);
}

VECTOR_OP Vec<T> load_float16(const void* p, Vec<T>) {
  if constexpr (is_float32<T>) return {_mm512_cvtph_ps(read<__m256i>(p))};
  else {
    __m512 x = _mm512_cvtph_ps(_mm256_castsi128_si256(read<__m128i>(p)));
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(x))};
  }
}

FORCE_INLINE void move_lanes(void* target, unsigned target_mask, const void* source,
                             unsigned source_mask, bool is_full) {
  // Compress and expand are slow, so apply them to the permutation, which is loop-invariant.
  __m512i permutation = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  permutation = _mm512_maskz_compress_epi32(source_mask, permutation);
  permutation = _mm512_maskz_expand_epi32(target_mask, permutation);
  __m512 x = is_full ? _mm512_loadu_ps(source) : _mm512_maskz_loadu_ps(source_mask, source);
  _mm512_mask_storeu_ps(target, target_mask, _mm512_permutexvar_ps(permutation, x));
}

#else

// Only floats have estimates here, and without FMA refining one costs more than it saves.
template <class T> constexpr bool USES_ESTIMATES = is_float32<T> && FASTOPT_VECTOR_BYTES == 32;
template <class T>
constexpr Method EPS_INSIDE_METHOD = USES_ESTIMATES<T> ? Method::ESTIMATE_RSQRT : Method::EXACT;
template <class T>
constexpr Method EPS_OUTSIDE_METHOD =
    USES_ESTIMATES<T> ? Method::ESTIMATE_RECIPROCAL : Method::EXACT;
FORCE_INLINE Vec<float> estimate_reciprocal(Vec<float> x) { return {X86(rcp_ps)(x.raw)}; }
FORCE_INLINE Vec<float> estimate_rsqrt(Vec<float> x) { return {X86(rsqrt_ps)(x.raw)}; }

VECTOR_OP Vec<T> compare_less(Vec<T> a, Vec<T> b) {
#if FASTOPT_VECTOR_BYTES == 32
  INTRINSIC(cmp, a.raw, b.raw, _CMP_LT_OQ);
#else
  INTRINSIC(cmplt, a.raw, b.raw);
#endif
}
VECTOR_OP Vec<T> select_if_less(Vec<T> a, Vec<T> b, Vec<T> x) {
  INTRINSIC(and, compare_less(a, b).raw, x.raw);
}

FORCE_INLINE Vec<float> narrow_to_float(Vec<double> low, Vec<double> high) {
#if FASTOPT_VECTOR_BYTES == 32
  return {_mm256_set_m128(_mm256_cvtpd_ps(high.raw), _mm256_cvtpd_ps(low.raw))};
#else
  return {_mm_movelh_ps(_mm_cvtpd_ps(low.raw), _mm_cvtpd_ps(high.raw))};
#endif
}

// Up to 16 bytes, in pieces: AVX2's masked stores take about 20 cycles on AMD.
FORCE_INLINE __m128i load_bytes(const char* p, ptrdiff_t bytes) {
  if (bytes >= 16) return _mm_loadu_si128((const __m128i*)p);
  int32_t last = 0;
  if (bytes & 4) std::memcpy(&last, p + bytes - 4, 4);
  __m128i remainder = _mm_cvtsi32_si128(last);
  return bytes & 8 ? _mm_unpacklo_epi64(_mm_loadl_epi64((const __m128i*)p), remainder) : remainder;
}

FORCE_INLINE void store_bytes(char* p, __m128i x, ptrdiff_t bytes) {
  if (bytes >= 16) return _mm_storeu_si128((__m128i*)p, x);
  if (bytes & 8) {
    _mm_storel_epi64((__m128i*)p, x);
    x = _mm_unpackhi_epi64(x, x);
  }
  int32_t last = _mm_cvtsi128_si32(x);
  if (bytes & 4) std::memcpy(p + bytes - 4, &last, 4);
}

VECTOR_OP Vec<T> load_partial(const T* p, ptrdiff_t n) {
  ptrdiff_t bytes = n * sizeof(T);
  __m128i low = load_bytes((const char*)p, bytes);
#if FASTOPT_VECTOR_BYTES == 32
  __m128i high = bytes > 16 ? load_bytes((const char*)p + 16, bytes - 16) : _mm_setzero_si128();
  return bit_cast<Vec<T>>(_mm256_set_m128i(high, low));
#else
  return bit_cast<Vec<T>>(low);
#endif
}

VECTOR_OP void store_partial(T* p, Vec<T> x, ptrdiff_t n) {
  ptrdiff_t bytes = n * sizeof(T);
#if FASTOPT_VECTOR_BYTES == 32
  __m256i bits = bit_cast<__m256i>(x);
  store_bytes((char*)p, _mm256_castsi256_si128(bits), bytes);
  if (bytes > 16) store_bytes((char*)p + 16, _mm256_extracti128_si256(bits, 1), bytes - 16);
#else
  store_bytes((char*)p, bit_cast<__m128i>(x), bytes);
#endif
}

// x - x has no bit set for a finite x, and is NaN otherwise.
VECTOR_OP bool any_nonfinite(Vec<T> x) {
#if FASTOPT_VECTOR_BYTES == 32
  __m256i bits = bit_cast<__m256i>(x - x);
  return !_mm256_testz_si256(bits, bits);
#else
  if constexpr (is_float32<T>) return _mm_movemask_ps(_mm_cmpunord_ps(x.raw, (x - x).raw));
  else return _mm_movemask_pd(_mm_cmpunord_pd(x.raw, (x - x).raw));
#endif
}

#endif

// A bfloat16 is the upper 16 bits of a float. `lanes` is the lane count for float or double.
template <int lanes> FORCE_INLINE auto unpack_bfloat16(const void* p) {
  if constexpr (lanes <= 4) {
    __m128i bits = _mm_cvtsi64_si128(lanes == 4 ? read<int64_t>(p) : read<uint32_t>(p));
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), bits));
  }
#if FASTOPT_VECTOR_BYTES > 16
  else if constexpr (lanes == 8) {  // one shuffle, in which a set top bit gives a zero
    __m256i permutation = _mm256_setr_epi64x(0x0302808001008080, 0x0706808005048080,
                                             0x0B0A808009088080, 0x0F0E80800D0C8080);
    __m256i duplicated = _mm256_broadcastsi128_si256(read<__m128i>(p));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(duplicated, permutation));
  }
#endif
#if FASTOPT_VECTOR_BYTES > 32
  else
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(p)), 16));
#endif
}

FORCE_INLINE int64_t pack_bfloat16(__m128 x, __m128 dither) {
  __m128i bits = _mm_srai_epi32(_mm_add_epi32(_mm_castps_si128(x), _mm_cvttps_epi32(dither)), 16);
  return _mm_cvtsi128_si64(_mm_packs_epi32(bits, bits));
}
#if FASTOPT_VECTOR_BYTES > 16
FORCE_INLINE __m128i pack_bfloat16(__m256 x, __m256 dither) {
  __m256i bits = _mm256_add_epi32(_mm256_castps_si256(x), _mm256_cvttps_epi32(dither));
  bits = _mm256_shuffle_epi8(bits, _mm256_set1_epi64x(0x0F0E0B0A07060302));
  return _mm_blend_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1), 0xC);
}
#endif
#if FASTOPT_VECTOR_BYTES > 32
FORCE_INLINE __m256i pack_bfloat16(__m512 x, __m512 dither) {
  __m512i bits = _mm512_add_epi32(_mm512_castps_si512(x), _mm512_cvttps_epi32(dither));
  return _mm512_cvtepi32_epi16(_mm512_srli_epi32(bits, 16));
}
#endif

VECTOR_OP Vec<T> load_bfloat16(const void* p, Vec<T>) {
  auto x = unpack_bfloat16<FASTOPT_VECTOR_BYTES / sizeof(T)>(p);
  if constexpr (is_float32<T>) return {x};
  else return {X86(cvtps_pd)(x)};
}

VECTOR_OP void store_bfloat16(void* p, Vec<T> x, Vec<T> dither) {
  if constexpr (is_float32<T>) {
    write(p, pack_bfloat16(x.raw, dither.raw));
  } else {
    auto halves = pack_bfloat16(X86(cvtpd_ps)(x.raw), X86(cvtpd_ps)(dither.raw));
    std::memcpy(p, &halves, FASTOPT_VECTOR_BYTES / 4);
  }
}

// Loads and converts 16 bytes of T, the unit of a transpose.
FORCE_INLINE __m128 load_16_bytes(const float* p, float) { return _mm_loadu_ps(p); }
FORCE_INLINE __m128d load_16_bytes(const double* p, double) { return _mm_loadu_pd(p); }
FORCE_INLINE __m128 load_16_bytes(const double* p, float) {
#if FASTOPT_VECTOR_BYTES == 16
  return narrow_to_float(load(p), load(p + 2)).raw;
#else
  return _mm256_cvtpd_ps(_mm256_loadu_pd(p));
#endif
}
FORCE_INLINE __m128d load_16_bytes(const float* p, double) {
  return _mm_cvtps_pd(_mm_castsi128_ps(_mm_loadl_epi64((const __m128i*)p)));
}

// Interleave the low or the high halves of each 16 bytes of `a` and `b`.
#if FASTOPT_VECTOR_BYTES == 16
FORCE_INLINE __m128 zip_low(__m128 a, __m128 b) { return _mm_unpacklo_ps(a, b); }
FORCE_INLINE __m128 zip_high(__m128 a, __m128 b) { return _mm_unpackhi_ps(a, b); }
FORCE_INLINE __m128d zip_low(__m128d a, __m128d b) { return _mm_unpacklo_pd(a, b); }
FORCE_INLINE __m128d zip_high(__m128d a, __m128d b) { return _mm_unpackhi_pd(a, b); }
#else
FORCE_INLINE __m256 zip_low(__m256 a, __m256 b) { return _mm256_unpacklo_ps(a, b); }
FORCE_INLINE __m256 zip_high(__m256 a, __m256 b) { return _mm256_unpackhi_ps(a, b); }
FORCE_INLINE __m256d zip_low(__m256d a, __m256d b) { return _mm256_unpacklo_pd(a, b); }
FORCE_INLINE __m256d zip_high(__m256d a, __m256d b) { return _mm256_unpackhi_pd(a, b); }
FORCE_INLINE __m256 concatenate(__m128 low, __m128 high) { return _mm256_set_m128(high, low); }
FORCE_INLINE __m256d concatenate(__m128d low, __m128d high) { return _mm256_set_m128d(high, low); }
#endif

FORCE_INLINE void prefetch(const char* p) { _mm_prefetch(p, _MM_HINT_T0); }
FORCE_INLINE void prefetch_for_write([[maybe_unused]] const void* p) {
#if FASTOPT_VECTOR_BYTES > 16 && defined(_MSC_VER)
  _m_prefetchw(p);
#elif FASTOPT_VECTOR_BYTES > 16
  __builtin_prefetch(p, 1);
#endif
}

}  // namespace
