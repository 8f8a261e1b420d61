#include "common.h"

namespace ember {

constexpr int kMaxBlock = 1024;

EMBER_DEVICE float sum_block(float x) {
  __shared__ float groups[kMaxBlock / kGroup];
  const unsigned lane = threadIdx.x % kGroup;
  x = sum_lanes<kGroup>(x);
  if (lane == 0) groups[threadIdx.x / kGroup] = x;
  __syncthreads();
  return sum_lanes<kGroup>(lane < blockDim.x / kGroup ? groups[lane] : 0);
}

// One block to a row. Sizes count packs. A thread keeps kHeld packs in registers between the two
// passes, and only a row too wide for that is read twice.
template <class P, bool kAdd, int kHeld>
__global__ __launch_bounds__(kMaxBlock) void rms_norm(P* __restrict__ out, const P* __restrict__ x,
                                                      P* __restrict__ residual,
                                                      const P* __restrict__ weight, int width,
                                                      int64_t x_stride, float eps) {
  out += int64_t(blockIdx.x) * width;
  x += blockIdx.x * x_stride;
  if (kAdd) residual += int64_t(blockIdx.x) * width;

  float squares = 0;
  const auto absorb = [&](P& pack, const P& skip) {
    for (int i = 0; i < P::kSize; ++i) {
      if (kAdd) pack.set(i, pack[i] + skip[i]);
      squares += pack[i] * pack[i];
    }
  };

  // Every load is issued before the first use.
  P held[kHeld], skips[kHeld];
#pragma unroll
  for (int n = 0, at = threadIdx.x; n < kHeld; ++n, at += blockDim.x) {
    if (at < width) held[n] = kAdd ? load_held(x + at) : x[at];
    if (at < width && kAdd) skips[n] = load_held(residual + at);
  }
#pragma unroll
  for (int n = 0, at = threadIdx.x; n < kHeld; ++n, at += blockDim.x) {
    if (at < width) absorb(held[n], skips[n]);
  }
  const int overflow = threadIdx.x + kHeld * blockDim.x;
  // The launch gives a thread one pack only where that covers the row.
#pragma unroll 1
  for (int at = overflow; kHeld > 1 && at < width; at += blockDim.x) {
    P pack = x[at];
    absorb(pack, kAdd ? residual[at] : pack);
    if (kAdd) residual[at] = pack;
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
    if (at < width && kAdd) {
      residual[at] = held[n];
      release(x + at);
      release(residual + at);
    }
  }
#pragma unroll 1
  for (int at = overflow; kHeld > 1 && at < width; at += blockDim.x) {
    emit(kAdd ? residual[at] : x[at], at);
  }
}

}  // namespace ember

const char* ember_rms_norm(ember_context context, void* out, const void* x, void* residual,
                           const void* weight, int64_t rows, int64_t width, int64_t x_stride,
                           float eps) {
  using namespace ember;
  const auto launch = [&](auto pack, GPU(Stream_t) stream) -> const char* {
    using P = decltype(pack);
    const int64_t packs = width / P::kSize;
    // Either way a thread has at least two loads under way.
    const int held = residual && packs <= kMaxBlock / 2 ? 1 : 2;
    const int64_t wanted = ceil_div(packs, held * kGroup) * kGroup;
    const int threads = wanted < kMaxBlock ? wanted : kMaxBlock;
    if (rows * threads > kMaxThreads || packs > INT32_MAX / 2) return kTooLarge;
    const auto adding = held == 1 ? rms_norm<P, true, 1> : rms_norm<P, true, 2>;
    const auto kernel = residual ? adding : rms_norm<P, false, 2>;
    const int idle = residual ? idle_shared_bytes(context.device, threads) : 0;
    kernel<<<rows, threads, idle, stream>>>((P*)out, (const P*)x, (P*)residual, (const P*)weight,
                                            packs, x_stride / P::kSize, eps);
    return nullptr;
  };
  return dispatch_packs(context, launch, out, x, residual, weight, width, x_stride);
}
