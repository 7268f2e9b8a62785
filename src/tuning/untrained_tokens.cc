#include "tuning/untrained_tokens.h"

#include <algorithm>
#include <array>

#include "weights/elements.h"

namespace shardfit {
namespace {

// The distance between two rows, over the length of one. From <|im_end|> to the nearest unused tokens it is 0.014 in
// SmolLM2-135M and 0.07 to 0.08 in SmolLM2-360M, and 0.14 to 0.18 in their Instruct versions.
constexpr double kAlikeRows = 0.1;
constexpr double kAlikeRowsOfOwnStop = 0.02;  // Gentle tuning moves a row little, so the model's word counts for more.
constexpr int kLeastAlikeRows = 2;
constexpr std::size_t kMostSpareTokens = 512;

bool rows_are_alike(std::span<const float> row, std::span<const float> other, double limit) {
  double length = 0;  // Both are squared.
  double distance = 0;
  for (std::size_t at = 0; at < row.size(); ++at) {
    const double difference = row[at] - other[at];
    length += static_cast<double>(row[at]) * row[at];
    distance += difference * difference;
  }
  return distance <= limit * limit * length;
}

}  // namespace

std::vector<int32_t> find_untrained_tokens(const StoredTensor& head, int64_t width, const Tokenizer& tokenizer,
                                           std::span<const int32_t> ids, std::span<const int32_t> own_stops) {
  const int64_t rows = head.elements / width;
  std::vector<int32_t> spare;
  for (int32_t id = 0; id < rows && spare.size() < kMostSpareTokens; ++id) {
    if (id >= tokenizer.size() || tokenizer.is_special(id)) spare.push_back(id);
  }
  // A head that does not tell even these from a stop token, such as one of zeros, says nothing of what was trained.
  const auto known = static_cast<int32_t>(std::min<int64_t>(rows, tokenizer.size()));
  const std::array ordinary{known / 4, known / 3, known / 2};
  std::vector<float> row(width);
  std::vector<float> other(width);
  std::vector<int32_t> untrained;
  for (const int32_t id : ids) {
    read_elements(head, id * width, row);
    const double limit = std::ranges::count(own_stops, id) > 0 ? kAlikeRowsOfOwnStop : kAlikeRows;
    const auto is_alike = [&](int32_t candidate) {
      read_elements(head, candidate * width, other);
      return candidate != id && rows_are_alike(row, other, limit);
    };
    const bool like_unused =
        std::ranges::count_if(spare, is_alike) >= kLeastAlikeRows && !std::ranges::all_of(ordinary, is_alike);
    if (id >= rows || like_unused) untrained.push_back(id);
  }
  return untrained;
}

}  // namespace shardfit
