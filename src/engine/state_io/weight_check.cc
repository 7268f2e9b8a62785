// Floats of one sign are ordered as their bits are, with NaN above infinity. So one integer comparison finds all three
// faults, in a loop that the compiler vectorises.
#include "state_io/weight_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

// The least fp32 magnitude that rounds to infinity in `type`, as bits.
constexpr std::uint32_t overflow_bits(DType type) {
  return type == DType::kFloat16 ? 0x477FF000 : type == DType::kBFloat16 ? 0x7F7F8000 : 0x7F800000;
}

// The index of the first element whose magnitude's bits are at least `limit`, or the count.
template <class Bits>
int64_t first_beyond(const WeightsAsRead& weights, std::uint32_t limit) {
  const std::span values(static_cast<const Bits*>(weights.values), weights.count);
  const auto is_beyond = [least = static_cast<Bits>(limit)](Bits bits) {
    return static_cast<Bits>(bits & std::numeric_limits<Bits>::max()) >= least;
  };
  Bits any = 0;
  for (const Bits bits : values) any |= static_cast<Bits>(is_beyond(bits));
  return any == 0 ? weights.count : std::ranges::find_if(values, is_beyond) - values.begin();
}

// Of an element that first_beyond() has found.
float value_at(const WeightsAsRead& weights, int64_t index) {
  if (weights.type == DType::kFloat32) return static_cast<const float*>(weights.values)[index];
  const std::uint32_t bits = static_cast<const std::uint16_t*>(weights.values)[index];
  if (weights.type == DType::kBFloat16) return std::bit_cast<float>(bits << 16);
  return (bits & 0x3FF) != 0 ? NAN : INFINITY;
}

}  // namespace

void check_weights(const WeightsAsRead& weights, DType compute) {
  constexpr std::uint32_t kHalfInfinity = 0x7C00;
  const std::uint32_t limit = overflow_bits(compute);
  const int64_t index = weights.type == DType::kFloat32    ? first_beyond<std::int32_t>(weights, limit)
                        : weights.type == DType::kBFloat16 ? first_beyond<std::int16_t>(weights, (limit + 0xFFFF) >> 16)
                                                           : first_beyond<std::int16_t>(weights, kHalfInfinity);
  if (index == weights.count) return;

  const float value = value_at(weights, index);
  const std::string place = fmt::format("{}: element {} of the tensor {}", weights.file.string(),
                                        with_commas(weights.first_index + index), weights.name);
  if (std::isfinite(value)) {
    throw UserError(fmt::format("{} is {:g}, which is too large for {}. Train in {}.", place, value, name_of(compute),
                                compute == DType::kFloat16 ? "bf16 or fp32" : "fp32"));
  }
  throw UserError(
      fmt::format("{} is {}, so no loss could be computed. Download the model again, or start from an earlier "
                  "checkpoint.",
                  place, std::isnan(value) ? "NaN" : "infinite"));
}

}  // namespace shardfit
