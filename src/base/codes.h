// What the codes of base/format.h stand for.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/format.h"

namespace shardfit {

constexpr float kInt8Step = 1.0F / 127;

// By code, from -1 to 1.
const std::array<float, 16>& four_bit_values(Code code);

// A number gets `codes[i]`, where i counts the `borders` that lie below it. So a tie goes down.
struct FourBitBorders {
  std::array<float, 15> borders;  // Rising.
  std::array<std::uint8_t, 16> codes;
};
const FourBitBorders& four_bit_borders(Code code);

// The elements from `first` on, counted from the first of these records. ops/packed.h has the fast form.
void unpack_elements(const Format& format, const std::uint8_t* records, int64_t first, std::span<float> into);

// A byte for a number from -1 to 1, with more codes near 0. A number is first rounded to one of 65,536 even levels, as
// by bitsandbytes on a CPU, so that finding its code is one lookup.
struct ByteCode {
  static constexpr int kLevels = 1 << 16;
  static constexpr float kHalfSpan = (kLevels - 1) / 2.0F;  // level = (number + 1) * kHalfSpan + 0.5, cut off

  std::array<float, 256> values;
  std::array<std::uint8_t, kLevels> nearest;  // By level.

  // Writes the codes of one block, `stride` bytes apart, and returns its scale, which is its largest magnitude.
  float narrow(std::span<const float> block, std::uint8_t* codes, int stride = 1) const;
};

const ByteCode& signed_code();    // For nested scales and first moments.
const ByteCode& unsigned_code();  // For second moments.

}  // namespace shardfit
