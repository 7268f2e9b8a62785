#include "plan/demand.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "dataset/steps.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

// These bound the planner's own work.
constexpr int64_t kDealtRows = 50'000;  // Over all steps.
constexpr int64_t kSampledSteps = 32;
constexpr int64_t kSampledRows = 2048;  // Over all sampled shares.
constexpr int64_t kRowsOfShare = 256;

constexpr int64_t kLongestSweep = int64_t{1} << 20;  // Tokens, unless one row is longer.

// How far a part of a share may stray from the share's mix of targets and rows before it takes another sweep.
constexpr double kTargetMargin = 1.15;
constexpr double kRowMargin = 1.5;

// In a sweep that holds this many of the longest rows, packing wastes next to nothing.
constexpr int64_t kRowsOfRoomySweep = 16;

int64_t scaled(int64_t count, double factor) { return static_cast<int64_t>(std::ceil(count * factor)); }

// Adds one step to `demand`, and returns the work that it took. Of a very large step only a part is dealt, to as many
// of the ranks.
int64_t add_step(std::span<const RowSize> sizes, RowList rows, int ranks, const RowCost& cost, bool sample,
                 Demand& demand) {
  for (const int64_t row : rows) demand.step_tokens += sizes[row].tokens;
  double scale = 1;
  if (std::ssize(rows) > kDealtRows) {
    const double each = static_cast<double>(rows.size()) / ranks;
    ranks = std::max(static_cast<int>(kDealtRows / each), 1);
    rows.resize(std::min(kDealtRows, scaled(ranks, each)));
    scale = std::max(each / kDealtRows, 1.0);
  }

  const std::vector<RowList> shares = deal_rows(sizes, rows, ranks, cost);
  const RowList* fullest = shares.data();
  RowTotals fullest_totals;
  double most_flops = 0;
  double head_flops = 0;
  double attention_flops = 0;
  for (const RowList& share : shares) {
    RowTotals sum;
    double flops = 0;
    double attention = 0;
    for (const int64_t row : share) {
      sum = {sum.tokens + sizes[row].tokens, sum.targets + sizes[row].targets, sum.rows + 1,
             sum.patches + sizes[row].patches};
      flops += cost.of(sizes[row]) * scale;
      attention += cost.attention(sizes[row]) + cost.image_attention(sizes[row]);
    }
    sum = {scaled(sum.tokens, scale), scaled(sum.targets, scale), scaled(sum.rows, scale), scaled(sum.patches, scale)};
    RowTotals& most = demand.largest_share;
    most = {std::max(most.tokens, sum.tokens), std::max(most.targets, sum.targets), std::max(most.rows, sum.rows),
            std::max(most.patches, sum.patches)};
    if (sum.tokens > fullest_totals.tokens) {
      fullest = &share;
      fullest_totals = sum;
    }
    if (flops > most_flops) {
      most_flops = flops;
      head_flops = cost.per_target * sum.targets;
      attention_flops = attention * scale;
    }
  }
  demand.tokens += fullest_totals.tokens;
  demand.patches += fullest_totals.patches;
  demand.layer_flops += most_flops - head_flops;
  demand.attention_flops += attention_flops;
  demand.head_flops += head_flops;

  if (sample) {
    Share& share = demand.sample.emplace_back(Share{fullest_totals, {}});
    const int64_t stride = ceil_div(std::ssize(*fullest), kRowsOfShare);
    for (std::size_t i = 0; i < fullest->size(); i += stride) share.rows.push_back(sizes[(*fullest)[i]]);
  }
  return std::max<int64_t>(std::ssize(rows), ranks);
}

// No step has more texts than the examples that have the most.
VectorCounts count_vectors(const Workload& workload, int64_t examples_per_step, int ranks) {
  const Examples& examples = workload.train_examples;
  if (examples.starts.empty()) return {.all = kRowsDealtAtOnce * ranks};  // Texts that are only to be embedded.
  std::vector<int64_t> texts(examples.starts.size());
  std::adjacent_difference(examples.starts.begin(), examples.starts.end(), texts.begin());
  const auto end = texts.begin() + examples_per_step;
  std::nth_element(texts.begin(), end, texts.end(), std::greater());
  const int64_t step = std::reduce(texts.begin(), end);
  return {step, std::max(step, std::ssize(workload.evaluation))};
}

