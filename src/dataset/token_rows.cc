#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "dataset/stored_images.h"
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

std::span<const float> TokenRows::weights(int64_t row) const {
  const RowPlace& where = place(row);
  if (where.has_weights == 0) return {};
  return file_->content.as<float>().subspan(where.first_token + int64_t{2} * where.size.tokens, where.size.tokens);
}

std::vector<float> TokenRows::target_weights(int64_t row) const {
  std::vector<float> found(sizes_[row].targets, 1);
  const std::span<const float> all = weights(row);
  const std::span<const int32_t> own = labels(row);
  for (std::size_t token = 1, target = 0; token < all.size(); ++token) {
    if (own[token] != kNoLabel) found[target++] = all[token];
  }
  return found;
}

Fork TokenRows::fork(int64_t row) const { return place(row).fork; }

std::span<const StoredImage> TokenRows::stored_images(int64_t row) const {
  if (sizes_.at(row).patches == 0) return {};
  return view_images(file_->content, place(row));
}

std::vector<PlacedImage> TokenRows::images(int64_t row) const {
  const std::span<const StoredImage> stored = stored_images(row);
  std::vector<PlacedImage> places(stored.size());
  std::ranges::transform(stored, places.begin(), [](const StoredImage& image) { return image.record.place; });
  return places;
}

std::vector<std::uint64_t> TokenRows::image_digests(int64_t row) const {
  const std::span<const StoredImage> stored = stored_images(row);
  std::vector<std::uint64_t> digests(stored.size());
  std::ranges::transform(stored, digests.begin(), [](const StoredImage& image) { return image.record.facts.digest; });
  return digests;
}

int64_t TokenRows::largest_image() const {
  return sizes_.empty() ? 0 : std::ranges::max(sizes_, {}, &RowSize::largest_image).largest_image;
}

std::string TokenRows::origin(int64_t row) const {
  const RowPlace& where = place(row);
  return fmt::format("{}:{}", file_->origins[where.file], where.line);
}

Bytes TokenRows::memory() const { return Bytes{sizeof(RowSize)} * count(); }

}  // namespace shardfit
