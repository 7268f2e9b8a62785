// The writer of trainer_state.json. The history waits in a file that has no name, so a run's memory does not grow with
// its length.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "report/growing_file.h"

namespace shardfit {

// All methods but add() throw RunError.
class StateFile {
 public:
  static constexpr const char* kName = "trainer_state.json";

  explicit StateFile(const Path& scratch_folder);

  void add(const nlohmann::json& record);

  // Replaces the file in `folder` atomically with `fields`, and the records as log_history.
  void write(const Path& folder, const nlohmann::json& fields) const;

 private:
  GrowingFile history_;
};

}  // namespace shardfit
