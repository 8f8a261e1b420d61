// A kernel that is instantiated for many widths and types, as an engine's kernels are.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

template <typename T, int Width>
T top_sum(int seed) {
  std::vector<T> scores(Width * 8);
  std::iota(scores.begin(), scores.end(), T(seed));
  std::stable_sort(scores.begin(), scores.end(), [](T a, T b) { return a > b; });
  return std::accumulate(scores.begin(), scores.begin() + Width, T(0));
}

template <int First, int... Step>
double all_widths(int seed, std::integer_sequence<int, Step...>) {
  return (0.0 + ... + (top_sum<float, First + Step>(seed) + top_sum<int, First + Step>(seed)));
}
