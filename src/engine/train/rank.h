// One rank's machinery: its memory, its streams, its share of the state and the model, put together by a plan.
// Every method that does work is a collective.
#pragma once

#include <memory>

#include "checkpoint/manifest.h"
#include "objectives/objective.h"
#include "train/router_load.h"
#include "zero/optimizer.h"

namespace shardfit {

class Rank {
 public:
  // A collective, which allocates the plan's buffers. The arguments outlive the object.
  Rank(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives);

  void load(const WeightIndex& trained, const WeightIndex& frozen);  // Before the first step. No index is read twice.
  void load_trained(const WeightIndex& trained);
  // The masters and the optimizer from a checkpoint whose model files are `model`, and the frozen weights from the
  // base.
  void load_state(const Path& checkpoint, const Manifest& manifest, const WeightIndex& model);
  void save_model(const Path& folder);
  CheckedFile save_state(const Path& checkpoint);  // No collective.

  int count() const { return context_.collectives.size(); }  // Of all ranks.
  bool is_leader() const { return rank_ == 0; }
  Objective::Parts parts() { return {prepared_, context_, model_, sweeper_, sums_}; }
  Sweeper& sweeper() { return sweeper_; }
  RouterLoad& routers() { return routers_; }
  Gradients& gradients() { return gradients_; }
  Optimizer& optimizer() { return optimizer_; }
  StepSums& sums() { return sums_; }
  Timeline& timeline() { return streams_.timeline; }
  Bytes measured_peak() { return backend_.measured_peak(); }
  StepSums::Totals wait_for_all();  // For each rank's measured peak and busy time.

 private:
  const PreparedJob& prepared_;
  Backend& backend_;
  const int rank_;
  const ModelLayout layout_;
  const Sharding sharding_;
  const Sharding frozen_sharding_;
  const Teams teams_;
  const Memory memory_;
  Streams streams_;
  Mover mover_;
  const RankContext context_;
  RouterLoad routers_;
  const ModelContext model_;
  StepSums sums_;
  Weights trained_;
  Weights frozen_;
  Gradients gradients_;
  Optimizer optimizer_;
  const std::unique_ptr<Observer> observer_;
  ImageLoader images_;
  Sweeper sweeper_;
  const WeightIndex* loaded_trained_ = nullptr;
  const WeightIndex* loaded_frozen_ = nullptr;
};

}  // namespace shardfit
