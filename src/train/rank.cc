#include "train/rank.h"

#include <cmath>

#include "checkpoint/export.h"
#include "checkpoint/load.h"

namespace shardfit {
namespace {

std::vector<BufferRequest> requests_for(const std::vector<Buffer>& buffers) {
  std::vector<BufferRequest> requests;
  for (const Buffer& buffer : buffers) {
    if (buffer.category != Category::kReserve) requests.push_back({buffer.name, buffer.tier, buffer.size});
  }
  return requests;
}

}  // namespace

Rank::Rank(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives)
    : prepared_(prepared),
      plan_(plan),
      backend_(backend),
      rank_(collectives.rank()),
      layout_(lay_out(prepared.spec, collectives.size())),
      sharding_(layout_.groups, plan.placement, rank_),
      memory_(backend, requests_for(plan.ranks[rank_].buffers), prepared.job.resources.offload_dir),
      streams_(backend, plan.hardware.ranks[rank_].threads),
      mover_(streams_, memory_.buffer("staging", at::kByte, Tier::kHost), kStagingSlots),
      context_{sharding_, memory_, streams_, mover_, collectives},
      model_{prepared.spec, layout_, plan.placement, plan.ranks[rank_].placement, memory_},
      sums_(context_),
      weights_(context_),
      gradients_(context_, sums_.device_squares(), sums_.host_squares(), prepared.job.seed),
      optimizer_(context_, weights_, gradients_, prepared.job.optimizer),
      decoder_(model_, plan.longest_row, plan.hardware.ranks[rank_].compute_capability),
      sweeper_(context_, model_, decoder_, weights_, gradients_, sums_.loss()) {}

void Rank::load() {
  streams_.compute.run({}, [this] { decoder_.prepare(); });
  load_weights(context_, prepared_.weights, weights_);
}

std::vector<SweepRows> Rank::own_sweeps(const TokenRows& from, const RowList& rows, Outcome& outcome) const {
  const RowCost cost = row_cost(prepared_.spec);
  const std::vector<RowList> shares = deal_rows(from.sizes(), rows, plan_.placement.ranks, cost);
  for (const RowList& share : shares) {
    int64_t& tokens = outcome.rank_tokens.emplace_back(0);
    for (const int64_t row : share) {
      tokens += from.sizes()[row].tokens;
      outcome.targets += from.sizes()[row].targets;
    }
  }
  return pack_sweeps(from.sizes(), shares, plan_.placement.limits, cost)[rank_];
}

void Rank::collect(Outcome& outcome) {
  const StepSums::Totals totals = sums_.collect({});
  outcome.loss = totals.loss;
  outcome.gradient_norm = std::sqrt(totals.squares);
  outcome.own_peak = backend_.measured_peak();
}

Rank::Outcome Rank::compute_gradient(const RowList& rows) {
  Outcome outcome;
  const TokenRows& from = prepared_.dataset.train;
  const std::vector<SweepRows> sweeps = own_sweeps(from, rows, outcome);
  gradients_.start_step();
  for (const SweepRows& sweep : sweeps) {
    sweeper_.train(from, sweep, 1.0 / static_cast<double>(outcome.targets), /*last=*/&sweep == &sweeps.back());
  }
  collect(outcome);
  return outcome;
}

Rank::Outcome Rank::evaluate(const RowList& rows) {
  Outcome outcome;
  const TokenRows& from = prepared_.dataset.evaluation;
  for (const SweepRows& sweep : own_sweeps(from, rows, outcome)) sweeper_.evaluate(from, sweep);
  collect(outcome);
  return outcome;
}

void Rank::save(const Path& folder) { export_model(context_, weights_, prepared_, folder); }

std::vector<Bytes> Rank::wait_for_all() { return sums_.collect(backend_.measured_peak()).peaks; }

}  // namespace shardfit
