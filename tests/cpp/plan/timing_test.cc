// What the time model and the buffer list count, against figures worked out by hand.
#include <algorithm>

#include "plan/fixtures.h"
#include "plan/reserve.h"

#include "arch/attention.h"

namespace shardfit {
namespace {

Job on_cards(const std::string& gpus, int nodes, std::optional<int> stage) {
  Job job;
  job.compute = DType::kBFloat16;
  job.zero.stage = stage;
  job.batch = {.rows_per_rank = 1, .accumulation = 1, .epochs = 1};
  job.resources.gpus = gpus;
  job.resources.nodes = nodes;
  return job;
}

Plan plan_of_rows(const Job& job, const ModelSpec& spec, int64_t tokens, const Tuning& tuning = {}) {
  return make_plan(job, spec, assumed_workload(4096, 0, tokens), describe_hardware(job.resources), tuning);
}

Bytes size_of_buffer(const Plan& plan, std::string_view name) {
  Bytes size;
  for (const Buffer& buffer : plan.ranks[0].buffers) size += buffer.name == name ? buffer.size : Bytes{};
  return size;
}

TEST(TimeModel, WindowedLayersAttendOnlyWithinTheirWindow) {
  constexpr int64_t kTokens = 8192;
  constexpr int64_t kWindow = 1024;
  const Job job = on_cards("H200", 1, 0);
  ModelSpec spec = test::llama_135m();
  const Plan full = plan_of_rows(job, spec, kTokens);
  for (int layer = 0; layer < 20; ++layer) spec.blocks[layer].mixer.kind.as<AttentionSpec>()->window = kWindow;
  const Plan windowed = plan_of_rows(job, spec, kTokens);

  double unseen_pairs = 0;
  for (int64_t query = 0; query < kTokens; ++query) unseen_pairs += std::max<int64_t>(query + 1 - kWindow, 0);
  // Two products forward and four backward, of 2 FLOP for each element of a query.
  const double saved = 20 * unseen_pairs * 12 * 576 / full.hardware.ranks[0].rates.half_attention_flops;
  EXPECT_NEAR(full.estimate.arithmetic_seconds - windowed.estimate.arithmetic_seconds, saved, saved / 100);
}

TEST(TimeModel, ALayerWithExpertsGathersItsAttentionAThirdTime) {
  const ModelSpec spec = read_model_spec(test::TempDir().write("config.json", R"({"model_type": "mixtral",
      "hidden_size": 4096, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 32,
      "num_key_value_heads": 32, "vocab_size": 4096})"));
  Job job = on_cards("8xH200", 1, 3);
  job.zero.shard_ranks = 8;
  job.resources.exact_placement = true;
  const Plan plan = plan_of_rows(job, spec, 1024);
  const double first_parts = 8.0 * (4 * 4096 + 8) * 4096;
  // Two gathers in bf16, but one of the embedding, and a reduce-scatter in fp32.
  const double sent = (8.0 * spec.parameters() - 2.0 * 4096 * 4096 + 2 * first_parts) * 7 / 8;
  EXPECT_NEAR(plan.estimate.collective_bytes, sent, sent / 100);
}

TEST(BufferList, LayersWithoutABackwardSaveNoInput) {
  const ModelSpec spec = test::llama_135m();
  const Plan plan = plan_of_rows(on_cards("H200", 1, 0), spec, 1024, test::lora_on(spec, /*first_layer=*/26));
  // Four inputs, the last layer's output, and a spare.
  EXPECT_EQ(size_of_buffer(plan, "layer_inputs").count, 6 * 1024 * 576 * 2);
  EXPECT_EQ(plan.ranks[0].placement.kept_layers, plan.layers);
}

class ShardGroups : public testing::Test {
 protected:
  const ModelSpec spec_ = test::llama(4096, 14336, 32, 32, 8, 128256, false);
};

TEST_F(ShardGroups, StayInsideANodeWhereTheNetworkIsSlow) {
  Job job = on_cards("8xH200", 2, 3);
  Hardware hardware = describe_hardware(job.resources);
  for (RankHardware& rank : hardware.ranks) {
    rank.rates.network /= 10;
    rank.rates.network_share /= 10;
  }
  const Workload rows = assumed_workload(4096, 0, 1024);
  const Plan plan = make_plan(job, spec_, rows, hardware);
  EXPECT_EQ(plan.placement.shard_ranks(), 8);
  EXPECT_THAT(plan.reasons, testing::Contains(testing::HasSubstr("2 groups of 8 ranks")));
  EXPECT_NEAR(size_of_buffer(plan, "masters").count, 4.0 * spec_.parameters() / 8, 1e8);
  // Two gathers in bf16, but one of the embedding, and a reduce-scatter in fp32; then an all-reduce of an eighth.
  const double inside = (8.0 * spec_.parameters() - 2.0 * 128256 * 4096) * 7 / 8;
  const double across = 2 * 4.0 * spec_.parameters() / 8 / 2;
  EXPECT_NEAR(plan.estimate.collective_bytes, inside + across, inside / 100);

  job.zero.shard_ranks = 16;
  const Plan whole = make_plan(job, spec_, rows, hardware);
  EXPECT_EQ(whole.placement.replicas, 1);
  EXPECT_GT(whole.step_seconds, plan.step_seconds);
}

TEST_F(ShardGroups, GrowUntilTheyHoldTheStateAtFullPrecision) {
  const Plan plan = plan_of_rows(on_cards("8xH100", 64, 3), test::llama_70b(), 1024);
  EXPECT_GT(plan.placement.shard_ranks(), 16);
  EXPECT_GT(plan.placement.replicas, 1);
  EXPECT_EQ(plan.placement.gradient, DType::kFloat32);
  EXPECT_EQ(plan.offloaded_fraction, 0);
}

TEST_F(ShardGroups, HaveTheSizeThatTheJobAsksForOrTheUserIsToldWhyNot) {
  Job job = on_cards("8xH200", 2, 3);
  job.zero.shard_ranks = 4;
  const Plan asked = plan_of_rows(job, spec_, 1024);
  EXPECT_EQ(asked.placement.replicas, 4);
  EXPECT_THAT(asked.warnings, testing::IsEmpty());

  const Plan too_large = plan_of_rows(job, test::llama_70b(), 1024);
  EXPECT_EQ(too_large.offloaded_fraction, 0);
  EXPECT_THAT(too_large.warnings, testing::ElementsAre(testing::HasSubstr("--placement exact")));
  job.resources.exact_placement = true;
  EXPECT_EQ(plan_of_rows(job, test::llama_70b(), 1024).placement.replicas, 4);

  job.zero.shard_ranks = 3;
  EXPECT_THAT(plan_of_rows(job, spec_, 1024).warnings, testing::ElementsAre(testing::HasSubstr("do not divide")));
}

TEST_F(ShardGroups, OfACheckpointAreKept) {
  Job job = on_cards("8xH200", 4, 3);
  job.zero.shard_ranks = 16;
  const Placement earlier = plan_of_rows(job, spec_, 1024).placement;
  job.zero.shard_ranks = 0;
  const Hardware hardware = describe_hardware(job.resources);
  EXPECT_EQ(make_plan(job, spec_, assumed_workload(4096, 0, 1024), hardware, {}, earlier).placement.replicas, 2);
}

TEST(Copies, OnUnequalCardsAreUpdatedByTheCardsAlone) {
  Job job = on_cards("80GiB,4GiB", 1, 0);
  Hardware hardware = describe_hardware(job.resources);
  hardware.ranks[1].rates.host_copy /= 100;  // So that the host's cores would be faster.
  const Plan plan = make_plan(job, test::llama_135m(), assumed_workload(8, 0, 1024), hardware);
  ASSERT_TRUE(plan.ranks[1].placement.moments.offloaded());
  EXPECT_TRUE(plan.ranks[1].placement.streamed_update);
}

TEST(Reserve, GrowsByWhatTheStartTookBeyondItsAllowance) {
  const Job job = on_cards("8xH100", 1, 3);
  Hardware hardware = describe_hardware(job.resources);
  const auto plan = [&] { return make_plan(job, test::llama_70b(), assumed_workload(8, 0, 1024), hardware); };
  const Plan before = plan();
  hardware.ranks[3].taken_at_start = start_allowance(before.placement) + gib(2);
  const Plan after = plan();
  EXPECT_LE(after.ranks[3].device, hardware.ranks[3].budget);
  EXPECT_NEAR((after.ranks[3].host - after.ranks[0].host).count, gib(2).count, mib(1).count);
}

}  // namespace
}  // namespace shardfit
