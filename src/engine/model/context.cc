#include "model/context.h"

#include <algorithm>

namespace shardfit {

void UnitTensors::zero_if_blank(std::vector<Tensor> written) const {
  if (!blank) return;
  std::ranges::sort(written, {}, [](const Tensor& view) { return view.storage_offset(); });
  int64_t begin = 0;
  for (const Tensor& view : written) {
    const int64_t end = view.storage_offset() - gradient.storage_offset();
    slice(gradient, {begin, end}).zero_();
    begin = end + view.numel();
  }
  slice(gradient, {begin, gradient.numel()}).zero_();
}

UnitTensors UnitTensors::ready_to_add() const {
  zero_if_blank({});
  return {trained, frozen, gradient};
}

}  // namespace shardfit
