#include "dataset/row_store.h"

namespace shardfit {
namespace {

constexpr Bytes kTokenSize{sizeof(int32_t)};

}  // namespace

RowStore::RowStore(Spool& tokens, const Path& scratch_folder, RowUse use)
    : tokens_(tokens), records_(nameless_file(scratch_folder)), places_(nameless_file(scratch_folder)), use_(use) {}

void RowStore::add(const ConvertedRow& row, int32_t file, int64_t line) {
  const auto first = static_cast<int64_t>(places_.size().count / sizeof(RowPlace));
  records_.append_one(Record{first, static_cast<int32_t>(row.pieces.size()), row.score});
  for (const EncodedRow& piece : row.pieces) add_piece(piece, file, line);
}

int64_t RowStore::add_piece(const EncodedRow& piece, int32_t file, int64_t line) {
  const std::span<const int32_t> ids = piece.ids;
  const bool embedded = use_ == RowUse::kExample || use_ == RowUse::kLoneText;
  RowPlace place{.first_token = tokens_.size().count / kTokenSize.count,
                 .line = line,
                 .size = {static_cast<int32_t>(ids.size()), embedded ? 1 : count_targets(piece.labels)},
                 .file = file,
                 .has_labels = !embedded && !piece.labels.empty() && piece.labels != piece.ids ? 1 : 0};
  bool is_new = true;
  if (use_ == RowUse::kExample) {
    const auto [entry, added] = first_tokens_.try_emplace(digest_of(std::as_bytes(ids)), place.first_token);
    place.first_token = entry->second;
    is_new = added;
  }
  if (is_new) tokens_.append(ids);
  if (place.has_labels != 0) tokens_.append(std::span(piece.labels));
  places_.append_one(place);
  return static_cast<int64_t>(places_.size().count / sizeof(RowPlace)) - 1;
}

void RowStore::append_ids(const RowPlace& place, std::vector<int32_t>& ids) {
  const std::size_t before = ids.size();
  ids.resize(before + place.size.tokens);
  tokens_.flushed().read_at(kTokenSize * place.first_token, ids.data() + before, kTokenSize * place.size.tokens);
}

}  // namespace shardfit
