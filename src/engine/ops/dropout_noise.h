// The random bits of dropout. Every form draws the same ones, because they come from integer arithmetic alone.
//
// draw(seed, i) is seed ^ (i * kNoiseSpread), put through kNoiseRounds (ops/rounding_noise.h). A token's seed is
// draw(key, site_index(site)). dropout() decides on draw(seed, column); attention on draw(draw(seed, head), position of
// the key).
#pragma once

#include <cstdint>

#include "ops/rounding_noise.h"

namespace shardfit::ops {

constexpr int32_t wrapping_product(int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<std::uint32_t>(a) * static_cast<std::uint32_t>(b));
}

constexpr int32_t draw(int32_t seed, int32_t index) {
  int32_t x = seed ^ wrapping_product(index, kNoiseSpread);
  for (const NoiseRound round : kNoiseRounds) x = wrapping_product(x ^ (x >> round.shift), round.multiplier);
  return x;
}

constexpr int32_t site_index(std::uint32_t site) { return static_cast<int32_t>(scramble(std::uint64_t{site} + 1)); }

struct DropRule {
  int32_t threshold;  // A draw below it drops the element.
  float factor;       // For the others.
};

constexpr DropRule drop_rule(double probability) {
  return {static_cast<int32_t>(probability * 0x1p32 - 0x1p31), static_cast<float>(1 / (1 - probability))};
}

}  // namespace shardfit::ops
