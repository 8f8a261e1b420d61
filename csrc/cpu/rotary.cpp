#include "common.h"

namespace ember {

template <class T>
EMBER_VECTORISED static void rotate_heads(T* x, const float* cos_sin, int64_t heads, int64_t half) {
  for (int64_t head = 0; head < heads; ++head, x += 2 * half) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      const float a = widen(x[i]), b = widen(x[half + i]);
      const float cos = cos_sin[i], sin = cos_sin[half + i];
      x[i] = narrow<T>(a * cos - b * sin);
      x[half + i] = narrow<T>(b * cos + a * sin);
    }
  }
}

}  // namespace ember

const char* ember_rotary(ember_context context, void* q, void* k, const int32_t* positions,
                         const float* cos_sin, int64_t tokens, int64_t q_heads, int64_t kv_heads,
                         int64_t head_dim, int64_t q_stride, int64_t k_stride,
                         int64_t max_positions) {
  using namespace ember;
  if (!all_below(positions, tokens, max_positions)) return "a position is outside cos_sin";
  return dispatch(context, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for if (tokens * q_heads * head_dim >= kParallelFrom)
    for (int64_t token = 0; token < tokens; ++token) {
      const float* angles = cos_sin + positions[token] * head_dim;
      rotate_heads((T*)q + token * q_stride, angles, q_heads, head_dim / 2);
      rotate_heads((T*)k + token * k_stride, angles, kv_heads, head_dim / 2);
    }
  });
}