// For sweeps of about `wanted` tokens, in one pass.
SweepLimits limits_for(const Demand& demand, int64_t wanted) {
  const RowTotals& share = demand.largest_share;
  const int64_t tokens = std::max(round_up(std::min(wanted, kLongestSweep), demand.length_unit), demand.longest_row);
  const double part = static_cast<double>(tokens) / share.tokens;
  const int64_t targets = std::min({scaled(share.targets, part * kTargetMargin), share.targets, tokens});
  return with_patches(
      demand, {.tokens = tokens,
               .targets = std::max(targets, demand.most_targets),
               .rows = std::min({scaled(share.rows, part * kRowMargin), share.rows, tokens / demand.length_unit}),
               .pass_tokens = tokens});
}

int64_t count_bins(const Share& share, const SweepLimits& limits, int64_t longest_row) {
  const RowTotals& sum = share.totals;
  const int64_t least =
      std::max({ceil_div(sum.tokens, limits.tokens), ceil_div(sum.targets, limits.targets),
                ceil_div(sum.rows, limits.rows), limits.patches > 0 ? ceil_div(sum.patches, limits.patches) : 0});
  if (least == 1 || limits.tokens >= kRowsOfRoomySweep * longest_row) return least;
  RowList rows(share.rows.size());
  std::iota(rows.begin(), rows.end(), 0);
  const int64_t packed = std::ssize(pack_sweeps(share.rows, {rows}, limits, {})[0]);
  return std::max(least, packed * sum.rows / std::ssize(rows));
}

// The mean number of passes, were every step one sweep.
double count_passes(const Demand& demand, int64_t pass_tokens) {
  const SweepLimits pass{pass_tokens, pass_tokens, pass_tokens, pass_tokens};
  double passes = 0;
  for (const Share& share : demand.sample) passes += count_bins(share, pass, demand.longest_row);
  return passes / std::ssize(demand.sample);
}

}  // namespace

Demand measure_demand(const Job& job, const ModelLayout& layout, const Workload& workload, int ranks) {
  const int64_t examples = workload.train_examples.count(std::ssize(workload.train));
  StepSchedule schedule(job.batch, workload.train, workload.train_examples, ranks);
  Demand demand;
  demand.data = workload.data;
  demand.decoding = workload.decoding;
  if (job.preference.has_reference) {  // Its score of up to two answers in each row.
    demand.data += Bytes{2 * sizeof(double)} * (std::ssize(workload.train) + std::ssize(workload.evaluation));
  }
  demand.has_pairs = job.data.traits().rows == RowForm::kPair;
  demand.total_steps = schedule.total_steps();
  demand.steps_per_epoch = schedule.steps_per_epoch();
  demand.rows_per_step = std::min(schedule.rows_per_step(), examples);
  const int64_t together = job.samples_per_loss(ranks);
  if (together > 0) {
    demand.vectors = count_vectors(workload, demand.rows_per_step, ranks);
    demand.batches = ceil_div(demand.rows_per_step, together);
  }
  demand.longest_row = demand.most_targets = 1;
  for (const std::vector<RowSize>* rows : {&workload.train, &workload.evaluation}) {
    for (const RowSize row : *rows) {
      demand.longest_row = std::max<int64_t>(demand.longest_row, row.tokens);
      demand.most_targets = std::max<int64_t>(demand.most_targets, row.targets);
      demand.most_patches = std::max<int64_t>(demand.most_patches, row.patches);
      demand.largest_image = std::max<int64_t>(demand.largest_image, row.largest_image);
    }
  }
  if (layout.tower && demand.most_patches == 0) {  // An adapter has brought the tower, whose buffers cannot be empty.
    demand.most_patches = demand.largest_image = layout.tower->patches_per_token;
  }
  demand.length_unit = workload.train[0].tokens;
  for (const RowSize row : workload.train) demand.length_unit = std::gcd(demand.length_unit, row.tokens);

  int64_t steps = 0;
  for (int64_t dealt = 0, sampled = 0; steps < demand.total_steps && dealt < kDealtRows; ++steps) {
    const bool sample = steps < kSampledSteps && sampled < kSampledRows;
    RowList rows = workload.train_examples.flatten(schedule.rows_of(steps));
    if (together > 0 && !layout.has_dropout) rows = distinct_rows(rows);
    dealt += add_step(workload.train, std::move(rows), ranks, layout.cost, sample, demand);
    if (sample) sampled += std::ssize(demand.sample.back().rows);
  }
  demand.step_tokens /= static_cast<double>(steps);
  for (double* sum :
       {&demand.tokens, &demand.patches, &demand.layer_flops, &demand.attention_flops, &demand.head_flops})
    *sum /= steps;
  const double with_forwards = 1 + job.data.traits().extra_forwards / 3.0;  // A forward is a third of the arithmetic.
  for (double* flops : {&demand.layer_flops, &demand.attention_flops, &demand.head_flops}) *flops *= with_forwards;
  demand.forward_flops = demand.tokens * layout.layers.back().forward_flops;
  return demand;
}

