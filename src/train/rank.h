// One rank's machinery: its memory, its streams, its share of the state and the model, put together by a plan.
// Every method that does work is a collective.
#pragma once

#include <memory>

#include "train/objective.h"
#include "zero/optimizer.h"

namespace shardfit {

class Rank {
 public:
  // Allocates the plan's buffers. The arguments outlive the object.
  Rank(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives);

  void load();
  Objective& objective() { return *objective_; }
  void update(double learning_rate, double gradient_norm) { optimizer_.update(learning_rate, gradient_norm); }
  int64_t updates() const { return optimizer_.updates(); }
  void save(const Path& folder);
  Bytes measured_peak() { return backend_.measured_peak(); }
  StepSums::Totals wait_for_all();  // For each rank's measured peak and busy time.

  // All of `shardfit embed`.
  void write_vectors();

 private:
  Objective::Parts parts() { return {prepared_, context_, model_, sweeper_, gradients_, sums_}; }

  const PreparedJob& prepared_;
  Backend& backend_;
  const int rank_;
  const ModelLayout layout_;
  const Sharding sharding_;
  const Sharding frozen_sharding_;
  const Memory memory_;
  Streams streams_;
  Mover mover_;
  const RankContext context_;
  const ModelContext model_;
  StepSums sums_;
  Weights trained_;
  Weights frozen_;
  Gradients gradients_;
  Optimizer optimizer_;
  Sweeper sweeper_;
  std::unique_ptr<Objective> objective_;
};

}  // namespace shardfit
