#include "model/batch.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit {
namespace {

using Indices = std::vector<int32_t>;

// Appends lists to the host buffer, and gives their future views on the device.
class IndexWriter {
 public:
  IndexWriter(const Tensor& host, const Tensor& device) : host_(host), device_(device) {}

  Tensor put(const Indices& values) {
    const int64_t begin = used_;
    used_ += std::ssize(values);
    SHARDFIT_ASSERT(used_ <= device_.numel());
    std::ranges::copy(values, host_.data_ptr<int32_t>() + begin);
    return device_.narrow(0, begin, std::ssize(values));
  }

  int64_t used() const { return used_; }

 private:
  const Tensor& host_;
  const Tensor& device_;
  int64_t used_ = 0;
};

std::vector<Batch::Lookup> sort_into_tiles(const Indices& ids, const ModelSpec& spec, const ModelLayout& layout,
                                           IndexWriter& writer) {
  std::vector<std::array<Indices, 2>> by_tile(layout.tiles.size());  // Ordinary tokens, and those with the padding id.
  for (int32_t token = 0; token < std::ssize(ids); ++token) {
    by_tile.at(ids[token] / layout.tiles[0].ids)[ids[token] == spec.padding_id ? 1 : 0].push_back(token);
  }
  std::vector<Batch::Lookup> lookups;
  for (std::size_t tile = 0; tile < by_tile.size(); ++tile) {
    auto& [tokens, padding] = by_tile[tile];
    const int64_t with_gradient = std::ssize(tokens);
    tokens.insert(tokens.end(), padding.begin(), padding.end());
    Indices within_tile;
    for (const int32_t token : tokens) within_tile.push_back(ids[token] - layout.tiles[tile].first_id);
    lookups.push_back({writer.put(tokens), writer.put(within_tile), with_gradient});
  }
  return lookups;
}

}  // namespace

Batch pack_batch(const TokenRows& rows, const SweepRows& sweep, const ModelSpec& spec, const ModelLayout& layout,
                 const Tensor& host, const Tensor& device) {
  IndexWriter writer(host, device);
  Batch batch;
  Indices ids;
  Indices target_tokens;
  Indices labels;
  for (const RowList& pass : sweep) {
    const int64_t first_token = std::ssize(ids);
    Indices positions;
    Indices bounds{0};
    for (const int64_t row : pass) {
      const auto row_ids = rows.ids(row);
      const auto row_labels = rows.labels(row);
      for (int32_t position = 0; position < std::ssize(row_ids); ++position) {
        if (position + 1 < std::ssize(row_ids) && row_labels[position + 1] != kNoLabel) {
          target_tokens.push_back(std::ssize(ids));
          labels.push_back(row_labels[position + 1]);
        }
        ids.push_back(row_ids[position]);
        positions.push_back(position);
      }
      bounds.push_back(std::ssize(positions));
    }
    batch.passes.push_back({first_token, std::ssize(positions), writer.put(positions), {bounds, writer.put(bounds)}});
  }
  batch.tokens = std::ssize(ids);
  batch.targets = std::ssize(labels);
  batch.lookups = sort_into_tiles(ids, spec, layout, writer);
  batch.target_tokens = writer.put(target_tokens);
  batch.labels = writer.put(labels);
  batch.indices = writer.used();
  return batch;
}

}  // namespace shardfit
