#include "train/guard.h"

#include <fmt/core.h>

#include <cmath>

#include "base/log.h"
#include "base/text.h"
#include "train/probe.h"

namespace shardfit {
namespace {

// One such step may be one bad row. With this many in a row the weights are at fault, and skipping cannot help.
constexpr int64_t kMostFailuresInARow = 3;

// Of the loss of guessing. A trained model stays under half of it, even with a template that it has never seen.
constexpr double kUntrainedShare = 0.9;

bool is_finite(const Measured& measured) {
  return std::isfinite(measured.loss) && std::isfinite(measured.gradient_norm);
}

}  // namespace

Guard::Guard(Objective& objective)
    : objective_(objective),
      injection_(objective.parts().model.layout, objective.parts().rank.collectives.rank()),
      scaler_(objective.parts().prepared.job.loss_scale, objective.parts().model.placement.compute),
      last_scaler_(scaler_) {}

bool Guard::is_fp16() const { return objective_.parts().model.placement.compute == DType::kFloat16; }

Guard::Step Guard::compute_gradient(const RowList& examples, int64_t step) {
  last_scaler_ = scaler_;
  objective_.parts().sweeper.units().poison(injection_.poisoned_in(step));
  Step result{.measured = objective_.compute_gradient(examples, step, scaler_.scale()),
              .loss_scale = is_fp16() ? scaler_.scale() : 0};
  if (step == 1) judge_first_loss(result.measured.loss);

  if (is_finite(result.measured)) {
    failures_ = 0;
    scaler_.observe(/*overflow=*/false);
  } else if (!std::isfinite(result.measured.loss)) {  // The scale plays no part in the forward, so it stays.
    result.skip_reason = "the loss is not finite";
    ++failures_;
  } else {
    result.skip_reason = is_fp16() ? fmt::format("the gradient overflowed fp16 at loss scale {:.10g}", scaler_.scale())
                                   : "the gradient is not finite";
    if (!scaler_.can_shrink()) ++failures_;
    scaler_.observe(/*overflow=*/true);
  }
  return result;
}

void Guard::judge_first_loss(double loss) const {
  const Objective::Parts& parts = objective_.parts();
  const ModelSpec& spec = parts.model.spec;
  if (parts.rank.collectives.rank() != 0 || !spec.has_output || !std::isfinite(loss)) return;
  const double guessing = std::log(static_cast<double>(spec.vocabulary));
  if (loss < kUntrainedShare * guessing) return;
  log_warning(
      fmt::format("the first loss is {:.2f}, which looks like an untrained model's: guessing among {} tokens gives "
                  "{:.2f}. Check that the weights, the tokenizer and the template belong together.",
                  loss, with_commas(spec.vocabulary), guessing));
}

bool Guard::gives_up() const { return failures_ >= kMostFailuresInARow; }

std::string Guard::diagnose(const RowList& examples, int64_t step, int64_t updates) {
  const Objective::Parts& parts = objective_.parts();
  if (parts.rank.collectives.rank() == 0) show_status(fmt::format("Running step {} again, to find the cause", step));
  parts.sums.collect();
  Probe probe(parts.model.layout);
  parts.sweeper.attach(&probe);
  const Measured again = objective_.compute_gradient(examples, step, last_scaler_.scale());
  parts.sweeper.attach(nullptr);

  FailedStep failed{.step = step,
                    .failures = gives_up() ? failures_ : 0,
                    .updates = updates,
                    .compute = parts.model.placement.compute,
                    .loss_scale = last_scaler_.scale(),
                    .scale_is_dynamic = last_scaler_.is_dynamic(),
                    .scale_can_shrink = last_scaler_.can_shrink(),
                    .failed_again = !is_finite(again)};
  for (const std::string& text : parts.sums.share(to_text(probe.finding()))) {
    failed.findings.push_back(finding_from(text));
  }
  const Dataset& dataset = parts.prepared.dataset;
  for (const int64_t row : dataset.train_examples.flatten(examples)) failed.rows.push_back(dataset.train.origin(row));
  return explain(failed);
}

void Guard::restore(const State& state) {
  scaler_.restore(state.scaler);
  failures_ = state.failures;
}

}  // namespace shardfit
