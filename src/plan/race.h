// Finds the fastest of some placements, at some shapes of the step, under a limit on offload.
//
// Placements and shapes are few, and all are tried, but for those that would lose even with unlimited memory. Tactics
// are many: each pair starts with a few, and those of the leading pairs are then tuned one figure at a time.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "plan/cluster.h"

namespace shardfit {

struct Choice {
  Outcome outcome;
  StepShape shape;
  // If state is offloaded for speed: the step's time with only as much offload as it takes to fit.
  std::optional<double> seconds_with_least_offload = {};
};

// Holds a reference.
class Race {
 public:
  // Only what fits and keeps to these can win.
  struct Rules {
    double most_offloaded = 0;  // The share of the state.
    bool gradual = true;        // As in Tactics.
    double seconds_to_beat = std::numeric_limits<double>::infinity();
  };

  Race(const Cluster& cluster, const Rules& rules) : cluster_(cluster), rules_(rules) {}

  // Each placement takes the limits of each shape.
  void run(const std::vector<Placement>& placements, const std::vector<StepShape>& shapes);

  // Tries sweeps a little longer and shorter than those of the fastest so far, if memory has held it back.
  void run_nearby_shapes(const std::vector<Placement>& placements);

  // Of those too near the fastest for the time model to tell apart, the one that offloads and holds the least.
  std::optional<Choice> winner() const;

 private:
  struct Entrant {
    Placement placement;
    StepShape shape;
    Tactics tactics = {};
    double seconds = std::numeric_limits<double>::infinity();  // Infinite unless it fits within the limit on offload.
    double offloaded_fraction = 0;
    bool offloads_inputs = false;
    double memory = 0;
    double kept_layers = 0;    // The share that all ranks do keep.
    double least_seconds = 0;  // With unlimited memory.
  };

  bool may_win(double seconds) const;
  Entrant timed(Entrant entrant, Tactics tactics);
  bool improve(Entrant& entrant, const std::vector<Tactics>& others);
  Entrant start_lean(const Entrant& entrant);
  Entrant start_keeping(Entrant entrant);
  void tune_leaders(std::vector<Entrant> entrants, std::size_t count);
  void tune(Entrant entrant);

  const Cluster& cluster_;
  Rules rules_;
  double fastest_ = std::numeric_limits<double>::infinity();
  double fastest_unlimited_ = std::numeric_limits<double>::infinity();
  std::vector<Entrant> finishers_;  // All that might have won when they were timed.
};

}  // namespace shardfit
