// Keeps a second run out of an output folder.
#pragma once

#include <optional>
#include <string_view>

#include "base/files.h"

namespace shardfit {

// An flock on a hidden file. The kernel drops it when its last holder ends, however that comes, so it is never stale.
// Forked ranks hold it too.
class OutputLock {
 public:
  // Makes the folder. Throws UserError if another run holds the lock, or if the folder cannot be written.
  explicit OutputLock(const Path& dir, std::string_view key = "output_dir");
  OutputLock(const OutputLock&) = delete;
  OutputLock& operator=(const OutputLock&) = delete;
  ~OutputLock();

 private:
  std::optional<File> file_;
};

}  // namespace shardfit
