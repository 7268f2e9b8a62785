#include "sweep/layer_inputs.h"

#include "base/error.h"
#include "plan/buffers.h"

namespace shardfit {

LayerInputs::LayerInputs(const ModelContext& context, const RankPlacement& placement, Mover& mover)
    : mover_(mover),
      layers_(context.spec.layers),
      first_saved_(context.layout.first_backward_layer),
      hidden_(context.spec.hidden),
      stored_(context.memory.array(context.spec.is_tower ? "tower_inputs" : "layer_inputs", context.compute)),
      stride_(stored_.size() / layer_input_slots(context.layout)),
      saved_(placement.offloaded_inputs()) {
  const Tensor ring = context.activations(context.spec.is_tower ? "tower_input_ring" : "input_ring");
  for (const Range slot : chunks_of({0, ring.numel()}, stride_)) ring_.push_back({{slice(ring, slot)}});
}

void LayerInputs::start_sweep(int64_t tokens) { tokens_ = tokens; }

// The array has the device's inputs first, then the host's, then the disk's: that is, after the spare slot, the last
// layer's first.
Range LayerInputs::range_of(int64_t index) const {
  const int64_t block = kBufferAlignment / static_cast<int64_t>(at::elementSize(stored_.type()));
  const int64_t spare = first_saved_ > 0 ? 1 : 0;
  const int64_t slot = index < first_saved_ ? (first_saved_ - 1 - index) % 2 : spare + layers_ - index;
  return Range{0, round_up(tokens_ * hidden_, block)}.shifted(slot * stride_);
}

Lease LayerInputs::create(int64_t index) {
  if (offloaded(index)) slot_of(index).holds = index;
  return get(index);
}

Lease LayerInputs::get(int64_t index) const {
  if (!offloaded(index)) {
    const Range range = Range{0, stride_}.shifted(range_of(index).begin);
    return {matrix_at(stored_.view(Tier::kDevice, range), 0, tokens_, hidden_)};
  }
  const Slot& slot = ring_[index % std::ssize(ring_)];
  SHARDFIT_ASSERT(slot.holds == index);
  return {matrix_at(slot.tensor, 0, tokens_, hidden_), slot.ready};
}

void LayerInputs::save(int64_t index, const Event& written) {
  if (!offloaded(index)) return;
  const Range range = range_of(index);
  saved_[index - first_saved_] =
      mover_.store(stored_, range, slot_of(index).tensor.narrow(0, 0, range.size()), written);
}

void LayerInputs::prefetch(int64_t index) {
  if (!offloaded(index) || slot_of(index).holds == index) return;
  Slot& slot = slot_of(index);
  const Range range = range_of(index);
  slot.ready =
      mover_.fetch(slot.tensor.narrow(0, 0, range.size()), stored_, range, slot.ready + saved_[index - first_saved_]);
  slot.holds = index;
}

void LayerInputs::release(int64_t index, const Event& last_use) {
  if (offloaded(index)) slot_of(index).ready += last_use + saved_[index - first_saved_];
}

}  // namespace shardfit
