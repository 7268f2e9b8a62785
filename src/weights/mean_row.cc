#include "weights/mean_row.h"

#include <algorithm>

#include "weights/elements.h"

namespace shardfit {

std::vector<float> mean_row(const StoredTensor& matrix, int64_t width) {
  constexpr int64_t kPieceElements = int64_t{1} << 18;
  const int64_t rows = matrix.elements / width;
  const int64_t rows_at_once = ceil_div(kPieceElements, width);
  std::vector<float> piece;
  std::vector<double> sums(width);
  for (int64_t first = 0; first < rows; first += rows_at_once) {
    const int64_t count = std::min(rows_at_once, rows - first);
    piece.resize(count * width);
    read_elements(matrix, first * width, piece);
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t column = 0; column < width; ++column) sums[column] += piece[row * width + column];
    }
  }
  std::vector<float> mean(width);
  std::ranges::transform(sums, mean.begin(),
                         [rows](double sum) { return static_cast<float>(sum / static_cast<double>(rows)); });
  return mean;
}

}  // namespace shardfit
