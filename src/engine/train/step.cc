// Deal, forward, loss, backward, reduce, decide, update. The main thread only queues work on the streams. It waits for
// the device when the sums are shared, and where a loss needs the rows of other ranks.
#include "train/step.h"

#include <algorithm>
#include <cmath>

namespace shardfit {

Step::Outcome Step::run(const RowList& examples, int64_t step, double learning_rate) {
  rank_.timeline().begin_step(step);
  const Measured measured = compute_gradient(examples, step, guard_.loss_scale());

  // Decide. All ranks hold the same two numbers, and so decide alike.
  const Guard::Verdict verdict = guard_.judge(measured.loss, measured.gradient_norm);

  // Update, group by group, unscaled and clipped. The next forward starts as soon as its first group is done.
  if (!verdict.skips()) rank_.optimizer().update(learning_rate, measured.gradient_norm, measured.gradient_scale);
  rank_.timeline().end_step();
  return {measured, verdict};
}

Measured Step::compute_gradient(const RowList& examples, int64_t step, double loss_scale) {
  rank_.sweeper().units().observer().start_step(step);

  // Deal.
  const DealtStep dealt = objective_.deal_step(examples, step, loss_scale);
  Measured measured{.gradient_scale = dealt.gradient_scale, .rank_tokens = std::vector<int64_t>(rank_.count())};

  double host_loss = 0;
  rank_.gradients().start_step(step);
  rank_.routers().start_step(dealt, rank_.sweeper());
  for (const Deal& deal : dealt.deals) {
    for (const Range sweeps : deal.rounds()) {
      host_loss += run_round(deal, sweeps, /*last=*/&deal == &dealt.deals.back() && sweeps.end == deal.sweeps());
    }
    measured.flops += deal.flops;
    std::ranges::transform(measured.rank_tokens, deal.rank_tokens, measured.rank_tokens.begin(), std::plus());
  }

  // Reduce what the backward has not, and share the sums. Ranks with other thread counts may round the host's loss
  // differently, so all take rank 0's.
  rank_.gradients().finish_step();
  rank_.routers().finish_step();
  const StepSums::Totals totals = rank_.sums().collect(rank_.is_leader() ? host_loss : 0);
  measured.loss = totals.loss * dealt.loss_factor;
  measured.gradient_norm = std::sqrt(totals.squares) / dealt.gradient_scale;
  measured.metrics = objective_.metrics(totals);
  measured.loss += rank_.routers().report(measured.metrics);
  measured.watched = objective_.watched(totals, measured.loss);
  return measured;
}

// A round is the sweeps that meet in one loss: mostly one. Of several, the last keeps its activations, and the others
// run again with the same dropout, which is gradient caching. Returns the loss that the host has worked out.
double Step::run_round(const Deal& deal, Range sweeps, bool last) {
  const auto forward = [&](int64_t sweep, bool for_backward) {
    const auto run = [&] { return objective_.forward(deal, sweep, for_backward); };
    return for_backward ? rank_.routers().before_backward(run) : run();
  };

  // Forward. Weights are gathered one group ahead.
  Swept swept;
  for (int64_t sweep = sweeps.begin; sweep < sweeps.end; ++sweep) {
    swept = forward(sweep, /*for_backward=*/sweep + 1 == sweeps.end);
    objective_.take_outputs(deal, sweep, swept.batch);
  }

  // Loss.
  const double loss = objective_.compute_loss(deal, sweeps);

  // Backward. A group's gradient is reduced while the next group's is computed.
  for (int64_t sweep = sweeps.end; sweep-- > sweeps.begin;) {
    if (sweep + 1 < sweeps.end) swept = forward(sweep, /*for_backward=*/true);
    const bool ends_step = last && sweep == sweeps.begin;
    objective_.backward(deal, sweep, swept, ends_step);
    rank_.sweeper().backward(swept, ends_step);
  }
  return loss;
}

}  // namespace shardfit
