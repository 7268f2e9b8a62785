// What is learned: all that follows the last layer, and which rows must meet in one loss.
//
// train/step.cc calls deal_step(). For each round it then calls take_outputs() after each sweep's forward,
// compute_loss(), and backward() for each sweep. Every method is a collective.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "dataset/steps.h"
#include "launch/engine.h"
#include "objectives/deal.h"
#include "objectives/head_runner.h"
#include "sweep/step_sums.h"

namespace shardfit {

using Metrics = std::map<std::string, double>;  // By their names in the log.

struct DealtStep {
  std::vector<Deal> deals;
  double loss_factor = 1;     // Makes the step's loss of what the objective has summed.
  double gradient_scale = 1;  // The stored gradient will be this many times too large.
};

struct Evaluated {
  double loss = 0;  // The same on every rank.
  Metrics metrics;  // Only rank 0 is sure to have them.
};

class Objective {
 public:
  // All of it outlives the objective.
  struct Parts {
    const PreparedJob& prepared;
    const RankContext& rank;
    const ModelContext& model;
    Sweeper& sweeper;
    StepSums& sums;
  };

  // What lies ahead, before the weights to train are loaded.
  struct Outlook {
    StepSchedule& schedule;
    Range data_steps;                      // Those that are left.
    Path checkpoint;                       // That the run goes on from, if any.
    std::function<void()> load_reference;  // Puts the reference model's weights in their place.
  };

  explicit Objective(const Parts& parts) : parts_(parts), head_(parts.rank, parts.model, parts.sweeper.units()) {}
  virtual ~Objective() = default;

  virtual void start(const Outlook& /*outlook*/) {}

  // Writes what a resumed run needs of it, and returns the files' names. For rank 0 alone.
  virtual std::vector<std::string> save(const Path& /*checkpoint*/) const { return {}; }

  // `step` counts from 1. The gradient is to be scaled by at least `loss_scale`.
  virtual DealtStep deal_step(const RowList& examples, int64_t step, double loss_scale) = 0;

  // Has the images of this rank's share of that step decoded ahead. Steps are announced in order.
  void foresee(const RowList& examples, int64_t step) const;
  void foresee(const Deal& dealt) const;  // Each of its sweeps must then be run.

  // Queues a sweep's way through the layers and the head.
  Swept forward(const Deal& deal, int64_t sweep, bool for_backward);

  // Queues what the loss needs of the head's outputs. The loss of this rank's own rows goes to StepSums.
  virtual void take_outputs(const Deal& deal, int64_t sweep, const SharedBatch& batch) = 0;

  // Returns the part of the loss that needs all ranks' rows of those sweeps.
  virtual double compute_loss(const Deal& /*deal*/, Range /*sweeps*/) { return 0; }

  // Queues the head's backward. `last` marks the step's last sweep.
  virtual void backward(const Deal& deal, int64_t sweep, const Swept& swept, bool last) = 0;

  // Of the step that has just ended, beside its loss.
  virtual Metrics metrics(const StepSums::Totals& /*totals*/) const { return {}; }

  virtual Evaluated evaluate() = 0;

  virtual void judge_first_loss(double /*loss*/) const {}  // Warns if it shows a mistake.
  virtual double least_rise() const { return 1; }          // The least climb of the loss that counts as a divergence.

  // The figure whose climb shows a divergence, if the step has one. The same on every rank.
  virtual std::optional<double> watched(const StepSums::Totals& /*totals*/, double loss) const { return loss; }
  virtual const char* watched_name() const { return "the loss"; }

 protected:
  bool is_leader() const { return parts_.rank.collectives.rank() == 0; }
  Deal deal(RowsInPlay rows, int64_t turn) const {
    return {std::move(rows), parts_.model, parts_.rank.collectives.rank(), parts_.rank.sharding.placement().ranks,
            turn};
  }
  std::optional<std::uint64_t> dropout_key(int64_t step) const;

  // Deals the first `count` rows in order, a few hundred at a time. Shows the progress of `activity`.
  void for_each_deal(const TokenRows& from, int64_t count, std::string_view activity,
                     const std::function<void(const Deal&)>& action) const;

  // The loss and the tallies that take_outputs() makes of those rows.
  StepSums::Totals total_over(const TokenRows& from, int64_t count);

  Parts parts_;
  HeadRunner head_;
};

std::unique_ptr<Objective> make_objective(const Objective::Parts& parts);  // The job's.

}  // namespace shardfit
