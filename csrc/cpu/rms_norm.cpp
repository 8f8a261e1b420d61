#include "common.h"

namespace ember {

template <class T>
EMBER_VECTORISED static void normalise_row(T* out, const T* x, T* residual, const T* weight,
                                           int64_t width, float eps) {
  if (residual) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) residual[i] = narrow<T>(widen(x[i]) + widen(residual[i]));
    x = residual;
  }
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += widen(x[i]) * widen(x[i]);
  const float scale = 1 / std::sqrt(squares / width + eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = narrow<T>(widen(x[i]) * scale * widen(weight[i]));
}

}  // namespace ember

const char* ember_rms_norm(ember_context context, void* out, const void* x, void* residual,
                           const void* weight, int64_t rows, int64_t width, int64_t x_stride,
                           float eps) {
  using namespace ember;
  return dispatch(context, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for if (rows * width >= kParallelFrom)
    for (int64_t row = 0; row < rows; ++row) {
      normalise_row((T*)out + row * width, (const T*)x + row * x_stride,
                    residual ? (T*)residual + row * width : nullptr, (const T*)weight, width, eps);
    }
  });
}
