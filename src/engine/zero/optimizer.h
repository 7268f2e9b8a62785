// AdamW on this rank's share of the masters.
//
// The device updates what it holds all the state of. The rest goes a chunk at a time, with the copies of the chunks
// before and after it under way: to the host's cores, or through the device if the plan has an "update_ring".
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "ops/ops.h"
#include "zero/gradients.h"
#include "zero/moments.h"
#include "zero/weights.h"

namespace shardfit {

class Optimizer {
 public:
  struct Settings {
    double beta1 = 0;
    double beta2 = 0;
    double epsilon = 0;
    double weight_decay = 0;
    bool decay_everything = false;  // Also the segments that ask for no decay.
    double max_grad_norm = 0;       // 0: no clipping.
  };

  Optimizer(const RankContext& context, Weights& weights, const Gradients& gradients, const Settings& settings);

  int64_t updates() const { return updates_; }

  // For checkpoints. No update may be under way. Without 8-bit moments, the two arrays hold the shard of every group.
  const Moments& moments() const { return moments_; }
  const TieredArray& first_moments() const { return moments_.first; }
  const TieredArray& second_moments() const { return moments_.second; }
  void set_updates(int64_t updates) { updates_ = updates; }

  // Clips by the global `gradient_norm`, which is finite, and queues the update. Every stream must be idle: that is so
  // once the norm is known. Each group is published as it is done, so the next step can start before the last is.
  // The stored gradients are `loss_scale` times the true ones; the norm is that of the true ones.
  void update(double learning_rate, double gradient_norm, double loss_scale = 1);

  // The same for a client that has its own parameter groups and counts: one step for each segment of each group.
  // A segment whose `step` is 0 stays as it is.
  void update(const std::vector<std::vector<ops::AdamStep>>& steps);

 private:
  // Masters, first moments, second moments and gradients. 8-bit moments are codes and scales instead.
  static constexpr int kOperands = 4;
  static constexpr int kGradient = 3;
  using Operands = std::array<Tensor, kOperands>;

  // Where a piece of a shard starts in an array.
  struct Source {
    const TieredArray* array;
    int64_t start;
    int64_t each = 1;  // The elements that one of the array's stands for. `start` counts those too.

    Range of(Range elements) const { return {(start + elements.begin) / each, (start + elements.end) / each}; }
  };
  using Sources = std::array<Source, kOperands>;

  struct Updated {
    Event done;
    int64_t rounded = 0;  // The leading elements whose 16-bit copy the update itself has written.
  };

  // Neighbouring segments that are updated alike, and so in one call.
  struct Run {
    Range range;  // Within the group.
    ops::AdamStep step;
    bool narrow = false;
  };

  // Some elements of a group, whose moments are of one kind.
  struct Part {
    int group;
    Range range;
    bool narrow;
  };

  static std::vector<Run> runs_of(const Group& group, const std::vector<ops::AdamStep>& steps);
  Updated update_group(int group);
  Sources sources_of(int group, const Moments::Piece& piece) const;
  Event queue_on_device(const Part& part, const Operands& operands, const Event& after);
  // `chunk` counts from the start of the sources.
  Event update_on_host(const Part& part, const Sources& sources, Range chunk);
  Event update_on_device(const Part& part, const Sources& sources, Range chunk);
  void apply(const Part& part, const Operands& operands, const Tensor& rounded) const;

  RankContext context_;
  Weights& weights_;
  const Gradients& gradients_;
  Settings settings_;
  std::vector<std::vector<Run>> runs_;  // For each group, in the latest update.
  Moments moments_;
  std::deque<Lease> ring_;  // fp32 slots of [kOperands, chunk], the next to be used first. May be empty.
  int64_t updates_ = 0;
};

}  // namespace shardfit
