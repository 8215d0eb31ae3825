// The vector type: one register of floats or doubles, FASTOPT_VECTOR_BYTES wide.
//
// Every operation is lanewise and accepts unaligned pointers, so a result never depends on the
// adjacent elements or on the address. The namespaces are anonymous so that the linker cannot merge
// functions that were compiled for different instruction sets.
#pragma once
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef _MSC_VER
#define FORCE_INLINE __forceinline
#else
#define FORCE_INLINE inline __attribute__((always_inline, unused))
#endif
#define VECTOR_OP template <class T> FORCE_INLINE

// An update rule must be inlined into its loop, so force inlining for Cython's `inline`.
#undef CYTHON_INLINE
#define CYTHON_INLINE FORCE_INLINE

namespace {

constexpr bool HAS_AVX512 = FASTOPT_VECTOR_BYTES == 64;
constexpr int TRANSPOSE_BYTES = FASTOPT_VECTOR_BYTES > 16 ? 32 : 16;

template <class T> using Limits = std::numeric_limits<T>;
template <class T> constexpr bool is_float32 = sizeof(T) == 4;

// How rsqrt.h computes a quotient. Each instruction set selects a method.
enum class Method { EXACT, ESTIMATE_RSQRT, ESTIMATE_RECIPROCAL };

VECTOR_OP T read(const void* p) {
  T x;
  std::memcpy(&x, p, sizeof x);
  return x;
}
VECTOR_OP void write(void* p, T x) { std::memcpy(p, &x, sizeof x); }
template <class To, class From> FORCE_INLINE To bit_cast(From x) { return read<To>(&x); }

}  // namespace

#if defined(__x86_64__) || defined(_M_X64)
#include "vector_x86.h"
#elif defined(__aarch64__)
#include "vector_neon.h"
#else
#error "fastopt needs x86-64, or 64-bit Arm with GCC or Clang"
#endif
#include "rsqrt.h"

namespace {

#if FASTOPT_VECTOR_BYTES < 64  // stubs: the callers test HAS_AVX512 first
VECTOR_OP Vec<T> load_float16(const void*, Vec<T> like) { return like; }
FORCE_INLINE void move_lanes(void*, unsigned, const void*, unsigned, bool) {}
#endif

VECTOR_OP Vec<T> zero_nonfinite(Vec<T> x) { return select_if_less(x - x, splat<T>(1), x); }

// x in the lanes where `probe` is finite, and `fallback` in the others.
VECTOR_OP Vec<T> select_if_finite(Vec<T> probe, Vec<T> x, Vec<T> fallback) {
  Vec<T> one = splat<T>(1), is_finite = select_if_less(probe - probe, one, one);
  return select_if_less(splat<T>(0), is_finite, x) | select_if_less(is_finite, one, fallback);
}

// Transposes and converts a block that is 16 bytes of T tall and TRANSPOSE_BYTES wide. Its columns
// are contiguous in `source`, and its rows in `target`. Strides are in bytes.
template <class T, class From>
FORCE_INLINE void transpose(T* target, ptrdiff_t target_stride, const From* source,
                            ptrdiff_t source_stride) {
  auto column = [&](int i) { return (const From*)((const char*)source + i * source_stride); };
  auto load_column = [&](int i) {
    auto line = load_16_bytes(column(i), T());
    if constexpr (TRANSPOSE_BYTES == 16) return line;
    else return concatenate(line, load_16_bytes(column(i + 16 / sizeof(T)), T()));
  };
  auto store_row = [&](int i, auto row) { write((char*)target + i * target_stride, row); };
  auto a = load_column(0), b = load_column(1);
  if constexpr (is_float32<T>) {
    auto c = load_column(2), d = load_column(3);
    store_row(0, zip_low(zip_low(a, c), zip_low(b, d)));
    store_row(1, zip_high(zip_low(a, c), zip_low(b, d)));
    store_row(2, zip_low(zip_high(a, c), zip_high(b, d)));
    store_row(3, zip_high(zip_high(a, c), zip_high(b, d)));
  } else {
    store_row(0, zip_low(a, b));
    store_row(1, zip_high(a, b));
  }
}

}  // namespace
