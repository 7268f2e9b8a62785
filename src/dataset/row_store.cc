#include "dataset/row_store.h"

#include <limits>

#include "base/error.h"
#include "dataset/stored_images.h"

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
  const int32_t targets = embedded ? 1 : use_ == RowUse::kScoredPair ? 2 : count_targets(piece.labels);
  const bool has_weights = !embedded && !piece.weights.empty();
  RowPlace place{.first_token = tokens_.size().count / kTokenSize.count,
                 .line = line,
                 .size = {static_cast<int32_t>(ids.size()), targets},
                 .file = file,
                 .has_labels = has_weights || (!embedded && !piece.labels.empty() && piece.labels != piece.ids),
                 .has_weights = has_weights,
                 .fork = piece.fork};
  int64_t patches = 0;
  for (const RowImage& image : piece.images) {
    const int64_t own = image.record.place.grid.patches();
    patches += own;
    SHARDFIT_ASSERT(patches <= std::numeric_limits<int32_t>::max());
    place.size.patches = static_cast<int32_t>(patches);
    place.size.largest_image = std::max(place.size.largest_image, static_cast<int32_t>(own));
  }
  bool is_new = true;
  if (use_ == RowUse::kExample) {
    const auto [entry, added] = first_tokens_.try_emplace(digest_of(std::as_bytes(ids)), place.first_token);
    place.first_token = entry->second;
    is_new = added;
  }
  if (is_new) tokens_.append(ids);
  if (place.has_labels != 0) tokens_.append(std::span(piece.labels));
  if (has_weights) tokens_.append(std::span(piece.weights));
  write_images(tokens_, piece.images);
  places_.append_one(place);
  return static_cast<int64_t>(places_.size().count / sizeof(RowPlace)) - 1;
}

EncodedRow RowStore::read(const RowPlace& place) {
  EncodedRow row;
  append_ids(place, row.ids);
  row.labels = row.ids;
  row.weights.resize(place.has_weights != 0 ? row.ids.size() : 0);
  const Bytes list = kTokenSize * place.size.tokens;
  const Bytes start = kTokenSize * place.first_token;
  if (place.has_labels != 0) tokens_.flushed().read_at(start + list, row.labels.data(), list);
  if (place.has_weights != 0) tokens_.flushed().read_at(start + list * 2, row.weights.data(), list);
  if (place.size.patches > 0) row.images = read_images(tokens_.flushed(), place);
  return row;
}

void RowStore::append_ids(const RowPlace& place, std::vector<int32_t>& ids) {
  const std::size_t before = ids.size();
  ids.resize(before + place.size.tokens);
  tokens_.flushed().read_at(kTokenSize * place.first_token, ids.data() + before, kTokenSize * place.size.tokens);
}

}  // namespace shardfit
