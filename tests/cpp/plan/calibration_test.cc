#include "hardware/calibration.h"

#include "plan/fixtures.h"

namespace shardfit {
namespace {

class Calibrations : public testing::Test {
 protected:
  static Hardware node_of(int ranks, int threads) {
    Hardware node = test::cpu_ranks(ranks, gib(1));
    for (RankHardware& rank : node.ranks) rank.threads = threads;
    return node;
  }
  Path store(int ranks, int threads, const Rates& rates) const {
    return store_calibration(dir_.path(), {hardware_name(DeviceKind::kCpu, {}), ranks, threads, rates, dir_.path()});
  }
  Rates rates_for(Hardware node, const Path& offload_dir = {}) const {
    calibrate(node, dir_.path(), offload_dir);
    return node.ranks.back().rates;
  }

  test::TempDir dir_;
  const Rates assumed_ = node_of(2, 4).ranks[0].rates;
};

TEST_F(Calibrations, AnotherDivisionOfTheMachineIsScaledUntilItHasItsOwn) {
  store(2, 4, {.fp32_flops = 400, .memory = 40, .link = 7});
  const Rates scaled = rates_for(node_of(1, 8));
  EXPECT_TRUE(scaled.measured);
  EXPECT_EQ(scaled.fp32_flops, 800);
  EXPECT_EQ(scaled.half_flops, assumed_.half_flops);

  store(1, 8, {.fp32_flops = 700});
  EXPECT_EQ(rates_for(node_of(1, 8)).fp32_flops, 700);
  EXPECT_EQ(rates_for(node_of(2, 4)).fp32_flops, 400);
  EXPECT_EQ(rates_for(node_of(4, 2)).fp32_flops, 200);
  EXPECT_EQ(rates_for(node_of(4, 2)).link, 7);
}

TEST_F(Calibrations, ACardsRatesAreItsOwnWhateverTheThreads) {
  Hardware node = node_of(2, 4);
  node.kind = DeviceKind::kCuda;
  node.ranks[0].name = "H100";
  node.ranks[1].name = "H100 PCIe";
  store_calibration(dir_.path(),
                    {hardware_name(node.kind, node.ranks[0]), 1, 8, {.fp32_flops = 50, .host_memory = 80}});
  calibrate(node, dir_.path(), {});
  EXPECT_EQ(node.ranks[0].rates.fp32_flops, 50);
  EXPECT_EQ(node.ranks[0].rates.host_memory, 40);
  EXPECT_EQ(node.ranks[1].rates, assumed_);
}

TEST_F(Calibrations, ADisksRateHoldsOnlyForItsFileSystem) {
  store(2, 4, {.disk = 100});
  EXPECT_EQ(rates_for(node_of(1, 8), dir_.path() / "not" / "yet").disk, 200);
  EXPECT_EQ(rates_for(node_of(2, 4), "/proc").disk, assumed_.disk);
}

TEST_F(Calibrations, ADamagedFileIsPassedOver) {
  const Path file = store(2, 4, {.fp32_flops = 400});
  const std::string good = read_file(file);
  const auto with = [&](std::string_view from, std::string_view to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  for (const std::string& text :
       {std::string(), good.substr(0, good.size() / 2), std::string("[]"), with("400.0", "0"), with("400.0", "-4"),
        with("400.0", "1e999"), with("400.0", "\"fast\""), with("400.0", "null"),
        with("\"threads\": 4", "\"threads\": 0"), with("\"format\": 1", "\"format\": 2")}) {
    write_file(file, text);
    testing::internal::CaptureStderr();
    EXPECT_EQ(rates_for(node_of(2, 4)), assumed_) << text;
    EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr(file.string()));
  }
}

}  // namespace
}  // namespace shardfit
