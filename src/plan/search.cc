#include "plan/search.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>

namespace shardfit {
namespace {

// Longer passes multiply no faster.
constexpr int64_t kLongestCpuPass = 2048;
constexpr int64_t kLongestGpuPass = 16384;

// How much more of the state than the least possible may be offloaded for speed. It keeps offload gradual.
constexpr double kOffloadSlack = 0.01;
// The time model cannot tell times this close apart, so memory decides between them.
constexpr double kTimeSlack = 1.01;

enum class Level { kResident, kNarrowGradients, kInputsOffloaded, kStateOffloaded };

struct Candidate {
  Placement placement;
  SpillOrder order;
  const StepShape* shape;
  Level level;
  double offloaded_fraction;
  double seconds;
  double memory;
};

std::vector<int> stages_to_try(const Cluster& cluster) {
  if (const std::optional<int> stage = cluster.problem().job.zero.stage) return {*stage};
  // On one rank the stages differ only in that the last keeps no 16-bit replica.
  return cluster.hardware().ranks.size() == 1 ? std::vector{0, 3} : std::vector{0, 1, 2, 3};
}

// With the gradients that the job asks for, or else fp32 ones.
Placement base_placement(const Cluster& cluster, int stage, const SweepLimits& limits) {
  const Job& job = cluster.problem().job;
  Placement placement{static_cast<int>(cluster.hardware().ranks.size()), stage, job.compute, DType::kFloat32, limits};
  placement.frozen = job.compute == DType::kFloat32 ? cluster.problem().spec.stored_dtype : job.compute;
  if (const int asked = job.zero.shard_ranks; stage > 0 && asked > 1 && placement.ranks % asked == 0) {
    placement.replicas = placement.ranks / asked;
  }
  if (job.zero.gradient_dtype == DType::kBFloat16 && placement.narrow_gradients_possible()) {
    placement.gradient = DType::kBFloat16;
  }
  return placement;
}

// The same with bf16 gradients, where they are allowed and save more than their ring costs.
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

// Appends the ways, if any, in which this stage and shape fit at their best level.
void add_candidates(const Cluster& cluster, int stage, const StepShape& shape, std::vector<Candidate>& candidates) {
  const auto add = [&](const Outcome& outcome, SpillOrder order, Level level) {
    if (!outcome.fits) return;
    candidates.push_back({outcome.placement, order, &shape, level, outcome.offloaded_fraction,
                          cluster.seconds(outcome, shape), outcome.memory});
  };
  const auto resident = [](const Outcome& outcome) {
    return outcome.offloaded_fraction == 0 && !outcome.offloads_inputs;
  };
  constexpr SpillOrder kUsual = SpillOrder::kMomentsFirst;

  const Placement wide = base_placement(cluster, stage, shape.limits);
  Outcome outcome = cluster.fit(wide, kUsual, /*gradual=*/true);
  if (resident(outcome)) return add(outcome, kUsual, Level::kResident);

  const Placement narrow = narrowed(cluster, wide);
  if (narrow.gradient != wide.gradient) outcome = cluster.fit(narrow, kUsual, /*gradual=*/true);
  if (resident(outcome)) return add(outcome, kUsual, Level::kNarrowGradients);
  if (outcome.offloaded_fraction == 0) return add(outcome, kUsual, Level::kInputsOffloaded);

  add(outcome, kUsual, Level::kStateOffloaded);
  add(cluster.fit(narrow, SpillOrder::kEvenly, /*gradual=*/true), SpillOrder::kEvenly, Level::kStateOffloaded);
}

// Drops the candidates whose `field` is above what `limit` makes of its least value.
template <class Field, class Limit>
void keep_near_least(std::vector<Candidate>& candidates, Field Candidate::*field, const Limit& limit) {
  const Field most = limit(std::ranges::min(candidates, {}, field).*field);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.*field > most; });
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
        literal ? cluster.use_of(outcome, index).host - *node.host : problem.demand.data * (ranks > 1 ? ranks + 1 : 1);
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
  return cluster.follow_files(base_placement(cluster, problem.job.zero.stage.value_or(0),
                                             micro_batch_limits(problem.demand, problem.job.batch)));
}

Outcome leanest_outcome(const Cluster& cluster) {
  const SweepLimits limits = smallest_limits(cluster.problem().demand);
  const std::vector<int> stages = stages_to_try(cluster);
  const auto at_stage = [&](int stage) {
    return cluster.fit(narrowed(cluster, base_placement(cluster, stage, limits)), SpillOrder::kMomentsFirst,
                       /*gradual=*/false);
  };
  // The highest stage is the leanest, unless the model is so small that its rings outweigh its state.
  Outcome highest = at_stage(stages.back());
  for (std::size_t i = 0; !highest.fits && i + 1 < stages.size(); ++i) {
    if (Outcome lower = at_stage(stages[i]); lower.fits) return lower;
  }
  return highest;
}

Choice search(const Cluster& cluster) {
  const Demand& demand = cluster.problem().demand;
  Outcome leanest = leanest_outcome(cluster);
  std::vector<StepShape> shapes;
  if (leanest.fits) {
    shapes = candidate_shapes(demand, cluster.hardware().kind == DeviceKind::kCpu ? kLongestCpuPass : kLongestGpuPass);
  }
  std::vector<Candidate> candidates;
  for (const int stage : stages_to_try(cluster)) {
    for (const StepShape& shape : shapes) add_candidates(cluster, stage, shape, candidates);
  }
  if (candidates.empty()) return {std::move(leanest), shape_of(demand, smallest_limits(demand))};

  keep_near_least(candidates, &Candidate::level, std::identity());
  keep_near_least(candidates, &Candidate::offloaded_fraction, [](double least) { return least + kOffloadSlack; });
  keep_near_least(candidates, &Candidate::seconds, [](double least) { return least * kTimeSlack; });
  const Candidate best = std::ranges::min(candidates, {}, &Candidate::memory);
  return {cluster.fit(best.placement, best.order, /*gradual=*/true), *best.shape};
}

std::optional<Choice> choose_again(const Cluster& cluster, const Placement& earlier, const Outcome& fresh) {
  const Job& job = cluster.problem().job;
  const Demand& demand = cluster.problem().demand;
  const SweepLimits& limits = earlier.limits;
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

  const StepShape shape = shape_of(demand, limits);
  std::optional<Choice> best;
  for (const SpillOrder order : {SpillOrder::kMomentsFirst, SpillOrder::kEvenly}) {
    Outcome outcome = cluster.fit(placement, order, /*gradual=*/true);
    if (!outcome.fits || outcome.offloaded_fraction > fresh.offloaded_fraction + kOffloadSlack) continue;
    if (!best || cluster.seconds(outcome, shape) < cluster.seconds(best->outcome, shape))
      best = {std::move(outcome), shape};
  }
  return best;
}

}  // namespace shardfit
