// From a job's data files to its token file.
#pragma once

#include <optional>

#include "dataset/row_scan.h"
#include "dataset/token_file.h"

namespace shardfit {

struct DataJob {
  RowConverter converter;
  std::vector<DataSource> train;
  std::vector<DataSource> evaluation;
  int threads = 1;
  std::optional<int64_t> first_rows;  // Only so many, in file order: nothing is sampled, held out or packed.
};

// These throw UserError, or RunError if a file cannot be written.
void write_token_file(const DataJob& job, const Encoding& encoding, const Digest& key, Spool& file,
                      const Path& scratch_folder);
RowCounts count_without_tokens(const DataJob& job);

}  // namespace shardfit
