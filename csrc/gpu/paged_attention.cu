// Decode attention reads each key and value once and does little with it, so the aim is to keep
// memory busy. A block takes one split of one sequence, for one KV head and up to kHeads of the
// query heads that share it. Within it, each team of kLanes threads walks its own tokens with a
// running softmax, a thread holding 8 dimensions; the teams, then the splits, are merged at the
// end.
#include <cfloat>

#include "common.h"

namespace ember {

constexpr int kBlock = 128;
constexpr int kDims = 8;    // of a head, in one thread
constexpr int kTokens = 4;  // that a team loads at once, all from one page

struct Shape {
  int q_heads, kv_heads, head_dim, table_width, pages, splits, split_tokens;
  int64_t q_stride;
  float scale;  // times log2(e), as the softmax is taken in base 2
};

template <class T, int kLanes, int kHeads>
__global__ __launch_bounds__(kBlock) void attend(T* __restrict__ out, const T* __restrict__ q,
                                                 const T* __restrict__ k_cache,
                                                 const T* __restrict__ v_cache,
                                                 const int32_t* __restrict__ page_table,
                                                 const int32_t* __restrict__ lengths,
                                                 float* __restrict__ scratch, Shape shape) {
  using P = Pack<T, kDims>;
  constexpr int kTeams = kBlock / kLanes, kStep = kTeams * kTokens;
  const int team = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int sequence = blockIdx.z, split = blockIdx.y;
  const int group = shape.q_heads / shape.kv_heads, tiles = gridDim.x / shape.kv_heads;
  const int kv_head = blockIdx.x / tiles, in_group = blockIdx.x % tiles * kHeads;
  const int first_head = kv_head * group + in_group, heads = min(kHeads, group - in_group);
  // A lane past the end of the head reads the head's start, against a query of zeros.
  const bool spare = lane * kDims >= shape.head_dim;
  const int dim = spare ? 0 : lane * kDims;

  const int length = lengths[sequence], start = split * shape.split_tokens;
  bool valid = length > 0 && length <= shape.table_width * EMBER_PAGE_SIZE;
  const int end = valid ? min(length, start + shape.split_tokens) : 0;
  page_table += int64_t(sequence) * shape.table_width;

  // A lane keeps the softmax of one head, `mine`, and calls head (mine ^ h) its h-th. So what it
  // holds at index h belongs to the lane that a shuffle by h reaches, at that lane's index 0.
  const int mine = lane % kHeads;
  float query[kHeads][kDims], sum[kHeads][kDims] = {}, peak = -FLT_MAX, total = 0;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const int head = first_head + min(mine ^ h, heads - 1);
    const P pack = P::load(q + sequence * shape.q_stride + head * shape.head_dim + dim);
    for (int i = 0; i < kDims; ++i) query[h][i] = spare ? 0 : pack[i] * shape.scale;
  }

