#include "common.h"

namespace ember {

// One query head against its sequence, a page at a time, with a running softmax.
// k and v point at this head in the cache's first slot, and slots are slot_stride apart.
template <class T>
EMBER_VECTORISED static void attend(T* out, const T* q, const T* k, const T* v,
                                    const int32_t* pages, int64_t length, int64_t head_dim,
                                    int64_t slot_stride, float scale) {
  float query[EMBER_MAX_HEAD_DIM], sum[EMBER_MAX_HEAD_DIM] = {};
  float peak = -INFINITY, total = 0;
  for (int64_t i = 0; i < head_dim; ++i) query[i] = widen(q[i]) * scale;

  for (int64_t left = length; left > 0; left -= EMBER_PAGE_SIZE, ++pages) {
    const int64_t count = left < EMBER_PAGE_SIZE ? left : int64_t(EMBER_PAGE_SIZE);
    const int64_t page = *pages * slot_stride * EMBER_PAGE_SIZE;
    const float old_peak = peak;
    float weights[EMBER_PAGE_SIZE] = {};
    for (int64_t t = 0; t < count; ++t) {
      const T* key = k + page + t * slot_stride;
      float score = 0;
#pragma omp simd reduction(+ : score)
      for (int64_t i = 0; i < head_dim; ++i) score += query[i] * widen(key[i]);
      weights[t] = score;
      peak = score > peak ? score : peak;
    }
#pragma omp simd
    for (int t = 0; t < EMBER_PAGE_SIZE; ++t) weights[t] = exp_nonpositive(weights[t] - peak);

    const float fade = exp_nonpositive(old_peak - peak);
    total *= fade;
    for (int64_t i = 0; i < head_dim; ++i) sum[i] *= fade;
    for (int64_t t = 0; t < count; ++t) {
      const T* value = v + page + t * slot_stride;
      total += weights[t];
#pragma omp simd
      for (int64_t i = 0; i < head_dim; ++i) sum[i] += weights[t] * widen(value[i]);
    }
  }
  for (int64_t i = 0; i < head_dim; ++i) out[i] = narrow<T>(sum[i] / total);
}

}  // namespace ember

const char* ember_paged_attention(ember_context context, void* out, const void* q,
                                  const void* k_cache, const void* v_cache,
                                  const int32_t* page_table, const int32_t* lengths, float*,
                                  int64_t sequences, int64_t q_heads, int64_t kv_heads,
                                  int64_t head_dim, int64_t q_stride, int64_t table_width,
                                  int64_t pages, int64_t, float scale) {
  using namespace ember;
  if (head_dim > EMBER_MAX_HEAD_DIM) return "head_dim is too large";
  int64_t tokens = 0;
  for (int64_t s = 0; s < sequences; ++s) {
    const int64_t used = (int64_t(lengths[s]) + EMBER_PAGE_SIZE - 1) / EMBER_PAGE_SIZE;
    if (used < 1 || used > table_width) return "a length is outside the page table";
    if (!all_below(page_table + s * table_width, used, pages)) return "a page is outside the cache";
    tokens += lengths[s];
  }
  return dispatch(context, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for schedule(dynamic) if (tokens * q_heads * head_dim >= kParallelFrom)
    for (int64_t row = 0; row < sequences * q_heads; ++row) {
      const int64_t s = row / q_heads, head = row % q_heads;
      const int64_t kv = head / (q_heads / kv_heads) * head_dim;
      attend((T*)out + row * head_dim, (const T*)q + s * q_stride + head * head_dim,
             (const T*)k_cache + kv, (const T*)v_cache + kv, page_table + s * table_width,
             lengths[s], head_dim, kv_heads * head_dim, scale);
    }
  });
}
