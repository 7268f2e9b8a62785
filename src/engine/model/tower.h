// The vision tower's arithmetic. Its blocks run in a Decoder of their own; the stem and the mergers are here.
//
//   forward   start(), embed(), and the blocks, with merge() after each merger's source. The decoder then takes the
//             features: place_features() for its embeddings, and add_features() after its first layers.
//   backward  take_gradient() in each of those places, and then all in reverse.
//
// x and d_x are [patches, hidden] in the tower, and [tokens, hidden] in the decoder.
#pragma once

#include "model/decoder.h"
#include "model/patches.h"

namespace shardfit {

class Tower {
 public:
  // `model` has a tower. The last `kept_layers` of its blocks keep their activations.
  Tower(const ModelContext& model, int64_t kept_layers);

  const TowerSpec& spec() const { return spec_; }
  const TowerLayout& layout() const { return layout_; }
  const ModelContext& context() const { return context_; }  // Of its blocks.
  const Decoder& blocks() const { return blocks_; }

  PatchBatch pack(std::span<const Batch::Image> images, const Tensor& host, const Tensor& device) const {
    return pack_patches(spec_, context_.limits, context_.longest_row, images, host, device);
  }
  Tensor pixels(int64_t patches) const;  // Flat bytes, as cut_into_patches() gives them. For the caller to fill.

  void start(const PatchBatch& batch) const { blocks_.compose_positions(batch.axes); }
  void embed(const PatchBatch& batch, const UnitTensors& unit, const Tensor& x) const;
  void embed_backward(const PatchBatch& batch, const UnitTensors& unit, const Tensor& d_x) const;

  // A merger's backward repeats its forward, from a copy of x. It adds to d_x, unless that is undefined.
  void merge(std::size_t merger, const PatchBatch& batch, const UnitTensors& unit, const Tensor& x,
             bool for_backward) const;
  void merge_backward(std::size_t merger, const PatchBatch& batch, const UnitTensors& unit, const Tensor& d_x) const;

  void place_features(const Batch& batch, const Tensor& x) const;
  bool adds_after(int64_t layer) const { return layer + 1 < std::ssize(spec_.mergers); }
  void add_features(int64_t layer, const Batch& batch, const Tensor& x) const;
  // Replaces a merger's features with their gradient.
  void take_gradient(std::size_t merger, const Batch& batch, const Tensor& d_x) const;

 private:
  class Merging;

  std::vector<Range> chunks(const PatchBatch& batch) const;  // Of tokens.
  Range patches_of(Range tokens) const;
  BranchWeights weights_of(const LayerLayout& layout, int64_t layer, const UnitTensors& unit) const;
  Tensor scratch(int64_t slot, int64_t rows, int64_t columns) const;
  Tensor normalised(Range patches) const;
  Tensor features(std::size_t merger) const;
  Tensor features(std::size_t merger, const Batch& batch) const;
  Tensor saved_input(std::size_t merger, const PatchBatch& batch) const;

  const TowerSpec& spec_;
  const TowerLayout& layout_;
  ModelContext context_;
  Decoder blocks_;
  Projector projector_;
  Tensor wide_;  // fp32 scratch.
};

}  // namespace shardfit
