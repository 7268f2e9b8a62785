// A Chrome trace, as ui.perfetto.dev and chrome://tracing read it: a process for each rank, a thread for each stream.
//
// All ranks add to one file, each under a lock. Invariant: between two additions the file is a whole JSON array, so a
// run that is killed leaves a trace that opens.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "device/timeline.h"

namespace shardfit {

class TraceFile {
 public:
  // Empties the file, so every rank does this before any of them appends. Throws UserError.
  TraceFile(const Path& path, int rank, const std::vector<std::string>& lanes);

  // A full disk, or a file too large for the viewers, ends the trace with a warning. It never ends the run.
  void append(const std::vector<Span>& spans);

 private:
  void write(std::string_view events) const;

  std::optional<File> file_;  // Empty once the trace has ended.
  int rank_;
  double wall_clock_offset_;  // Seconds. Hosts share no steady clock.
  std::string unwritten_;     // Events, each led by a comma.
};

}  // namespace shardfit
