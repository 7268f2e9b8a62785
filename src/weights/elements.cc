#include "weights/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace shardfit {
namespace {

constexpr uint32_t kSign = 0x8000'0000;
constexpr uint32_t kInfinity = 0x7F80'0000;

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float from_fp16(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7FFFU) << 13;
  // The product moves the exponent's bias from 15 to 127, and so also normalises a subnormal.
  const float value = (bits & 0x7C00U) == 0x7C00U ? std::bit_cast<float>(magnitude | kInfinity)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

// Drops the low `bits` bits.
uint32_t shift_to_nearest_even(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

uint16_t to_bf16(float value) {
  return std::isnan(value) ? 0x7FC0 : shift_to_nearest_even(std::bit_cast<uint32_t>(value), 16);
}

uint16_t to_fp16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) & kSign) >> 16;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520.0F) return sign | 0x7C00;
  // Beside 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) - std::bit_cast<uint32_t>(0.5F));
  return sign | shift_to_nearest_even(std::bit_cast<uint32_t>(magnitude) - (112U << 23), 13);
}

}  // namespace

void widen_elements(const uint16_t* from, DType dtype, std::span<float> into) {
  if (dtype == DType::kBFloat16) {
    std::transform(from, from + into.size(), into.begin(), [](uint16_t bits) { return from_bf16(bits); });
  } else {
    std::transform(from, from + into.size(), into.begin(), [](uint16_t bits) { return from_fp16(bits); });
  }
}

void read_elements(const StoredTensor& tensor, int64_t first, std::span<float> into) {
  const int64_t stored = std::clamp<int64_t>(tensor.elements - first, 0, std::ssize(into));
  const FileRange range = tensor.ranges().front();
  const Bytes size = size_of(tensor.dtype);
  if (tensor.coding) {
    if (stored > 0) tensor.coding->read(first, into.first(stored));
  } else if (tensor.dtype == DType::kFloat32) {
    range.read(size * first, into.data(), size * stored);
  } else {
    std::vector<uint16_t> raw(stored);
    range.read(size * first, raw.data(), size * stored);
    widen_elements(raw.data(), tensor.dtype, into.first(stored));
  }
  for (int64_t i = stored; i < std::ssize(into); ++i) into[i] = tensor.new_row[(first + i) % tensor.new_row.size()];
}

std::vector<std::byte> narrowed(std::span<const float> values, DType dtype) {
  std::vector<std::byte> bytes((size_of(dtype) * std::ssize(values)).count);
  if (dtype == DType::kFloat32) {
    std::ranges::copy(std::as_bytes(values), bytes.begin());
    return bytes;
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = dtype == DType::kBFloat16 ? to_bf16(values[i]) : to_fp16(values[i]);
    std::memcpy(&bytes[i * sizeof bits], &bits, sizeof bits);
  }
  return bytes;
}

}  // namespace shardfit
