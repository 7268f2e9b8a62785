// The learning rate of each update: the Hugging Face Trainer's schedules, and DeepSpeed's three warm-up schedules.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "config/job.h"

namespace shardfit {

class LearningRateSchedule {
 public:
  // `settings` are as load_job() leaves them, which has checked the type and its parameters.
  LearningRateSchedule(const ScheduleSettings& settings, double learning_rate, int64_t total_steps);

  // The rate for the next update, after `updates_applied` (from 0) earlier ones. A skipped update does not count.
  double rate(int64_t updates_applied) const;

  // Call after every evaluation, with the same loss on all ranks. Only reduce_lr_on_plateau reacts.
  void observe_evaluation(double loss);

 private:
  double number(const char* name, double absent) const;
  std::string_view word(const char* name, std::string_view absent) const;
  double trainer_factor(double step) const;
  double stable_decay_factor(double step) const;
  double deepspeed_rate(double counter) const;

  ScheduleSettings settings_;
  double learning_rate_;  // The peak; under reduce_lr_on_plateau, the current rate.
  double total_;          // Steps.
  double warmup_;         // Steps.

  std::optional<double> best_loss_;
  int64_t bad_evaluations_ = 0;
  int64_t cooldown_ = 0;
};

}  // namespace shardfit
