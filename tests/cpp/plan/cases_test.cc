// The jobs in tests/fixtures/plans, from their files and flags to a plan.
#include "base/text.h"
#include "config/load.h"
#include "plan/fixtures.h"

namespace shardfit {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

class Cases : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::current_path(test::source_dir() / "tests/fixtures/plans"); }
  void TearDown() override { std::filesystem::current_path(start_); }

  static Plan plan(const std::string& command) {
    const Job job = load_job(split_list(command, ' '), Purpose::kPlan, [](const ResourceSettings& resources) {
      return static_cast<int>(describe_hardware(resources).ranks.size());
    });
    return make_plan(job, read_model_spec(Path(job.model.name_or_path) / "config.json"),
                     assumed_workload(1000, 0, job.data.cutoff_len), describe_hardware(job.resources));
  }

  static void expect_nothing_offloaded(const Plan& plan) {
    EXPECT_TRUE(plan.fits);
    EXPECT_EQ(plan.offloaded_fraction, 0);
    for (const RankPlan& rank : plan.ranks) EXPECT_EQ(rank.placement.offloaded_inputs(), 0);
  }

  static void expect_only_the_shortfall_offloaded(const Plan& plan) {
    EXPECT_TRUE(plan.fits);
    EXPECT_GT(plan.offloaded_fraction, 0);
    EXPECT_LT(plan.offloaded_fraction, 1);
    for (std::size_t rank = 0; rank < plan.ranks.size(); ++rank) {
      const Bytes budget = plan.hardware.ranks[rank].budget;
      EXPECT_LE(plan.ranks[rank].device, budget);
      EXPECT_GE(plan.ranks[rank].device, budget * 95 / 100);
      EXPECT_LT(total(plan.ranks[rank].buffers, Tier::kDevice, Category::kReserve), gib(3));
    }
  }

 private:
  Path start_ = std::filesystem::current_path();
};

