#include "dataset/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <vector>

namespace shardfit {
namespace {

constexpr Bytes kBlock{256 << 10};  // Stays in the cache, and is too small for a plan to count.

}  // namespace

struct Checksum::State {
  XXH3_state_t hash{};
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_128bits_reset(&state_->hash); }
Checksum::Checksum(Checksum&&) noexcept = default;
Checksum& Checksum::operator=(Checksum&&) noexcept = default;
Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) { XXH3_128bits_update(&state_->hash, bytes.data(), bytes.size()); }

void Checksum::add(const File& file, Bytes offset, Bytes size) {
  std::vector<std::byte> block(std::min(size, kBlock).count);
  for (Bytes done; done < size; done += kBlock) {
    const Bytes part = std::min(size - done, kBlock);
    file.read_at(offset + done, block.data(), part);
    add(std::span(block).first(part.count));
  }
}

Digest Checksum::digest() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(&state_->hash);
  return {hash.high64, hash.low64};
}

std::string checksum_of(std::string_view text) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text)));
  return checksum.hex();
}

std::string checksum_of(const File& file) {
  Checksum checksum;
  checksum.add(file, {0}, file.size());
  return checksum.hex();
}

}  // namespace shardfit
