#include "checkpoint/merge.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "arch/experts.h"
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

// One for a matrix, and for a stack one for each expert.
std::vector<Product> products_of(const SavedAdapter& saved, const TensorSpec& adapted) {
  const auto [rank, scale] = saved.adapters.at(adapted.name);
  const std::vector<float> all_a = read_all(saved.pairs.at(adapter_tensor(adapted.name, 'A')));
  const std::vector<float> all_b = read_all(saved.pairs.at(adapter_tensor(adapted.name, 'B')));
  std::vector<Product> products(adapted.role == Role::kStack ? adapted.shape[0] : 1);
  for (int64_t i = 0; i < std::ssize(products); ++i) {
    const auto own = [&](const std::vector<float>& all) {
      const int64_t size = std::ssize(all) / std::ssize(products);
      return std::vector(all.begin() + i * size, all.begin() + (i + 1) * size);
    };
    std::vector<float> a = own(all_a);
    std::vector<float> b = own(all_b);
    for (float& value : b) value *= static_cast<float>(scale);
    products[i] = adapted.transposed ? Product{rank, transposed(a, rank), transposed(b, std::ssize(b) / rank)}
                                     : Product{rank, std::move(b), std::move(a)};
  }
  return products;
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

// What an adapter may be on, and the tensors that it is stored as, end to end. But for experts the two are the same.
struct Mergeable {
  TensorSpec whole;
  std::vector<TensorSpec> stored;
};

std::vector<Mergeable> mergeables_of(const ModelSpec& spec) {
  std::vector<Mergeable> all;
  for (const Stack& stack : stacks_of(spec)) all.push_back({stack.whole, stack.stored});
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role != Role::kStack) all.push_back({tensor, {tensor}});
  }
  return all;
}

void check_merged(const std::string& name, std::span<const float> values, DType dtype) {
  const float largest = dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
  if (std::ranges::all_of(values, [largest](float value) { return std::abs(value) <= largest; })) return;
  throw UserError(
      fmt::format("the merged tensor {} is not finite in {}. Check the model and the adapter; an earlier "
                  "checkpoint or a wider type may do.",
                  name, name_of(dtype)));
}

void merge(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const Mergeable& target,
           const ModelWriter& writer) {
  const TensorSpec& whole = target.whole;
  std::vector<std::vector<Product>> products;  // By adapter, then by matrix.
  products.reserve(adapters.size());
  for (const SavedAdapter& saved : adapters) {
    products.push_back(saved.adapters.contains(whole.name) ? products_of(saved, whole) : std::vector<Product>());
  }
  const int64_t columns = whole.shape.back();
  const int64_t matrix = whole.elements() / (whole.role == Role::kStack ? whole.shape[0] : 1);
  const int64_t chunk = std::max<int64_t>(kChunkElements / columns, 1) * columns;
  std::vector<float> values;
  int64_t at = 0;  // Within `whole`.
  for (const TensorSpec& tensor : target.stored) {
    const StoredTensor* source = &model.weights.at(tensor.name);
    std::size_t since = 0;  // Earlier adapters changed a tensor that this one replaces.
    for (std::size_t i = 0; i < adapters.size(); ++i) {
      if (!adapters[i].whole.contains(tensor.name)) continue;
      source = &adapters[i].whole.at(tensor.name);
      since = i;
    }
    for (int64_t first = 0; first < tensor.elements(); first += std::ssize(values), at += std::ssize(values)) {
      values.resize(std::min({chunk, tensor.elements() - first, matrix - at % matrix}));
      read_elements(*source, first, values);
      for (const std::vector<Product>& each : std::span(products).subspan(since)) {
        if (!each.empty()) add_product(each[at / matrix], at % matrix / columns, columns, values);
      }
      check_merged(tensor.name, values, model.job.compute);
      writer.write(tensor.name, first, values);
    }
  }
}

}  // namespace

void merge_adapters(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const ModelWriter& writer,
                    int threads) {
  const std::vector<Mergeable> tensors = mergeables_of(model.spec);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < tensors.size(); i = next++) merge(model, adapters, tensors[i], writer);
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
