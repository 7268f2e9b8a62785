#include "report/run_log.h"

#include <fcntl.h>
#include <rapidcheck.h>
#include <unistd.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "report/progress.h"
#include "support/files.h"

namespace shardfit {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

// Sends stderr to `path` while it lives.
class Redirect {
 public:
  explicit Redirect(const Path& path) : saved_(dup(STDERR_FILENO)) {
    const File file(open(path.c_str(), O_WRONLY | O_CREAT | O_NOCTTY, 0600), path);
    dup2(file.descriptor(), STDERR_FILENO);
  }
  ~Redirect() {
    dup2(saved_, STDERR_FILENO);
    close(saved_);
  }

 private:
  int saved_;
};

class RunLogTest : public testing::Test {
 protected:
  RunLogTest() {
    job_.output.dir = dir_.path() / "out";
    job_.output.log.steps = 2;
  }

  static StepRecord step(int64_t k, double loss) {
    return {k, k / 4.0, loss, k / 7.0, k * 1e-5, /*skipped=*/!std::isfinite(loss), 3, 100, 1e6, mib(90)};
  }

  void run(const std::vector<double>& losses) {
    RunLog log(job_, std::ssize(losses), 4);
    for (int64_t k = 1; k <= std::ssize(losses); ++k) log.add_step(step(k, losses[k - 1]));
    log.finish(totals_);
  }

  // Saves after step `saved`, is killed after step `killed`, and goes on from the checkpoint in `folder`.
  void run_twice(const std::vector<double>& losses, int64_t saved, int64_t killed, const Path& folder) {
    const Path checkpoint = job_.output.dir / "checkpoint";
    {
      RunLog log(job_, std::ssize(losses), 4);
      for (int64_t k = 1; k <= killed; ++k) {
        log.add_step(step(k, k <= saved ? losses[k - 1] : 99));
        if (k == saved) log.write_state(checkpoint);
      }
    }
    job_.output.dir = folder;
    RunLog log(job_, std::ssize(losses), 4, checkpoint);
    for (int64_t k = saved + 1; k <= std::ssize(losses); ++k) log.add_step(step(k, losses[k - 1]));
    log.finish(totals_);
  }

  // The state and both logs, without what depends on the clock.
  json untimed() const {
    const auto strip = [](json records) {
      for (json& record : records) {
        for (const char* key : {"elapsed_time", "remaining_time", "throughput", "train_speed(s/it)",
                                "train_samples_per_second", "train_steps_per_second", "last_model_checkpoint"}) {
          record.erase(key);
        }
      }
      return records;
    };
    json state = read("trainer_state.json");
    state["log_history"] = strip(state["log_history"]);
    return {state, strip(lines()), strip(lines("logging.jsonl"))};
  }

  json read(const char* name) const { return json::parse(read_file(job_.output.dir / name)); }
  json history() const { return read("trainer_state.json")["log_history"]; }
  std::string printed() const { return read_file(dir_.path() / "stderr"); }

  json lines(const char* name = "trainer_log.jsonl") const {
    json all = json::array();
    for (const std::string& line : split_list(read_file(job_.output.dir / name), '\n')) {
      all.push_back(json::parse(line));
    }
    return all;
  }

  std::vector<int> steps_with_loss() const {
    std::vector<int> steps;
    for (const json& entry : history()) {
      if (entry.contains("loss")) steps.push_back(entry["step"]);
    }
    return steps;
  }

