// The files that ms-swift adds to the Trainer's: args.json and logging.jsonl.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "config/job.h"
#include "report/line_file.h"
#include "report/progress.h"

namespace shardfit {

class SwiftLog {
 public:
  SwiftLog(const OutputSettings& output, int64_t total_steps);

  // `entry` is a record of the Trainer's log_history.
  void add(nlohmann::json entry, int64_t step, const Progress& progress, Bytes memory);

  void add_checkpoint(const Path& folder);  // Copies both files there.
  const Path& last_checkpoint() const { return last_checkpoint_; }

  void finish(int64_t step, Bytes memory);  // The line that tells a script where the result is.

 private:
  Path dir_;
  int64_t total_steps_;
  LineFile lines_;
  Path last_checkpoint_;
};

}  // namespace shardfit
