#include "checkpoint/merge.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "base/error.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

constexpr int64_t kChunkElements = 1 << 19;
constexpr int64_t kTileColumns = 512;  // A tile of `right` stays in the cache while all rows pass over it.

// The change to a matrix as it is stored: left [rows, rank] times right [rank, columns].
struct Product {
  int64_t rank;
  std::vector<float> left;
  std::vector<float> right;
};

std::vector<float> read_all(const StoredTensor& tensor) {
  std::vector<float> values(tensor.elements);
  read_elements(tensor, 0, values);
  return values;
}

std::vector<float> transposed(const std::vector<float>& matrix, int64_t rows) {
  const int64_t columns = std::ssize(matrix) / rows;
  std::vector<float> result(matrix.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) result[column * rows + row] = matrix[row * columns + column];
  }
  return result;
}

Product product_of(const SavedAdapter& saved, const std::string& matrix, bool stored_transposed) {
  const auto [rank, scale] = saved.adapters.at(matrix);
  std::vector<float> a = read_all(saved.pairs.at(adapter_tensor(matrix, 'A')));
  std::vector<float> b = read_all(saved.pairs.at(adapter_tensor(matrix, 'B')));
  for (float& value : b) value *= static_cast<float>(scale);
  if (stored_transposed) return {rank, transposed(a, rank), transposed(b, std::ssize(b) / rank)};
  return {rank, std::move(b), std::move(a)};
}

// `values` are whole rows, from `first_row` on. The small terms are summed first, and added to the weight once.
void add_product(const Product& product, int64_t first_row, int64_t columns, std::span<float> values) {
  std::vector<float> sums(kTileColumns);
  for (int64_t begin = 0; begin < columns; begin += kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - begin);
    for (int64_t row = 0; row < std::ssize(values) / columns; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (int64_t k = 0; k < product.rank; ++k) {
        const float factor = product.left[(first_row + row) * product.rank + k];
        const float* right = &product.right[k * columns + begin];
        for (int64_t i = 0; i < width; ++i) sums[i] += factor * right[i];
      }
      for (int64_t i = 0; i < width; ++i) values[row * columns + begin + i] += sums[i];
    }
  }
}

void merge_tensor(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const TensorSpec& tensor,
                  const ModelWriter& writer) {
  const StoredTensor* source = &model.weights.at(tensor.name);
  std::vector<Product> products;
  for (const SavedAdapter& saved : adapters) {
    if (const auto whole = saved.whole.find(tensor.name); whole != saved.whole.end()) {
      source = &whole->second;
      products.clear();
    }
    if (saved.adapters.contains(tensor.name)) products.push_back(product_of(saved, tensor.name, tensor.transposed));
  }

  const DType dtype = model.job.compute;
  const float largest = dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
  const int64_t columns = tensor.shape.back();
  const int64_t chunk = std::max<int64_t>(kChunkElements / columns, 1) * columns;
  std::vector<float> values;
  for (int64_t first = 0; first < tensor.elements(); first += chunk) {
    values.resize(std::min(chunk, tensor.elements() - first));
    read_elements(*source, first, values);
    for (const Product& product : products) add_product(product, first / columns, columns, values);
    if (!std::ranges::all_of(values, [largest](float value) { return std::abs(value) <= largest; })) {
      throw UserError(
          fmt::format("the merged tensor {} is not finite in {}. Check the model and the adapter; an earlier "
                      "checkpoint or a wider type may do.",
                      tensor.name, name_of(dtype)));
    }
    writer.write(tensor.name, first, narrowed(values, dtype).data(), std::ssize(values));
  }
}

}  // namespace

void merge_adapters(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const ModelWriter& writer,
                    int threads) {
  const std::vector<TensorSpec> tensors = model.spec.all_tensors();
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < tensors.size(); i = next++) merge_tensor(model, adapters, tensors[i], writer);
    } catch (const std::exception&) {
      next = tensors.size();
      throw;
    }
  };
  std::vector<std::future<void>> workers(threads);
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace shardfit
