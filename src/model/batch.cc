#include "model/batch.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/random.h"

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

// The lists of one pass, as they grow row by row.
struct PassLists {
  Indices positions;
  Indices second_positions;
  Indices dropout_keys;
  Indices bounds{0};
  Indices prefixes;
};

// The first ChatGLM: the answer stands at the mask token's position, and counts its own tokens in a second one.
void add_prefixed_positions(const ModelSpec& spec, std::span<const int32_t> ids, PassLists& lists) {
  const auto find = [&](std::optional<int64_t> id) {
    return static_cast<int32_t>(std::ranges::find_if(ids, [id](int32_t other) { return other == id; }) - ids.begin());
  };
  const int32_t prefix = find(spec.prefix_end_id);
  int32_t mask = std::max(prefix - 1, 0);
  for (const int64_t id : spec.mask_ids) {
    if (find(id) == std::ssize(ids)) continue;
    mask = find(id);
    break;
  }
  for (int32_t token = 0; token < std::ssize(ids); ++token) {
    lists.positions.push_back(token < prefix ? token : mask);
    lists.second_positions.push_back(token < prefix ? 0 : std::min<int32_t>(token - prefix + 1, std::ssize(ids) - 1));
  }
  // Without its end there is no telling the prompt from the answer, and an answer must not see ahead.
  lists.prefixes.push_back(prefix < std::ssize(ids) ? prefix : 0);
}

void add_row(const ModelContext& context, const RowsInPlay& rows, int64_t place, PassLists& lists) {
  const ModelSpec& spec = context.spec;
  const auto ids = rows.from.ids(rows.list[place]);
  if (spec.prefix_end_id) {
    add_prefixed_positions(spec, ids, lists);
  } else {
    const int64_t first = spec.long_rotary && std::ssize(ids) > spec.long_rotary_above ? context.longest_row : 0;
    for (int64_t token = 0; token < std::ssize(ids); ++token) lists.positions.push_back(first + token);
  }
  if (rows.dropout_key) {
    const std::uint64_t row_key = random_bits(*rows.dropout_key, rows.first_counter + place);
    for (std::size_t token = 0; token < ids.size(); ++token) {
      lists.dropout_keys.push_back(static_cast<int32_t>(random_bits(row_key, token)));
    }
  }
  lists.bounds.push_back(std::ssize(lists.positions));
}

}  // namespace

Batch pack_batch(const ModelContext& context, const RowsInPlay& rows, const SweepRows& sweep, const Tensor& host,
                 const Tensor& device) {
  IndexWriter writer(host, device);
  const auto put_any = [&writer](const Indices& values) { return values.empty() ? Tensor() : writer.put(values); };
  Batch batch;
  Indices ids;
  Indices target_tokens;
  Indices labels;
  for (const RowList& pass : sweep) {
    const int64_t first_token = std::ssize(ids);
    PassLists lists;
    for (const int64_t place : pass) {
      add_row(context, rows, place, lists);
      const auto row_ids = rows.from.ids(rows.list[place]);
      if (context.spec.has_output) {
        const auto row_labels = rows.from.labels(rows.list[place]);
        for (int64_t next = 1; next < std::ssize(row_ids); ++next) {
          if (row_labels[next] == kNoLabel) continue;
          target_tokens.push_back(std::ssize(ids) + next - 1);
          labels.push_back(row_labels[next]);
        }
      } else {
        target_tokens.push_back(std::ssize(ids) + std::ssize(row_ids) - 1);
      }
      ids.insert(ids.end(), row_ids.begin(), row_ids.end());
    }
    batch.passes.push_back({first_token,
                            std::ssize(lists.positions),
                            writer.put(lists.positions),
                            put_any(lists.second_positions),
                            put_any(lists.dropout_keys),
                            {lists.bounds, writer.put(lists.bounds), lists.prefixes}});
  }
  batch.tokens = std::ssize(ids);
  batch.targets = std::ssize(target_tokens);
  batch.lookups = sort_into_tiles(ids, context.spec, context.layout, writer);
  batch.target_tokens = writer.put(target_tokens);
  batch.labels = writer.put(labels);
  batch.indices = writer.used();
  return batch;
}

}  // namespace shardfit
