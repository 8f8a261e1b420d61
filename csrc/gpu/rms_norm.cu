#include "common.h"

namespace ember {

// Packs that a thread keeps in registers between the two passes. Only a row too wide for that is
// read twice.
constexpr int kHeld = 2;
constexpr int kMaxBlock = 1024;

EMBER_DEVICE float sum_block(float x) {
  __shared__ float groups[kMaxBlock / kGroup];
  const unsigned lane = threadIdx.x % kGroup;
  x = sum_lanes<kGroup>(x);
  if (lane == 0) groups[threadIdx.x / kGroup] = x;
  __syncthreads();
  return sum_lanes<kGroup>(lane < blockDim.x / kGroup ? groups[lane] : 0);
}

// One block to a row. Sizes count packs.
template <class P, bool kAdd>
__global__ __launch_bounds__(kMaxBlock) void rms_norm(P* __restrict__ out, const P* __restrict__ x,
                                                      P* __restrict__ residual,
                                                      const P* __restrict__ weight, int width,
                                                      int64_t x_stride, float eps) {
  out += int64_t(blockIdx.x) * width;
  x += blockIdx.x * x_stride;
  if (kAdd) residual += int64_t(blockIdx.x) * width;

  float squares = 0;
  const auto absorb = [&](P& pack, const P& skip, int at) {
    if (kAdd) {
      for (int i = 0; i < P::kSize; ++i) pack.set(i, pack[i] + skip[i]);
      residual[at] = pack;
    }
    for (int i = 0; i < P::kSize; ++i) squares += pack[i] * pack[i];
  };

  // Every load is issued before the first use.
  P held[kHeld], skips[kHeld];
#pragma unroll
  for (int n = 0, at = threadIdx.x; n < kHeld; ++n, at += blockDim.x) {
    if (at < width) held[n] = x[at];
    if (at < width && kAdd) skips[n] = residual[at];
  }
#pragma unroll
  for (int n = 0, at = threadIdx.x; n < kHeld; ++n, at += blockDim.x) {
    if (at < width) absorb(held[n], skips[n], at);
  }
  const int overflow = threadIdx.x + kHeld * blockDim.x;
#pragma unroll 1
  for (int at = overflow; at < width; at += blockDim.x) {
    P pack = x[at], skip = kAdd ? residual[at] : pack;
    absorb(pack, skip, at);
  }

  const float scale = rsqrtf(sum_block(squares) / (float(width) * P::kSize) + eps);
  const auto emit = [&](P pack, int at) {
    const P gain = weight[at];
    for (int i = 0; i < P::kSize; ++i) pack.set(i, pack[i] * scale * gain[i]);
    out[at] = pack;
  };
#pragma unroll
  for (int n = 0, at = threadIdx.x; n < kHeld; ++n, at += blockDim.x) {
    if (at < width) emit(held[n], at);
  }
#pragma unroll 1
  for (int at = overflow; at < width; at += blockDim.x) emit(kAdd ? residual[at] : x[at], at);
}

}  // namespace ember

const char* ember_rms_norm(ember_context context, void* out, const void* x, void* residual,
                           const void* weight, int64_t rows, int64_t width, int64_t x_stride,
                           float eps) {
  using namespace ember;
  const auto launch = [&](auto pack, GPU(Stream_t) stream) -> const char* {
    using P = decltype(pack);
    const int64_t packs = width / P::kSize, wanted = ceil_div(packs, kHeld * kGroup) * kGroup;
    const int threads = wanted < kMaxBlock ? wanted : kMaxBlock;
    if (rows * threads > kMaxThreads || packs > INT32_MAX / 2) return kTooLarge;
    const auto kernel = residual ? rms_norm<P, true> : rms_norm<P, false>;
    kernel<<<rows, threads, 0, stream>>>((P*)out, (const P*)x, (P*)residual, (const P*)weight,
                                         packs, x_stride / P::kSize, eps);
    return nullptr;
  };
  return dispatch_packs(context, launch, out, x, residual, weight, width, x_stride);
}
