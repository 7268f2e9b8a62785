// What is learned of a row. Labels are not shifted: position t is scored against labels[t + 1].
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace shardfit {

constexpr int32_t kNoLabel = -100;

// Where a row holds two sequences, as the two answers to one prompt. The first is its tokens up to `second`. The other
// is its first `shared` tokens, and then those from `second` on.
struct Fork {
  int32_t shared = 0;
  int32_t second = 0;  // 0: the row is one sequence.
};

// The positions t of a row whose labels[t + 1] is not kNoLabel.
inline int32_t count_targets(std::span<const int32_t> labels) {
  return labels.empty() ? 0 : std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), kNoLabel);
}

}  // namespace shardfit
