// How a model's vision tower takes images: all that the data side needs to know of it.
#pragma once

#include <array>
#include <cstdint>

namespace shardfit {

// An image's size in patches. Both are multiples of ImageFormat::merge.
struct ImageGrid {
  int32_t rows = 0;
  int32_t columns = 0;

  int64_t patches() const { return int64_t{rows} * columns; }
  friend bool operator==(const ImageGrid&, const ImageGrid&) = default;
};

// An image in a row, where a run of ImageFormat::token_id stands for it.
struct PlacedImage {
  int32_t first_token = 0;  // Of that run, within the row.
  ImageGrid grid;

  friend bool operator==(const PlacedImage&, const PlacedImage&) = default;
};

struct ImageFormat {
  enum class Family { kQwen2, kQwen3, kGemma3 };  // Qwen2.5-VL counts as Qwen2, and Qwen3.5 as Qwen3.

  Family family = Family::kQwen2;
  int32_t patch = 0;       // Pixels on a side.
  int32_t merge = 1;       // Patches on a side that become one token.
  int32_t frames = 1;      // That share a patch. A still image is repeated.
  int32_t fixed_side = 0;  // If positive, every image is resized to a square of this many pixels.

  int32_t token_id = 0;
  int32_t start_id = 0;  // Before the run.
  int32_t end_id = 0;    // After it.

  // The tower sees (value * rescale - mean) / deviation, by channel. From the processor's file, else the family's.
  float rescale = 1.0F / 255;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{1, 1, 1};

  int64_t tokens(ImageGrid grid) const { return grid.patches() / (int64_t{merge} * merge); }
  int64_t patch_bytes() const { return int64_t{3} * patch * patch; }  // As 8-bit RGB.
};

}  // namespace shardfit
