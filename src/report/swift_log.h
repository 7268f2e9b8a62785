// The files that ms-swift adds to the Trainer's: args.json and logging.jsonl.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "config/job.h"
#include "report/line_file.h"
#include "report/progress.h"
#include "report/records.h"

namespace shardfit {

class SwiftLog {
 public:
  static constexpr const char* kName = "logging.jsonl";
  static constexpr const char* kArgumentsFile = "args.json";

  SwiftLog(const OutputSettings& output, int64_t total_steps, const Path& checkpoint);

  // `record` is one of the Trainer's log_history.
  void add(const nlohmann::json& record, const Progress& progress, Bytes memory);
  void restore(const nlohmann::json& record);  // One from before the checkpoint.

  void copy_to(const Path& checkpoint) const;

  // The line that tells a script where the result is.
  void finish(int64_t step, Bytes memory, const Path& last_checkpoint, const std::optional<BestCheckpoint>& best);

 private:
  Path dir_;
  int64_t total_steps_;
  LineFile lines_;
  std::string arguments_;
};

}  // namespace shardfit
