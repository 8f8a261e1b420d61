// Element types and arithmetic of the CPU kernels, without branches so that loops vectorise.
#pragma once

#include <cmath>
#include <cstdint>

#include "ember.h"

// A function marked so is compiled once for each x86-64 level, and the loader picks one. OpenMP
// outlines a parallel region without the mark, so it belongs on what the region calls.
#ifdef __x86_64__
#define EMBER_VECTORISED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define EMBER_VECTORISED
#endif
#define EMBER_INLINE inline __attribute__((always_inline))

namespace ember {

// Under this many elements, waking other threads costs more than it saves.
constexpr int64_t kParallelFrom = 1 << 15;

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

EMBER_INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
EMBER_INLINE float from_bits(uint32_t x) { return __builtin_bit_cast(float, x); }

EMBER_INLINE float widen(float x) { return x; }
EMBER_INLINE float widen(BFloat x) { return from_bits(uint32_t(x) << 16); }

// GCC 14 converts _Float16 one value at a time, so float16 is converted by its bits.
EMBER_INLINE float widen(Half x) {
  const uint32_t sign = (uint32_t(x) & 0x8000) << 16, rest = (uint32_t(x) & 0x7fff) << 13;
  const uint32_t finite = bits_of(from_bits(rest) * 0x1p112f);  // rebiases, subnormals included
  return from_bits(sign | finite | (rest >= 0x0f800000 ? 0x7f800000 : 0));
}

// Rounds to the nearest value of T, ties to even.
template <class T>
EMBER_INLINE T narrow(float x) {
  return x;
}

template <>
EMBER_INLINE BFloat narrow(float x) {
  const uint32_t bits = bits_of(x);
  return BFloat((x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <>
EMBER_INLINE Half narrow(float x) {
  const uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7fffffff;
  // Floats just above 0.5 are as far apart as float16's subnormals, so the addition rounds.
  const uint32_t subnormal = bits_of(from_bits(rest) + 0.5f) - bits_of(0.5f);
  const uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  uint32_t result = rest < bits_of(0x1p-14f) ? subnormal : normal;
  result = rest >= bits_of(0x1p16f) ? 0x7c00 : result;
  result = rest > 0x7f800000 ? 0x7e00 : result;
  return Half(sign | result);
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. libm's exp would keep a loop scalar.
EMBER_INLINE float exp_nonpositive(float x) {
  const float shifted = x * 1.44269504f + 0x1.8p23f;  // rounds, and leaves n in the low bits
  const float n = shifted - 0x1.8p23f;
  const float r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return x < -87.0f ? 0.0f : series * from_bits((bits_of(shifted) + 127) << 23);
}

// Calls body with a value of the context's element type.
template <class Body>
const char* dispatch(ember_context context, Body body) {
  switch (context.dtype) {
    case EMBER_FLOAT32: body(float{}); return nullptr;
    case EMBER_FLOAT16: body(Half{}); return nullptr;
    case EMBER_BFLOAT16: body(BFloat{}); return nullptr;
  }
  return "unknown dtype";
}

inline bool all_below(const int32_t* indices, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < 0 || indices[i] >= limit) return false;
  }
  return true;
}

}  // namespace ember
