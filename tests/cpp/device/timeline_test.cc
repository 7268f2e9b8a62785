#include "device/timeline.h"

#include <sys/resource.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "support/files.h"

namespace shardfit {
namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

// A GPU's event, on a clock of its own.
class FakeMarker : public DeviceMarker {
 public:
  explicit FakeMarker(double time) : time_(time) {}
  void block_stream() override {}
  void block_host() override {}
  double seconds_since(const DeviceMarker& earlier) const override {
    return time_ - static_cast<const FakeMarker&>(earlier).time_;
  }

 private:
  double time_;
};

class FakeGpu : public Backend {
 public:
  static constexpr double kAhead = 1e5;  // Of the host's clock.

  void attach_thread(bool /*device_queue*/) override {}
  std::unique_ptr<DeviceMarker> mark(bool /*timed*/) override {
    return std::make_unique<FakeMarker>(Timeline::now() + kAhead);
  }
  Tensor allocate(Tier /*tier*/, Bytes /*size*/) override { return {}; }
  Bytes measured_peak() override { return {}; }
};

class Timelines : public testing::Test {
 protected:
  // Times are seconds from the test's start.
  void add(Timeline& timeline, Phase phase, double start, double end, int64_t step = 1) const {
    timeline.record({{lane_, {phase, "task"}, step, origin_ + start, origin_ + end}});
  }
  static auto is(const SecondsByPhase& seconds) { return Pointwise(DoubleNear(1e-6), seconds); }

  std::unique_ptr<Backend> cpu_ = make_cpu_backend();
  Timeline timeline_{*cpu_};
  int lane_ = timeline_.add_lane("compute");
  double origin_ = Timeline::now();
};

TEST_F(Timelines, EachInstantCountsOnceAndAHiddenTransferCostsNothing) {
  add(timeline_, Phase::kWaitingForCopies, 0, 3);  // The gather waits for this.
  add(timeline_, Phase::kWaitingForRanks, 2, 6);
  add(timeline_, Phase::kForward, 4, 10);
  add(timeline_, Phase::kWaitingForRanks, 7, 9);
  add(timeline_, Phase::kBackward, 11, 20);
  add(timeline_, Phase::kUpdate, 19, 22);
  add(timeline_, Phase::kNone, 22, 30);
  add(timeline_, Phase::kForward, 30, 40, /*step=*/0);  // An evaluation.
  timeline_.settle();
  EXPECT_THAT(timeline_.phase_seconds(), is({6, 9, 2, 2, 2}));
}

TEST_F(Timelines, AStepOfVeryManyTasksIsAccountedForAsItGoes) {
  constexpr int kTasks = 30000;
  for (int task = 0; task < kTasks; ++task) {
    add(timeline_, Phase::kForward, task, task + 0.5);
    timeline_.trim();
  }
  EXPECT_GT(timeline_.phase_seconds()[0], 0.25 * kTasks);
  timeline_.settle();
  EXPECT_NEAR(timeline_.phase_seconds()[0], 0.5 * kTasks, 1e-3);
  EXPECT_NEAR(timeline_.busy_seconds(lane_), 0.5 * kTasks, 1e-3);
}

TEST_F(Timelines, AGpusTasksAreTimedByItsMarkersAndOnTheHostsClock) {
  FakeGpu gpu;
  Timeline timeline(gpu);
  timeline.add_lane("compute");
  const auto marker = [&](double time) { return std::make_shared<FakeMarker>(origin_ + time + FakeGpu::kAhead); };
  timeline.record({{0, {Phase::kBackward, "queued in no time"}, 1, origin_, origin_}, marker(1000), marker(3000)});
  add(timeline, Phase::kUpdate, 2000, 5000);
  timeline.settle();
  EXPECT_THAT(timeline.phase_seconds(), Pointwise(DoubleNear(10), SecondsByPhase{0, 2000, 2000, 0, 0}));
}

TEST_F(Timelines, RanksThatWriteAtOnceLeaveOneWholeTrace) {
  constexpr int kRanks = 4;
  constexpr int kSteps = 50;
  const test::TempDir dir;
  const Path file = dir.path() / "trace.json";
  timeline_.trace_to(file, 0);  // An earlier run's.
  timeline_.begin_step(1);
  add(timeline_, Phase::kForward, 1, 9);
  timeline_.settle();
  ASSERT_THAT(read_file(file), HasSubstr("forward"));
  std::deque<Timeline> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back(*cpu_).add_lane("compute");
    ranks.back().trace_to(file, rank);
  }
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (Timeline& rank : ranks) {
      threads.emplace_back([&] {
        for (int step = 1; step <= kSteps; ++step) {
          rank.begin_step(step);
          add(rank, Phase::kForward, step, step + 0.25, step);
          rank.settle();
        }
      });
    }
  }
  std::array<int, kRanks> tasks{};
  for (const auto& event : nlohmann::json::parse(read_file(file))) {
    if (event["ph"] != "X") continue;
    EXPECT_EQ(event["args"]["step"], ++tasks.at(event["pid"].get<int>()));
    EXPECT_NEAR(event["dur"].get<double>(), 250'000, 1);
  }
  EXPECT_THAT(tasks, testing::Each(kSteps));
}

TEST_F(Timelines, AFullDiskEndsTheTraceAndLeavesItWhole) {
  const test::TempDir dir;
  timeline_.trace_to(dir.path() / "trace.json", 0);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{2000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  for (int step = 1; step <= 100; ++step) {
    timeline_.begin_step(step);
    add(timeline_, Phase::kForward, step, step + 1, step);
    timeline_.settle();
  }
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_GT(nlohmann::json::parse(read_file(dir.path() / "trace.json")).size(), 10);
  EXPECT_THAT(timeline_.phase_seconds(), is({100, 0, 0, 0, 0}));
  EXPECT_THAT(test::refusal([&] { timeline_.trace_to(dir.path(), 0); }), HasSubstr("not a regular file"));
}

TEST_F(Timelines, ATraceReplacesNoOtherFile) {
  const test::TempDir dir;
  const Path rows = dir.write("rows.json", R"([{"text": "the user's"}])");
  EXPECT_THAT(test::refusal([&] { timeline_.trace_to(rows, 0); }), HasSubstr("would be lost"));
  EXPECT_THAT(read_file(rows), HasSubstr("the user's"));
}

}  // namespace
}  // namespace shardfit