TEST_F(Cases, SeventyBillionFitsEightH200WithNothingOffloaded) {
  const Plan result = plan("llama70b.yaml --gpus 8xH200");
  expect_nothing_offloaded(result);
  EXPECT_EQ(result.parameters, 70'553'706'496);
  EXPECT_EQ(result.placement.gradient, DType::kBFloat16);
  EXPECT_THAT(result.reasons, Contains(HasSubstr("stored as bf16")));
  EXPECT_LT(result.step_seconds, result.literal_step_seconds);
}

TEST_F(Cases, SeventyBillionSpillsOnlyItsShortfallOnEightH100) {
  const Plan result = plan("llama70b.yaml --gpus 8xH100-80GB");
  expect_only_the_shortfall_offloaded(result);
  // 14 bytes for each parameter leave 115 GiB on a card of 79.18, which also holds two layers and the reserve.
  EXPECT_GT(result.offloaded_fraction, 1 - 79.18 / 115);
  EXPECT_LT(result.offloaded_fraction, 1 - 64.0 / 115);
}

TEST_F(Cases, SeventyBillionWithLongRowsOffloadsForSpeedAndBeatsItsFiles) {
  const Plan result = plan(
      "llama70b.yaml --gpus 8xH200 --gradient_accumulation_steps 64 --cutoff_len 8192 --disable_gradient_checkpointing "
      "true");
  EXPECT_TRUE(result.fits);
  EXPECT_LE(result.step_seconds, result.literal_step_seconds);
  EXPECT_EQ(result.placement.gradient, DType::kFloat32);
  EXPECT_THAT(result.reasons, Contains(HasSubstr("the file allows it, and the room for activations saves")));
}

TEST_F(Cases, SeventyBillionFitsAThousandGpus) {
  const Plan result = plan("llama70b.yaml --gpus 8xH100-80GB --nodes 128");
  expect_nothing_offloaded(result);
  EXPECT_EQ(result.ranks.size(), 1024);
  EXPECT_EQ(result.placement.gradient, DType::kFloat32);
}

TEST_F(Cases, SevenBillionOffloadsNothingAndSaysWhy) {
  const Plan result = plan("qwen7b.yaml --gpus 8xA100-80GB");
  expect_nothing_offloaded(result);
  EXPECT_EQ(result.placement.stage, 3);
  EXPECT_THAT(result.reasons, Contains(AllOf(HasSubstr("although the file allows it"), HasSubstr("14.19 GiB"))));
}

TEST_F(Cases, OneCardHoldsTheSmallQwen) {
  const std::string job = "qwen1_8b.yaml --gpus 1xA100-80GB ";
  expect_nothing_offloaded(plan(job + "--bf16"));
  expect_nothing_offloaded(plan(job + "--fp16 --deepspeed zero3_fp16.json"));
}

TEST_F(Cases, ChatGlmFitsUnequalCardsAndTheSmallOneSpillsMore) {
  const Plan result = plan("chatglm6b.yaml --gpus 15GiB,15GiB,15GiB,12GiB --host-memory 128GiB");
  expect_only_the_shortfall_offloaded(result);
  EXPECT_NEAR((result.ranks[3].host - result.ranks[0].host).count, gib(3).count, mib(1).count);
}

TEST_F(Cases, ChatGlmIsRefusedOnASmallHostWithAlternativesThatFitWhenPasted) {
  const std::string job = "chatglm6b.yaml --gpus 15GiB,15GiB,15GiB,12GiB --host-memory 16GiB ";
  const Plan result = plan(job);
  EXPECT_FALSE(result.fits);
  EXPECT_THAT(result.shortfalls, ElementsAre(AllOf(StartsWith("Host memory"), HasSubstr("has 16.00 GiB"),
                                                   HasSubstr("optimizer"), HasSubstr("reserve"))));
  ASSERT_THAT(result.alternatives, AllOf(Contains(StartsWith("--host-memory")), Contains(StartsWith("--offload-dir")),
                                         Contains(StartsWith("--nodes"))));
  for (const std::string& flags : result.alternatives) EXPECT_TRUE(plan(job + flags).fits) << flags;
  // The nearest: one GiB less is not enough.
  const int64_t enough = ceil_div(result.host.count, gib(1).count);
  EXPECT_THAT(result.alternatives, Contains("--host-memory " + std::to_string(enough) + "GiB"));
  EXPECT_FALSE(plan(job + "--host-memory " + std::to_string(enough - 1) + "GiB").fits);
}

constexpr const char* kLongRows =
    "--model_name_or_path ../../../examples/long_rows --do_train --bf16 --per_device_train_batch_size 1 ";

TEST_F(Cases, EightBillionTrainsInFullOnARowOf600000TokensOnOneH100) {
  const Plan result =
      plan(std::string(kLongRows) + "--finetuning_type full --cutoff_len 600000 --gpus 1xH100 --host-memory 320GiB");
  EXPECT_TRUE(result.fits);
  EXPECT_GT(result.placement.limits.tile_tokens, 0);
  EXPECT_THAT(result.reasons, Contains(HasSubstr("in chunks of")));
}

TEST_F(Cases, ALongerRowNeverTakesLessMemoryAndShortOnesHaveNoTiles) {
  Bytes least;
  for (const int tokens : {2048, 4096, 4097, 6000, 8192, 8193, 16385, 40000, 600000}) {
    const Plan result =
        plan(std::string(kLongRows) + "--finetuning_type full --gpus 1xH100 --device-memory 1GiB --cutoff_len " +
             std::to_string(tokens));
    EXPECT_EQ(result.placement.limits.tile_tokens > 0, tokens > 4096) << tokens;
    EXPECT_GE(result.ranks[0].device, least) << tokens;
    least = result.ranks[0].device;
  }
}

TEST_F(Cases, EveryKindOfAlternativeFitsWhenPasted) {
  for (const auto& [job, wanted] : {
           std::pair{"llama70b.yaml --gpus 8xH200 --placement exact --host-memory 256GiB ", "--placement auto"},
           {"llama70b.yaml --gpus 8xH200 --device-memory 8GiB ", "--device-memory"},
           {"llama70b.yaml --gpus 4xH200 --host-memory 32GiB ", "--gpus"},
           {"qwen7b.yaml --gpus 8xA100-80GB --device-memory 5.5GiB ", "--cutoff_len"},
           {"chatglm6b.yaml --gpus 4xA10 --host-memory 24GiB ", "--bf16"},
           {"qwen7b.yaml --gpus 8xA10 --device-memory 1GiB --host-memory 1GiB ", "--device-memory"},
       }) {
    const Plan result = plan(job);
    EXPECT_FALSE(result.fits) << job;
    EXPECT_THAT(result.shortfalls, Not(IsEmpty())) << job;
    EXPECT_THAT(result.alternatives, Contains(StartsWith(wanted))) << job;
    for (const std::string& flags : result.alternatives) EXPECT_TRUE(plan(job + flags).fits) << job << flags;
  }
}

}  // namespace
}  // namespace shardfit