  test::TempDir dir_;
  Redirect redirect_{dir_.path() / "stderr"};
  Job job_;
  RunTotals totals_{2.0, {300, 200}, {1.5, 1.0}, {mib(100), mib(200)}, {mib(90), mib(150)}, std::nullopt};
};

TEST(Cadence, CountsStepsEpochsOrAShareRoundedUp) {
  using enum Cadence::Unit;
  EXPECT_EQ(period_of({kNever, 5}, 33, 11), 0);
  EXPECT_EQ(period_of({kEpoch, 5}, 33, 11), 11);
  EXPECT_EQ(period_of({kSteps, 5}, 33, 11), 5);
  EXPECT_EQ(period_of({kSteps, 0.1}, 33, 11), 4);
  EXPECT_EQ(period_of({kSteps, 0}, 33, 11), 0);
  EXPECT_GT(period_of({kSteps, 1e300}, 33, 11), 33);
}

TEST_F(RunLogTest, LogsTheUnroundedMeanOfEachWindow) {
  run({1.0 / 3, 1.0 / 7, 4, 5, 6});
  EXPECT_THAT(steps_with_loss(), ElementsAre(2, 4));
  EXPECT_EQ(history()[0], json({{"step", 2},
                                {"epoch", 0.5},
                                {"loss", (1.0 / 3 + 1.0 / 7) / 2},
                                {"grad_norm", 2 / 7.0},
                                {"learning_rate", 2e-5}}));
  EXPECT_EQ(history()[1]["loss"], 4.5);
  EXPECT_EQ(history()[2]["train_loss"], (1.0 / 3 + 1.0 / 7 + 4 + 5 + 6) / 5);
  EXPECT_THAT(printed(), AllOf(HasSubstr("step 4/5  loss 4.5000"), HasSubstr("step 5/5  loss 6.0000"),
                               Not(HasSubstr("\r")), Not(HasSubstr("\x1b"))));
}

TEST_F(RunLogTest, LogsTheFirstStepAndAnUnfinishedEpochWhenAsked) {
  job_.output.log.unit = Cadence::Unit::kEpoch;
  job_.output.log_first_step = true;
  run({9, 1, 2, 3, 7, 8});
  EXPECT_THAT(steps_with_loss(), ElementsAre(1, 4, 6));
  EXPECT_EQ(history()[1]["loss"], 2);
}

TEST_F(RunLogTest, ASkippedStepIsInTheFileAtOnce) {
  RunLog log(job_, 3, 4);
  log.add_step(step(1, NAN));
  json line = lines().at(0);
  for (const char* timing : {"elapsed_time", "remaining_time", "throughput"}) EXPECT_EQ(line.erase(timing), 1);
  EXPECT_EQ(line, json::parse(R"({"current_steps": 1, "total_steps": 3, "skipped": true, "epoch": 0.25,
                                  "skip_reason": "the loss is not finite", "percentage": 33.33, "total_tokens": 100,
                                  "peak_bytes": 94371840})"));
}

TEST_F(RunLogTest, SkippedStepsAreCountedAndLeftOutOfEveryMean) {
  run({3, INFINITY, NAN, NAN, 1, 2});
  EXPECT_THAT(steps_with_loss(), ElementsAre(1, 6));
  EXPECT_EQ(history()[0]["loss"], 3);
  EXPECT_EQ(history()[0]["grad_norm"], 1 / 7.0);
  EXPECT_EQ(history()[1],
            json({{"step", 2}, {"epoch", 0.5}, {"skipped", true}, {"skip_reason", "the loss is not finite"}}));
  EXPECT_EQ(read("train_results.json")["train_loss"], 2);
  EXPECT_EQ(read("train_results.json")["skipped_steps"], 3);
  EXPECT_THAT(printed(), HasSubstr("warning: 3 of 6 steps"));
}

std::vector<double> arbitrary_losses() {
  std::vector<double> losses(*rc::gen::inRange(1, 14));
  for (double& loss : losses) loss = *rc::gen::inRange(0, 4) == 0 ? NAN : *rc::gen::inRange(1, 1000) / 7.0;
  return losses;
}

TEST_F(RunLogTest, NoLoggedMeanStandsAtOrSpansASkippedStep) {
  EXPECT_TRUE(rc::check([this] {
    const std::vector<double> losses = arbitrary_losses();
    job_.output.log.steps = *rc::gen::inRange(1, 6);
    run(losses);
    int64_t accounted = 0;
    for (const json& record : history()) {
      const int64_t at = record["step"];
      if (record.contains("train_runtime")) continue;
      if (record.contains("skipped")) {
        RC_ASSERT(at == accounted + 1 && std::isnan(losses[at - 1]));
      } else {
        const double sum = std::accumulate(losses.begin() + accounted, losses.begin() + at, 0.0);
        RC_ASSERT(record["loss"].get<double>() == sum / (at - accounted));
      }
      accounted = at;
    }
    RC_ASSERT(std::none_of(losses.begin() + accounted, losses.end(), [](double loss) { return std::isnan(loss); }));
  }));
}

TEST_F(RunLogTest, AResumedRunLeavesTheLogsOfAnUndisturbedOne) {
  job_.output.result_in_checkpoint = true;
  EXPECT_TRUE(rc::check([this] {
    const std::vector<double> losses = arbitrary_losses();
    const int64_t saved = *rc::gen::inRange<int64_t>(1, std::ssize(losses) + 1);
    const int64_t killed = *rc::gen::inRange<int64_t>(saved, std::ssize(losses) + 1);
    job_.output.log.steps = *rc::gen::inRange(1, 6);
    job_.output.dir = dir_.path() / "out";
    run(losses);
    const std::string expected = untimed().dump();
    run_twice(losses, saved, killed, dir_.path() / *rc::gen::element("out", "elsewhere"));
    RC_ASSERT(untimed().dump() == expected);
  }));
}

TEST_F(RunLogTest, AResumeRebuildsALogThatIsLostOrAnotherRuns) {
  const Path checkpoint = dir_.path() / "moved" / "checkpoint-2";
  {
    RunLog log(job_, 4, 4);
    for (const int64_t k : {1, 2}) log.add_step(step(k, k));
    log.set_best({0.5, 2, checkpoint});
    log.write_state(checkpoint);
  }
  run({7, 7, 7, 7});
  RunLog log(job_, 4, 4, checkpoint);
  ASSERT_EQ(lines().size(), 1);
  EXPECT_EQ(lines()[0]["loss"], 1.5);
  totals_.stopped_early = "it got SIGTERM";
  log.add_step(step(3, 3));
  log.finish(totals_);
  EXPECT_EQ(read("trainer_state.json")["best_model_checkpoint"], checkpoint.string());
  EXPECT_EQ(read("train_results.json")["resumed_from_step"], 2);
  EXPECT_EQ(read("train_results.json")["train_loss"], 2);
  EXPECT_EQ(read("train_results.json")["train_steps_per_second"], 0.5);
  EXPECT_THAT(printed(), HasSubstr("Stopped early, after step 3: it got SIGTERM."));
}

TEST_F(RunLogTest, APeersStateIsNotResumedFrom) {
  write_file(dir_.path() / "peer" / "trainer_state.json", R"({"global_step": 1, "log_history": []})");
  EXPECT_THROW(RunLog(job_, 4, 4, dir_.path() / "peer"), UserError);
}

TEST_F(RunLogTest, TheSummaryAndTheResultsGiveTimeByPhaseAndShareOfPeak) {
  totals_.phases = {{0.5, 1, 0.1, 0.2, 0}, {0.3, 0.6, 0.1, 0.8, 0.04}};
  totals_.share_of_peak = 0.75;
  run({1});
  EXPECT_EQ(read("train_results.json")["phase_seconds"]["waiting_for_ranks"], json({0.2, 0.8}));
  EXPECT_EQ(read("train_results.json")["share_of_peak"], 0.75);
  EXPECT_THAT(printed(), AllOf(HasSubstr("forward 20.0%, backward 40.0%, update 5.0%, waiting for ranks 25.0%, "
                                         "waiting for copies 1.0%, other 9.0%"),
                               HasSubstr("75.0% of the peak")));
}

TEST_F(RunLogTest, ARunWithNoGoodStepHasNoLossAnywhere) {
  run({NAN, NAN, NAN});
  for (const char* name : {"trainer_log.jsonl", "trainer_state.json", "train_results.json", "all_results.json"}) {
    EXPECT_THAT(read_file(job_.output.dir / name), Not(HasSubstr("loss\":"))) << name;
  }
}

TEST_F(RunLogTest, AnEvaluationLossThatIsNotFiniteIsNullWithOneWarning) {
  totals_.final_evaluation = {1, 0.25, INFINITY, 10, 0.5};
  RunLog log(job_, 1, 4);
  log.add_step(step(1, 2));
  log.add_evaluation(*totals_.final_evaluation);
  log.finish(totals_);
  EXPECT_EQ(history().size(), 2);
  for (const json& entry : {history()[0], lines()[0], read("eval_results.json"), read("all_results.json")}) {
    EXPECT_TRUE(entry.at("eval_loss").is_null());
  }
  EXPECT_THAT(printed(), HasSubstr("warning: the evaluation loss at step 1"));
  EXPECT_EQ(printed().find("warning"), printed().rfind("warning"));
}

TEST_F(RunLogTest, ResultsHoldTheTotalsOfThisRunOnly) {
  totals_.final_evaluation = {2, 0.5, 1.25, 10, 0.5};
  run({1, 2});
  json expected = json::parse(R"({"epoch": 0.5, "skipped_steps": 0, "total_flos": 2e6, "train_loss": 1.5,
      "train_runtime": 2, "train_samples_per_second": 3, "train_steps_per_second": 1, "train_tokens": 500,
      "rank_tokens": [300, 200], "rank_busy_seconds": [1.5, 1],
      "planned_peak_bytes": [104857600, 209715200],
      "measured_peak_bytes": [94371840, 157286400]})");
  EXPECT_EQ(read("train_results.json"), expected);
  expected.update({{"eval_loss", 1.25}, {"eval_runtime", 0.5}, {"eval_samples_per_second", 20}});
  EXPECT_EQ(read("all_results.json"), expected);
  EXPECT_THAT(printed(), EndsWith("rank 1: planned 200.0 MiB, measured 150.0 MiB (75.0%)\n"));

