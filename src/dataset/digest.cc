#include "dataset/digest.h"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "dataset/checksum.h"

namespace shardfit {

std::string Digest::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

Digest digest_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

Digest digest_of(const File& file, Bytes size) {
  Checksum checksum;
  checksum.add(file, {0}, size);
  return checksum.digest();
}

}  // namespace shardfit
