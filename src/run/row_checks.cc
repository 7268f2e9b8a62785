#include "run/row_checks.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "dataset/row_scan.h"

namespace shardfit {

std::optional<std::string> rows_pass_positions(const Dataset& dataset, const DataRules& rules, int64_t max_positions) {
  int64_t count = 0;
  int64_t longest = 0;
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    for (int64_t row = 0; row < rows->count(); ++row) {
      const Fork fork = rows->fork(row);
      const int64_t tokens = std::max(fork.second, rows->sizes()[row].tokens - fork.second + fork.shared);
      count += tokens > max_positions ? 1 : 0;
      longest = std::max(longest, tokens);
    }
  }
  if (count == 0) return std::nullopt;
  return fmt::format(
      "the model was made for {} positions, and `{}` lets {} go beyond them, to {}. Unless you mean to extend its "
      "context, lower that key.",
      with_commas(max_positions), rules.cutoff_key, counted(count, "row"), counted(longest, "token"));
}

std::vector<int32_t> learned_stop_ids(const Dataset& dataset) {
  constexpr int64_t kRowsLookedAt = 1000;
  std::vector<int32_t> ids = dataset.chat.stop_ids;
  std::erase_if(ids, [&](int32_t id) {
    for (int64_t row = 0; row < std::min(dataset.train.count(), kRowsLookedAt); ++row) {
      if (std::ranges::count(dataset.train.labels(row), id) > 0) return false;
    }
    return true;
  });
  return ids;
}

}  // namespace shardfit
