#include "common.h"

namespace ember {

template <class T>
EMBER_VECTORISED static void gate_row(T* out, const T* x, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float gate = widen(x[i]), decay = exp_nonpositive(-__builtin_fabsf(gate));
    const float sigmoid = (gate < 0 ? decay : 1) / (1 + decay);
    out[i] = narrow<T>(gate * sigmoid * widen(x[width + i]));
  }
}

}  // namespace ember

const char* ember_silu_and_mul(ember_context context, void* out, const void* x, int64_t rows,
                               int64_t width, int64_t x_stride) {
  using namespace ember;
  return dispatch(context, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for if (rows * width >= kParallelFrom)
    for (int64_t row = 0; row < rows; ++row) {
      gate_row((T*)out + row * width, (const T*)x + row * x_stride, width);
    }
  });
}
