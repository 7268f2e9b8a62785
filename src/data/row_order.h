// Sampling, mixing and holding out, with each dialect's own draws.
#pragma once

#include <optional>
#include <vector>

#include "config/job.h"
#include "data/dealing.h"

namespace shardfit {

// The rows of one data set that take part in the draws, in file order. There is at least one.
struct DrawnSet {
  RowList rows;
  std::optional<int64_t> samples;
};

struct Split {
  RowList train;
  RowList evaluation;
};

// Throws UserError.
Split arrange_rows(const DataSettings& settings, std::vector<DrawnSet> train, std::vector<DrawnSet> evaluation);

}  // namespace shardfit
