// 128-bit xxHash digests: safe against accidents, not against forgery.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/files.h"

namespace shardfit {

struct Digest {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  bool operator==(const Digest&) const = default;
  std::string hex() const;

  struct Hash {
    std::size_t operator()(const Digest& digest) const { return digest.low; }
  };
};

Digest digest_of(std::span<const std::byte> bytes);
Digest digest_of(const File& file, Bytes size);  // Of its first bytes, read a block at a time.

}  // namespace shardfit
