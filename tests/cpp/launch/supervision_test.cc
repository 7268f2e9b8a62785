// The launcher and the watch, on real processes that do no training.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "base/line.h"
#include "launch/failure.h"
#include "launch/signals.h"
#include "launch/watch.h"
#include "support/files.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Not;

struct Ended {
  int status;
  std::string said;
};

template <class Body>
Ended launch(int ranks, const Supervision& supervision, const Body& body) {
  testing::internal::CaptureStderr();
  const int status = launch_ranks({}, ranks, body, supervision);
  return {status, testing::internal::GetCapturedStderr()};
}

// Each rank does `work` under a watch, and leaves.
Ended watch(int ranks, const std::function<void(int rank, Watch&, const Path& folder)>& work,
            const std::function<void(const std::string& invitation)>& before_joining = {}) {
  const test::TempDir folder;
  return launch(ranks, {}, [&](const World& world, const FailRank& fail) {
    const auto broadcast = [&](const std::string& text) {
      if (world.rank == 0 && before_joining) before_joining(text);
      if (world.rank == 0) folder.write("invitation", text);
      while (!exists(folder.path() / "invitation")) std::this_thread::sleep_for(5ms);
      return read_file(folder.path() / "invitation");
    };
    Watch watch(world, {.silence = 1s, .work = 60s}, broadcast, fail);
    work(world.rank, watch, folder.path());
    watch.leave();
  });
}

class EitherRank : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Watch, EitherRank, testing::Values(0, 1));

TEST_P(EitherRank, ADeadlockedRankIsNamed) {
  const Ended ended = watch(3, [&](int rank, Watch&, const Path&) {
    if (rank == GetParam()) std::this_thread::sleep_for(1h);
  });
  EXPECT_EQ(ended.status, kExitFailed);
  EXPECT_THAT(ended.said, testing::ContainsRegex("^error: rank " + std::to_string(GetParam()) + " .* is stuck"));
}

TEST(Watch, WaitingForAFileIsWorkHoweverLongItTakes) {
  const Ended ended = watch(2, [](int rank, Watch& watch, const Path& folder) {
    const Path pipe = folder / "pipe";  // Opening one end blocks until the other is opened.
    mkfifo(pipe.c_str(), 0600);
    if (rank == 0) {
      watch.count_exchange();
      std::this_thread::sleep_for(3s);
    }
    close(open(pipe.c_str(), rank == 0 ? O_WRONLY : O_RDONLY));
  });
  EXPECT_EQ(ended.status, kExitDone) << ended.said;
}

TEST(Watch, ALostConnectionGivesWayToItsCause) {
  const Ended ended = watch(3, [](int rank, Watch& watch, const Path&) {
    if (rank == 0) watch.fail(LostTouch("an echo"));
    std::this_thread::sleep_for(200ms);
    if (rank == 2) watch.fail(UserError("the cause,\nin two lines"));
  });
  EXPECT_EQ(ended.status, kExitBadInput);
  EXPECT_EQ(ended.said, "error: the cause,\nin two lines\n");
}

TEST(Watch, AStrangerAtItsPortChangesNothing) {
  const Ended ended = watch(
      2, [](int, Watch&, const Path&) {},
      [](const std::string& invitation) {
        Line stranger = Line::connect("127.0.0.1", std::stoi(invitation));
        stranger.send("hello 1 1 1 0 1 :host");
        stranger.send("end 0 1 0 1 1 0 1 :host no");
      });
  EXPECT_EQ(ended.status, kExitDone) << ended.said;
}

TEST(Restarts, AKilledRankIsStartedAgainEvenIfItIsAlone) {
  const Ended ended = launch(1, {.max_restarts = 2}, [](const World& world, const FailRank&) {
    if (world.attempt != "2") raise(SIGKILL);
  });
  EXPECT_EQ(ended.status, kExitDone);
  EXPECT_THAT(ended.said,
              testing::AllOf(HasSubstr("restart 1 of 2"), HasSubstr("restart 2 of 2"), Not(HasSubstr("error"))));
}

TEST(Restarts, TheLastFailureIsTheError) {
  const Ended ended = launch(2, {.max_restarts = 1}, [](const World& world, const FailRank&) {
    throw RunError("attempt " + world.attempt + ".");
  });
  EXPECT_EQ(ended.status, kExitFailed);
  EXPECT_EQ(ended.said, "warning: attempt 0. Starting again: restart 1 of 1.\nerror: attempt 1.\n");
}

TEST(Restarts, WhatWouldOnlyRepeatIsNotRestarted) {
  const auto after = [](const auto& error) {
    const Ended ended = launch(2, {.max_restarts = 3}, [&](const World&, const FailRank&) { throw error; });
    EXPECT_EQ(ended.said, "error: no\n");
    return ended.status;
  };
  EXPECT_EQ(after(UserError("no")), kExitBadInput);
  EXPECT_EQ(after(DoesNotFit("no")), kExitDoesNotFit);
  EXPECT_EQ(after(FinalError("no")), kExitFailed);
}

TEST(Restarts, ALoneRankThatIsSuspendedIsStartedAgain) {
  const Ended ended = launch(1, {.max_restarts = 1, .silence_seconds = 1}, [](const World& world, const FailRank&) {
    if (world.attempt == "0") raise(SIGSTOP);
  });
  EXPECT_EQ(ended.status, kExitDone);
  EXPECT_THAT(ended.said, HasSubstr("rank 0 has been suspended"));
}

TEST(Signals, OneThatReachesBothTheLauncherAndARankCountsOnce) {
  const Ended ended = launch(1, {.max_restarts = 1}, [](const World&, const FailRank&) {
    defer_signals();
    raise(SIGINT);
    std::this_thread::sleep_for(1100ms);  // Too late for an echo.
    kill(getppid(), SIGINT);
    kill(getppid(), SIGUSR1);
    while (!take_requests().save) std::this_thread::sleep_for(5ms);
    const Requests again = take_requests();
    SHARDFIT_ASSERT(again.stop && !again.save);
    _exit(status_after_stop());
  });
  EXPECT_EQ(ended.status, 130);
  EXPECT_EQ(ended.said, "");
}

TEST(Signals, AnEchoIsNoSecondRequest) {
  StopCounter stops;
  EXPECT_FALSE(stops.is_second(7, 5000));
  EXPECT_FALSE(stops.is_second(7, 5001));  // As `timeout` sends them.
  EXPECT_FALSE(stops.is_second(8, 5300));  // As torchrun passes one on.
  EXPECT_TRUE(stops.is_second(7, 5150));   // A quick finger.
  EXPECT_TRUE(stops.is_second(8, 6000));
}

}  // namespace
}  // namespace shardfit
