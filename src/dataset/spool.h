// Files that are written from start to end and then mapped, so that what grows with the data stays off the heap.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/files.h"

namespace shardfit {

// A file without a name, in `folder`, or in the temporary folder if that is empty. Throws RunError.
File nameless_file(const Path& folder);

// A read-only view of a file's first bytes, which outlives the descriptor.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const File& file, Bytes size);  // Throws RunError.

  template <class T>
  std::span<const T> as() const {
    return {static_cast<const T*>(start_.get()), size_.count / sizeof(T)};
  }

 private:
  std::shared_ptr<const void> start_;
  Bytes size_;
};

// Appends to a file through a buffer. Throws RunError.
class Spool {
 public:
  explicit Spool(File file) : file_(std::move(file)) {}

  template <class T>
  void append(std::span<const T> items) {
    append_bytes(std::as_bytes(items));
  }
  template <class T>
  void append_one(const T& item) {
    append(std::span(&item, 1));
  }

  Bytes size() const { return written_ + Bytes{std::ssize(buffer_)}; }
  const File& flushed();
  Mapping map() { return {flushed(), size()}; }

 private:
  void append_bytes(std::span<const std::byte> bytes);

  File file_;
  Bytes written_;
  std::vector<std::byte> buffer_;
};

}  // namespace shardfit
