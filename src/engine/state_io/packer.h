// From weight files to the words of packed groups (shard/formats.h), a few records at a time.
#pragma once

#include "device/tiered_array.h"
#include "shard/groups.h"
#include "weights/weight_index.h"

namespace shardfit {

// Records that the files hold are copied. Any other matrix is rounded to the compute type, as transformers loads it,
// and quantised. A record depends on its segment alone, so ranks that share one make the same bytes.
class Packer {
 public:
  // `index` has every segment, and outlives the object.
  Packer(const WeightIndex& index, DType compute) : index_(index), compute_(compute) {}

  // Fills `into`, which is on the host, with the group's words `wanted`. Each of ATen's threads takes about 1 MiB.
  // Throws UserError for a weight that is not finite.
  void load(const Group& group, Range wanted, const Tensor& into);

 private:
  Tensor read_floats(const Segment& segment, Range elements) const;
  float mean_scale(const Segment& segment);
  void load_plain(const Segment& segment, Range wanted, const Tensor& into) const;
  void load_records(const Segment& segment, Range wanted, std::uint8_t* into);

  const WeightIndex& index_;
  DType compute_;
  const Segment* averaged_ = nullptr;  // The last whose mean scale was needed.
  float mean_scale_ = 0;
};

}  // namespace shardfit
