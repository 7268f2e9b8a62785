#include "report/plan_report.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "plan/fixtures.h"

namespace shardfit {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

Plan plan_on(const std::string& gpus, int nodes, std::optional<Bytes> host) {
  Job job;
  job.compute = DType::kBFloat16;
  job.zero.stage = 3;
  job.resources.gpus = gpus;
  job.resources.nodes = nodes;
  job.resources.host_memory = host;
  return make_plan(job, test::llama_70b(), assumed_workload(10'000, 0, 1024), describe_hardware(job.resources));
}

std::string checked_text(const Plan& plan) {
  std::string text = plan_text(plan, test::llama_70b());
  for (const std::string& line : split_list(text, '\n')) EXPECT_LE(line.size(), 100) << line;
  EXPECT_LE(std::ranges::count(text, '\n'), 40);
  return text;
}

TEST(PlanText, ShowsAlikeRanksOnce) {
  const std::string text = checked_text(plan_on("8xH100-80GB", 128, {}));
  EXPECT_THAT(text, AllOf(StartsWith("Plan: llama, 70.55B parameters"), HasSubstr("1,024 x H100-80GB in 128 nodes"),
                          HasSubstr("\n  ranks 0-1023 "), HasSubstr("Estimated time")));
  EXPECT_LE(std::ranges::count(text, '\n'), 25);
  // 4 and 8 bytes for each of 70.55e9 / 8 parameters.
  EXPECT_THAT(
      checked_text(plan_on("7xH200,200GiB", 1, {})),
      AllOf(HasSubstr("ranks 0-6       32.85      16.43      65.71 "), HasSubstr("rank 7        |wwwwwwwwwwwgggggo")));
}

TEST(PlanText, StaysShortWhenAllRanksDiffer) {
  std::string gpus;
  for (int size = 60; size < 90; ++size) gpus += std::to_string(size) + "GiB,";
  EXPECT_THAT(checked_text(plan_on(gpus, 1, {})), HasSubstr("the fullest ranks"));
}

TEST(PlanText, ARefusalGivesTheShortfallAndWhatToPaste) {
  EXPECT_THAT(
      checked_text(plan_on("8xH100-80GB", 1, gib(64))),
      AllOf(StartsWith("Does not fit"), HasSubstr("GiB short: the node needs"), HasSubstr("\n    --host-memory ")));
}

TEST(PlanJson, BuffersAddUpToEachRanksFigures) {
  for (const bool fits : {true, false}) {
    const auto json = nlohmann::json::parse(plan_json(plan_on("7xH100-80GB,60GiB", 1, gib(fits ? 1024 : 64))));
    EXPECT_EQ(json.at("fits"), fits);
    EXPECT_EQ(json.at("alternatives").empty(), fits);
    for (const char* key : {"stage", "parameters", "trainable_parameters", "disk_bytes", "warnings", "step_seconds"}) {
      EXPECT_TRUE(json.contains(key)) << key;
    }

    std::map<std::pair<int, std::string>, int64_t> sums;
    double state = 0;
    double offloaded = 0;
    for (const auto& buffer : json.at("buffers")) {
      const int64_t bytes = buffer.at("bytes");
      const std::string category = buffer.at("category");
      for (const int rank : buffer.at("ranks")) {
        sums[{rank, buffer.at("tier")}] += bytes;
        if (category != "weights" && category != "gradients" && category != "moments") continue;
        state += bytes;
        if (buffer.at("tier") != "device") offloaded += bytes;
      }
    }
    EXPECT_NEAR(json.at("offloaded_fraction"), offloaded / state, 1e-9);
    ASSERT_EQ(json.at("ranks").size(), 8);
    for (int rank = 0; rank < 8; ++rank) {
      EXPECT_EQ(json["ranks"][rank].at("device_bytes"), (sums[{rank, "device"}]));
      EXPECT_EQ(json["ranks"][rank].at("host_bytes"), (sums[{rank, "host"}]));
    }
    EXPECT_EQ(json["ranks"][7].at("device_budget_bytes"), gib(60).count);
  }
}

}  // namespace
}  // namespace shardfit
