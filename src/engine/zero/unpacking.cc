#include "zero/unpacking.h"

#include "ops/packed.h"

namespace shardfit {

void unpack_group(const Tensor& whole, const Tensor& words, const Group& group) {
  const Tensor bytes = words.view(at::kByte);
  for (const Segment& segment : group.segments) {
    const Tensor to = whole.narrow(0, segment.offset, segment.elements);
    const Tensor from = bytes.narrow(0, segment.stored_at.count, segment.format.size(segment.elements).count);
    if (segment.format.packed()) {
      ops::unpack(to, from, segment.format);
    } else {
      ops::convert(to, from.view(scalar_type(segment.format.type)));
    }
  }
}

Tensor view_group(const Tensor& words, const Group& group, DType type) {
  return words.view(scalar_type(type)).narrow(0, 0, group.elements);
}

}  // namespace shardfit
