// An image of an encoded row: where its tokens are, and all that it takes to get its pixels.
#pragma once

#include <array>
#include <span>
#include <string>

#include "templates/image_sizes.h"

namespace shardfit {

// Stored as it is in a token file.
struct ImageRecord {
  PlacedImage place;
  int32_t tokens = 0;
  ImageFacts facts;
  std::array<ImageResize, kMostResizes> resizes{};
  int32_t resize_count = 0;

  std::span<const ImageResize> steps() const { return std::span(resizes).first(resize_count); }
  Bytes rgb_size() const { return Bytes{3} * steps().back().area(); }
};

struct RowImage {
  ImageRecord record;
  std::string source;  // A path, or the bytes: see rows/image_source.h.
};

}  // namespace shardfit
