// The plan of kernels/plans/experts.py, for E experts.
#pragma once

#include <vector>

#include "simd.h"

// A counting sort of `count` choices by expert, into offsets [E + 1] and `rows` choices. Those
// outside [0, E) come last.
inline void sort_choices(const i64* experts, i64 count, i64 num_experts, i64 rows, int32_t* choices, int32_t* offsets) {
  const auto label = [&](i64 at) { return std::min<uint64_t>(experts[at], num_experts); };
  std::vector<int32_t> next(num_experts + 2);
  for (i64 at = 0; at < count; ++at) ++next[label(at) + 1];
  for (i64 e = 0; e <= num_experts; ++e) next[e + 1] += offsets[e] = next[e];
  for (i64 at = 0; at < count; ++at) {
    if (const i64 row = next[label(at)]++; row < rows) choices[row] = at;
  }
}
