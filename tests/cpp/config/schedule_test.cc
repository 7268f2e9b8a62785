#include "config/schedule.h"

#include "jobs.h"

namespace shardfit::test {
namespace {

// With a peak of 1 and 8 steps.
class ScheduleTest : public JobTest {
 protected:
  LearningRateSchedule make(const std::string& lines) {
    const Job job = load("learning_rate: 1\n" + lines);
    return {job.schedule, job.optimizer.learning_rate, 8};
  }
  void expect_rates(const std::string& lines, const std::vector<double>& expected) {
    const LearningRateSchedule schedule = make(lines);
    std::vector<double> rates(expected.size());
    for (std::size_t step = 0; step < rates.size(); ++step) rates[step] = schedule.rate(static_cast<int64_t>(step));
    EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(5.1e-5), expected)) << lines;  // Four decimals.
  }
};

TEST_F(ScheduleTest, TrainerSchedulesFollowTheirFormulas) {
  const auto job = [](const std::string& type, const std::string& kwargs = "") {
    return "warmup_steps: 4\nlr_scheduler_type: " + type + "\nlr_scheduler_kwargs: {" + kwargs + "}";
  };
  expect_rates(job("constant"), {1, 1, 1, 1, 1, 1, 1, 1});
  expect_rates(job("constant_with_warmup"), {0, .25, .5, .75, 1, 1, 1, 1});
  expect_rates(job("linear"), {0, .25, .5, .75, 1, .75, .5, .25, 0, 0});
  expect_rates(job("cosine"), {0, .25, .5, .75, 1, .8536, .5, .1464});
  expect_rates(job("cosine", "num_cycles: 1"), {0, .25, .5, .75, 1, .5, 0, .5});
  expect_rates(job("cosine_with_restarts", "num_cycles: 2"), {0, .25, .5, .75, 1, .5, 1, .5, 0});
  expect_rates(job("cosine_with_min_lr", "min_lr: 0.2"), {0, .25, .5, .75, 1, .8828, .6, .3172, .2});
  expect_rates(job("cosine_warmup_with_min_lr", "min_lr_rate: 0.2"), {.25, .5, .75, 1, .8828, .6, .3172, .2});
  expect_rates(job("cosine_warmup_with_min_lr", "min_lr: 0, warmup_lr_rate: 0.4"), {.4, .6, .8, 1, .8536});
  expect_rates(job("polynomial", "power: 2, lr_end: 0.2"), {0, .25, .5, .75, 1, .65, .4, .25, .2, .2});
  expect_rates(job("inverse_sqrt"), {0, .25, .5, .75, 1, .8944, .8165, .7559});
  expect_rates(job("warmup_stable_decay"), {0, .25, .5, .75, 1, 1, .75, .25, 0});
  expect_rates(
      job("warmup_stable_decay", "num_stable_steps: 0, num_decay_steps: 4, decay_type: 1-sqrt, min_lr_ratio: 0.2"),
      {.2, .4, .6, .8, 1, .6, .4343, .3072, .2});
}

TEST_F(ScheduleTest, DeepSpeedSchedulesStartOneUpdateLater) {
  const auto job = [](const std::string& type, const std::string& params) {
    return "warmup_ratio: 0.5\ndeepspeed: {scheduler: {type: " + type + ", params: {warmup_num_steps: auto, " + params +
           "}}}";
  };
  expect_rates(job("WarmupLR", "warmup_type: log"), {0, 0, .5, .7925, 1, 1, 1, 1, 1, 1});
  expect_rates(job("WarmupLR", "warmup_type: linear"), {0, 0, .25, .5, .75, 1, 1, 1, 1, 1});
  expect_rates(job("WarmupDecayLR", "warmup_max_lr: auto"), {0, 0, .5, .7925, 1, 1, .75, .5, .25, 0});
  expect_rates(job("WarmupCosineLR", "total_num_steps: 8"), {0, 0, .5, .7925, 1, .8536, .5, .1465, .0001, .0001});
}

TEST(Schedule, WarmupIsRoundedUpInDoublePrecision) {
  ScheduleSettings settings;
  settings.warmup_ratio = 0.07;
  EXPECT_EQ(LearningRateSchedule(settings, 1, 100).rate(7), 7.0 / 8);
}

TEST_F(ScheduleTest, APlateauLowersTheRateAfterPatienceAndNotDuringCooldown) {
  LearningRateSchedule schedule = make(
      "val_size: 1\neval_strategy: epoch\nlr_scheduler_type: reduce_lr_on_plateau\n"
      R"(lr_scheduler_kwargs: '{"patience": 1, "factor": 0.5, "cooldown": 1, "min_lr": 0.3}')");
  std::vector<double> rates;
  for (const double loss : {3, 2, 2, 2, 2, 2, 2, 1}) {
    schedule.observe_evaluation(loss);
    rates.push_back(schedule.rate(0));
  }
  EXPECT_THAT(rates, ElementsAre(1, 1, 1, .5, .5, .5, .3, .3));
}

}  // namespace
}  // namespace shardfit::test