SweepLimits with_patches(const Demand& demand, SweepLimits limits) {
  const RowTotals& share = demand.largest_share;
  const double part = static_cast<double>(limits.tokens) / share.tokens;
  const int64_t patches = limits.rows > 1 ? std::min(scaled(share.patches, part * kTargetMargin), share.patches) : 0;
  limits.patches = std::max(patches, demand.most_patches);
  limits.largest_image = demand.largest_image;
  return limits;
}

SweepLimits smallest_limits(const Demand& demand) {
  return with_patches(
      demand,
      {.tokens = demand.longest_row, .targets = demand.most_targets, .rows = 1, .pass_tokens = demand.longest_row});
}

SweepLimits micro_batch_limits(const Demand& demand, const BatchSettings& batch) {
  const RowTotals& share = demand.largest_share;
  const int64_t micro_batches = std::min(batch.accumulation, ceil_div(share.rows, batch.rows_per_rank));
  SweepLimits limits = limits_for(demand, ceil_div(share.tokens, micro_batches));
  // To the nearest: dealing by cost gives some ranks a few rows more than the settings name.
  limits.rows = std::min(limits.rows, (share.rows + micro_batches / 2) / micro_batches);
  return with_patches(demand, limits);
}

StepShape shape_of(const Demand& demand, const SweepLimits& limits) {
  StepShape shape{.limits = limits, .sweeps = 0};
  for (const Share& share : demand.sample) {
    const int64_t sweeps = count_bins(share, limits, demand.longest_row);
    shape.sweeps += sweeps;
    shape.most_sweeps = std::max(shape.most_sweeps, sweeps);
  }
  shape.sweeps /= std::ssize(demand.sample);
  shape.passes = shape.sweeps;
  if (limits.pass_tokens < limits.tokens)
    shape.passes = std::max(shape.sweeps, count_passes(demand, limits.pass_tokens));
  return shape;
}

std::vector<StepShape> candidate_shapes(const Demand& demand, int64_t longest_pass) {
  std::vector<std::pair<int64_t, double>> passes;  // Tokens, falling, and how many such passes a step takes.
  for (int64_t wanted = longest_pass; passes.empty() || passes.back().first > demand.longest_row; wanted /= 2) {
    const int64_t tokens = std::max(round_down(wanted, demand.length_unit), demand.longest_row);
    passes.emplace_back(tokens, count_passes(demand, tokens));
  }

  std::vector<StepShape> shapes;
  const int64_t whole = std::min(demand.largest_share.tokens, kLongestSweep);
  int64_t previous = 0;
  for (int64_t parts = 1; previous != demand.longest_row; parts += std::max<int64_t>(parts / 3, 1)) {
    const SweepLimits limits = limits_for(demand, ceil_div(whole, parts));
    if (limits.tokens == previous) continue;
    previous = limits.tokens;
    StepShape shape = shape_of(demand, limits);
    if (limits.tokens <= passes[0].first) shapes.push_back(shape);
    for (const auto& [tokens, count] : passes) {
      if (tokens >= limits.tokens) continue;
      shape.limits.pass_tokens = tokens;
      shape.passes = std::max(shape.sweeps, count);
      shapes.push_back(shape);
    }
  }
  return shapes;
}

std::vector<StepShape> shapes_near(const Demand& demand, const SweepLimits& limits) {
  constexpr double kRatio = 1.04;  // Between one and the next.
  constexpr int kEachWay = 8;
  std::vector<StepShape> shapes;
  for (int step = -kEachWay; step <= kEachWay; ++step) {
    const int64_t wanted = std::min(scaled(limits.tokens, std::pow(kRatio, step)), demand.largest_share.tokens);
    SweepLimits near = limits_for(demand, wanted);
    if (near.tokens == limits.tokens || (!shapes.empty() && near.tokens == shapes.back().limits.tokens)) continue;
    near.pass_tokens = std::min(near.tokens, limits.pass_tokens);
    shapes.push_back(shape_of(demand, near));
  }
  return shapes;
}

}  // namespace shardfit
