#include "plan/options.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace shardfit {
namespace {

constexpr double kOffloadSlack = 0.01;

// The least share of the state that any of `placements` offloads. Infinite if none fits.
double least_offloaded(const Cluster& cluster, const std::vector<Placement>& placements) {
  double least = std::numeric_limits<double>::infinity();
  for (const Placement& placement : placements) {
    if (const Outcome outcome = cluster.fit(placement, {}); outcome.fits) {
      least = std::min(least, outcome.offloaded_fraction);
    }
  }
  return least;
}

// Each of `placements`, and each again in shard groups of whole nodes.
std::vector<Placement> in_every_grouping(const Cluster& cluster, const std::vector<Placement>& placements) {
  std::vector<Placement> all = placements;
  for (Placement placement : placements) {
    for (int size = cluster.node_ranks(); placement.stage > 0 && size < placement.ranks; size += cluster.node_ranks()) {
      if (size == 1 || placement.ranks % size != 0) continue;
      placement.replicas = placement.ranks / size;
      all.push_back(placement);
    }
  }
  return all;
}

}  // namespace

std::vector<int> stages_to_try(const Cluster& cluster) {
  if (const std::optional<int> stage = cluster.problem().job.zero.stage) return {*stage};
  // On one rank the stages differ only in that the last keeps no 16-bit replica.
  return cluster.hardware().ranks.size() == 1 ? std::vector{0, 3} : std::vector{0, 1, 2, 3};
}

Placement base_placement(const Cluster& cluster, int stage, const SweepLimits& limits) {
  const Job& job = cluster.problem().job;
  Placement placement{static_cast<int>(cluster.hardware().ranks.size()), stage, job.compute, DType::kFloat32, limits};
  const ModelSpec& spec = cluster.problem().spec;
  const bool is_exact_as_stored = job.compute == DType::kFloat32 && !spec.quantization.decoded;
  placement.packed = cluster.problem().layout.frozen.packed;
  placement.frozen = placement.packed ? kPackedWord : is_exact_as_stored ? spec.stored_dtype : job.compute;
  if (job.zero.gradient_dtype == DType::kBFloat16 && placement.narrow_gradients_possible()) {
    placement.gradient = DType::kBFloat16;
  }
  return placement;
}

Placement narrowed(const Cluster& cluster, const Placement& wide) {
  if (!wide.narrow_gradients_possible() || cluster.problem().job.zero.gradient_dtype == DType::kFloat32) return wide;
  const auto resident_need = [&](const Placement& placement) {
    const RankFitter fitter = cluster.fitter(0, placement);
    return fitter.need(fitter.resident(), Tier::kDevice);
  };
  Placement narrow = wide;
  narrow.gradient = DType::kBFloat16;
  return resident_need(narrow) < resident_need(wide) ? narrow : wide;
}

Placement grouped_as_asked(const Job& job, Placement placement) {
  const int asked = job.zero.shard_ranks;
  if (placement.stage > 0 && asked > 1 && placement.ranks % asked == 0) placement.replicas = placement.ranks / asked;
  return placement;
}

double with_offload_slack(double least) { return least > 0 ? least + kOffloadSlack : 0; }

Options list_options(const Cluster& cluster, const SweepLimits& leanest) {
  std::vector<Placement> whole;
  for (const int stage : stages_to_try(cluster)) whole.push_back(base_placement(cluster, stage, leanest));
  double least = least_offloaded(cluster, whole);
  if (least > 0) {
    for (Placement& placement : whole) placement = narrowed(cluster, placement);
    least = least_offloaded(cluster, whole);
  }
  if (std::isinf(least)) return {};
  const double most = with_offload_slack(least);

  // DeepSpeed's hpZ still shards the optimizer over all ranks, so a size that fits there need not fit here.
  const Job& job = cluster.problem().job;
  std::vector<Placement> asked;
  for (const Placement& placement : whole) {
    const Placement grouped = grouped_as_asked(job, placement);
    if (grouped.stage > 0 && grouped.shard_ranks() == job.zero.shard_ranks) asked.push_back(grouped);
  }
  return {least_offloaded(cluster, asked) <= most ? asked : in_every_grouping(cluster, whole), most};
}

}  // namespace shardfit
