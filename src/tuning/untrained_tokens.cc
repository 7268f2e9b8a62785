#include "tuning/untrained_tokens.h"

#include <algorithm>

#include "hub/elements.h"

namespace shardfit {
namespace {

// The distance between two rows, over the length of one. For <|im_end|> and its nearest, it is 0.014 in SmolLM2-135M
// and 0.137 in that model's Instruct version.
constexpr double kAlikeRows = 0.05;
constexpr int kLeastAlikeRows = 2;
constexpr std::size_t kMostSpareTokens = 512;

bool rows_are_alike(std::span<const float> row, std::span<const float> other) {
  double length = 0;  // Both are squared.
  double distance = 0;
  for (std::size_t at = 0; at < row.size(); ++at) {
    const double difference = row[at] - other[at];
    length += static_cast<double>(row[at]) * row[at];
    distance += difference * difference;
  }
  return distance <= kAlikeRows * kAlikeRows * length;
}

}  // namespace

std::vector<int32_t> find_untrained_tokens(const StoredTensor& head, int64_t width, const Tokenizer& tokenizer,
                                           std::span<const int32_t> ids) {
  const int64_t rows = head.elements / width;
  std::vector<int32_t> spare;
  for (int32_t id = 0; id < rows && spare.size() < kMostSpareTokens; ++id) {
    if (id >= tokenizer.size() || tokenizer.is_special(id)) spare.push_back(id);
  }
  std::vector<float> row(width);
  std::vector<float> other(width);
  std::vector<int32_t> untrained;
  for (const int32_t id : ids) {
    read_elements(head, id * width, row);
    const auto is_alike = [&](int32_t candidate) {
      read_elements(head, candidate * width, other);
      return candidate != id && rows_are_alike(row, other);
    };
    if (id >= rows || std::ranges::count_if(spare, is_alike) >= kLeastAlikeRows) untrained.push_back(id);
  }
  return untrained;
}

}  // namespace shardfit
