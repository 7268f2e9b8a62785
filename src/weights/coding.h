// A tensor that its files hold in another form than as fp32, bf16 or fp16 elements in row-major order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/files.h"
#include "base/format.h"

namespace shardfit {

struct FileRange {
  Path file;
  Bytes offset;
  Bytes size;

  // From `at` bytes into the range. Throws RunError.
  void read(Bytes at, void* into, Bytes count) const { File::open_for_reading(file).read_at(offset + at, into, count); }
};

// Several threads may read at once.
class Coding {
 public:
  virtual ~Coding() = default;

  // Decodes the elements from `first` on.
  virtual void read(int64_t first, std::span<float> into) const = 0;

  // All the bytes that they follow from, the largest part first.
  virtual std::vector<FileRange> ranges() const = 0;

  // If this is a packed format, the files hold the codes and scales of its records, and the function below fills
  // format().size(elements) bytes with those. `first` and, unless the tensor ends there, `elements` are whole records.
  virtual Format format() const { return {}; }
  virtual void read_records(int64_t /*first*/, int64_t /*elements*/, std::uint8_t* /*into*/) const {}
};

}  // namespace shardfit
