#include "tuning/merged_adapters.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "arch/experts.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

constexpr int64_t kTileColumns = 512;  // A tile of `right` stays in the cache while all rows pass over it.

struct StoredPair {
  Adapter adapter;
  StoredTensor a;
  StoredTensor b;
};

// The change to a matrix as it is stored: left [rows, rank] times right [rank, columns].
struct Product {
  int64_t rank;
  std::vector<float> left;
  std::vector<float> right;
};

// Part `index` of `count` equal ones.
std::vector<float> read_part(const StoredTensor& tensor, int64_t index, int64_t count) {
  std::vector<float> values(tensor.elements / count);
  read_elements(tensor, index * std::ssize(values), values);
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

// A stack has `count` matrices, one for each expert.
Product product_of(const StoredPair& pair, int64_t index, int64_t count, bool stored_transposed) {
  const auto [rank, scale] = pair.adapter;
  std::vector<float> a = read_part(pair.a, index, count);
  std::vector<float> b = read_part(pair.b, index, count);
  for (float& value : b) value *= static_cast<float>(scale);
  if (stored_transposed) return {rank, transposed(a, rank), transposed(b, std::ssize(b) / rank)};
  return {rank, std::move(b), std::move(a)};
}

// `values` are the elements from `first` on. The small terms are summed first, and added to the weight once.
void add_product(const Product& product, int64_t first, int64_t columns, std::span<float> values) {
  const int64_t end = first + std::ssize(values);
  std::vector<float> sums(kTileColumns);
  for (int64_t tile = 0; tile < columns; tile += kTileColumns) {
    for (int64_t row = first / columns; row * columns < end; ++row) {
      const int64_t begin = std::max(tile, first - row * columns);
      const int64_t width = std::min({tile + kTileColumns, columns, end - row * columns}) - begin;
      std::ranges::fill(sums, 0.0F);
      for (int64_t k = 0; k < product.rank; ++k) {
        const float factor = product.left[row * product.rank + k];
        const float* right = &product.right[k * columns + begin];
        for (int64_t i = 0; i < width; ++i) sums[i] += factor * right[i];
      }
      for (int64_t i = 0; i < width; ++i) values[row * columns + begin + i - first] += sums[i];
    }
  }
}

// `base` lies at element `start` of `whole`, which the pairs are on. But for experts the two are the same.
class AdaptedTensor : public Coding {
 public:
  AdaptedTensor(StoredTensor base, TensorSpec whole, int64_t start, std::vector<StoredPair> pairs)
      : base_(std::move(base)), whole_(std::move(whole)), start_(start), pairs_(std::move(pairs)) {}

  void read(int64_t first, std::span<float> into) const override {
    read_elements(base_, first, into);
    const int64_t count = whole_.role == Role::kStack ? whole_.shape[0] : 1;
    const int64_t matrix = whole_.elements() / count;
    for (int64_t at = start_ + first; !into.empty();) {
      const int64_t size = std::min(std::ssize(into), matrix - at % matrix);
      for (const StoredPair& pair : pairs_) {
        add_product(product_of(pair, at / matrix, count, whole_.transposed), at % matrix, whole_.shape.back(),
                    into.first(size));
      }
      into = into.subspan(size);
      at += size;
    }
  }

  std::vector<FileRange> ranges() const override {
    std::vector<FileRange> all = base_.ranges();
    for (const StoredPair& pair : pairs_) all.insert(all.end(), {pair.a.ranges().front(), pair.b.ranges().front()});
    return all;
  }

 private:
  StoredTensor base_;
  TensorSpec whole_;
  int64_t start_;
  std::vector<StoredPair> pairs_;
};

// `parts` are the tensors that `whole` is stored as, end to end.
void apply_adapters(const std::vector<SavedAdapter>& adapters, const TensorSpec& whole,
                    const std::vector<TensorSpec>& parts, WeightIndex& weights) {
  int64_t start = 0;
  for (const TensorSpec& tensor : parts) {
    StoredTensor& stored = weights.at(tensor.name);
    std::vector<StoredPair> pairs;
    for (const SavedAdapter& saved : adapters) {
      if (const auto replacement = saved.whole.find(tensor.name); replacement != saved.whole.end()) {
        std::vector<float> new_row = std::move(stored.new_row);  // For tokens that came after the adapter.
        stored = replacement->second;
        stored.new_row = std::move(new_row);
        pairs.clear();
      }
      if (const auto adapter = saved.adapters.find(whole.name); adapter != saved.adapters.end()) {
        pairs.push_back({adapter->second, saved.pairs.at(adapter_tensor(whole.name, 'A')),
                         saved.pairs.at(adapter_tensor(whole.name, 'B'))});
      }
    }
    if (!pairs.empty()) {
      stored.coding = std::make_shared<AdaptedTensor>(stored, whole, start, std::move(pairs));
      stored.dtype = DType::kFloat32;
    }
    start += tensor.elements();
  }
}

}  // namespace

WeightIndex with_adapters(WeightIndex weights, const ModelSpec& spec, const std::vector<SavedAdapter>& adapters) {
  if (adapters.empty()) return weights;
  for (const Stack& stack : stacks_of(spec)) apply_adapters(adapters, stack.whole, stack.stored, weights);
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role != Role::kStack) apply_adapters(adapters, tensor, {tensor}, weights);
  }
  return weights;
}

std::string base_adapters_text(const std::string& model, const std::vector<Path>& adapters) {
  Json record = {{"model", is_there(model) ? std::filesystem::absolute(model).string() : model}};
  for (const Path& adapter : adapters) record["adapters"].push_back(std::filesystem::absolute(adapter).string());
  return record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void add_base_adapters(std::vector<Path>& adapters, const std::string& model, std::vector<std::string>& warnings) {
  if (adapters.empty() || !is_file(adapters.front() / kBaseAdaptersFile)) return;
  const Path file = adapters.front() / kBaseAdaptersFile;
  const Json record = read_json_object(file);
  const Json theirs = record.value("model", Json());
  const Json listed = record.value("adapters", Json());
  if (!theirs.is_string() || !listed.is_array() ||
      !std::all_of(listed.begin(), listed.end(), std::mem_fn(&Json::is_string))) {
    throw UserError(fmt::format("{}: this file is damaged. Remove it, and name the adapters below this one before it.",
                                file.string()));
  }
  const auto below = listed.get<std::vector<std::string>>();
  std::error_code absent;
  if (!model.empty() && theirs != model && !std::filesystem::equivalent(theirs.get<std::string>(), model, absent)) {
    warnings.push_back(
        fmt::format("{} was trained on top of {}, which {} is taken to have merged. If it has not, name "
                    "that adapter too, first.",
                    adapters.front().string(), join(below), model));
    return;
  }
  adapters.insert(adapters.begin(), below.begin(), below.end());
}

}  // namespace shardfit
