// The ops on packed state (base/format.h). The conventions are those of ops/ops.h.
#pragma once

#include <span>

#include "base/format.h"
#include "ops/ops.h"

namespace shardfit::ops {

// The first of these ops on a GPU waits for the tables of the codes to arrive there, unless this has done so.
void upload_codes(at::Device device);

// to[n] = the elements of `records`, which is uint8 [format.size(n)] and starts at a multiple of 4 bytes.
void unpack(const Tensor& to, const Tensor& records, const Format& format);

// Adam's moments in the ByteCodes of base/codes.h: the first in the signed one, the second in the unsigned. The two of
// an element, and those of a block, are neighbours.
struct NarrowMoments {
  Tensor codes;   // uint8 [2 n]
  Tensor scales;  // fp32 [2 ceil(n / kByteBlock)]
};

// adamw() on such moments: the weights move by the new moments before these are rounded. `rounded` receives the new
// weights in bf16 or fp16, or is undefined.
void adamw_8bit(const Tensor& rounded, const Tensor& weights, const NarrowMoments& moments, const Tensor& gradient,
                const AdamStep& step);

// ---- Packing is part of loading, so these run on the host, and on the calling thread. The values are finite.

// The largest magnitude of each `block` values.
void block_scales(std::span<float> scales, std::span<const float> values, int64_t block);

// Fills format.size(values.size()) bytes. `mean_scale` is that of all blocks of the tensor, if the scales are nested.
void pack(std::uint8_t* records, std::span<const float> values, const Format& format, float mean_scale);

}  // namespace shardfit::ops
