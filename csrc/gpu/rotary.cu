#include "common.h"

namespace ember {

// A thread turns one pack of a head's first half against its partner in the second. Sizes count
// packs; `heads` counts those of q and k together.
template <class P, class Angles>
__global__ __launch_bounds__(kThreads) void rotary(P* q, P* k,
                                                   const int32_t* __restrict__ positions,
                                                   const Angles* __restrict__ cos_sin,
                                                   unsigned total, unsigned q_heads, unsigned heads,
                                                   unsigned half, int64_t q_stride,
                                                   int64_t k_stride, int64_t max_positions) {
  const unsigned at = blockIdx.x * kThreads + threadIdx.x;
  if (at >= total) return;
  const unsigned column = at % half, head = at / half % heads, token = at / half / heads;
  P* x = head < q_heads ? q + token * q_stride + head * 2 * half
                        : k + token * k_stride + (head - q_heads) * 2 * half;
  P a = x[column], b = x[half + column];

  const int64_t position = positions[token];
  const bool known = position >= 0 && position < max_positions;
  cos_sin += (known ? position : 0) * 2 * half;
  const Angles cos = cos_sin[column], sin = cos_sin[half + column];
  for (int i = 0; i < P::kSize; ++i) {
    const float first = known ? a[i] : NAN, second = b[i];
    a.set(i, first * cos[i] - second * sin[i]);
    b.set(i, second * cos[i] + first * sin[i]);
  }
  x[column] = a;
  x[half + column] = b;
}

}  // namespace ember

const char* ember_rotary(ember_context context, void* q, void* k, const int32_t* positions,
                         const float* cos_sin, int64_t tokens, int64_t q_heads, int64_t kv_heads,
                         int64_t head_dim, int64_t q_stride, int64_t k_stride,
                         int64_t max_positions) {
  using namespace ember;
  const auto launch = [&](auto pack, GPU(Stream_t) stream) -> const char* {
    using P = decltype(pack);
    const int64_t half = head_dim / 2 / P::kSize, heads = q_heads + kv_heads;
    const int64_t total = tokens * heads * half;
    if (total > kMaxThreads) return kTooLarge;
    rotary<<<ceil_div(total, kThreads), kThreads, 0, stream>>>(
        (P*)q, (P*)k, positions, (const Pack<float, P::kSize>*)cos_sin, total, q_heads, heads, half,
        q_stride / P::kSize, k_stride / P::kSize, max_positions);
    return nullptr;
  };
  return dispatch_packs(context, launch, q, k, cos_sin, head_dim / 2, q_stride, k_stride);
}
