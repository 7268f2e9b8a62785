// The random bits of stochastic rounding. Every form of accumulate() draws the same ones.
//
// An element's noise is the top 16 bits of a hash of its 32-bit counter:
//   x = counter * kNoiseSpread;  for each of kNoiseRounds: x = (x ^ (x >> shift)) * multiplier
// Products wrap, and the shifts are arithmetic, because ATen has no unsigned ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/units.h"

namespace shardfit::ops {

struct NoiseRound {
  int shift;
  int32_t multiplier;
};

constexpr auto kNoiseSpread = static_cast<int32_t>(0x9e3779b1U);
constexpr std::array<NoiseRound, 2> kNoiseRounds{
    {{15, static_cast<int32_t>(0x85ebca6bU)}, {13, static_cast<int32_t>(0xc2b2ae35U)}}};

// SplitMix64's output function.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

// Cuts `count` elements into runs of consecutive counters, and calls body(offset, length, first counter) for each.
// The seed and the upper half of an index choose where the counters start.
template <class Body>
void for_each_noise_run(std::uint64_t seed, int64_t first_index, int64_t count, const Body& body) {
  constexpr int64_t kPeriod = int64_t{1} << 32;
  for (int64_t offset = 0; offset < count;) {
    const int64_t index = first_index + offset;
    const int64_t length = std::min(count - offset, kPeriod - index % kPeriod);
    body(offset, length, static_cast<std::uint32_t>(scramble(scramble(seed) + index / kPeriod) + index));
    offset += length;
  }
}

}  // namespace shardfit::ops
