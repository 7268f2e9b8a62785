// Little-endian fields from bytes that came out of a file.
#pragma once

#include <cstdint>
#include <string_view>

#include "weights/tensor_entry.h"

namespace shardfit {

// Owns nothing. Reading past the end throws the UserError for a damaged `file`.
class ByteReader {
 public:
  ByteReader(std::string_view bytes, const Path& file) : rest_(bytes), file_(file) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) damaged(file_, "one of its records ends early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  // `width` is at most 8 bytes.
  uint64_t number(uint64_t width) {
    uint64_t value = 0;
    int shift = 0;
    for (const char byte : take(width)) {
      value |= uint64_t{static_cast<unsigned char>(byte)} << shift;
      shift += 8;
    }
    return value;
  }

 private:
  std::string_view rest_;
  const Path& file_;
};

}  // namespace shardfit
