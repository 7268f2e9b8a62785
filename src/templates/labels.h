// What is learned of a row. Labels are not shifted: position t is scored against labels[t + 1].
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace shardfit {

constexpr int32_t kNoLabel = -100;

// The positions t of a row whose labels[t + 1] is not kNoLabel.
inline int32_t count_targets(std::span<const int32_t> labels) {
  return labels.empty() ? 0 : std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), kNoLabel);
}

}  // namespace shardfit
