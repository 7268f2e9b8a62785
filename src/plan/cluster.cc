#include "plan/cluster.h"

#include <algorithm>
#include <numeric>

#include "plan/timing.h"

namespace shardfit {
namespace {

// The index of the first item that `matches`, or the size of the list.
template <class Item, class Predicate>
int index_where(const std::vector<Item>& items, const Predicate& matches) {
  return static_cast<int>(std::ranges::find_if(items, matches) - items.begin());
}

bool exceeds(Bytes need, std::optional<Bytes> limit) { return limit && need > *limit; }

int count_node_ranks(const Hardware& hardware) {
  int size = static_cast<int>(hardware.ranks.size());
  for (int rank = 1; rank < std::ssize(hardware.ranks); ++rank) {
    if (hardware.ranks[rank].node != hardware.ranks[rank - 1].node) size = std::gcd(size, rank);
  }
  return size;
}

}  // namespace

bool file_offloads(const ZeroSettings& zero) {
  return zero.optimizer_tier != Tier::kDevice || zero.parameter_tier != Tier::kDevice;
}

Bytes saved_model_bytes(const Problem& problem) {
  const int64_t saved = problem.tuning.adapters.empty() ? problem.spec.parameters() : problem.layout.trained.parameters;
  return size_of(problem.job.compute) * saved;
}

Cluster::Cluster(const Problem& problem, const Hardware& hardware)
    : problem_(problem),
      hardware_(hardware),
      node_ranks_(count_node_ranks(hardware)),
      set_of_rank_(hardware.ranks.size()) {
  const auto kind_of = [&](int rank) {
    RankHardware moved = hardware.ranks[rank];
    const int kind = index_where(rank_of_kind_, [&](int other) {
      moved.node = hardware.ranks[other].node;
      return moved == hardware.ranks[other];
    });
    if (kind == std::ssize(rank_of_kind_)) rank_of_kind_.push_back(rank);
    return kind;
  };

  const std::vector<std::vector<int>> nodes = ranks_by_node(hardware);
  for (int node = 0; node < std::ssize(nodes); ++node) {
    std::vector<int> kinds;
    kinds.reserve(nodes[node].size());
    for (const int rank : nodes[node]) kinds.push_back(kind_of(rank));
    set_of_node_.push_back(index_where(node_sets_, [&](const NodeSet& set) {
      return set.kinds == kinds && hardware.nodes[set.node] == hardware.nodes[node];
    }));
    if (set_of_node_.back() == std::ssize(node_sets_)) node_sets_.push_back({node, kinds, {}});

    NodeSet& node_set = node_sets_[set_of_node_.back()];
    for (std::size_t local = 0; local < kinds.size(); ++local) {
      const int rank = nodes[node][local];
      const int at = index_where(node_set.rank_sets, [&](int set) { return rank_sets_[set].kind == kinds[local]; });
      if (at == std::ssize(node_set.rank_sets)) {
        node_set.rank_sets.push_back(static_cast<int>(rank_sets_.size()));
        rank_sets_.push_back({.rank = rank, .kind = kinds[local]});
      }
      set_of_rank_[rank] = node_set.rank_sets[at];
      RankSet& set = rank_sets_[set_of_rank_[rank]];
      ++set.in_all;
      if (node == node_set.node) ++set.in_node;
    }
  }
}

BufferInputs Cluster::inputs_of(int rank) const {
  return {problem_.spec,
          problem_.layout,
          hardware_.kind,
          hardware_.ranks[rank],
          problem_.demand.longest_row,
          problem_.demand.data,
          problem_.demand.vectors,
          problem_.demand.has_pairs && !problem_.layout.recurrent,
          problem_.demand.decoding,
          problem_.demand.most_patches};
}

RankPlan Cluster::plan_for(const RankSet& set, const Placement& placement, const RankPlacement& rank) const {
  std::vector<Buffer> buffers = list_buffers(inputs_of(set.rank), placement, rank);
  const Bytes device = total(buffers, Tier::kDevice);
  const Bytes host = total(buffers, Tier::kHost);
  const Bytes disk = total(buffers, Tier::kDisk);
  return {rank, std::move(buffers), device, host, disk};
}

Outcome Cluster::place(const Placement& placement,
                       const std::function<RankPlacement(const RankFitter&)>& choose) const {
  std::vector<RankPlacement> of_kind;
  of_kind.reserve(rank_of_kind_.size());
  for (const int rank : rank_of_kind_) of_kind.push_back(choose(fitter(rank, placement)));
  Outcome outcome{placement, {}};
  for (const RankSet& set : rank_sets_) outcome.ranks.push_back(plan_for(set, placement, of_kind[set.kind]));
  return outcome;
}

Outcome Cluster::fit(const Placement& placement, const Tactics& tactics) const {
  // Copies of the state must stay equal to the bit, and a GPU need not round as the host's cores do. So where ranks
  // that hold the same state may offload different parts of it, only the GPUs update.
  const bool must_stream =
      hardware_.kind == DeviceKind::kCuda && placement.shards() < placement.ranks && rank_of_kind_.size() > 1;
  Outcome outcome = place(placement, [&](const RankFitter& fitter) { return fitter.fit_device(tactics, must_stream); });
  for (const NodeSet& set : node_sets_) {
    const std::optional<Bytes>& host = hardware_.nodes[set.node].host;
    if (!problem_.job.resources.offload_dir.empty() && host && use_of(outcome, set.node).host > *host) {
      spill_to_disk(set, *host, outcome);
    }
  }
  judge(outcome);
  if (outcome.fits || outcome.offloaded_fraction == 0 || tactics == frugal(tactics)) return outcome;
  return fit(placement, frugal(tactics));  // The host may have just too little for more.
}

Outcome Cluster::follow_files(const Placement& placement) const {
  Outcome outcome = place(placement, [&](const RankFitter& fitter) { return fitter.literal(problem_.job); });
  judge(outcome);
  return outcome;
}

// Every rank keeps the same share of what it could move.
void Cluster::spill_to_disk(const NodeSet& node, Bytes host, Outcome& outcome) const {
  const Bytes over = use_of(outcome, node.node).host - host;
  std::vector<Bytes> movable;  // What the disk could save each rank, after the larger staging slots that it needs.
  Bytes all_movable;
  for (const int index : node.rank_sets) {
    const RankFitter rank = fitter(rank_sets_[index].rank, outcome.placement);
    const RankPlan& plan = outcome.ranks[index];
    movable.push_back(std::max(plan.host - rank.need(rank.fit_host(plan.placement, {}), Tier::kHost), Bytes{}));
    all_movable += movable.back() * rank_sets_[index].in_node;
  }
  for (std::size_t i = 0; i < movable.size(); ++i) {
    if (movable[i].count == 0) continue;
    const RankSet& set = rank_sets_[node.rank_sets[i]];
    RankPlan& plan = outcome.ranks[node.rank_sets[i]];
    const double share = static_cast<double>(movable[i].count) / all_movable.count;
    const Bytes moved{static_cast<int64_t>(over.count * share) + 1};
    plan = plan_for(set, outcome.placement,
                    fitter(set.rank, outcome.placement).fit_host(plan.placement, plan.host - moved));
  }
}

NodeUse Cluster::use_of(const Outcome& outcome, int node) const {
  const NodeSet& set = node_sets_[set_of_node_[node]];
  NodeUse use;
  if (set.kinds.size() > 1) use.host = launcher_memory(problem_.demand.data);
  for (const int index : set.rank_sets) {
    use.host += outcome.ranks[index].host * rank_sets_[index].in_node;
    use.disk += outcome.ranks[index].disk * rank_sets_[index].in_node;
  }
  return use;
}

void Cluster::judge(Outcome& outcome) const {
  double state = 0;
  double offloaded = 0;
  for (std::size_t index = 0; index < rank_sets_.size(); ++index) {
    const RankSet& set = rank_sets_[index];
    const RankPlan& plan = outcome.ranks[index];
    const StateBytes bytes = state_bytes(outcome.placement, plan.placement);
    state += static_cast<double>(bytes.all.count) * set.in_all;
    offloaded += static_cast<double>(bytes.offloaded.count) * set.in_all;
    outcome.memory += static_cast<double>((plan.device + plan.host).count) * set.in_all;
    if (plan.placement.offloaded_inputs() > 0) outcome.offloads_inputs = true;
    const int64_t layers = std::max<int64_t>(backward_layers(problem_.layout), 1);
    outcome.kept_layers = std::min(outcome.kept_layers, static_cast<double>(plan.placement.kept_layers) / layers);
    if (plan.device > hardware_.ranks[set.rank].budget) outcome.fits = false;
  }
  outcome.offloaded_fraction = offloaded / state;

  for (const NodeSet& set : node_sets_) {
    const NodeHardware& node = hardware_.nodes[set.node];
    const NodeUse use = use_of(outcome, set.node);
    const std::optional<Bytes> disk = problem_.job.resources.offload_dir.empty() ? Bytes{} : node.offload_disk;
    if (exceeds(use.host, node.host) || exceeds(use.disk, disk)) outcome.fits = false;
  }
  // The first node saves the model, while the offloaded state is still there.
  const NodeHardware& first = hardware_.nodes[0];
  if (first.output_disk &&
      saved_model_bytes(problem_) + (first.one_disk ? use_of(outcome, 0).disk : Bytes{}) > *first.output_disk) {
    outcome.fits = false;
  }
}

StepEstimate Cluster::estimate(const Outcome& outcome, const StepShape& shape) const {
  StepEstimate slowest;
  for (std::size_t index = 0; index < rank_sets_.size(); ++index) {
    const StepEstimate own = estimate_step(inputs_of(rank_sets_[index].rank), outcome.placement,
                                           outcome.ranks[index].placement, problem_.demand, shape, node_ranks_);
    if (own.seconds > slowest.seconds) slowest = own;
  }
  return slowest;
}

double Cluster::least_seconds(const Placement& placement, const StepShape& shape) const {
  double slowest = 0;
  for (const int rank : rank_of_kind_) {
    const RankPlacement all = fitter(rank, placement).unlimited();
    slowest =
        std::max(slowest, estimate_step(inputs_of(rank), placement, all, problem_.demand, shape, node_ranks_).seconds);
  }
  return slowest;
}

}  // namespace shardfit
