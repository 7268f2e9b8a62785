// Takes one sweep of rows through the model, layer by layer: here the model's arithmetic meets the sharded state.
// It only queues work. All ranks run the same number of sweeps, also those that have no rows.
#pragma once

#include <functional>
#include <memory>

#include "model/decoder.h"
#include "model/head.h"
#include "train/layer_inputs.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace shardfit {

class Sweeper {
 public:
  // Each sweep adds its summed loss to `loss`, which is fp64 [1] on the device.
  Sweeper(const RankContext& rank, const ModelContext& model, const Decoder& decoder, Weights& weights,
          Gradients& gradients, Tensor loss);

  void evaluate(const TokenRows& rows, const SweepRows& sweep);

  // Also adds the gradient of the summed loss times `scale`. `last` marks the step's last sweep.
  void train(const TokenRows& rows, const SweepRows& sweep, double scale, bool last);

 private:
  using SharedBatch = std::shared_ptr<const Batch>;  // Queued tasks keep it alive.

  SharedBatch upload(const TokenRows& rows, const SweepRows& sweep);
  void forward(const SharedBatch& batch, bool save_inputs);
  void backward(const SharedBatch& batch, double scale, bool last);

  // Queue `task` on the compute stream, with the group's weights and, in the second, its gradient.
  Event with_weights(int group, const Event& after, std::function<void(const Tensor&)> task);
  Event with_gradient(int group, bool last, const Event& after, std::function<void(const Tensor&, const Tensor&)> task);

  Streams& streams_;
  const ModelContext& model_;
  const Decoder& decoder_;
  Weights& weights_;
  Gradients& gradients_;
  Tensor loss_;
  Head head_;
  LayerInputs inputs_;
  Ring host_indices_;
  Tensor device_indices_;
  std::vector<int> forward_groups_;  // In order of use.
  std::vector<int> backward_groups_;
};

}  // namespace shardfit
