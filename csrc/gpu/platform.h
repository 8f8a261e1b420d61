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

// Hopper streams a tensor that is read and written in place up to 4% faster if the L2 holds on to
// the lines that were read. `release` gives them back to the kernels that follow.
template <class P>
EMBER_DEVICE P load_held(const P* from) {
#if __CUDA_ARCH__ == 900
  if constexpr (sizeof(P) == 16) {
    uint64_t policy;
    uint4 v;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(policy));
    return *reinterpret_cast<P*>(&v);
  }
#endif
  return *from;
}

template <class P>
EMBER_DEVICE void release(const P* at) {
#if __CUDA_ARCH__ == 900
  if (sizeof(P) == 16 && uintptr_t(at) % 128 == 0) {
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(at));
  }
#else
  (void)at;
#endif
}

// Shared memory for a streaming block to ask for and not use. On Hopper it comes out of the L1, and
// with a smaller L1 fewer reads wait for memory at once, which lets more bytes through.
inline int idle_shared_bytes(int device, int threads) {
  int major = 0;
#ifdef __HIP__
  (void)device;
#else
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
#endif
  return major == 9 ? (threads < 640 ? threads : 640) * 70 : 0;
}

}  // namespace ember
