#include "train/diagnosis.h"

#include <fmt/core.h>

#include <cmath>

#include "base/log.h"
#include "train/probe.h"

namespace shardfit {

std::string diagnose(Rank& rank, Step& step, const RowList& examples, FailedStep failed) {
  if (rank.is_leader()) show_status(fmt::format("Running step {} again, to find the cause", failed.step));
  rank.sums().collect();
  UnitRunner& units = rank.sweeper().units();
  Observer& usual = units.observer();
  Probe probe(rank.parts().model.layout, usual);
  units.show_to(probe);
  const Measured again = step.compute_gradient(examples, failed.step, failed.loss_scale);
  units.show_to(usual);

  failed.failed_again = !std::isfinite(again.loss) || !std::isfinite(again.gradient_norm);
  for (const std::string& text : rank.sums().share(to_text(probe.finding()))) {
    failed.findings.push_back(finding_from(text));
  }
  const Dataset& dataset = rank.parts().prepared.dataset;
  for (const int64_t row : dataset.train_examples.flatten(examples)) failed.rows.push_back(dataset.train.origin(row));
  return explain(failed);
}

}  // namespace shardfit
