#include "base/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

namespace shardfit {
namespace {

// Quantiles of the normal distribution, from the QLoRA paper.
constexpr std::array<float, 16> kNf4Values{
    -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
    0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};

constexpr std::array<float, 16> fp4_values() {
  constexpr std::array<float, 8> kMagnitudes{0, 0.0625F, 8, 12, 4, 6, 2, 3};
  std::array<float, 16> values{};
  for (int i = 0; i < 8; ++i) {
    values[i] = kMagnitudes[i] / 12;
    values[i + 8] = 0 - values[i];
  }
  return values;
}
constexpr std::array<float, 16> kFp4Values = fp4_values();

// A product that no compiler fuses with the sum that follows, so that all machines get the same bits.
float rounded_product(float a, float b) {
  const volatile float product = a * b;
  return product;
}

float float_at(const std::uint8_t* address) {
  float value = 0;
  std::memcpy(&value, address, sizeof value);
  return value;
}

float block_scale(const Format& format, const std::uint8_t* record, int64_t block) {
  if (!format.nested) return float_at(record);
  return rounded_product(signed_code().values[record[8 + block]], float_at(record)) + float_at(record + 4);
}

FourBitBorders borders_of(const std::array<float, 16>& values) {
  FourBitBorders result{};
  std::iota(result.codes.begin(), result.codes.end(), 0);
  std::ranges::stable_sort(result.codes, {}, [&values](std::uint8_t code) { return values[code]; });
  for (std::size_t i = 0; i < result.borders.size(); ++i) {
    result.borders[i] = (values[result.codes[i]] + values[result.codes[i + 1]]) / 2;
  }
  return result;
}

// For each of seven decades, the midpoints of equal parts of [0.1, 1], twice as many as in the decade below. They are
// rounded as torch.linspace rounds them.
ByteCode make_byte_code(bool is_signed) {
  std::vector<float> values{0, 1};
  int parts = is_signed ? 1 : 2;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    const double step = (1.0F - 0.1F) / static_cast<float>(parts);
    const auto border = [&](int i) {
      return static_cast<float>(i < (parts + 1) / 2 ? double{0.1F} + step * i : 1 - step * (parts - i));
    };
    for (int i = 0; i < parts; ++i) {
      const float value = decade * ((border(i) + border(i + 1)) / 2);
      values.push_back(value);
      if (is_signed) values.push_back(-value);
    }
    parts *= 2;
  }
  std::ranges::sort(values);

  ByteCode code{};
  std::ranges::copy(values, code.values.begin());
  std::size_t nearest = 0;
  for (int level = 0; level < ByteCode::kLevels; ++level) {
    const float number = static_cast<float>(level) / ByteCode::kHalfSpan - 1;
    while (nearest + 1 < values.size() && (values[nearest] + values[nearest + 1]) / 2 < number) ++nearest;
    code.nearest[level] = static_cast<std::uint8_t>(nearest);
  }
  return code;
}

}  // namespace

std::string name_of(const Format& format) {
  if (!format.packed()) return std::string(name_of(format.type));
  if (format.code == Code::kInt8) return "int8";
  return std::string(format.code == Code::kNf4 ? "NF4" : "FP4") + (format.nested ? " with double quantisation" : "");
}

const std::array<float, 16>& four_bit_values(Code code) { return code == Code::kNf4 ? kNf4Values : kFp4Values; }

const FourBitBorders& four_bit_borders(Code code) {
  static const FourBitBorders nf4 = borders_of(kNf4Values);
  static const FourBitBorders fp4 = borders_of(kFp4Values);
  return code == Code::kNf4 ? nf4 : fp4;
}

void unpack_elements(const Format& format, const std::uint8_t* records, int64_t first, std::span<float> into) {
  const float* values = four_bit_values(format.code).data();
  float* next = into.data();
  for (int64_t at = first, end = first + std::ssize(into); at < end;) {
    const std::uint8_t* record = records + (format.record_size() * (at / format.record_elements())).count;
    const int64_t block = at % format.record_elements() / format.block;
    const float scale = block_scale(format, record, block);
    const std::uint8_t* codes = record + (format.header_size() + format.block_size() * block).count;
    for (int64_t i = at % format.block; i < format.block && at < end; ++i, ++at) {
      *next++ = format.code == Code::kInt8 ? static_cast<float>(static_cast<std::int8_t>(codes[i])) * scale * kInt8Step
                                           : values[(codes[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 15] * scale;
    }
  }
}

float ByteCode::narrow(std::span<const float> block, std::uint8_t* codes, int stride) const {
  float scale = 0;
  for (const float value : block) scale = std::max(scale, std::abs(value));
  const float inverse = 1 / std::max(scale, std::numeric_limits<float>::min());
  for (const float value : block) {
    const float number = std::fmin(std::fmax(rounded_product(value, inverse), -1.0F), 1.0F);
    const float level = std::floor(rounded_product(number + 1, kHalfSpan) + 0.5F);
    *codes = scale == 0 ? 0 : nearest[static_cast<int>(level)];
    codes += stride;
  }
  return scale;
}

const ByteCode& signed_code() {
  static const ByteCode code = make_byte_code(/*is_signed=*/true);
  return code;
}

const ByteCode& unsigned_code() {
  static const ByteCode code = make_byte_code(/*is_signed=*/false);
  return code;
}

}  // namespace shardfit
