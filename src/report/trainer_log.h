// LLaMA-Factory's trainer_log.jsonl, which a run of either dialect writes.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "report/line_file.h"
#include "report/progress.h"

namespace shardfit {

class TrainerLog {
 public:
  static constexpr const char* kName = "trainer_log.jsonl";

  TrainerLog(const Path& folder, int64_t total_steps, const Path& checkpoint);

  // `record` is one of the Trainer's log_history.
  void add(const nlohmann::json& record, const Progress& progress, int64_t tokens, Bytes memory);
  void restore(const nlohmann::json& record);  // One from before the checkpoint.

 private:
  int64_t total_steps_;
  LineFile lines_;
};

}  // namespace shardfit
