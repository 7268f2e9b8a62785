// A log that is written a line at a time, so that `tail -f` follows it.
#pragma once

#include <string>

#include "base/files.h"

namespace shardfit {

class LineFile {
 public:
  explicit LineFile(const Path& path) : file_(create(path)) {}  // Starts it empty. All methods throw RunError.

  const Path& path() const { return file_.path(); }

  void append(std::string line) {
    line += '\n';
    file_.write_at(size_, line.data(), {std::ssize(line)});
    size_ += {std::ssize(line)};
  }

 private:
  static File create(const Path& path) {
    write_file(path, "");  // Makes the folder.
    return File::create(path);
  }

  File file_;
  Bytes size_;
};

}  // namespace shardfit
