#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "dataset/token_file.h"

namespace shardfit {

TokenRows::TokenRows(std::shared_ptr<const TokenFile> file, const RowPlace* places, int64_t count)
    : file_(std::move(file)), places_(places), sizes_(count) {
  for (int64_t row = 0; row < count; ++row) sizes_[row] = places[row].size;
}

const RowPlace& TokenRows::place(int64_t row) const {
  SHARDFIT_ASSERT(row >= 0 && row < count());
  return places_[row];
}

std::span<const int32_t> TokenRows::ids(int64_t row) const {
  const RowPlace& where = place(row);
  return file_->content.as<int32_t>().subspan(where.first_token, where.size.tokens);
}

std::span<const int32_t> TokenRows::labels(int64_t row) const {
  const std::span<const int32_t> own = ids(row);
  return {own.data() + (place(row).has_labels != 0 ? own.size() : 0), own.size()};
}

std::string TokenRows::origin(int64_t row) const {
  const RowPlace& where = place(row);
  return fmt::format("{}:{}", file_->origins[where.file], where.line);
}

Bytes TokenRows::memory() const { return Bytes{sizeof(RowSize)} * count(); }

}  // namespace shardfit
