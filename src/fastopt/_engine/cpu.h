// Detects the instruction sets that the CPU and the operating system support.
#pragma once

#if defined(_M_X64)  // MSVC defines it, and so do MinGW's headers
#include <intrin.h>

static bool has_cpuid_bits(int leaf, int reg, unsigned bits) {
  int values[4];
  __cpuid(values, 0);
  if (values[0] < leaf) return false;
  __cpuidex(values, leaf, 0);
  return (values[reg] & bits) == bits;
}
#if defined(__GNUC__) || defined(__clang__)
__attribute__((target("xsave")))  // required for _xgetbv
#endif
static bool is_saved_by_os(unsigned registers) {
  return has_cpuid_bits(1, 2, 1 << 27) && (_xgetbv(0) & registers) == registers;
}
static bool has_avx2() {  // AVX and FMA, then AVX2 and the BMI1 and BMI2 that MSVC assumes
  return is_saved_by_os(0x06) && has_cpuid_bits(1, 2, 1 << 28 | 1 << 12) &&
         has_cpuid_bits(7, 1, 1 << 5 | 1 << 3 | 1 << 8);
}
static bool has_avx512() {  // F and DQ, and the CD, BW and VL that MSVC assumes
  return has_avx2() && is_saved_by_os(0xE6) && has_cpuid_bits(7, 1, 0xD0030000);
}
#elif defined(__x86_64__)
static bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
static bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
}
#else
static bool has_avx2() { return false; }
static bool has_avx512() { return false; }
#endif
