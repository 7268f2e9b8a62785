// Applies one Placement to all of the hardware. Ranks and nodes that are alike are worked out once.
#pragma once

#include <functional>
#include <vector>

#include "plan/demand.h"
#include "plan/fit.h"
#include "plan/plan.h"

namespace shardfit {

// What a plan is made from, besides the hardware. Holds references.
struct Problem {
  const Job& job;
  const ModelSpec& spec;
  const Tuning& tuning;
  const ModelLayout& layout;
  const Demand& demand;
};

// Whether the job's files name any offload.
bool file_offloads(const ZeroSettings& zero);

// One saved copy of the weights, or of the adapters.
Bytes saved_model_bytes(const Problem& problem);

struct Outcome {
  Placement placement;
  std::vector<RankPlan> ranks;  // One for each set of alike ranks; see Cluster::plan_of().
  bool fits = true;
  bool offloads_inputs = false;
  double offloaded_fraction = 0;
  double kept_layers = 1;  // The least share of any rank.
  double memory = 0;       // Bytes of device and host memory, on all ranks together.
};

// The sums over one node's ranks.
struct NodeUse {
  Bytes host;  // The launcher included.
  Bytes disk;
};

// Holds references.
class Cluster {
 public:
  Cluster(const Problem& problem, const Hardware& hardware);

  const Problem& problem() const { return problem_; }
  const Hardware& hardware() const { return hardware_; }
  // The largest number such that each run of so many ranks, counted from rank 0, lies within one node.
  int node_ranks() const { return node_ranks_; }
  RankFitter fitter(int rank, const Placement& placement) const { return {inputs_of(rank), placement}; }

  // Each rank offloads its own shortfall. What a node's host cannot hold goes to disk, if the job names a folder.
  Outcome fit(const Placement& placement, const Tactics& tactics) const;
  // Each rank does what the job's files say.
  Outcome follow_files(const Placement& placement) const;

  const RankPlan& plan_of(const Outcome& outcome, int rank) const { return outcome.ranks[set_of_rank_[rank]]; }
  NodeUse use_of(const Outcome& outcome, int node) const;
  StepEstimate estimate(const Outcome& outcome, const StepShape& shape) const;  // Of the slowest rank.
  double seconds(const Outcome& outcome, const StepShape& shape) const { return estimate(outcome, shape).seconds; }
  double least_seconds(const Placement& placement, const StepShape& shape) const;  // Were memory unlimited.

 private:
  // Equal ranks of equal nodes.
  struct RankSet {
    int rank = 0;  // The first.
    int kind = 0;  // Equal for ranks with equal hardware, on any node.
    int in_node = 0;
    int in_all = 0;
  };
  struct NodeSet {
    int node = 0;            // The first.
    std::vector<int> kinds;  // Of its ranks.
    std::vector<int> rank_sets;
  };

  BufferInputs inputs_of(int rank) const;
  RankPlan plan_for(const RankSet& set, const Placement& placement, const RankPlacement& rank) const;
  Outcome place(const Placement& placement, const std::function<RankPlacement(const RankFitter&)>& choose) const;
  void spill_to_disk(const NodeSet& node, Bytes host, Outcome& outcome) const;
  void judge(Outcome& outcome) const;

  Problem problem_;
  const Hardware& hardware_;
  int node_ranks_;
  std::vector<int> rank_of_kind_;
  std::vector<RankSet> rank_sets_;
  std::vector<NodeSet> node_sets_;
  std::vector<int> set_of_rank_;
  std::vector<int> set_of_node_;
};

}  // namespace shardfit
