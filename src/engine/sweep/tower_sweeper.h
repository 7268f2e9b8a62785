// Takes one sweep's images through the vision tower, and back. It only queues work.
// All ranks go through all of it, also those that have no image, because gathering a unit is a collective.
#pragma once

#include <memory>

#include "dataset/image_loader.h"
#include "model/tower.h"
#include "sweep/layer_inputs.h"
#include "sweep/unit_runner.h"

namespace shardfit {

class TowerSweeper {
 public:
  // The arguments outlive the object.
  TowerSweeper(const RankContext& rank, const ModelContext& model, const RankPlacement& placement, UnitRunner& units,
               ImageLoader& loader);

  const Tower& tower() const { return tower_; }
  const std::vector<Unit>& forward_units() const { return forward_units_; }  // In order of use.
  const std::vector<Unit>& backward_units() const { return backward_units_; }

  void forward(const Batch& batch, bool for_backward);  // Waits for any image that is not decoded yet.
  void backward(bool last);                             // Of the last forward, once the features hold their gradient.

 private:
  void upload(const Batch& batch);
  void cut_pixels(const Batch& batch, std::uint8_t* patches);

  Streams& streams_;
  UnitRunner& units_;
  ImageLoader& loader_;
  Tower tower_;
  LayerInputs inputs_;
  Ring host_indices_;
  Ring host_pixels_;
  Tensor device_indices_;
  Tensor row_pixels_;  // On the host: the images of one row, as they are decoded.
  std::vector<Unit> forward_units_;
  std::vector<Unit> backward_units_;
  std::shared_ptr<const PatchBatch> patches_;  // Queued tasks keep it alive.
};

}  // namespace shardfit
