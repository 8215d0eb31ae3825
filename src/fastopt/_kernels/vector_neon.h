// Vector primitives for 64-bit Arm. Include vector.h, not this.
#include <arm_neon.h>

#define INTRINSIC(op, ...)                                 \
  if constexpr (is_float32<T>) return {op##_f32(__VA_ARGS__)}; \
  else return {op##_f64(__VA_ARGS__)}

namespace {

constexpr int PRODUCT_VECTORS = 3;

template <class T> struct Vec;
template <> struct Vec<float> { float32x4_t raw; };
template <> struct Vec<double> { float64x2_t raw; };

VECTOR_OP Vec<T> splat(T x) { INTRINSIC(vdupq_n, x); }
VECTOR_OP Vec<T> load(const T* p) { return read<Vec<T>>(p); }
VECTOR_OP void store(T* p, Vec<T> x) { write(p, x); }
VECTOR_OP Vec<T> operator+(Vec<T> a, Vec<T> b) { INTRINSIC(vaddq, a.raw, b.raw); }
VECTOR_OP Vec<T> operator-(Vec<T> a, Vec<T> b) { INTRINSIC(vsubq, a.raw, b.raw); }
VECTOR_OP Vec<T> operator*(Vec<T> a, Vec<T> b) { INTRINSIC(vmulq, a.raw, b.raw); }
VECTOR_OP Vec<T> operator/(Vec<T> a, Vec<T> b) { INTRINSIC(vdivq, a.raw, b.raw); }
VECTOR_OP Vec<T> operator|(Vec<T> a, Vec<T> b) {
  return bit_cast<Vec<T>>(vorrq_u32(bit_cast<uint32x4_t>(a), bit_cast<uint32x4_t>(b)));
}
VECTOR_OP Vec<T> square_root(Vec<T> x) { INTRINSIC(vsqrtq, x.raw); }
VECTOR_OP Vec<T> minimum(Vec<T> x, Vec<T> upper) { INTRINSIC(vminq, x.raw, upper.raw); }
VECTOR_OP Vec<T> maximum(Vec<T> x, Vec<T> lower) { INTRINSIC(vmaxq, x.raw, lower.raw); }
VECTOR_OP Vec<T> muladd(Vec<T> a, Vec<T> b, Vec<T> c) { INTRINSIC(vfmaq, c.raw, a.raw, b.raw); }
VECTOR_OP Vec<T> subtract_product(Vec<T> c, Vec<T> a, Vec<T> b) {
  INTRINSIC(vfmsq, c.raw, a.raw, b.raw);
}

VECTOR_OP Vec<T> select_if_less(Vec<T> a, Vec<T> b, Vec<T> x) {
  if constexpr (is_float32<T>) return {vbslq_f32(vcltq_f32(a.raw, b.raw), x.raw, vdupq_n_f32(0))};
  else return {vbslq_f64(vcltq_f64(a.raw, b.raw), x.raw, vdupq_n_f64(0))};
}

// NEON's estimate has 8 bits, too few for one refinement to reach the error bound.
template <class T> constexpr Method EPS_INSIDE_METHOD = Method::EXACT;
template <class T> constexpr Method EPS_OUTSIDE_METHOD = Method::EXACT;

// x - x has no bit set for a finite x, and is NaN otherwise.
VECTOR_OP bool any_nonfinite(Vec<T> x) { return vmaxvq_u32(bit_cast<uint32x4_t>(x - x)); }

FORCE_INLINE Vec<float> narrow_to_float(Vec<double> low, Vec<double> high) {
  return {vcvt_high_f32_f64(vcvt_f32_f64(low.raw), high.raw)};
}

VECTOR_OP Vec<T> load_bfloat16(const void* p, Vec<T>) {
  uint16x4_t bits = vcreate_u16(is_float32<T> ? read<uint64_t>(p) : read<uint32_t>(p));
  float32x4_t x = vreinterpretq_f32_u32(vshll_n_u16(bits, 16));
  if constexpr (is_float32<T>) return {x};
  else return {vcvt_f64_f32(vget_low_f32(x))};
}

VECTOR_OP void store_bfloat16(void* p, Vec<T> x, Vec<T> dither) {
  if constexpr (is_float32<T>) {
    write(p, vaddhn_u32(vreinterpretq_u32_f32(x.raw), vcvtq_u32_f32(dither.raw)));
  } else {
    uint64_t packed;
    store_bfloat16(&packed, narrow_to_float(x, x), narrow_to_float(dither, dither));
    write(p, (uint32_t)packed);
  }
}

VECTOR_OP Vec<T> load_partial(const T* p, ptrdiff_t n) {
  if constexpr (is_float32<T>) {
    float32x4_t x = vsetq_lane_f32(read<T>(p), vdupq_n_f32(0), 0);
    if (n > 1) x = vsetq_lane_f32(read<T>(p + 1), x, 1);
    if (n > 2) x = vsetq_lane_f32(read<T>(p + 2), x, 2);
    return {x};
  } else {
    return {vsetq_lane_f64(read<T>(p), vdupq_n_f64(0), 0)};
  }
}

VECTOR_OP void store_partial(T* p, Vec<T> x, ptrdiff_t n) {
  if constexpr (is_float32<T>) {
    write(p, vgetq_lane_f32(x.raw, 0));
    if (n > 1) write(p + 1, vgetq_lane_f32(x.raw, 1));
    if (n > 2) write(p + 2, vgetq_lane_f32(x.raw, 2));
  } else {
    write(p, vgetq_lane_f64(x.raw, 0));
  }
}

// Loads and converts 16 bytes of T, the unit of a transpose.
FORCE_INLINE float32x4_t load_16_bytes(const float* p, float) { return load(p).raw; }
FORCE_INLINE float64x2_t load_16_bytes(const double* p, double) { return load(p).raw; }
FORCE_INLINE float32x4_t load_16_bytes(const double* p, float) {
  return narrow_to_float(load(p), load(p + 2)).raw;
}
FORCE_INLINE float64x2_t load_16_bytes(const float* p, double) {
  return vcvt_f64_f32(read<float32x2_t>(p));
}
FORCE_INLINE float32x4_t zip_low(float32x4_t a, float32x4_t b) { return vzip1q_f32(a, b); }
FORCE_INLINE float32x4_t zip_high(float32x4_t a, float32x4_t b) { return vzip2q_f32(a, b); }
FORCE_INLINE float64x2_t zip_low(float64x2_t a, float64x2_t b) { return vzip1q_f64(a, b); }
FORCE_INLINE float64x2_t zip_high(float64x2_t a, float64x2_t b) { return vzip2q_f64(a, b); }

FORCE_INLINE void prefetch(const char* p) { __builtin_prefetch(p); }
FORCE_INLINE void prefetch_for_write(const void*) {}

}  // namespace
