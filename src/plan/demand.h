// What a job's steps ask of one rank, and the sweep limits that are worth trying for them.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace shardfit {

struct RowTotals {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t rows = 0;
  int64_t patches = 0;
};

// The rows that one rank gets in one step.
struct Share {
  RowTotals totals;
  std::vector<RowSize> rows;  // All of them, or an even sample of a long list.
};

struct Demand {
  // Of any one row, evaluation rows included. Whether a job fits depends on these alone, never on its batch size.
  int64_t longest_row = 0;
  int64_t most_targets = 0;
  int64_t most_patches = 0;  // These two are positive only with a vision tower.
  int64_t largest_image = 0;
  Bytes data;
  Bytes decoding;
  VectorCounts vectors;  // The exception: the vectors of samples that meet in one loss wait on the host.

  bool has_pairs = false;  // Each row is two answers to one prompt.

  int64_t total_steps = 0;
  int64_t steps_per_epoch = 0;
  int64_t rows_per_step = 0;
  int64_t batches = 1;      // Of a step, each of which is one loss.
  int64_t length_unit = 1;  // Divides the length of every training row.

  // From the first steps, as many as can be dealt quickly. A later step that is larger takes more sweeps.
  RowTotals largest_share;    // Each figure's own maximum.
  std::vector<Share> sample;  // The fullest share of a few steps.
  double step_tokens = 0;     // The mean over those steps, of all ranks together.
  // Means over those steps, of the rank that has the most to do.
  double tokens = 0;
  double patches = 0;
  double layer_flops = 0;      // The tower's included.
  double attention_flops = 0;  // A part of layer_flops.
  double head_flops = 0;
  double forward_flops = 0;  // Of one layer's forward, attention left out: what it takes to recompute one.
};

// Takes a bounded time, apart from one shuffle of the rows. Throws UserError if the settings leave no step.
Demand measure_demand(const Job& job, const ModelLayout& layout, const Workload& workload, int ranks);

// With the room for images that goes with their tokens.
SweepLimits with_patches(const Demand& demand, SweepLimits limits);

// One row at a time.
SweepLimits smallest_limits(const Demand& demand);

// One micro-batch for each sweep, in one pass.
SweepLimits micro_batch_limits(const Demand& demand, const BatchSettings& batch);

// What a step comes to under some limits: means over the sample.
struct StepShape {
  SweepLimits limits;
  double sweeps = 1;
  double passes = 1;  // Of all its sweeps together. Each tile counts as one.
  int64_t most_sweeps = 1;
};

StepShape shape_of(const Demand& demand, const SweepLimits& limits);

// Sweeps from a whole share down to the longest row, each with passes from `longest_pass` down to that row.
std::vector<StepShape> candidate_shapes(const Demand& demand, int64_t longest_pass);

// Sweeps between those of `limits` and their neighbours among the candidates, with passes no longer than theirs.
std::vector<StepShape> shapes_near(const Demand& demand, const SweepLimits& limits);

}  // namespace shardfit
