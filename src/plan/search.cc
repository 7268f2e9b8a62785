#include "plan/search.h"

#include <algorithm>
#include <limits>

#include "plan/baselines.h"
#include "plan/options.h"
#include "plan/tiles.h"

namespace shardfit {
namespace {

// The share of the step's time that must be saved to give up the least and gradual offload.
constexpr double kLeastSaving = 0.05;

}  // namespace

Choice search(const Cluster& cluster) {
  const Job& job = cluster.problem().job;
  const Demand& demand = cluster.problem().demand;
  Choice leanest{leanest_outcome(cluster), shape_of(demand, smallest_limits(demand))};
  leanest.shape = in_tiles(demand, leanest.shape, leanest.outcome.placement.limits.tile_tokens);
  if (!leanest.outcome.fits) return leanest;

  const DeviceKind kind = cluster.hardware().kind;
  std::vector<StepShape> shapes = with_tiles(demand, candidate_shapes(demand, longest_useful_pass(kind)), kind);
  const Options options = list_options(cluster, shapes.back().limits);
  Race to_fit(cluster, {.most_offloaded = options.most_offloaded});
  to_fit.run(options.placements, shapes);
  to_fit.run_nearby_shapes(options.placements);
  const std::optional<Choice> modest = to_fit.winner();
  if (!modest) return leanest;

  // What is allowed beyond that: any offload if the files name some, and a whole micro-batch in one pass.
  const double seconds = cluster.seconds(modest->outcome, modest->shape);
  const bool may_offload = file_offloads(job.zero);
  if (!may_offload) shapes = {modest->shape};
  shapes.push_back(shape_of(demand, micro_batch_limits(demand, job.batch)));
  const auto race_for_speed = [&](const std::vector<Placement>& placements) {
    Race race(cluster, {.most_offloaded = may_offload ? 1 : options.most_offloaded,
                        .gradual = false,
                        .seconds_to_beat = seconds * (1 - kLeastSaving)});
    race.run(placements, shapes);
    race.run_nearby_shapes(placements);
    return race.winner();
  };
  std::optional<Choice> faster = race_for_speed(options.placements);
  if (!faster) return *modest;
  if (faster->outcome.offloaded_fraction <= options.most_offloaded) return *faster;

  // Gradients were narrowed to avoid an offload, which is now made anyway.
  if (faster->outcome.placement.gradient != DType::kFloat32 && !job.zero.gradient_dtype) {
    std::vector<Placement> wide = options.placements;
    for (Placement& placement : wide) placement.gradient = DType::kFloat32;
    if (std::optional<Choice> precise = race_for_speed(wide)) faster = std::move(precise);
  }
  faster->seconds_with_least_offload = seconds;
  return *faster;
}

std::optional<Choice> choose_again(const Cluster& cluster, const Placement& earlier, const Choice& fresh) {
  const Job& job = cluster.problem().job;
  const Demand& demand = cluster.problem().demand;
  const SweepLimits limits = with_patches(demand, earlier.limits);
  if (earlier.stage < 0 || earlier.stage > 3 || earlier.stage != job.zero.stage.value_or(earlier.stage)) return {};
  // These come from a file.
  if (std::max({limits.tokens, limits.targets, limits.rows}) > std::numeric_limits<int32_t>::max()) return {};
  if (limits.pass_tokens < demand.longest_row || limits.tokens < limits.pass_tokens ||
      limits.targets < demand.most_targets || limits.rows < 1) {
    return {};
  }
  Placement placement = base_placement(cluster, earlier.stage, limits);
  if (earlier.gradient == DType::kBFloat16 && !job.zero.gradient_dtype && placement.narrow_gradients_possible()) {
    placement.gradient = DType::kBFloat16;
  }
  if (placement.ranks != earlier.ranks || placement.compute != earlier.compute ||
      placement.gradient != earlier.gradient) {
    return {};
  }
  if (earlier.replicas > 1) {
    if (earlier.stage == 0 || earlier.ranks % earlier.replicas != 0 || earlier.shard_ranks() < 2) return {};
    placement.replicas = earlier.replicas;
  }
  if (job.zero.shard_ranks > 1 && placement.replicas != fresh.outcome.placement.replicas) return {};

  Race race(cluster, {.most_offloaded = with_offload_slack(fresh.outcome.offloaded_fraction), .gradual = false});
  race.run({placement}, {in_tiles(demand, shape_of(demand, limits), limits.tile_tokens)});
  std::optional<Choice> kept = race.winner();
  if (kept) kept->seconds_with_least_offload = fresh.seconds_with_least_offload;
  return kept;
}

}  // namespace shardfit
