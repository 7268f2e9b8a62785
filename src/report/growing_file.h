// A log that a full disk only delays.
#pragma once

#include <string>
#include <string_view>

#include "base/files.h"

namespace shardfit {

class GrowingFile {
 public:
  explicit GrowingFile(File file) : file_(std::move(file)) {}  // It is empty.

  const Path& path() const { return file_.path(); }
  Bytes size() const { return written_ + Bytes{std::ssize(waiting_)}; }

  // What cannot be written waits in memory, and is tried again with the next. Warns when the waiting begins.
  void append(std::string_view bytes);

  // All that has been appended, waiting or not. Throws RunError.
  void copy_to(const File& target, Bytes offset) const;

 private:
  File file_;
  Bytes written_;
  std::string waiting_;
};

}  // namespace shardfit
