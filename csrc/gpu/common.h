// Memory access, reduction and launching, shared by the GPU kernels.
#pragma once

#include "ember.h"
#include "platform.h"

namespace ember {

// N elements that move together, 16 bytes to an instruction when there are that many.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  using Element = T;
  static constexpr int kSize = N;
  T values[N];

  EMBER_DEVICE float operator[](int i) const { return float(values[i]); }
  EMBER_DEVICE void set(int i, float x) { values[i] = T(x); }
  EMBER_DEVICE static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  EMBER_DEVICE void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// The sum over each run of kLanes threads, or over every kApart-th of them, given to all.
template <int kLanes, int kApart = 1>
EMBER_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int mask = kLanes / 2; mask >= kApart; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Element-wise kernels give a thread one pack, and number their threads in 32 bits.
constexpr int kThreads = 256;
constexpr int64_t kMaxThreads = (int64_t(1) << 32) - 1024;
constexpr const char* kTooLarge = "the tensor is too large for one launch";

// Calls body(T, stream) on the context's device, and reports a launch that failed.
template <class Body>
const char* dispatch(ember_context context, Body body) {
  int previous;
  GPU(Error_t) status = GPU(GetDevice)(&previous);
  if (!status && previous != context.device) status = GPU(SetDevice)(context.device);
  if (status) return GPU(GetErrorString)(status);

  const auto stream = static_cast<GPU(Stream_t)>(context.stream);
  const char* error = "unknown dtype";
  if (context.dtype == EMBER_FLOAT32) error = body(float{}, stream);
  if (context.dtype == EMBER_FLOAT16) error = body(Half{}, stream);
  if (context.dtype == EMBER_BFLOAT16) error = body(BFloat{}, stream);
  status = GPU(GetLastError)();
  if (previous != context.device) (void)GPU(SetDevice)(previous);
  return status ? GPU(GetErrorString)(status) : error;
}

// Calls body(Pack, stream): with 16-byte packs if every address and count in `layout` allows
// them, and with single elements if not.
template <class Body, class... Layout>
const char* dispatch_packs(ember_context context, Body body, Layout... layout) {
  struct Bytes {
    static uintptr_t of(const void* address, size_t) { return uintptr_t(address); }
    static uintptr_t of(int64_t count, size_t size) { return count * size; }
  };
  return dispatch(context, [&](auto type, GPU(Stream_t) stream) {
    using T = decltype(type);
    const bool aligned = (Bytes::of(layout, sizeof(T)) | ...) % 16 == 0;
    return aligned ? body(Pack<T, 16 / sizeof(T)>{}, stream) : body(Pack<T, 1>{}, stream);
  });
}

}  // namespace ember
