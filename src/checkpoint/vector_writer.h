// The result of `embed`: a NumPy array if the name ends in .npy, otherwise JSON Lines with one list of numbers a line.
#pragma once

#include <string>

#include "base/files.h"

namespace shardfit {

// The file appears, or is replaced, only at commit(). All methods throw RunError.
class VectorWriter {
 public:
  VectorWriter(Path path, int64_t rows, int64_t width);
  VectorWriter(const VectorWriter&) = delete;
  VectorWriter& operator=(const VectorWriter&) = delete;
  ~VectorWriter();

  void write(int64_t row, const float* values);  // Every row, in order. A value that is not finite is an error.
  void commit();

 private:
  void flush();

  Path path_;
  File partial_;
  int64_t rows_;
  int64_t width_;
  bool numpy_;
  int64_t next_row_ = 0;
  std::string pending_;
  Bytes written_;
};

}  // namespace shardfit
