#include <cstring>

#include "common.h"

const char* ember_write_kv(ember_context context, void* k_cache, void* v_cache, const void* k,
                           const void* v, const int32_t* slots, int64_t tokens, int64_t width,
                           int64_t k_stride, int64_t v_stride, int64_t max_slots) {
  using namespace ember;
  if (!all_below(slots, tokens, max_slots)) return "a slot is outside the cache";
  return dispatch(context, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for if (tokens * width >= kParallelFrom)
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t at = slots[token] * width;
      std::memcpy((T*)k_cache + at, (const T*)k + token * k_stride, width * sizeof(T));
      std::memcpy((T*)v_cache + at, (const T*)v + token * v_stride, width * sizeof(T));
    }
  });
}
