#include "ember.h"

const char* ember_variant() { return EMBER_VARIANT; }

#if defined(__x86_64__)
const char* ember_targets() { return "x86-64 x86-64-v3 x86-64-v4"; }

const char* ember_cpu_target() {
  if (__builtin_cpu_supports("x86-64-v4")) return "x86-64-v4";
  return __builtin_cpu_supports("x86-64-v3") ? "x86-64-v3" : "x86-64";
}
#elif defined(__aarch64__)
const char* ember_targets() { return "aarch64"; }
const char* ember_cpu_target() { return "aarch64"; }
#else
#error "ember's CPU kernels build for x86-64 and aarch64"
#endif
