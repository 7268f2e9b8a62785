// Counter-based random bits: a function of what they are for, so that they depend on no order of work and no layout.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardfit {

// SplitMix64's output for position `counter` of the sequence `key`. It serves as the key of a further sequence.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

constexpr std::uint64_t random_key(std::uint64_t seed, std::string_view name) {
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace shardfit
