#include "plan/baselines.h"

#include <algorithm>

#include "plan/options.h"
#include "plan/tiles.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

// What a rank's host needs to decode images, and to send up the largest row's.
Bytes host_room_for_images(const Problem& problem) {
  if (!problem.layout.tower) return {};
  const Bytes pixels{problem.spec.tower->format.patch_bytes()};
  const Bytes each = pixels * (kRingSlots + 1) + Bytes{sizeof(int32_t)} * (kIndicesPerPatch * kRingSlots);
  return problem.demand.decoding + each * problem.demand.most_patches;
}

}  // namespace

Hardware divide_pool(const Problem& problem, Hardware hardware, bool literal) {
  if (std::ranges::none_of(hardware.nodes, &NodeHardware::pooled)) return hardware;
  const Hardware given = hardware;
  const Cluster cluster(problem, given);
  const Outcome outcome = literal_outcome(cluster);
  const std::vector<std::vector<int>> nodes = ranks_by_node(given);
  for (int index = 0; index < std::ssize(nodes); ++index) {
    NodeHardware& node = hardware.nodes[index];
    if (!node.pooled || !node.host) continue;
    const int64_t ranks = std::ssize(nodes[index]);
    const Bytes wanted =
        literal ? cluster.use_of(outcome, index).host - *node.host
                : problem.demand.data * (ranks > 1 ? ranks + 1 : 1) + host_room_for_images(problem) * ranks;
    const Bytes from_each{ceil_div(std::max<int64_t>(wanted.count, 0), ranks)};
    for (const int rank : nodes[index]) {
      const Bytes taken = std::min(from_each, hardware.ranks[rank].budget);
      hardware.ranks[rank].budget -= taken;
      *node.host += taken;
    }
  }
  return hardware;
}

Outcome literal_outcome(const Cluster& cluster) {
  const Problem& problem = cluster.problem();
  const Placement placement = base_placement(cluster, problem.job.zero.stage.value_or(0),
                                             micro_batch_limits(problem.demand, problem.job.batch));
  return cluster.follow_files(grouped_as_asked(problem.job, placement));
}

Outcome leanest_outcome(const Cluster& cluster) {
  const SweepLimits limits = leanest_limits(cluster.problem().demand, cluster.hardware().kind);
  const std::vector<int> stages = stages_to_try(cluster);
  const auto at_stage = [&](int stage) {
    return cluster.fit(narrowed(cluster, base_placement(cluster, stage, limits)), frugal({}));
  };
  // The highest stage is the leanest, unless the model is so small that its rings outweigh its state.
  Outcome highest = at_stage(stages.back());
  for (std::size_t i = 0; !highest.fits && i + 1 < stages.size(); ++i) {
    if (Outcome lower = at_stage(stages[i]); lower.fits) return lower;
  }
  return highest;
}

}  // namespace shardfit
