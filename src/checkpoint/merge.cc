#include "checkpoint/merge.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "base/error.h"
#include "tuning/merged_adapters.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

constexpr int64_t kChunkElements = 1 << 19;

void write_merged(const TensorSpec& tensor, const StoredTensor& merged, DType dtype, const ModelWriter& writer) {
  const float largest = dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
  const int64_t columns = tensor.shape.back();
  const int64_t chunk = std::max<int64_t>(kChunkElements / columns, 1) * columns;
  std::vector<float> values;
  for (int64_t first = 0; first < tensor.elements(); first += chunk) {
    values.resize(std::min(chunk, tensor.elements() - first));
    read_elements(merged, first, values);
    if (!std::ranges::all_of(values, [largest](float value) { return std::abs(value) <= largest; })) {
      throw UserError(
          fmt::format("the merged tensor {} is not finite in {}. Check the model and the adapter; an earlier "
                      "checkpoint or a wider type may do.",
                      tensor.name, name_of(dtype)));
    }
    writer.write(tensor.name, first, values);
  }
}

}  // namespace

void merge_adapters(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const ModelWriter& writer,
                    int threads) {
  const std::vector<TensorSpec> tensors = model.spec.all_tensors();
  const WeightIndex merged = with_adapters(model.weights, model.spec, adapters);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < tensors.size(); i = next++) {
        write_merged(tensors[i], merged.at(tensors[i].name), model.job.compute, writer);
      }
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
