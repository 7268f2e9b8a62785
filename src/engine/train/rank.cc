#include "train/rank.h"

#include "base/log.h"
#include "model/planned_memory.h"
#include "state_io/export.h"
#include "state_io/load.h"
#include "state_io/state.h"
#include "train/fault_injection.h"
#include "zero/shared_buffers.h"

namespace shardfit {
namespace {

// The reserve for what the compute stream's ops allocate. The other half of "op_temporaries" is for other streams.
Bytes compute_temporaries(const RankPlan& rank) {
  Bytes size;
  for (const Buffer& buffer : rank.buffers) {
    if (buffer.name == "attention_temporaries") size += buffer.size;
    if (buffer.name == "op_temporaries") size += buffer.size / 2;
  }
  return size;
}

Memory allocate(const Plan& plan, int rank, Backend& backend, const Path& offload_folder, const Sharding& trained,
                const Sharding& frozen, Collectives& shard_group) {
  std::vector<RankPlacement> placements;
  placements.reserve(plan.ranks.size());
  for (const RankPlan& each : plan.ranks) placements.push_back(each.placement);
  const std::vector<BufferRequest> requests = requests_for(plan.ranks[rank].buffers);
  return {backend, requests, offload_folder, share_buffers(placements, requests, trained, frozen, shard_group)};
}

Optimizer::Settings adam_settings(const OptimizerSettings& job) {
  return {.beta1 = job.beta1,
          .beta2 = job.beta2,
          .epsilon = job.epsilon,
          .weight_decay = job.weight_decay,
          .decay_everything = job.decay_everything,
          .max_grad_norm = job.max_grad_norm};
}

}  // namespace

Rank::Rank(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives)
    : prepared_(prepared),
      backend_(backend),
      rank_(collectives.rank()),
      layout_(lay_out(prepared.spec, collectives.size(), prepared.tuning)),
      sharding_(layout_.trained.groups, plan.placement, rank_),
      frozen_sharding_(layout_.frozen.groups, frozen_placement(plan.placement), rank_),
      teams_(collectives, plan.placement.shards()),
      memory_(allocate(plan, rank_, backend, prepared.job.resources.offload_dir, sharding_, frozen_sharding_,
                       teams_.shard_group())),
      streams_(backend, plan.hardware.ranks[rank_].threads),
      mover_(streams_, memory_.buffer("staging", at::kByte, Tier::kHost), kStagingSlots),
      context_{sharding_, memory_, streams_, mover_, collectives, teams_},
      routers_(context_, layout_),
      model_{prepared.spec,
             layout_,
             memory_,
             plan.placement.compute,
             plan.placement.limits,
             plan.ranks[rank_].placement.kept_layers,
             plan.ranks[rank_].placement.kept_tiles,
             plan.longest_row,
             plan.hardware.ranks[rank_].compute_capability,
             routers_.tally()},
      sums_(context_),
      trained_(Weights::trained(context_)),
      frozen_(Weights::frozen({frozen_sharding_, memory_, streams_, mover_, collectives, teams_})),
      gradients_(context_, sums_.device_squares(), sums_.host_squares(), prepared.job.seed),
      optimizer_(context_, trained_, gradients_, adam_settings(prepared.job.optimizer)),
      observer_(observer_from_environment(layout_, rank_)),
      images_(prepared.dataset, prepared.job.data),
      sweeper_(context_, model_, plan.ranks[rank_].placement,
               {streams_.compute, trained_, frozen_, gradients_, *observer_}, images_) {
  streams_.synchronize(streams_.compute.run(
      {}, [&backend, size = compute_temporaries(plan.ranks[rank_])] { backend.reserve_temporaries(size); }));
  if (const Path& trace = prepared.job.output.trace_file; !trace.empty()) streams_.timeline.trace_to(trace, rank_);
}

void Rank::load(const WeightIndex& trained, const WeightIndex& frozen) {
  if (std::exchange(loaded_trained_, &trained) != &trained) load_trained(trained);
  if (std::exchange(loaded_frozen_, &frozen) != &frozen) load_weights(frozen_, frozen, prepared_.job.seed);
}

void Rank::load_trained(const WeightIndex& trained) {
  if (rank_ == 0) show_status("Loading the weights");
  sums_.collect();  // An update may still be at work on the masters, or another rank be reading them.
  load_weights(trained_, trained, prepared_.job.seed);
}

void Rank::load_state(const Path& checkpoint, const Manifest& manifest, const WeightIndex& model) {
  if (rank_ == 0) show_status("Loading " + checkpoint.string());
  shardfit::load_state(trained_, optimizer_, checkpoint, manifest, model);
  optimizer_.set_updates(manifest.state.adam_steps);
  if (loaded_frozen_ != &prepared_.weights) load_weights(frozen_, prepared_.weights, prepared_.job.seed);
}

void Rank::save_model(const Path& folder) { export_model(trained_, frozen_, prepared_, folder); }

CheckedFile Rank::save_state(const Path& checkpoint) { return shardfit::save_state(trained_, optimizer_, checkpoint); }

StepSums::Totals Rank::wait_for_all() {
  sums_.collect();  // The figures that are sent next are then up to date.
  return sums_.collect(0, backend_.measured_peak());
}

}  // namespace shardfit