  totals_.final_evaluation.reset();
  run({1, 2});
  EXPECT_EQ(read("all_results.json"), read("train_results.json"));
  EXPECT_EQ(lines().size(), 2);
  EXPECT_FALSE(std::filesystem::exists(job_.output.dir / "eval_results.json"));
}

TEST_F(RunLogTest, MetricsAndPerplexityGoWithTheEvaluation) {
  job_.data.task = Task::kPretrain;
  totals_.final_evaluation = {1, 0.25, std::log(20.0), 10, 0.5, {{"margin", 0.25}}};
  run({1});
  for (const json& entry : {history()[0], lines()[0], read("eval_results.json")})
    EXPECT_EQ(entry.at("eval_margin"), 0.25);
  EXPECT_NEAR(read("all_results.json").at("eval_perplexity"), 20, 1e-12);
  EXPECT_THAT(printed(), AllOf(HasSubstr("margin 0.2500"), HasSubstr("rank 1: 200 tokens, busy for 1.0 of 2.0 s")));
}

TEST_F(RunLogTest, OfManyRanksTheSummaryShowsTheFullest) {
  totals_.planned_peaks = totals_.measured_peaks = std::vector(64, gib(1));
  totals_.measured_peaks[41] = gib(2);
  run({1});
  EXPECT_THAT(printed(), EndsWith("rank 41, the fullest of 64: planned 1.00 GiB, measured 2.00 GiB (200.0%)\n"));
}

