#include "checkpoint/own_files.h"

#include <rapidcheck.h>

#include <random>

#include "checkpoint/disk_room.h"
#include "checkpoint/loss_trend.h"
#include "checkpoint/result_files.h"
#include "support/files.h"

namespace shardfit {
namespace {

using Part = OwnFiles::Part;
using testing::ElementsAre;

TEST(OwnFiles, AFileIsOursOnlyWhileItIsAsWeLeftIt) {
  const test::TempDir dir;
  for (const char* name : {"kept", "touched", "edited", "linked"}) OwnFiles(dir.path()).write(name, "abc", Part::kLogs);
  dir.write("edited", "abd");
  for (const char* name : {"touched", "edited"}) std::filesystem::last_write_time(dir.path() / name, {});
  std::filesystem::remove(dir.path() / "linked");
  std::filesystem::create_symlink("kept", dir.path() / "linked");

  OwnFiles own(dir.path());
  own.remove(own.names());
  EXPECT_THAT(files_below(dir.path()), ElementsAre("edited", "linked"));
}

TEST(OwnFiles, ALargeFileIsKnownByItsSizeAndTime) {
  const test::TempDir dir;
  const Path file = dir.write("large", "");
  std::filesystem::resize_file(file, mib(65).count);
  OwnFiles own(dir.path());
  own.record({"large"}, Part::kModel);
  EXPECT_TRUE(OwnFiles(dir.path()).owns("large"));
  std::filesystem::last_write_time(file, {});
  EXPECT_FALSE(OwnFiles(dir.path()).owns("large"));
}

TEST(OwnFiles, ARecordThatIsDamagedOrPointsElsewhereRemovesNothing) {
  const test::TempDir dir;
  const Path outside = dir.write("a", "mine");
  const Path inside = dir.write("out/a", "mine");
  for (const char* record : {"", "[1]", R"({"a": {"part": "logs"}})", R"({"../a": {"part": "logs", "open": true}})"}) {
    dir.write(Path("out") / kOwnFilesRecord, record);
    OwnFiles(dir.path() / "out").remove({"a", "../a"});
    EXPECT_TRUE(is_file(outside) && is_file(inside)) << record;
  }
}

TEST(OwnFiles, WhatIsSetAsideNeverReplacesWhatWasSetAsideBefore) {
  const test::TempDir dir;
  for (const char* text : {"first", "second"}) {
    std::filesystem::remove_all(dir.path() / "images");
    dir.write("images", text);
    OwnFiles(dir.path()).write("images/a.png", "ours", Part::kResults);
  }
  EXPECT_EQ(read_file(dir.path() / "set-aside/images"), "first");
  EXPECT_EQ(read_file(dir.path() / "set-aside/2/images"), "second");
}

TEST(ResultFiles, AResultThatWasHalfMovedIntoPlaceIsCompleted) {
  const test::TempDir dir;
  for (const char* name : {"adapter_model.safetensors", "prompts/old.json"}) dir.write(Path(kPartialResult) / name, "");
  install_result(dir.path());

  const Path whole = dir.path() / kWholeResult;
  const FileNames names{"config.json", "model.safetensors"};
  for (const std::string& name : names) write_file(whole / name, name);
  OwnFiles(whole).record(names, Part::kModel);
  OwnFiles(dir.path()).claim(names, Part::kModel);
  std::filesystem::rename(whole / "config.json", dir.path() / "config.json");

  recover_result(dir.path());
  EXPECT_THAT(files_below(dir.path()), ElementsAre("config.json", "model.safetensors", kOwnFilesRecord));
  EXPECT_FALSE(is_there(dir.path() / "prompts"));
}

TEST(DiskDemand, IsThePeakOfSavingAndPruningOneByOne) {
  EXPECT_TRUE(rc::check([] {
    const auto below = [](int64_t end) { return *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, end)); };
    DiskDemand demand{{30}, {10 * below(2)}, below(8), below(5), 0, {below(100)}};
    demand.held = below(demand.limit + 1);
    Bytes used;
    Bytes peak;
    for (int64_t save = 0, held = demand.held; save < demand.saves; ++save) {
      peak = std::max(peak, used += demand.checkpoint);
      if (save == 0) used = used - demand.earlier_run;
      if (demand.limit > 0 && held + save >= demand.limit) used = used - demand.checkpoint;
    }
    RC_ASSERT(demand.peak().count == std::max(peak, used + demand.result).count);
  }));
}

// The step at which the trend first says that it has diverged, or 0.
template <class Loss>
int64_t first_divergence(int64_t steps, const Loss& loss_at) {
  LossTrend trend;
  for (int64_t step = 1; step <= steps && !trend.has_diverged(); ++step) trend.add(step, loss_at(step), 1);
  return trend.diverged_step;
}

TEST(LossTrend, NoiseIsNoDivergence) {
  for (const double spread : {0.05, 0.2, 0.4}) {
    std::mt19937 random(1);
    std::lognormal_distribution<double> noise(0, spread);
    EXPECT_EQ(first_divergence(100'000, [&](int64_t step) { return (1.5 + 20.0 / (step + 9)) * noise(random); }), 0);
  }
}

TEST(LossTrend, ACollapseABlowUpAndASlowClimbAreDivergences) {
  EXPECT_EQ(first_divergence(200, [](int64_t step) { return step <= 100 ? 1.5 : 7.0; }), 102);
  EXPECT_EQ(first_divergence(9, [](int64_t step) { return step == 1 ? 2.0 : 40.0; }), 2);
  EXPECT_NEAR(first_divergence(9000, [](int64_t step) { return 1 + step / 1000.0; }), 1000, 30);
}

TEST(LossTrend, ASpikeIsUnsteadyAtOnceAndIsForgivenOnceItHasPassed) {
  LossTrend trend;
  for (int64_t step = 1; step <= 100; ++step) {
    trend.add(step, step == 30 ? 50 : 2, 1);
    if (step == 29 || step == 100) {
      EXPECT_TRUE(trend.is_steady() && !trend.has_diverged());
    } else if (step == 30) {
      EXPECT_TRUE(!trend.is_steady() && trend.has_diverged());
    }
  }
}

}  // namespace
}  // namespace shardfit
