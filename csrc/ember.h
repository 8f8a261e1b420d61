/* The C interface of ember's kernels. Every back end's library exports the same functions.
 *
 * A kernel returns NULL, or a static string that says why it failed. Sizes and strides count
 * elements. An array is dense unless it comes with a stride, which is that of its first dimension.
 * Arithmetic is done in float32, whatever the element type. The caller checks shapes and passes no
 * empty array. An index out of range is an error on the CPU. A GPU cannot report one without a
 * wait, so there it touches no memory and gives NaN results. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
#define EMBER_API extern "C" __attribute__((visibility("default")))
#else
#define EMBER_API
#endif

enum { EMBER_FLOAT32, EMBER_FLOAT16, EMBER_BFLOAT16 };

/* A KV cache is [pages, EMBER_PAGE_SIZE, kv_heads, head_dim]. */
enum { EMBER_PAGE_SIZE = 16, EMBER_MAX_HEAD_DIM = 256 };

typedef struct {
  int32_t dtype;  /* of every void pointer in the call */
  int32_t device; /* the GPU's ordinal; the CPU ignores it */
  void* stream;   /* cudaStream_t or hipStream_t; the CPU ignores it */
} ember_context;

/* The instruction sets or GPU architectures in this library, separated by spaces. */
EMBER_API const char* ember_targets(void);

/* CPU library only: the instruction set it chose, and the EMBER_BACKEND it was built with. */
EMBER_API const char* ember_cpu_target(void);
EMBER_API const char* ember_variant(void);

/* out = x / sqrt(mean(x * x) + eps) * weight, over [rows, width].
 * If residual is not NULL, x is first added to it in place, and the sum is normalised. */
EMBER_API const char* ember_rms_norm(ember_context context, void* out, const void* x,
                                     void* residual, const void* weight, int64_t rows,
                                     int64_t width, int64_t x_stride, float eps);

/* out = silu(x[:, :width]) * x[:, width:], for x of [rows, 2 * width]. */
EMBER_API const char* ember_silu_and_mul(ember_context context, void* out, const void* x,
                                         int64_t rows, int64_t width, int64_t x_stride);

/* Rotates q and k, each [tokens, its heads, head_dim], in place. Element i pairs with element
 * i + head_dim / 2. cos_sin is [max_positions, head_dim]: a position's cosines, then its sines. */
EMBER_API const char* ember_rotary(ember_context context, void* q, void* k,
                                   const int32_t* positions, const float* cos_sin, int64_t tokens,
                                   int64_t q_heads, int64_t kv_heads, int64_t head_dim,
                                   int64_t q_stride, int64_t k_stride, int64_t max_positions);

/* Copies row t of k and v, each [tokens, width], to row slots[t] of their caches, each
 * [max_slots, width]. A GPU leaves out a token whose slot is out of range. */
EMBER_API const char* ember_write_kv(ember_context context, void* k_cache, void* v_cache,
                                     const void* k, const void* v, const int32_t* slots,
                                     int64_t tokens, int64_t width, int64_t k_stride,
                                     int64_t v_stride, int64_t max_slots);

/* Attends from one token of each sequence, q of [sequences, q_heads, head_dim], to the first
 * lengths[s] >= 1 tokens on the pages that row s of page_table, [sequences, table_width], lists.
 * head_dim is a multiple of 8, and q's rows and the caches start on 16-byte boundaries.
 * A GPU cuts the table's columns into `splits` parts that run side by side. With more than one it
 * needs scratch, of [sequences, q_heads, splits, head_dim + 2]. The CPU ignores both. */
EMBER_API const char* ember_paged_attention(ember_context context, void* out, const void* q,
                                            const void* k_cache, const void* v_cache,
                                            const int32_t* page_table, const int32_t* lengths,
                                            float* scratch, int64_t sequences, int64_t q_heads,
                                            int64_t kv_heads, int64_t head_dim, int64_t q_stride,
                                            int64_t table_width, int64_t pages, int64_t splits,
                                            float scale);
