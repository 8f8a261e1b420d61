// All that differs between CUDA and HIP.
#pragma once

#include <cstdint>

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#define EMBER_DEVICE __device__ __forceinline__

namespace ember {

// Threads exchange values within groups of 32, so a wavefront of 64 is simply two groups.
constexpr int kGroup = 32;

#ifdef __HIP__
using Half = _Float16;

// ROCm 5's bfloat16 header cannot be included in two files of one library.
struct BFloat {
  uint16_t bits;
  BFloat() = default;
  EMBER_DEVICE explicit BFloat(float x) {
    const uint32_t wide = __float_as_uint(x);
    bits = (x != x ? 0x7fc00000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  EMBER_DEVICE explicit operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

EMBER_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, kGroup); }
#else
using Half = __half;
using BFloat = __nv_bfloat16;

EMBER_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
#endif

}  // namespace ember
