// What is learned: how a step's examples become sweeps, a loss and a gradient. Every method is a collective.
#pragma once

#include <map>
#include <string>

#include "launch/engine.h"
#include "train/step_sums.h"
#include "train/sweeper.h"

namespace shardfit {

// Over all ranks, and the same on each.
struct Measured {
  double loss = 0;
  double gradient_norm = 0;
  std::vector<int64_t> rank_tokens;
  double flops = 0;                       // Without recomputation.
  std::map<std::string, double> metrics;  // Only on rank 0.
  double gradient_scale = 1;              // The stored gradient is this many times too large.
};

class Objective {
 public:
  // All of it outlives the objective.
  struct Parts {
    const PreparedJob& prepared;
    const RankContext& rank;
    const ModelContext& model;
    Sweeper& sweeper;
    Gradients& gradients;
    StepSums& sums;
  };

  explicit Objective(const Parts& parts) : parts_(parts) {}
  virtual ~Objective() = default;

  const Parts& parts() const { return parts_; }

  // Leaves the gradient complete, scaled by at least `loss_scale`, and every stream idle. The loss and the norm that it
  // returns are unscaled. `step` counts from 1.
  virtual Measured compute_gradient(const RowList& examples, int64_t step, double loss_scale) = 0;
  virtual Measured evaluate() = 0;

 protected:
  struct Dealt {
    std::vector<std::vector<SweepRows>> sweeps;  // For each rank, equally many.
    std::vector<int64_t> rank_tokens;
    int64_t targets = 0;
    double flops = 0;
  };

  // `turn` shifts the shares among the ranks, so that the largest does not always go to the same one.
  Dealt deal(const RowsInPlay& rows, int64_t turn) const;
  const std::vector<SweepRows>& own(const Dealt& dealt) const { return dealt.sweeps[parts_.rank.collectives.rank()]; }
  std::optional<std::uint64_t> dropout_key(int64_t step) const;

  // The rows in order, in lists that are short enough to deal at once. Shows the progress of `activity`.
  void for_each_list(const TokenRows& from, std::string_view activity,
                     const std::function<void(const RowsInPlay&)>& action) const;

  Parts parts_;
};

// The mean cross-entropy of the labelled tokens.
class LanguageObjective : public Objective {
 public:
  using Objective::Objective;
  Measured compute_gradient(const RowList& examples, int64_t step, double loss_scale) override;
  Measured evaluate() override;
};

}  // namespace shardfit
