// Sampling, mixing and holding out, with each dialect's own draws.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "config/job.h"
#include "dataset/dealing.h"

namespace shardfit {

// The rows of one data set that take part in the draws, in file order. There is at least one.
struct DrawnSet {
  RowList rows;
  std::optional<int64_t> samples;
};

constexpr std::uint64_t kUnreadable = 0;  // The identity of a row that has no content, and so no copies.

struct Split {
  RowList train;
  RowList evaluation;
  RowList copies;  // The rows that are not trained on because they are copies of held-out ones, without repeats.
  bool evaluates_training_rows = false;  // The evaluation data is the training data, so none is held out.
};

// Rows with equal `identities` are copies of each other, and never end up on both sides. Throws UserError.
Split arrange_rows(const DataSettings& settings, std::vector<DrawnSet> train, std::vector<DrawnSet> evaluation,
                   std::span<const std::uint64_t> identities);

}  // namespace shardfit
