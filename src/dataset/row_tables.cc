#include "dataset/row_tables.h"

#include <algorithm>

#include "dataset/packing.h"
#include "dataset/shuffle.h"
#include "templates/answered_rows.h"

namespace shardfit {
namespace {

RowList pieces_of(const StoredRows& stored, std::span<const int64_t> order) {
  RowList pieces;
  pieces.reserve(order.size());
  for (const int64_t index : order) {
    const Record& record = stored.records[index];
    for (int32_t piece = 0; piece < record.pieces; ++piece) pieces.push_back(record.first_piece + piece);
  }
  return pieces;
}

std::vector<int32_t> lengths_of(const StoredRows& stored, const RowList& pieces) {
  std::vector<int32_t> lengths(pieces.size());
  std::ranges::transform(pieces, lengths.begin(), [&](int64_t piece) { return stored.places[piece].size.tokens; });
  return lengths;
}

// In LLaMA-Factory, a row that is left out still counts towards its chunk.
RowList chunk_at(const StoredRows& stored, const RowList& order, int64_t first) {
  return pieces_of(stored, std::span(order).subspan(first, std::min(kRowsPackedTogether, std::ssize(order) - first)));
}

}  // namespace

RowTable plain_table(const StoredRows& stored, const RowList& order) { return {pieces_of(stored, order)}; }

RowTable packed_table(const StoredRows& stored, const RowList& order, const DataRules& rules, int64_t capacity) {
  RowTable table = plain_table(stored, order);
  if (rules.packs_into_emptiest) {
    table.examples = pack_as_swift(lengths_of(stored, table.rows), capacity);
    return table;
  }
  for (int64_t first = 0; first < std::ssize(order); first += kRowsPackedTogether) {
    pack_as_llama_factory(lengths_of(stored, chunk_at(stored, order, first)), std::ssize(table.examples.rows), capacity,
                          table.examples);
  }
  return table;
}

RowTable embedding_table(const StoredRows& stored, const RowList& order, bool with_scores) {
  RowTable table;
  Examples& examples = table.examples;
  std::unordered_map<int64_t, int64_t> rows;  // By first token.
  for (const int64_t index : order) {
    const Record& record = stored.records[index];
    if (record.pieces == 0) continue;
    examples.starts.push_back(std::ssize(examples.rows));
    if (with_scores) examples.scores.push_back(record.score);
    for (int64_t piece = record.first_piece; piece < record.first_piece + record.pieces; ++piece) {
      const auto [row, added] = rows.try_emplace(stored.places[piece].first_token, std::ssize(table.rows));
      if (added) table.rows.push_back(piece);
      examples.rows.push_back(row->second);
    }
  }
  if (!examples.starts.empty()) examples.starts.push_back(std::ssize(examples.rows));
  return table;
}

RowTable preference_table(const StoredRows& stored, const RowList& order) {
  RowTable table;
  for (const int64_t index : order) {
    const Record& record = stored.records[index];
    if (record.pieces == 0) continue;
    table.rows.push_back(record.first_piece);
    table.examples.scores.push_back(record.score);
  }
  return table;
}

RowTable rated_table(const StoredRows& stored, RowList order, const DataSettings& settings, int64_t cutoff,
                     RowStore& store) {
  std::erase_if(order, [&](int64_t index) { return stored.records[index].pieces == 0; });
  const int64_t count = std::ssize(order);
  if (count == 0) return {};
  if (settings.rules.mismatches_within_steps) {
    RowList shuffled = numpy_permutation(count, settings.split_seed);
    for (int64_t& index : shuffled) index = order[index];
    order = std::move(shuffled);
  }
  RowTable table = preference_table(stored, order);
  table.examples.starts = identity_permutation(count + 1);
  table.examples.rows = identity_permutation(count);
  const auto uncut = [&](int64_t at) {
    const Record& record = stored.records[order[at]];
    return stored.places[record.first_piece + record.pieces - 1];
  };
  for (int64_t at = 0; at < count; ++at) {
    const int64_t before =
        at % settings.mismatch_block > 0 ? at - 1 : std::min(at + settings.mismatch_block, count) - 1;
    const RowPlace own = uncut(at);
    table.rows.push_back(
        store.add_piece(mismatched_row(store.read(own), store.read(uncut(before)), cutoff), own.file, own.line));
  }
  return table;
}

RowTable block_table(const StoredRows& stored, const RowList& order, RowStore& texts, const RowEncoder& encoder,
                     int64_t block_size, RowStore& blocks, int64_t& left_over) {
  RowTable table;
  for (int64_t first = 0; first < std::ssize(order); first += kRowsPackedTogether) {
    std::vector<int32_t> ids;
    RowPlace opening;  // Of the text in which the next block starts.
    for (const int64_t piece : chunk_at(stored, order, first)) {
      if (ids.empty()) opening = stored.places[piece];
      texts.append_ids(stored.places[piece], ids);
      auto rest = ids.begin();
      for (; ids.end() - rest >= block_size; rest += block_size) {
        const EncodedRow block = encoder.label_block({rest, rest + block_size});
        if (count_targets(block.labels) > 0) table.rows.push_back(blocks.add_piece(block, opening.file, opening.line));
        opening = stored.places[piece];
      }
      ids.erase(ids.begin(), rest);
    }
    left_over += std::ssize(ids);
  }
  return table;
}

}  // namespace shardfit
