// The floating-point mode of the calling thread's vector unit.
#pragma once
#include <cstdint>

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>

// Both round to nearest and mask all exceptions. FLUSHING_MODE also flushes subnormals to zero.
constexpr uint64_t IEEE_MODE = 0x1F80, FLUSHING_MODE = IEEE_MODE | 0x8040;

static inline uint64_t get_float_mode() { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) {
#ifdef __GNUC__
  // Aligned, because on Zen 5 this instruction takes 40 ns longer if it crosses a page boundary.
  unsigned bits = (unsigned)mode;
  asm volatile(".p2align 4\n\tldmxcsr %0" : : "m"(bits) : "memory");
#else
  _mm_setcsr((unsigned)mode);
#endif
}
#else
constexpr uint64_t IEEE_MODE = 0, FLUSHING_MODE = 1 << 24;

static inline uint64_t get_float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

static inline uint64_t swap_float_mode(uint64_t mode) {
  uint64_t previous = get_float_mode();
  set_float_mode(mode);
  return previous;
}
