#include "model/batch.h"

#include <algorithm>
#include <array>
#include <utility>

#include "arch/tower.h"
#include "base/error.h"
#include "base/random.h"
#include "model/index_writer.h"

namespace shardfit {
namespace {

constexpr int32_t kFromImage = -1;  // In place of an id.

std::vector<Batch::Lookup> sort_into_tiles(const Indices& ids, const ModelSpec& spec, const ModelLayout& layout,
                                           IndexWriter& writer) {
  std::vector<std::array<Indices, 2>> by_tile(layout.tiles.size());  // Ordinary tokens, and those with the padding id.
  for (int32_t token = 0; token < std::ssize(ids); ++token) {
    if (ids[token] == kFromImage) continue;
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
  Indices shared;
  std::vector<ops::TokenSpan> spans;
};

// After a prefix, the answer stands at the mask token's position, and counts its own tokens in a second one.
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

void add_positions(const ModelContext& context, std::span<const int32_t> ids, PassLists& lists) {
  const ModelSpec& spec = context.spec;
  if (spec.prefix_end_id) return add_prefixed_positions(spec, ids, lists);
  const int64_t first = spec.long_rotary && std::ssize(ids) > spec.long_rotary_above ? context.longest_row : 0;
  for (int64_t token = 0; token < std::ssize(ids); ++token) lists.positions.push_back(first + token);
}

PassLists positions_of(const ModelContext& context, std::span<const int32_t> ids) {
  PassLists lists;
  add_positions(context, ids, lists);
  return lists;
}

void add_row(const ModelContext& context, const RowsInPlay& rows, int64_t place, PassLists& lists) {
  const auto ids = rows.from.ids(rows.list[place]);
  const auto add_sequence = [&](std::span<const int32_t> own, int32_t shared) {
    const int64_t first = std::ssize(lists.positions);
    add_positions(context, own, lists);
    for (int64_t token = first; token < std::ssize(lists.positions); ++token) lists.positions[token] += shared;
    lists.bounds.push_back(lists.bounds.back() + shared + static_cast<int32_t>(own.size()));
    lists.shared.push_back(shared);
  };
  const Fork fork = rows.from.fork(rows.list[place]);
  if (fork.second > 0) add_sequence(ids.first(fork.second), 0);
  add_sequence(ids.subspan(fork.second), fork.shared);
  if (rows.dropout_key) {
    const std::uint64_t row_key = random_bits(*rows.dropout_key, rows.first_counter + place);
    for (std::size_t token = 0; token < ids.size(); ++token) {
      lists.dropout_keys.push_back(static_cast<int32_t>(random_bits(row_key, token)));
    }
  }
}

Batch::Pass write_pass(int64_t first_token, const PassLists& lists, IndexWriter& writer) {
  const bool forks = lists.bounds.back() > std::ssize(lists.positions);
  return {first_token,
          std::ssize(lists.positions),
          writer.put(lists.positions),
          writer.put_any(lists.second_positions),
          writer.put_any(lists.dropout_keys),
          {lists.bounds, writer.put(lists.bounds), lists.prefixes, forks ? lists.shared : Indices(), lists.spans}};
}

// The lists of all passes together.
struct TokenLists {
  Indices ids;
  Indices targets;
  Indices labels;
  Indices image_tokens;
  std::array<Indices, 3> axes;  // For each of those: its image's position, its row's and its column's.
};

// ---- Images

Range tokens_of(const ModelSpec& spec, const PlacedImage& image) {
  return Range{0, spec.tower->format.tokens(image.grid)}.shifted(image.first_token);
}

// An image takes as many positions as its longer side has tokens, and all its tokens get the first of those.
// `positions` are the whole row's, as if it were text.
void close_up_positions(const ModelSpec& spec, std::span<const PlacedImage> images, Fork fork,
                        std::span<int32_t> positions) {
  if (spec.rotary_axes.empty()) return;
  for (const PlacedImage& image : images) {
    const Range own = tokens_of(spec, image);
    const int64_t saved = own.size() - std::max(image.grid.rows, image.grid.columns) / spec.tower->format.merge;
    const bool in_first_alone = own.begin >= fork.shared && own.begin < fork.second;
    const int32_t start = positions[own.begin];
    std::ranges::fill(positions.subspan(own.begin, own.size()), start);
    for (int64_t token = own.end; token < (in_first_alone ? fork.second : std::ssize(positions)); ++token) {
      positions[token] -= static_cast<int32_t>(saved);
    }
  }
}

// `part` of the image, counted within it, lies from `first` on in tokens.ids, and has these `positions`.
void add_image_tokens(const ModelContext& context, ImageGrid grid, Range part, int64_t first,
                      std::span<int32_t> positions, TokenLists& tokens) {
  const int64_t columns = grid.columns / context.spec.tower->format.merge;
  for (int64_t i = 0; i < part.size(); ++i) {
    if (!context.spec.rotary_axes.empty()) {
      const int32_t start = std::exchange(positions[i], context.longest_row + std::ssize(tokens.image_tokens));
      tokens.axes[0].push_back(start);
      tokens.axes[1].push_back(start + (part.begin + i) / columns);
      tokens.axes[2].push_back(start + (part.begin + i) % columns);
    }
    tokens.ids[first + i] = kFromImage;
    tokens.image_tokens.push_back(first + i);
  }
}

// For the row that both lists end with. Each of its sequences gets the spans of its own images.
void add_images(const ModelContext& context, const RowsInPlay& rows, int64_t place, PassLists& lists,
                TokenLists& tokens, Batch& batch) {
  const int64_t row = rows.list[place];
  const RowSize size = rows.from.sizes()[row];
  if (size.patches == 0) return;
  SHARDFIT_ASSERT(context.spec.reads_images);
  const std::vector<PlacedImage> images = rows.from.images(row);
  const Fork fork = rows.from.fork(row);
  const std::span positions = std::span(lists.positions).last(size.tokens);
  close_up_positions(context.spec, images, fork, positions);

  const int32_t start = lists.bounds.back() - size.tokens - fork.shared;
  std::vector<ops::TokenSpan> of_second;
  for (const PlacedImage& image : images) {
    const Range own = tokens_of(context.spec, image);
    add_image_tokens(context, image.grid, {0, own.size()}, std::ssize(tokens.ids) - size.tokens + own.begin,
                     positions.subspan(own.begin), tokens);
    Batch::Image& added = batch.images.emplace_back(Batch::Image{image.grid});
    if (rows.dropout_key) {
      added.dropout_key = random_bits(random_bits(*rows.dropout_key, rows.first_counter + place), own.begin);
    }
    if (!context.spec.tower->tokens_attend_both_ways) continue;
    const auto span_from = [&](int32_t offset) {
      return ops::TokenSpan{offset + image.first_token, offset + static_cast<int32_t>(own.end)};
    };
    if (own.begin < fork.second) lists.spans.push_back(span_from(start));
    if (own.begin < fork.shared) of_second.push_back(span_from(start + fork.second));
    if (own.begin >= fork.second) of_second.push_back(span_from(start + fork.shared));
  }
  lists.spans.insert(lists.spans.end(), of_second.begin(), of_second.end());
}

// Completes a batch that has its passes.
void write_tokens(const ModelContext& context, const TokenLists& lists, IndexWriter& writer, Batch& batch) {
  batch.tokens = std::ssize(lists.ids);
  batch.targets = std::ssize(lists.targets);
  batch.lookups = sort_into_tiles(lists.ids, context.spec, context.layout, writer);
  batch.target_tokens = writer.put(lists.targets);
  batch.labels = writer.put(lists.labels);
  batch.image_tokens = writer.put_any(lists.image_tokens);
  for (const Indices& axis : lists.axes) {
    if (!axis.empty()) batch.axes.push_back(writer.put(axis));
  }
  batch.indices = writer.used();
}

}  // namespace

Batch pack_batch(const ModelContext& context, const RowsInPlay& rows, const SweepRows& sweep, const Tensor& host,
                 const Tensor& device) {
  IndexWriter writer(host, device);
  Batch batch{.from = &rows.from};
  TokenLists tokens;
  Indices target_keys;
  Indices& ids = tokens.ids;
  Indices& target_tokens = tokens.targets;
  for (const RowList& pass : sweep) {
    const int64_t first_token = std::ssize(ids);
    PassLists lists;
    for (const int64_t place : pass) {
      add_row(context, rows, place, lists);
      batch.rows.push_back(rows.list[place]);
      const auto row_ids = rows.from.ids(rows.list[place]);
      if (context.spec.has_output) {
        const auto row_labels = rows.from.labels(rows.list[place]);
        for (int64_t next = 1; next < std::ssize(row_ids); ++next) {
          if (row_labels[next] == kNoLabel) continue;
          target_tokens.push_back(std::ssize(ids) + next - 1);
          tokens.labels.push_back(row_labels[next]);
        }
      } else {
        for (const int64_t end : {int64_t{rows.from.fork(rows.list[place]).second}, std::ssize(row_ids)}) {
          if (end == 0) continue;
          target_tokens.push_back(std::ssize(ids) + end - 1);
          if (rows.dropout_key) target_keys.push_back(lists.dropout_keys[target_tokens.back() - first_token]);
        }
      }
      ids.insert(ids.end(), row_ids.begin(), row_ids.end());
      add_images(context, rows, place, lists, tokens, batch);
    }
    batch.passes.push_back(write_pass(first_token, lists, writer));
  }
  if (!target_keys.empty()) batch.target_keys = writer.put(target_keys);
  write_tokens(context, tokens, writer, batch);
  return batch;
}

Batch pack_continuations(const ModelContext& context, std::span<const Continuation> rows, const Tensor& host,
                         const Tensor& device) {
  TokenLists tokens;
  PassLists lists;
  std::vector<CachedRow> cached;
  int64_t first_feature = 0;
  for (const auto& [ids, fresh, slot, images] : rows) {
    const auto append_fresh = [range = fresh](Indices& to, std::span<const int32_t> from) {
      if (!from.empty()) to.insert(to.end(), from.begin() + range.begin, from.begin() + range.end);
    };
    PassLists whole = positions_of(context, ids);
    close_up_positions(context.spec, images, {}, whole.positions);
    append_fresh(tokens.ids, ids);
    append_fresh(lists.positions, whole.positions);
    append_fresh(lists.second_positions, whole.second_positions);
    lists.prefixes.insert(lists.prefixes.end(), whole.prefixes.begin(), whole.prefixes.end());
    lists.bounds.push_back(std::ssize(tokens.ids));
    cached.push_back({slot, fresh, whole.prefixes.empty() ? 0 : whole.prefixes[0]});
    for (const PlacedImage& image : images) {
      const Range part = overlap(fresh, tokens_of(context.spec, image)).shifted(-image.first_token);
      if (part.size() == 0) continue;
      SHARDFIT_ASSERT(part.size() == fresh.size() && tokens.image_tokens.empty());
      add_image_tokens(context, image.grid, part, std::ssize(tokens.ids) - part.size(),
                       std::span(lists.positions).last(part.size()), tokens);
      first_feature = part.begin;
      cached.back().both_ways = context.spec.tower->tokens_attend_both_ways;
    }
    if (fresh.end == std::ssize(ids)) tokens.targets.push_back(std::ssize(tokens.ids) - 1);
  }
  IndexWriter writer(host, device);
  Batch batch{.passes = {write_pass(0, lists, writer)}, .first_feature = first_feature};
  batch.passes[0].cached = std::move(cached);
  write_tokens(context, tokens, writer, batch);
  return batch;
}

int64_t tokens_computed_alike(const ModelContext& context, std::span<const int32_t> one,
                              std::span<const int32_t> other) {
  const auto in_common = [](const auto& a, const auto& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); };
  const PassLists first = positions_of(context, one);
  const PassLists second = positions_of(context, other);
  const int64_t alike = std::min(in_common(one, other), in_common(first.positions, second.positions));
  return first.prefixes == second.prefixes && (first.prefixes.empty() || alike >= first.prefixes[0]) ? alike : 0;
}

}  // namespace shardfit
