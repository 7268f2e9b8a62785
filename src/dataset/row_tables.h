// Turns an order of records into the rows and examples that steps are made of.
#pragma once

#include "dataset/row_store.h"

namespace shardfit {

struct StoredRows {
  std::span<const Record> records;
  std::span<const RowPlace> places;
};

// Each piece is an example.
RowTable plain_table(const StoredRows& stored, const RowList& order);

// Each pack of at most `capacity` tokens is an example.
RowTable packed_table(const StoredRows& stored, const RowList& order, const DataRules& rules, int64_t capacity);

// Each record is an example, and equal texts are one row.
RowTable embedding_table(const StoredRows& stored, const RowList& order, bool with_scores);

// Each record is an example of one row: its first piece.
RowTable preference_table(const StoredRows& stored, const RowList& order);

// The same for rated answers, whose last piece is uncut. Adds their KL rows to `store` and to the table.
RowTable rated_table(const StoredRows& stored, RowList order, const DataSettings& settings, int64_t cutoff,
                     RowStore& store);

// LLaMA-Factory's packed pretraining: joins each thousand texts, and adds their whole blocks to `blocks`, which the
// table indexes. Adds the tokens that fill no block to `left_over`.
RowTable block_table(const StoredRows& stored, const RowList& order, RowStore& texts, const RowEncoder& encoder,
                     int64_t block_size, RowStore& blocks, int64_t& left_over);

}  // namespace shardfit
