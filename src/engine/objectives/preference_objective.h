// DPO and its relatives, KTO, and reward models. A pair is one row, so its two answers meet in one sweep, and no rank
// waits for another between its forward and its backward.
//
// The trainers' means over micro-batches become a weight for each sample, from the job's batch settings alone. KTO's
// estimate of the KL divergence needs all ranks, and comes from a forward of the KL rows before the step's own.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "objectives/objective.h"
#include "objectives/preference_loss.h"
#include "objectives/reference_scores.h"

namespace shardfit {

class PreferenceObjective : public Objective {
 public:
  explicit PreferenceObjective(const Parts& parts);

  void start(const Outlook& outlook) override;
  std::vector<std::string> save(const Path& checkpoint) const override;
  DealtStep deal_step(const RowList& examples, int64_t step, double loss_scale) override;
  void take_outputs(const Deal& deal, int64_t sweep, const SharedBatch& batch) override;
  void backward(const Deal& deal, int64_t sweep, const Swept& swept, bool last) override;
  Metrics metrics(const StepSums::Totals& totals) const override;
  Evaluated evaluate() override;
  double least_rise() const override;
  std::optional<double> watched(const StepSums::Totals& totals, double loss) const override;
  const char* watched_name() const override;

 private:
  // What a sample's loss takes from the samples around it.
  struct Terms {
    double weight = 0;      // In the loss of them all.
    double nll_weight = 0;  // Of minus its chosen answer's sum, in their cross-entropy.
    double score = 0;       // Its margin, or its rating.
    double kl = 0;
  };

  int64_t round_size() const;  // The samples of one micro-batch on all ranks.
  std::vector<RowList> micro_batches(const RowList& samples) const;
  int64_t weigh(const TokenRows& from, const Examples& examples, const RowList& samples, bool by_samples);
  void estimate_kl(const TokenRows& from, const Examples& examples, const RowList& samples);
  void judge(const Batch& batch, const TargetScores& scores);

  std::vector<AnswerSums> sum_answers(const TokenRows& from, const RowList& rows, int64_t turn);
  RowList lacking_reference(const TokenRows& from, const Examples& examples, const RowList& samples);

  const PreferenceSettings& settings_;
  const bool is_rated_;
  std::optional<ReferenceScores> reference_;
  std::unordered_map<int64_t, Terms> terms_;  // By row, for the samples in play.
  double kl_ = 0;                             // For the log.
  double scale_ = 1;                          // Of the gradient.
};

}  // namespace shardfit
