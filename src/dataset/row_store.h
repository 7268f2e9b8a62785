// The rows of the data files in file order, held in files: the heap only grows with the distinct texts to embed.
#pragma once

#include <unordered_map>

#include "dataset/row_converter.h"
#include "dataset/token_file.h"

namespace shardfit {

// What became of one row of a data file.
struct Record {
  int64_t first_piece = 0;
  int32_t pieces = 0;  // None if it is left out.
  float score = 0;
};

class RowStore {
 public:
  // `tokens` must outlive this.
  RowStore(Spool& tokens, const Path& scratch_folder, RowUse use);

  void add(const ConvertedRow& row, int32_t file, int64_t line);

  // A piece that belongs to no record. For RowUse::kExample, equal pieces get the same first_token.
  int64_t add_piece(const EncodedRow& piece, int32_t file, int64_t line);

  // Of what has been added by now.
  Mapping records() { return records_.map(); }
  Mapping places() { return places_.map(); }
  EncodedRow read(const RowPlace& place);
  void append_ids(const RowPlace& place, std::vector<int32_t>& ids);

 private:
  Spool& tokens_;
  Spool records_;
  Spool places_;
  RowUse use_;
  std::unordered_map<Digest, int64_t, Digest::Hash> first_tokens_;
};

}  // namespace shardfit
