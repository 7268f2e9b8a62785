#include "data/digest.h"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <vector>

namespace shardfit {

std::string Digest::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

Digest digest_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

Digest digest_of(const File& file, Bytes size) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  std::vector<char> block(std::min(size, Bytes{256 << 10}).count);
  for (Bytes at; at < size; at += Bytes{std::ssize(block)}) {
    const Bytes part = std::min(size - at, Bytes{std::ssize(block)});
    file.read_at(at, block.data(), part);
    XXH3_128bits_update(&state, block.data(), part.count);
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.high64, hash.low64};
}

}  // namespace shardfit
