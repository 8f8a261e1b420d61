#include "common.h"

namespace ember {

// Sizes count packs.
template <class P>
__global__ __launch_bounds__(kThreads) void write_kv(
    P* __restrict__ k_cache, P* __restrict__ v_cache, const P* __restrict__ k,
    const P* __restrict__ v, const int32_t* __restrict__ slots, unsigned total, unsigned width,
    int64_t k_stride, int64_t v_stride, int64_t max_slots) {
  const unsigned at = blockIdx.x * kThreads + threadIdx.x;
  if (at >= total) return;
  const unsigned token = at / width, column = at % width;
  const P key = k[token * k_stride + column], value = v[token * v_stride + column];
  const int64_t slot = slots[token];
  if (slot < 0 || slot >= max_slots) return;
  k_cache[slot * width + column] = key;
  v_cache[slot * width + column] = value;
}

}  // namespace ember

const char* ember_write_kv(ember_context context, void* k_cache, void* v_cache, const void* k,
                           const void* v, const int32_t* slots, int64_t tokens, int64_t width,
                           int64_t k_stride, int64_t v_stride, int64_t max_slots) {
  using namespace ember;
  const auto launch = [&](auto pack, GPU(Stream_t) stream) -> const char* {
    using P = decltype(pack);
    const int64_t packs = width / P::kSize, total = tokens * packs;
    if (total > kMaxThreads) return kTooLarge;
    write_kv<<<ceil_div(total, kThreads), kThreads, 0, stream>>>(
        (P*)k_cache, (P*)v_cache, (const P*)k, (const P*)v, slots, total, packs,
        k_stride / P::kSize, v_stride / P::kSize, max_slots);
    return nullptr;
  };
  return dispatch_packs(context, launch, k_cache, v_cache, k, v, width, k_stride, v_stride);
}
