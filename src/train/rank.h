// One rank's machinery: its memory, its streams, its share of the state and the model, put together by a plan.
// Every method is a collective.
#pragma once

#include "launch/engine.h"
#include "train/step_sums.h"
#include "train/sweeper.h"
#include "zero/optimizer.h"

namespace shardfit {

class Rank {
 public:
  // Of some rows on all ranks together.
  struct Outcome {
    double loss = 0;  // Summed over targets.
    int64_t targets = 0;
    double gradient_norm = 0;  // Of the mean loss.
    std::vector<int64_t> rank_tokens;
    Bytes own_peak;
  };

  // Allocates the plan's buffers. The arguments outlive the object.
  Rank(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives);

  void load();
  Outcome compute_gradient(const RowList& rows);  // Of the training set.
  void update(double learning_rate, double gradient_norm) { optimizer_.update(learning_rate, gradient_norm); }
  int64_t updates() const { return optimizer_.updates(); }
  Outcome evaluate(const RowList& rows);  // Of the evaluation set.
  void save(const Path& folder);
  std::vector<Bytes> wait_for_all();  // Returns each rank's measured peak.

 private:
  std::vector<SweepRows> own_sweeps(const TokenRows& from, const RowList& rows, Outcome& outcome) const;
  void collect(Outcome& outcome);

  const PreparedJob& prepared_;
  const Plan& plan_;
  Backend& backend_;
  const int rank_;
  const ModelLayout layout_;
  const Sharding sharding_;
  const Memory memory_;
  Streams streams_;
  Mover mover_;
  const RankContext context_;
  const ModelContext model_;
  StepSums sums_;
  Weights weights_;
  Gradients gradients_;
  Optimizer optimizer_;
  const Decoder decoder_;
  Sweeper sweeper_;
};

}  // namespace shardfit
