#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "dataset/dataset.h"
#include "plan/alternatives.h"
#include "plan/baselines.h"
#include "plan/explain.h"
#include "plan/search.h"

namespace shardfit {
namespace {

// As TokenRows stores them: an id and a label for each token, and a size and a place for each row.
constexpr Bytes kStoredToken{8};
constexpr Bytes kStoredRow{32};

// Keeps absurd settings from overflowing the sums.
Bytes capped_product(Bytes each, int64_t count) {
  return {static_cast<int64_t>(std::min(static_cast<double>(each.count) * count, 0x1p50))};
}

// The last step is always saved. The oldest checkpoint goes only once its successor is whole.
int64_t checkpoints_at_once(const OutputSettings& output, const Demand& demand) {
  if (output.save.unit == Cadence::Unit::kNever) return 0;
  const double steps = output.save.steps;
  const double every = output.save.unit == Cadence::Unit::kEpoch ? demand.steps_per_epoch
                       : steps < 1                               ? std::ceil(steps * demand.total_steps)
                                                                 : std::floor(steps);
  const auto saves = static_cast<int64_t>(std::ceil(demand.total_steps / std::max(every, 1.0)));
  if (output.save_total_limit <= 0) return saves;
  const int64_t kept = std::max<int64_t>(output.save_total_limit, output.best_metric.empty() ? 1 : 2);
  return std::min(kept + 1, saves);
}

// The model, both moments, and the masters unless the model's fp32 weights are those.
Bytes checkpoint_bytes(const Problem& problem) {
  if (problem.job.output.save_only_model) return saved_model_bytes(problem);
  int64_t narrow = 0;
  for (const Group& group : problem.layout.trained.groups) {
    for (const Segment& segment : group.segments) narrow += segment.narrow_moments ? segment.elements : 0;
  }
  const int64_t floats = (problem.job.compute == DType::kFloat32 ? 2 : 3) * problem.layout.trained.parameters -
                         2 * narrow + ceil_div(narrow, kElementsPerMomentScale);
  return saved_model_bytes(problem) + kFloatSize * floats + kMomentCodes * narrow;
}

}  // namespace

Workload workload_of(const Dataset& data) {
  return {.train = data.train.sizes(),
          .evaluation = data.evaluation.sizes(),
          .data = data.train.memory() + data.evaluation.memory() + data.train_examples.memory() +
                  data.evaluation_examples.memory(),
          .train_examples = data.train_examples,
          .evaluation_examples = data.evaluation_examples,
          .decoding = data.decoding};
}

bool Workload::has_images() const {
  const auto has_any = [](RowSize row) { return row.patches > 0; };
  return std::ranges::any_of(train, has_any) || std::ranges::any_of(evaluation, has_any);
}

Workload assume_images(Workload workload, const ImageFormat& format, int64_t image_tokens) {
  const int64_t each = int64_t{format.merge} * format.merge;
  const int64_t most = std::numeric_limits<int32_t>::max() / each;
  for (std::vector<RowSize>* rows : {&workload.train, &workload.evaluation}) {
    for (RowSize& row : *rows) {
      const int64_t tokens = std::min<int64_t>(row.tokens, most);
      const int64_t image = std::clamp<int64_t>(image_tokens, 1, tokens);
      row.patches = static_cast<int32_t>((format.fixed_side > 0 ? round_down(tokens, image) : tokens) * each);
      row.largest_image = static_cast<int32_t>(image * each);
    }
  }
  return workload;
}

Workload assumed_workload(int64_t train_rows, int64_t evaluation_rows, int64_t cutoff_len) {
  const auto tokens = static_cast<int32_t>(std::clamp<int64_t>(cutoff_len, 1, std::numeric_limits<int32_t>::max()));
  const RowSize row{tokens, std::max(tokens - 1, 1)};
  return {.train = std::vector(train_rows, row),
          .evaluation = std::vector(evaluation_rows, row),
          .data = capped_product(kStoredToken * tokens + kStoredRow, train_rows + evaluation_rows),
          .assumed = true};
}

double peak_flops(const Plan& plan) {
  const bool fp32 = plan.placement.compute == DType::kFloat32;
  double sum = 0;
  for (const RankHardware& rank : plan.hardware.ranks) {
    const Rates& rates = rank.rates;
    sum += fp32 ? std::max(rates.fp32_peak_flops, rates.fp32_flops) : std::max(rates.half_peak_flops, rates.half_flops);
  }
  return sum;
}

bool peak_is_known(const Plan& plan) {
  return std::ranges::all_of(plan.hardware.ranks, [&](const RankHardware& rank) {
    return rank.rates.fp32_peak_flops > 0 || (plan.hardware.kind == DeviceKind::kCuda && rank.rates.measured);
  });
}

Plan make_plan(const Job& job, const ModelSpec& spec, const Workload& workload, const Hardware& hardware,
               const Tuning& tuning, const std::optional<Placement>& earlier) {
  const int ranks = static_cast<int>(hardware.ranks.size());
  const ModelLayout layout = lay_out(spec, ranks, tuning);
  const Demand demand = measure_demand(job, layout, workload, ranks);
  const Problem problem{job, spec, tuning, layout, demand};

  Plan plan;
  const Hardware literal_hardware = divide_pool(problem, hardware, /*literal=*/true);
  const Cluster literal_cluster(problem, literal_hardware);
  const Choice literal{literal_outcome(literal_cluster), shape_of(demand, micro_batch_limits(demand, job.batch))};
  plan.literal_step_seconds = literal_cluster.seconds(literal.outcome, literal.shape);
  plan.literal_fits = literal.outcome.fits;

  plan.hardware = divide_pool(problem, hardware, job.resources.exact_placement);
  const Cluster cluster(problem, plan.hardware);
  const Choice fresh = job.resources.exact_placement ? literal : search(cluster);
  const std::optional<Choice> kept =
      earlier && !job.resources.exact_placement ? choose_again(cluster, *earlier, fresh) : std::nullopt;
  const auto& [outcome, shape, seconds_with_least_offload] = kept ? *kept : fresh;
  plan.fits = outcome.fits;
  plan.placement = outcome.placement;
  for (int rank = 0; rank < ranks; ++rank) plan.ranks.push_back(cluster.plan_of(outcome, rank));
  for (int node = 0; node < std::ssize(hardware.nodes); ++node) {
    const NodeUse use = cluster.use_of(outcome, node);
    plan.host = std::max(plan.host, use.host);
    plan.offload_disk = std::max(plan.offload_disk, use.disk);
  }
  plan.longest_row = demand.longest_row;
  plan.layers = backward_layers(layout);
  plan.parameters = layout.trained.parameters + layout.frozen.parameters;
  plan.trainable_parameters = layout.trained.parameters;
  plan.checkpoint_disk = checkpoint_bytes(problem);
  const int64_t checkpoints = checkpoints_at_once(job.output, demand);
  plan.output_disk = job.output.result_in_checkpoint
                         ? capped_product(plan.checkpoint_disk, std::max<int64_t>(checkpoints, 1))
                         : capped_product(plan.checkpoint_disk, checkpoints) + saved_model_bytes(problem);
  plan.offloaded_fraction = outcome.offloaded_fraction;
  plan.sweeps = shape.most_sweeps;
  plan.estimate = cluster.estimate(outcome, shape);
  plan.step_seconds = plan.estimate.seconds;
  plan.step_samples = demand.rows_per_step;
  plan.step_tokens = demand.step_tokens;
  if (!workload.assumed || !job.data.datasets.empty() || job.batch.max_steps > 0) plan.total_steps = demand.total_steps;
  if (job.preference.has_reference) {  // Each row's forward, once. A trained row takes about three.
    const double others = job.data.traits().extra_forwards;
    const auto steps = static_cast<double>(std::min(demand.total_steps, demand.steps_per_epoch));
    plan.reference_seconds = steps * plan.step_seconds * (1 + others) / (3 + others);
  }
  plan.seconds_with_least_offload = seconds_with_least_offload;

  plan.reasons = list_reasons(problem, plan, workload.assumed);
  if (kept) plan.reasons.emplace_back("The stage and the micro-batches are those of the checkpoint.");
  plan.warnings = list_warnings(problem, plan);
  if (!plan.fits) {
    plan.shortfalls = list_shortfalls(cluster, outcome);
    plan.alternatives = find_alternatives(problem, hardware);
  }
  return plan;
}

}  // namespace shardfit
