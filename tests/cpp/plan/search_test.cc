#include <rapidcheck.h>

#include "dataset/steps.h"
#include "plan/fixtures.h"

namespace shardfit {
namespace {

using test::cpu_ranks;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Job job_of(std::optional<int> stage, DType compute) {
  Job job;
  job.zero.stage = stage;
  job.compute = compute;
  job.batch = {.rows_per_rank = 4, .accumulation = 2, .epochs = 1};
  return job;
}

class Search : public testing::Test {
 protected:
  Plan plan(const Job& job, const Hardware& hardware) const { return make_plan(job, spec_, rows_, hardware); }

  ModelSpec spec_ = test::llama_135m();
  Workload rows_ = test::uneven_rows(64, 600);
};

TEST_F(Search, OffloadIsGradualAndLeavesLittleOfTheBudgetUnused) {
  for (const int stage : {1, 2, 3}) {
    for (const int ranks : {1, 2, 4}) {
      for (const DType compute : {DType::kFloat32, DType::kBFloat16}) {
        SCOPED_TRACE(testing::Message() << "stage " << stage << ", " << ranks << " ranks, " << name_of(compute));
        const Job job = job_of(stage, compute);
        double before = 0;
        for (Bytes budget = gib(3);; budget = budget * 99 / 100) {
          const Plan result = plan(job, cpu_ranks(ranks, budget));
          if (!result.fits) break;
          EXPECT_LE(result.offloaded_fraction - before, 0.03) << format_bytes(budget) << " from " << before;
          before = result.offloaded_fraction;
          if (before > 0) {
            EXPECT_GE(result.ranks[0].device, budget * 95 / 100) << format_bytes(budget);
          }
        }
        EXPECT_GT(before, 0.98);
      }
    }
  }
}

TEST_F(Search, GivesUpActivationsThenGradientWidthThenState) {
  const auto level = [](const Plan& result) {
    if (result.offloaded_fraction > 0) return 3;
    if (result.placement.gradient == DType::kBFloat16) return 2;
    return result.ranks[0].placement.kept_layers < result.layers ? 1 : 0;
  };
  std::vector<int> levels;
  for (Bytes budget = gib(3); budget > mib(900); budget -= mib(8)) {
    levels.push_back(level(plan(job_of(3, DType::kBFloat16), cpu_ranks(2, budget))));
  }
  // Shorter sweeps can bring recomputation back to none, so only the later levels are strictly ordered.
  EXPECT_EQ(levels.front(), 0);
  EXPECT_THAT(levels, Contains(1));
  for (int& each : levels) each = std::max(each, 1);
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  EXPECT_THAT(levels, ElementsAre(1, 2, 3));
}

TEST_F(Search, GradAccumDtypeBinds) {
  Job job = job_of(3, DType::kBFloat16);
  job.zero.gradient_dtype = DType::kFloat32;
  EXPECT_EQ(plan(job, cpu_ranks(2, mib(600))).placement.gradient, DType::kFloat32);
  job.zero.gradient_dtype = DType::kBFloat16;
  EXPECT_EQ(plan(job, cpu_ranks(2, gib(64))).placement.gradient, DType::kBFloat16);
  job.zero.stage = 1;
  EXPECT_THAT(plan(job, cpu_ranks(2, gib(64))).warnings, Contains(HasSubstr("stay fp32")));
}

TEST_F(Search, WithoutAFileShardsAsMuchAsMemoryRequires) {
  const Job job = job_of(std::nullopt, DType::kFloat16);
  EXPECT_LT(plan(job, cpu_ranks(4, gib(8))).placement.stage, 3);  // Gathering weights costs time.
  const Plan tight = plan(job, cpu_ranks(4, mib(850)));
  EXPECT_EQ(tight.placement.stage, 3);
  EXPECT_EQ(tight.offloaded_fraction, 0);
}

TEST_F(Search, UsesTheDiskOnlyWhenAFolderIsNamedAndTheHostIsFull) {
  Job job = job_of(3, DType::kFloat32);
  Hardware hardware = cpu_ranks(2, mib(500), mib(600));
  hardware.ranks[1].budget = mib(900);
  EXPECT_FALSE(plan(job, hardware).fits);

  job.resources.offload_dir = "somewhere";
  const Plan result = plan(job, hardware);
  ASSERT_TRUE(result.fits);
  EXPECT_GT(result.host, mib(599));
  EXPECT_GT(result.ranks[0].disk, result.ranks[1].disk);
  EXPECT_EQ(result.ranks[0].placement.masters.disk, 0);  // Moments go first.
  EXPECT_EQ(plan(job, cpu_ranks(2, mib(500), gib(4))).offload_disk, Bytes{});

  hardware.nodes[0].offload_disk = mib(100);
  EXPECT_THAT(plan(job, hardware).shortfalls, ElementsAre(HasSubstr("The offload folder's disk")));
}

TEST_F(Search, ExactPlacementFollowsTheFileWhateverFits) {
  Job job = job_of(3, DType::kFloat32);
  job.resources.exact_placement = true;
  job.zero.optimizer_tier = Tier::kHost;
  job.zero.optimizer_ratio = 0.3;
  job.batch.rows_per_rank = 1;
  job.batch.accumulation = 16;
  const Plan partial = plan(job, cpu_ranks(2, gib(64)));
  EXPECT_NEAR(partial.offloaded_fraction, 0.3, 1e-4);
  EXPECT_EQ(partial.ranks[0].placement.kept_layers, 0);
  EXPECT_NEAR(partial.sweeps, 16, 4);
  EXPECT_EQ(partial.step_seconds, partial.literal_step_seconds);

  job.zero.parameter_tier = Tier::kHost;
  job.resources.recompute = false;
  const RankPlacement both = plan(job, cpu_ranks(2, gib(64))).ranks[0].placement;
  EXPECT_EQ(both.masters.device, 0);
  EXPECT_EQ(both.kept_layers, 30);

  job.zero = {.stage = 2, .optimizer_tier = Tier::kHost, .gradient_dtype = std::nullopt};
  const RankPlacement second = plan(job, cpu_ranks(2, gib(64))).ranks[0].placement;
  EXPECT_FALSE(second.masters.offloaded());  // They are the weights.
  EXPECT_EQ(second.moments.device + second.gradients.device, 0);
}

TEST_F(Search, UndividedRamServesAnExactPlacementAndLargeData) {
  Job job = job_of(3, DType::kFloat32);
  Hardware hardware = cpu_ranks(2, {});
  hardware.nodes[0].memory = gib(10);
  hardware = with_budgets(hardware, job.resources);
  rows_.data = gib(1);
  for (const bool exact : {false, true}) {
    job.resources.exact_placement = exact;
    job.zero.optimizer_tier = job.zero.parameter_tier = Tier::kHost;
    const Plan result = plan(job, hardware);
    EXPECT_TRUE(result.fits);
    EXPECT_EQ(result.offloaded_fraction, exact ? 1 : 0);
    EXPECT_LE(result.hardware.ranks[0].budget * 2 + result.hardware.nodes[0].host.value_or(gib(99)), gib(8));
  }
}

TEST_F(Search, TheModelMustFitTheOutputDiskAndCheckpointsOnlyWarn) {
  Job job = job_of(3, DType::kFloat32);
  job.output.save = {Cadence::Unit::kSteps, 1};  // Four steps.
  const Bytes model{4 * 134'515'008};
  Hardware hardware = cpu_ranks(2, gib(8));
  hardware.nodes[0].output_disk = model * 7;
  const Plan crowded = plan(job, hardware);
  EXPECT_TRUE(crowded.fits);
  EXPECT_EQ(crowded.checkpoint_disk, model * 3);  // With both moments.
  EXPECT_EQ(crowded.output_disk, model * 13);
  EXPECT_THAT(crowded.warnings, ElementsAre(HasSubstr("save_total_limit")));

  job.output.save_total_limit = 1;
  EXPECT_THAT(plan(job, hardware).warnings, IsEmpty());
  hardware.nodes[0].output_disk = model - Bytes{1};
  const Plan refused = plan(job, hardware);
  EXPECT_FALSE(refused.fits);
  EXPECT_THAT(refused.shortfalls, ElementsAre(HasSubstr("output_dir")));
}

TEST_F(Search, TheFasterOfHostAndDeviceUpdatesOffloadedStateAndOffloadStaysGradual) {
  const Job job = job_of(3, DType::kFloat32);
  double before = 0;
  for (Bytes budget = gib(2);; budget = budget * 99 / 100) {
    Hardware hardware = cpu_ranks(2, budget);
    const Plan usual = plan(job, hardware);
    for (RankHardware& rank : hardware.ranks) rank.rates.host_memory /= 1000;
    const Plan slow_host = plan(job, hardware);
    ASSERT_EQ(slow_host.fits, usual.fits);
    if (!usual.fits) break;
    EXPECT_FALSE(usual.ranks[0].placement.streamed_update);
    if (usual.offloaded_fraction > 0.01 && usual.offloaded_fraction < 0.95) {
      EXPECT_TRUE(slow_host.ranks[0].placement.streamed_update) << format_bytes(budget);
    }
    EXPECT_LE(slow_host.ranks[0].device, budget);
    EXPECT_LE(slow_host.offloaded_fraction - before, 0.03) << format_bytes(budget);
    before = slow_host.offloaded_fraction;
  }
}

TEST_F(Search, ACheckpointsPlacementIsKeptOnlyWhileItSuits) {
  const Job job = job_of(std::nullopt, DType::kFloat16);
  const auto again = [&](const Job& now, const Hardware& hardware, const Placement& earlier) {
    const Placement chosen = make_plan(now, spec_, rows_, hardware, {}, earlier).placement;
    return chosen.stage == earlier.stage && chosen.limits.tokens == earlier.limits.tokens;
  };
  const Hardware roomy = cpu_ranks(2, gib(16));
  const Hardware tight = cpu_ranks(2, mib(1300));
  const Placement in_tight = plan(job, tight).placement;
  const Placement in_roomy = plan(job, roomy).placement;
  ASSERT_NE(in_tight.stage, in_roomy.stage);
  EXPECT_TRUE(again(job, roomy, in_tight));
  EXPECT_FALSE(again(job, tight, in_roomy));
  EXPECT_FALSE(again(job_of(0, DType::kFloat16), roomy, in_tight));
  Placement too_short = in_tight;
  too_short.limits.tokens = too_short.limits.pass_tokens = 599;
  EXPECT_FALSE(again(job, roomy, too_short));
}

TEST_F(Search, CountsTheBytesThatZeroIsKnownToMove) {
  constexpr double kHalfTheModel = 4 * 134'515'008 / 2.0;  // What one of two ranks sends in one collective.
  constexpr double kHalfTheTiedMatrix = 4 * 49152 * 576 / 2.0;
  Hardware hardware = cpu_ranks(2, gib(64));
  const auto sent = [&](int stage) { return plan(job_of(stage, DType::kFloat32), hardware).estimate.collective_bytes; };
  EXPECT_NEAR(sent(0), 2 * kHalfTheModel, 1e6);
  EXPECT_NEAR(sent(1), 2 * kHalfTheModel, 1e6);
  EXPECT_NEAR(sent(3), kHalfTheModel + kHalfTheTiedMatrix, 1e6);  // Ranks of one node read each other's weights.
  hardware.nodes.resize(2);
  hardware.ranks[1].node = 1;
  EXPECT_NEAR(sent(3), 3 * kHalfTheModel + 2 * kHalfTheTiedMatrix, 1e6);
}

TEST_F(Search, SuggestsAHigherStage) {
  const Plan result = plan(job_of(0, DType::kFloat32), cpu_ranks(4, gib(1), mib(256)));
  EXPECT_FALSE(result.fits);
  EXPECT_THAT(result.alternatives, Contains(R"("stage": 3 in the DeepSpeed file)"));
}

TEST_F(Search, WarnsOfCardsThatCannotRunTheJob) {
  Job job = job_of(3, DType::kBFloat16);
  job.resources.gpus = "2xV100-32GB";
  EXPECT_THAT(plan(job, describe_hardware(job.resources)).warnings,
              ElementsAre(HasSubstr("no bf16"), HasSubstr("CUDA 12")));
}

TEST_F(Search, AHugeStepStillFits) {
  Job job = job_of(3, DType::kFloat32);
  job.batch.rows_per_rank = 1'000'000;
  rows_ = test::uneven_rows(300'000, 600);
  const Plan result = plan(job, cpu_ranks(2, gib(2)));
  EXPECT_TRUE(result.fits);
  int64_t tokens = 0;
  for (const RowSize row : rows_.train) tokens += row.tokens;
  EXPECT_NEAR(result.sweeps * result.placement.limits.tokens * 2.0 / tokens, 1.1, 0.15);
}

TEST(SearchProperty, EveryPlanKeepsItsPromises) {
  const std::vector<ModelSpec> specs = {test::llama_135m(), test::llama(32, 64, 2, 4, 2, 300, false),
                                        test::llama(1024, 4096, 6, 8, 8, 1000, false)};
  int fitted = 0;
  int refused = 0;
  EXPECT_TRUE(rc::check([&] {
    const auto between = [](int low, int high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); };
    const ModelSpec& spec = specs[between(0, 2)];
    const int stage = between(-1, 3);
    Job job = job_of(stage < 0 ? std::nullopt : std::optional(stage), static_cast<DType>(between(0, 2)));
    job.batch.rows_per_rank = between(1, 40);
    if (between(0, 1) == 1) job.resources.offload_dir = "somewhere";
    Workload rows = test::uneven_rows(between(1, 100), between(4, 700));
    rows.evaluation = {{between(2, 900), 1}};
    const int ranks = between(1, 5);
    Hardware hardware = cpu_ranks(ranks, {}, mib(between(10, 2500)));
    for (RankHardware& rank : hardware.ranks) rank.budget = mib(between(120, 1500));

    const Plan plan = make_plan(job, spec, rows, hardware);
    ++(plan.fits ? fitted : refused);
    RC_ASSERT(plan.fits == plan.shortfalls.empty());
    RC_ASSERT(stage < 0 || plan.placement.stage == stage);

    Job other = job;
    other.batch.rows_per_rank = between(1, 1000);
    other.batch.accumulation = between(1, 64);
    RC_ASSERT(make_plan(other, spec, rows, hardware).fits == plan.fits);

    const Placement& placement = plan.placement;
    const int64_t all = lay_out(spec, ranks).trained.elements;
    Bytes host = ranks > 1 ? launcher_memory(rows.data) : Bytes{};
    for (int index = 0; index < ranks; ++index) {
      const RankPlan& rank = plan.ranks[index];
      const RankPlacement& where = rank.placement;
      RC_ASSERT(where.masters.total() == placement.master_elements(all));
      RC_ASSERT(where.replica.total() == placement.replica_elements(all));
      RC_ASSERT(where.gradients.total() == placement.gradient_elements(all));
      RC_ASSERT(where.moments.total() == placement.moment_elements(all));
      for (const Spread& spread : {where.masters, where.replica, where.gradients, where.moments}) {
        for (const int64_t part : {spread.device, spread.host, spread.disk}) {
          RC_ASSERT(part >= 0 && part % kBlockElements == 0);
        }
      }
      RC_ASSERT(where.offloaded_inputs() + where.kept_layers <= spec.layers);
      RC_ASSERT(!plan.fits || total(rank.buffers, Tier::kDevice) <= hardware.ranks[index].budget);
      RC_ASSERT(!job.resources.offload_dir.empty() || rank.disk.count == 0);
      host += total(rank.buffers, Tier::kHost);
    }
    RC_ASSERT(plan.host.count == host.count);
    RC_ASSERT(!plan.fits || host <= hardware.nodes[0].host);

    // Packing asserts that each row is within the limits.
    RC_ASSERT(placement.limits.pass_tokens >= rows.evaluation[0].tokens);
    StepSchedule schedule(job.batch, std::ssize(rows.train), ranks);
    for (int64_t step = 0; step < schedule.total_steps(); ++step) {
      const auto shares = deal_rows(rows.train, schedule.rows_of(step), ranks, lay_out(spec, ranks).cost);
      RC_ASSERT(!pack_sweeps(rows.train, shares, placement.limits, lay_out(spec, ranks).cost).empty());
    }
  }));
  EXPECT_GT(fitted, 0);
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace shardfit
