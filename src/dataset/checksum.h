// XXH3's 128 bits as 32 hexadecimal digits, as `xxhsum -H2` prints them. Safe against accidents, not against forgery.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "dataset/digest.h"

namespace shardfit {

constexpr std::size_t kChecksumDigits = 32;

class Checksum {
 public:
  Checksum();
  Checksum(Checksum&& other) noexcept;
  Checksum& operator=(Checksum&& other) noexcept;
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  void add(const File& file, Bytes offset, Bytes size);  // Read a small block at a time. Throws RunError.
  Digest digest() const;
  std::string hex() const { return digest().hex(); }

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string checksum_of(std::string_view text);
std::string checksum_of(const File& file);

}  // namespace shardfit