TEST_F(RunLogTest, ALongStepStillPrintsLines) {
  Progress progress(10, std::chrono::milliseconds(1));
  progress.advance({3, 1.5, 100, mib(1)});
  const std::string line = "step  3/10  loss 1.5000";
  for (int tries = 0; tries < 10'000 && printed().find(line) == std::string::npos; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  EXPECT_THAT(printed(), HasSubstr(line));
}

TEST_F(RunLogTest, ATerminalGetsTheBarAndTheLines) {
  const File terminal(posix_openpt(O_RDWR | O_NOCTTY), "terminal");
  if (terminal.descriptor() < 0) GTEST_SKIP() << "there are no pseudo-terminals";
  ASSERT_EQ(unlockpt(terminal.descriptor()), 0);
  setenv("TERM", "xterm", 1);
  {
    const Redirect redirect(ptsname(terminal.descriptor()));
    run({1, 2});
  }
  std::string shown;
  for (char byte = 0; ::read(terminal.descriptor(), &byte, 1) == 1;) shown += byte;
  EXPECT_THAT(shown, AllOf(HasSubstr("█████░░░░░ 1/2  loss 1.0000"), HasSubstr("tokens/s  90.0 MiB  0:00:00 left"),
                           HasSubstr("step 2/2  loss 1.5000")));
}

}  // namespace
}  // namespace shardfit
