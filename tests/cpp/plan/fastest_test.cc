// The search against brute force. The two share the buffer list and the time model, and nothing else.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "plan/fit.h"
#include "plan/fixtures.h"
#include "plan/timing.h"

namespace shardfit {
namespace {

struct RandomJob {
  Job job;
  ModelSpec spec;
  Tuning tuning;
  Workload rows;
  Hardware hardware;
  int node_ranks = 1;

  Plan plan() const { return make_plan(job, spec, rows, hardware, tuning); }
};

// Its cards have between a third of the state and three times it, so that memory usually matters.
RandomJob random_job(int seed) {
  static const std::array specs = {test::llama(896, 4864, 24, 14, 2, 151936, true),
                                   test::llama(2048, 5632, 8, 16, 16, 32000, false),
                                   test::llama(4096, 14336, 32, 32, 8, 128256, false), test::llama_70b()};
  std::mt19937 random(seed);
  const auto one_of = [&]<class T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  RandomJob made{.spec = specs[random() % specs.size()]};
  Job& job = made.job;
  job.compute = one_of({DType::kBFloat16, DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  if (const int stage = one_of({-1, 0, 1, 2, 3, 3, 3}); stage >= 0) job.zero.stage = stage;
  if (job.zero.stage) job.zero.optimizer_tier = one_of({Tier::kDevice, Tier::kHost});
  if (job.zero.stage == 3) job.zero.parameter_tier = one_of({Tier::kDevice, job.zero.optimizer_tier});
  job.resources.recompute = one_of({true, false});
  job.batch = {.rows_per_rank = one_of({1, 2, 4}), .accumulation = one_of({1, 3, 8, 16}), .epochs = 1};
  const bool lora = one_of({false, false, true});
  if (lora) made.tuning = test::lora_on(made.spec);

  made.node_ranks = one_of({1, 2, 8, 8});
  job.resources.gpus = fmt::format("{}x{}", made.node_ranks, one_of({"H200", "A100", "4090", "H20"}));
  job.resources.nodes = one_of({1, 1, 2, 4});
  made.hardware = describe_hardware(job.resources);
  const int ranks = made.node_ranks * job.resources.nodes;
  const int64_t state = made.spec.parameters() * (lora ? 2 : 16) / (job.zero.stage.value_or(3) < 2 ? 1 : ranks);
  const Bytes for_state =
      Bytes{state} * one_of({33, 70, 90, 100, 120, 300}) / 100;  // Apart, so that the draws have an order.
  const Bytes budget = gib(one_of({4, 8, 16})) + for_state;
  for (RankHardware& rank : made.hardware.ranks) rank.budget = budget;
  if (one_of({false, false, true})) {
    for (NodeHardware& node : made.hardware.nodes) node.host = (gib(4) + Bytes{state} / 2) * made.node_ranks;
  }

  const int count = static_cast<int>(job.batch.rows_per_rank * job.batch.accumulation * ranks);
  const int longest = one_of({512, 2048, 8192});
  made.rows = one_of({true, true, false}) ? assumed_workload(count, 0, longest) : test::uneven_rows(count, longest);
  return made;
}

// Looks for a placement that fits, has the gradients of `plan`, offloads at most `most_offloaded` of the state, and
// takes less than `seconds`.
class BruteForce {
 public:
  BruteForce(const RandomJob& made, const Plan& plan, double most_offloaded, double seconds)
      : made_(made), chosen_(plan.placement), most_offloaded_(most_offloaded), seconds_(seconds) {}

  // Describes the fastest, or is empty.
  std::string find() {
    for (int stage = 0; stage <= 3; ++stage) {
      if (stage != made_.job.zero.stage.value_or(stage)) continue;
      for (int replicas = 1; replicas <= (stage == 0 ? 1 : made_.job.resources.nodes); replicas *= 2) {
        placement_ = chosen_;
        placement_.stage = stage;
        placement_.replicas = replicas;
        if (replicas > 1 && placement_.shard_ranks() == 1) continue;
        if (placement_.gradient == DType::kFloat32 || placement_.narrow_gradients_possible()) each_shape();
      }
    }
    return found_;
  }

 private:
  void each_shape() {
    const int64_t row = demand_.longest_row;
    const RowTotals& share = demand_.largest_share;
    for (int64_t rows = 1; rows <= ceil_div(share.tokens, row); ++rows) {
      const int64_t tokens = rows * row;
      for (int64_t pass = row; pass <= std::min<int64_t>(tokens, 16384); pass *= 2) {
        placement_.limits = {tokens, std::min(tokens, share.targets), std::min(tokens, share.rows), pass};
        placement_.limits.targets = std::max(placement_.limits.targets, demand_.most_targets);
        shape_ = shape_of(demand_, placement_.limits);
        each_choice_of_activations();
      }
    }
  }

  void each_choice_of_activations() {
    const int64_t all = layout_.trained.elements;
    RankPlacement rank{.masters = {placement_.master_elements(all)},
                       .replica = {placement_.replica_elements(all)},
                       .gradients = {placement_.gradient_elements(all)},
                       .moments = {placement_.moment_elements(all)},
                       .frozen = {placement_.frozen_elements(layout_.frozen.elements)}};
    const int64_t layers = made_.spec.layers;
    for (int eighths = 0; eighths <= 8; ++eighths) {
      for (const int64_t tiles : {int64_t{0}, layout_.output_tiles}) {
        for (const int64_t halves : {0, 1, 2}) {
          rank.kept_layers = layers * eighths / 8;
          rank.kept_tiles = tiles;
          rank.host_inputs = (layers - rank.kept_layers) * halves / 2;
          if (seconds_of(rank) >= seconds_) continue;
          if (fits_device(rank)) {
            consider(rank);
          } else if (most_offloaded_ > 0) {
            each_choice_of_state(rank);
          }
        }
      }
    }
  }

  // Each subset of the arrays leaves evenly, and then the others do, until the device holds the rest.
  void each_choice_of_state(RankPlacement rank) {
    constexpr int kSteps = 512;
    for (unsigned subset = 1; subset < 1U << kArrays.size(); ++subset) {
      const auto after = [&](int step) {
        RankPlacement moved = rank;
        for (std::size_t i = 0; i < kArrays.size(); ++i) {
          Spread& spread = moved.*kArrays[i];
          const int own = std::clamp((subset >> i & 1U) != 0 ? step : step - kSteps, 0, kSteps);
          spread.host = round_up(spread.device * own / kSteps, kBlockElements);
          spread.device -= spread.host;
        }
        return moved;
      };
      bool names_an_absent_array = false;
      for (std::size_t i = 0; i < kArrays.size(); ++i) {
        names_an_absent_array |= (subset >> i & 1U) != 0 && (rank.*kArrays[i]).device == 0;
      }
      if (names_an_absent_array) continue;
      for (const bool streamed : {false, true}) {
        rank.streamed_update = streamed;
        if (!fits_device(after(2 * kSteps))) return;
        int too_little = 0;
        int enough = 2 * kSteps;
        while (enough - too_little > 1) {
          const int middle = (enough + too_little) / 2;
          (fits_device(after(middle)) ? enough : too_little) = middle;
        }
        consider(after(enough));
      }
    }
  }

  void consider(const RankPlacement& rank) {
    const std::vector<Buffer> buffers = list_buffers(inputs_, placement_, rank);
    const Bytes host = total(buffers, Tier::kHost) * made_.node_ranks + launcher_memory(demand_.data);
    if (host > made_.hardware.nodes[0].host.value_or(host)) return;
    Bytes resident;
    Bytes offloaded;
    for (const Category category : {Category::kWeights, Category::kGradients, Category::kMoments}) {
      resident += total(buffers, Tier::kDevice, category);
      offloaded += total(buffers, Tier::kHost, category);
    }
    const double seconds = seconds_of(rank);
    if (offloaded.count > most_offloaded_ * (resident + offloaded).count || seconds >= seconds_) return;
    seconds_ = seconds;
    found_ = fmt::format("{} s: {}", seconds, describe(placement_, rank));
  }

  bool fits_device(const RankPlacement& rank) const {
    return total(list_buffers(inputs_, placement_, rank), Tier::kDevice) <= made_.hardware.ranks[0].budget;
  }

  double seconds_of(const RankPlacement& rank) const {
    return estimate_step(inputs_, placement_, rank, demand_, shape_, made_.node_ranks).seconds;
  }

 public:
  static std::string describe(const Placement& placement, const RankPlacement& rank) {
    std::string text =
        fmt::format("stage {} x {}, sweeps of {} in passes of {}, {} layers and {} tiles kept, {} inputs out{};",
                    placement.stage, placement.replicas, placement.limits.tokens, placement.limits.pass_tokens,
                    rank.kept_layers, rank.kept_tiles, rank.host_inputs, rank.streamed_update ? ", streamed" : "");
    for (const auto array : kArrays) text += fmt::format(" {}/{}", (rank.*array).host, (rank.*array).total());
    return text;
  }

 private:
  static constexpr std::array kArrays = {&RankPlacement::masters, &RankPlacement::replica, &RankPlacement::gradients,
                                         &RankPlacement::moments, &RankPlacement::frozen};

  const RandomJob& made_;
  const Placement chosen_;
  const double most_offloaded_;
  double seconds_;
  const ModelLayout layout_ = lay_out(made_.spec, chosen_.ranks, made_.tuning);
  const Demand demand_ = measure_demand(made_.job, layout_, made_.rows, chosen_.ranks);
  const BufferInputs inputs_{made_.spec,          layout_,      DeviceKind::kCuda, made_.hardware.ranks[0],
                             demand_.longest_row, demand_.data, demand_.vectors};
  Placement placement_;
  StepShape shape_;
  std::string found_;
};

// The offloaded share, but for the room that is made in advance for the frozen weights' ring.
double least_share(const RandomJob& made, const Plan& plan) {
  const Placement& placement = plan.placement;
  const int64_t largest = lay_out(made.spec, placement.ranks, made.tuning).frozen.largest;
  const Bytes ring = size_of(placement.compute) * (kRingSlots * largest);
  return plan.offloaded_fraction -
         static_cast<double>(ring.count) / state_bytes(placement, plan.ranks[0].placement).all.count;
}

constexpr int kRandomJobs = 100;

TEST(Fastest, NoAllowedPlacementSavesOverFivePercent) {
  int against_exact = 0;
  int found_when_slowed = 0;
  for (int seed = 0; seed < kRandomJobs; ++seed) {
    const RandomJob made = random_job(seed);
    const Plan plan = made.plan();
    if (!plan.fits) continue;
    SCOPED_TRACE(fmt::format("seed {}: chose {} s: {}", seed, plan.step_seconds,
                             BruteForce::describe(plan.placement, plan.ranks[0].placement)));
    const double most_offloaded = made.job.zero.optimizer_tier == Tier::kHost ? 1 : plan.offloaded_fraction;
    EXPECT_EQ(BruteForce(made, plan, most_offloaded, 0.95 * plan.step_seconds).find(), "");
    if (plan.literal_fits) {
      ++against_exact;
      EXPECT_GE(plan.literal_step_seconds, 0.95 * plan.step_seconds);
    }
    if (seed < 10 && !BruteForce(made, plan, most_offloaded, 1.05 * plan.step_seconds).find().empty()) {
      ++found_when_slowed;
    }
  }
  EXPECT_GT(against_exact, kRandomJobs / 10);
  EXPECT_GE(found_when_slowed, 5);  // The brute force comes near enough to have shown a loss.
}

TEST(Fastest, SpeedAloneOffloadsOnlyWhereAllowedAndWorthItAndNeverLowersPrecision) {
  int for_speed = 0;
  int narrowed = 0;
  for (int seed = 0; seed < kRandomJobs; ++seed) {
    SCOPED_TRACE(seed);
    RandomJob made = random_job(seed);
    const Plan plan = made.plan();
    made.job.zero.optimizer_tier = made.job.zero.parameter_tier = Tier::kDevice;
    const Plan forbidden = made.plan();
    ASSERT_EQ(forbidden.fits, plan.fits);
    if (!plan.fits) continue;
    EXPECT_GE(size_of(plan.placement.gradient), size_of(forbidden.placement.gradient));
    if (plan.offloaded_fraction > forbidden.offloaded_fraction + 0.01) {
      ++for_speed;
      EXPECT_LT(plan.step_seconds, 0.95 * forbidden.step_seconds);
    }
    if (forbidden.offloaded_fraction > 0) {
      EXPECT_EQ(BruteForce(made, forbidden, std::max(least_share(made, forbidden) - 0.03, 0.0), 1e99).find(), "")
          << BruteForce::describe(forbidden.placement, forbidden.ranks[0].placement);
    }
    if (plan.placement.gradient == DType::kBFloat16) {
      ++narrowed;
      Plan wide = plan;
      wide.placement.gradient = DType::kFloat32;
      EXPECT_EQ(BruteForce(made, wide, 0, 1e99).find(), "");
    }
  }
  EXPECT_GT(for_speed, 0);
  EXPECT_GT(narrowed, 0);
}

}  // namespace
}  // namespace shardfit
