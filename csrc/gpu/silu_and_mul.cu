#include "common.h"

namespace ember {

// The longer the run of memory that a block reads, the faster it streams.
constexpr int kBlock = 1024;

// Sizes count packs.
template <class P>
__global__ __launch_bounds__(kBlock) void silu_and_mul(P* __restrict__ out,
                                                       const P* __restrict__ x, unsigned total,
                                                       unsigned width, int64_t x_stride) {
  const unsigned at = blockIdx.x * kBlock + threadIdx.x;
  if (at >= total) return;
  x += at / width * x_stride + at % width;
  const P gate = x[0], up = x[width];
  P result;
  for (int i = 0; i < P::kSize; ++i) {
    result.set(i, __fdividef(gate[i], 1 + __expf(-gate[i])) * up[i]);
  }
  out[at] = result;
}

}  // namespace ember

const char* ember_silu_and_mul(ember_context context, void* out, const void* x, int64_t rows,
                               int64_t width, int64_t x_stride) {
  using namespace ember;
  const auto launch = [&](auto pack, GPU(Stream_t) stream) -> const char* {
    using P = decltype(pack);
    const int64_t packs = width / P::kSize, total = rows * packs;
    if (total > kMaxThreads) return kTooLarge;
    silu_and_mul<<<ceil_div(total, kBlock), kBlock, 0, stream>>>((P*)out, (const P*)x, total,
                                                                 packs, x_stride / P::kSize);
    return nullptr;
  };
  return dispatch_packs(context, launch, out, x, width, x_stride);
}
