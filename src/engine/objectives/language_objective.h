// The mean cross-entropy of the step's labelled tokens, each times its weight if the row has any.
#pragma once

#include "objectives/objective.h"

namespace shardfit {

class LanguageObjective : public Objective {
 public:
  using Objective::Objective;

  DealtStep deal_step(const RowList& examples, int64_t step, double loss_scale) override;
  void take_outputs(const Deal& deal, int64_t sweep, const SharedBatch& batch) override;
  void backward(const Deal& deal, int64_t sweep, const Swept& swept, bool last) override;
  Metrics metrics(const StepSums::Totals& totals) const override;
  Evaluated evaluate() override;
  void judge_first_loss(double loss) const override;

 private:
  double weight_ = 0;  // Of each target of the step, with the gradient's scale.
};

}  // namespace shardfit
