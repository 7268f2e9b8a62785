// Takes one sweep of rows through any vision tower, the embedding and the layers, and back. It only queues work.
// All ranks run the same number of sweeps, also those that have no rows.
#pragma once

#include <memory>

#include "sweep/layer_inputs.h"
#include "sweep/tower_sweeper.h"
#include "sweep/unit_runner.h"

namespace shardfit {

using SharedBatch = std::shared_ptr<const Batch>;  // Queued tasks keep it alive.

struct Swept {
  SharedBatch batch;
  Tensor x;  // [tokens, hidden]: the last layer's output, which the head's backward replaces with its gradient.
};

class Sweeper {
 public:
  Sweeper(const RankContext& rank, const ModelContext& model, const RankPlacement& placement, UnitRunner units,
          ImageLoader& images);

  UnitRunner& units() { return units_; }
  ImageLoader& images() { return images_; }

  // `head` are the units that the caller will run next, in order, so that they are gathered ahead too. With
  // `for_backward`, this sweep's backward must follow them.
  Swept forward(const RowsInPlay& rows, const SweepRows& sweep, const std::vector<Unit>& head, bool for_backward);

  void backward(const Swept& swept, bool last);  // `last` marks the step's last sweep.

 private:
  SharedBatch upload(const RowsInPlay& rows, const SweepRows& sweep);
  Event embed(const SharedBatch& batch, const Lease& x);
  void embed_backward(const SharedBatch& batch, const Tensor& d_x, bool last);
  // Returns the event of its last step.
  Event run_layer(const std::vector<LayerStep>& steps, const SharedBatch& batch, const Tensor& x, const Tensor& y,
                  const Event& after, bool last);

  Streams& streams_;
  const ModelContext& model_;
  const ModelLayout& layout_;
  UnitRunner units_;
  ImageLoader& images_;
  std::unique_ptr<TowerSweeper> tower_;  // Null unless the job reads images.
  Decoder decoder_;
  LayerInputs inputs_;
  Ring host_indices_;
  Tensor device_indices_;
  std::vector<Unit> forward_units_;  // In order of use.
  std::vector<Unit> backward_units_;
};

}  // namespace shardfit
