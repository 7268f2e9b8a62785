// Takes one sweep of rows through the model, layer by layer. It only queues work.
// All ranks run the same number of sweeps, also those that have no rows.
#pragma once

#include <memory>

#include "model/decoder.h"
#include "model/head.h"
#include "train/layer_inputs.h"
#include "train/unit_runner.h"

namespace shardfit {

class Sweeper {
 public:
  using SharedBatch = std::shared_ptr<const Batch>;  // Queued tasks keep it alive.

  // With an output layer, each forward adds its summed loss to `loss`, which is fp64 [1] on the device.
  Sweeper(const RankContext& rank, const ModelContext& model, UnitRunner units, Tensor loss);

  const Head& head() const { return head_; }

  // With `for_backward`, the next call must be the backward of this batch.
  SharedBatch forward(const RowsInPlay& rows, const SweepRows& sweep, bool for_backward);

  // Adds the gradient of the summed loss times `scale`; without an output layer, that of whatever gave
  // Head::normed_gradient(), which is complete once `after` fires. `last` marks the step's last sweep.
  void backward(const SharedBatch& batch, double scale, bool last, const Event& after = {});

  UnitRunner& units() { return units_; }

  // From now on `probe` is shown what each unit has made; null ends that. Every stream must be idle.
  void attach(Probe* probe);

 private:
  void run_layer(bool backward, const Batch& batch, int64_t layer, UnitTensors unit, const Tensor& x,
                 const Tensor& y) const;
  SharedBatch upload(const RowsInPlay& rows, const SweepRows& sweep);
  Event embed(const SharedBatch& batch, const Lease& x);
  void embed_backward(const SharedBatch& batch, const Tensor& d_x, bool last);

  Streams& streams_;
  const ModelContext& model_;
  const ModelLayout& layout_;
  UnitRunner units_;
  Tensor loss_;
  Probe* probe_ = nullptr;
  Decoder decoder_;
  Head head_;
  LayerInputs inputs_;
  Ring host_indices_;
  Tensor device_indices_;
  std::vector<Unit> forward_units_;  // In order of use.
  std::vector<Unit> backward_units_;
};

}  // namespace shardfit
