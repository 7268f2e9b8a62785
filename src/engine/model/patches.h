// One sweep's images as the tower takes them: patches packed end to end without padding.
//
// An image's patches go window by window, within a window token by token, and within a token row by row.
#pragma once

#include <cstdint>
#include <span>

#include "model/batch.h"
#include "plan/tower.h"

namespace shardfit {

// Tensors are int32 views of device memory.
struct PatchBatch {
  Batch stack;  // Its tokens are the patches. It has only those and its passes.
  int64_t tokens = 0;
  std::vector<Tensor> axes;  // [patches] each: rows and columns. Empty without a rotary.
  Tensor taps;               // [4, patches]: rows of the position table. Undefined without one.
  Tensor tap_weights;        // The same, in fp32.
  Tensor token_places;       // [tokens]: where each lies when the images' tokens go row by row.
  Tensor token_keys;         // [tokens]. Undefined unless there is dropout.
  int64_t indices = 0;       // How much of the buffers is in use.
};

// As pack_batch(). `limits` and `rotary_rows`, the rows for plain positions, are the tower's.
PatchBatch pack_patches(const TowerSpec& tower, const SweepLimits& limits, int64_t rotary_rows,
                        std::span<const Batch::Image> images, const Tensor& host, const Tensor& device);

// From an image as rows of RGB pixels to its patches, each [patch, patch, 3]. Both have the same size.
void cut_into_patches(const TowerSpec& tower, ImageGrid grid, const std::uint8_t* rgb, std::uint8_t* patches);

}  // namespace shardfit
