// A log that is written a line at a time, so that `tail -f` follows it.
#pragma once

#include <fstream>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "report/growing_file.h"

namespace shardfit {

// It has one line for each record of the Trainer's log_history.
class LineFile {
 public:
  // Starts it empty. If the run goes on from `checkpoint`, restore() draws on the log that this one continues.
  // Throws RunError.
  explicit LineFile(const Path& path, const Path& checkpoint = {});

  const GrowingFile& file() const { return file_; }

  void append(std::string line);

  // Appends the earlier log's next line if that tells of `record`, and so keeps its timings; otherwise `rebuilt`.
  void restore(const nlohmann::json& record, std::string rebuilt);

 private:
  std::ifstream earlier_;  // Opened before file_ takes its name.
  GrowingFile file_;
};

}  // namespace shardfit
