// A row's images in a token file. They follow its tokens: their number, a StoredImage for each, and then their sources.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "dataset/spool.h"
#include "templates/row_image.h"

namespace shardfit {

struct Dataset;
struct RowPlace;

struct StoredImage {
  ImageRecord record;
  int64_t source_distance = 0;  // In bytes, from this object.
  int64_t source_size = 0;

  std::string source() const;  // Only of one in a mapped file.
};

void write_images(Spool& file, const std::vector<RowImage>& images);  // Right after the row's tokens.
std::vector<RowImage> read_images(const File& file, const RowPlace& place);
std::span<const StoredImage> view_images(const Mapping& file, const RowPlace& place);

// Whether a file has changed, or is gone, since its row was stored.
bool has_stale_images(const Dataset& dataset);

}  // namespace shardfit
