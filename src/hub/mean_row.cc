#include "hub/mean_row.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace shardfit {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 18;

float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

float from_fp16(uint32_t bits) {
  const auto exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? std::numeric_limits<float>::infinity() : std::nanf("");
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

template <class Element, class Widen>
std::vector<float> mean_of(const StoredTensor& matrix, int64_t width, const Widen& widen) {
  const File file = File::open_for_reading(matrix.file);
  const int64_t rows = matrix.elements / width;
  const int64_t rows_at_once = ceil_div(kPieceElements, width);
  const Bytes row_size = size_of(matrix.dtype) * width;
  std::vector<Element> piece(rows_at_once * width);
  std::vector<double> sums(width);
  for (int64_t first = 0; first < rows; first += rows_at_once) {
    const int64_t count = std::min(rows_at_once, rows - first);
    file.read_at(matrix.offset + row_size * first, piece.data(), row_size * count);
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t column = 0; column < width; ++column) sums[column] += widen(piece[row * width + column]);
    }
  }
  std::vector<float> mean(width);
  std::ranges::transform(sums, mean.begin(),
                         [rows](double sum) { return static_cast<float>(sum / static_cast<double>(rows)); });
  return mean;
}

}  // namespace

std::vector<float> mean_row(const StoredTensor& matrix, int64_t width) {
  if (matrix.dtype == DType::kFloat32) return mean_of<float>(matrix, width, [](float value) { return value; });
  std::vector<float> values(std::size_t{1} << 16);
  for (uint32_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = matrix.dtype == DType::kBFloat16 ? from_bf16(bits) : from_fp16(bits);
  }
  return mean_of<uint16_t>(matrix, width, [&values](uint16_t bits) { return values[bits]; });
}

}  // namespace shardfit