  // A team past the end repeats the last token with no weight, so that all reach the shuffles.
  const unsigned slot_stride = shape.kv_heads * shape.head_dim;
  const auto page_of = [&](int token) {
    return page_table[unsigned(min(token, end - 1)) / EMBER_PAGE_SIZE];
  };
  const auto load = [&](P* into, const T* cache, int page, int first) {
    if (page < 0 || page >= shape.pages) valid = false, page = 0;
    cache += int64_t(page) * EMBER_PAGE_SIZE * slot_stride + kv_head * shape.head_dim + dim;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      into[t] = P::load(cache + unsigned(min(first + t, end - 1)) % EMBER_PAGE_SIZE * slot_stride);
    }
  };

  // The next keys are requested as soon as these are used up, and the values likewise, so memory
  // works during the arithmetic at no cost in registers.
  P keys[kTokens], values[kTokens];
  int first = start + team * kTokens, next_page = 0;
  if (start < end) {
    load(keys, k_cache, page_of(first), first);
    load(values, v_cache, page_of(first), first);
    next_page = page_of(first + kStep);
  }
  for (int base = start; base < end; base += kStep, first += kStep) {
    float scores[kTokens], top = peak;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float dots[kHeads] = {};
      for (int h = 0; h < kHeads; ++h) {
        for (int i = 0; i < kDims; ++i) dots[h] += query[h][i] * keys[t][i];
      }
      for (int h = 1; h < kHeads; ++h) dots[0] += shuffle_xor(dots[h], h);
      const float dot = sum_lanes<kLanes, kHeads>(dots[0]);
      scores[t] = first + t < end ? dot : -INFINITY;
      top = fmaxf(top, scores[t]);
    }
    load(keys, k_cache, next_page, first + kStep);

    const float fade = exp2f(peak - top);
    peak = top;
    total *= fade;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float its_fade = h ? shuffle_xor(fade, h) : fade;
      for (int i = 0; i < kDims; ++i) sum[h][i] *= its_fade;
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float weight = exp2f(scores[t] - top);
      total += weight;
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const float its_weight = h ? shuffle_xor(weight, h) : weight;
        for (int i = 0; i < kDims; ++i) sum[h][i] += its_weight * values[t][i];
      }
    }
    load(values, v_cache, next_page, first + kStep);
    next_page = page_of(first + 2 * kStep);
  }

  __shared__ float sums[kHeads][kTeams][kLanes * kDims];
  __shared__ float peaks[kHeads][kTeams], totals[kHeads][kTeams];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    for (int i = 0; i < kDims; ++i) sums[mine ^ h][team][lane * kDims + i] = sum[h][i];
  }
  if (lane < kHeads) peaks[mine][team] = peak, totals[mine][team] = valid ? total : NAN;
  __syncthreads();
  for (int at = threadIdx.x; at < heads * shape.head_dim; at += kBlock) {
    const int h = at / shape.head_dim, d = at % shape.head_dim;
    float top = -FLT_MAX, numerator = 0, denominator = 0;
    for (int t = 0; t < kTeams; ++t) top = fmaxf(top, peaks[h][t]);
    for (int t = 0; t < kTeams; ++t) {
      const float fade = exp2f(peaks[h][t] - top);
      numerator += fade * sums[h][t][d];
      denominator += fade * totals[h][t];
    }
    const int64_t row = int64_t(sequence) * shape.q_heads + first_head + h;
    if (shape.splits == 1) {
      out[row * shape.head_dim + d] = T(numerator / denominator);
    } else {
      float* part = scratch + (row * shape.splits + split) * (shape.head_dim + 2);
      part[2 + d] = numerator;
      if (d == 0) part[0] = top, part[1] = denominator;
    }
  }
}

// One block to a query head, one thread to a dimension.
template <class T>
__global__ void merge_splits(T* __restrict__ out, const float* __restrict__ scratch, int splits) {
  const int stride = blockDim.x + 2;
  scratch += int64_t(blockIdx.x) * splits * stride;
  float top = -FLT_MAX, numerator = 0, denominator = 0;
#pragma unroll 8
  for (int s = 0; s < splits; ++s) top = fmaxf(top, scratch[s * stride]);
#pragma unroll 8
  for (int s = 0; s < splits; ++s) {
    const float* part = scratch + s * stride;
    const float fade = exp2f(part[0] - top);
    numerator += fade * part[2 + threadIdx.x];
    denominator += fade * part[1];
  }
  out[int64_t(blockIdx.x) * blockDim.x + threadIdx.x] = T(numerator / denominator);
}

template <class T, int kHeads>
auto attend_for(int head_dim) {
  if (head_dim <= 8 * kDims) return attend<T, 8, kHeads>;
  return head_dim <= 16 * kDims ? attend<T, 16, kHeads> : attend<T, 32, kHeads>;
}

}  // namespace ember

const char* ember_paged_attention(ember_context context, void* out, const void* q,
                                  const void* k_cache, const void* v_cache,
                                  const int32_t* page_table, const int32_t* lengths, float* scratch,
                                  int64_t sequences, int64_t q_heads, int64_t kv_heads,
                                  int64_t head_dim, int64_t q_stride, int64_t table_width,
                                  int64_t pages, int64_t splits, float scale) {
  using namespace ember;
  if (head_dim > EMBER_MAX_HEAD_DIM) return "head_dim is too large";
  if (sequences > 65535 || table_width > 1 << 24 || pages > INT32_MAX) return kTooLarge;
  const Shape shape{int(q_heads),
                    int(kv_heads),
                    int(head_dim),
                    int(table_width),
                    int(pages),
                    int(splits),
                    int(ceil_div(table_width, splits) * EMBER_PAGE_SIZE),
                    q_stride,
                    scale * 1.44269504f};
  const int group = q_heads / kv_heads;
  return dispatch(context, [&](auto type, GPU(Stream_t) stream) -> const char* {
    using T = decltype(type);
    const auto kernel = group == 1 ? attend_for<T, 1>(head_dim) : attend_for<T, 4>(head_dim);
    const dim3 grid(kv_heads * ceil_div(group, 4), splits, sequences);
    kernel<<<grid, kBlock, 0, stream>>>((T*)out, (const T*)q, (const T*)k_cache, (const T*)v_cache,
                                        page_table, lengths, scratch, shape);
    if (splits > 1) {
      merge_splits<<<sequences * q_heads, head_dim, 0, stream>>>((T*)out, scratch, splits);
    }
    return nullptr;
  });
}
