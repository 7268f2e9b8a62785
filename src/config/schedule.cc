#include "config/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace shardfit {
namespace {

// From 1 at 0 to 0 at 1.
double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

double between(double low, double high, double share) { return low + (high - low) * share; }

}  // namespace

LearningRateSchedule::LearningRateSchedule(const ScheduleSettings& settings, double learning_rate, int64_t total_steps)
    : settings_(settings),
      learning_rate_(learning_rate),
      total_(static_cast<double>(total_steps)),
      warmup_(settings.warmup_steps > 0 ? static_cast<double>(settings.warmup_steps)
                                        : std::ceil(total_ * settings.warmup_ratio)) {}

double LearningRateSchedule::rate(int64_t updates_applied) const {
  const auto step = static_cast<double>(updates_applied);
  // DeepSpeed's counter starts at -1.
  return settings_.type.starts_with("Warmup") ? deepspeed_rate(step - 1) : learning_rate_ * trainer_factor(step);
}

void LearningRateSchedule::observe_evaluation(double loss) {
  if (settings_.type != "reduce_lr_on_plateau") return;
  const double threshold = number("threshold", 1e-4);
  const double best = best_loss_.value_or(HUGE_VAL);
  if (loss < (word("threshold_mode", "rel") == "rel" ? best * (1 - threshold) : best - threshold)) {
    best_loss_ = loss;
    bad_evaluations_ = 0;
  } else {
    ++bad_evaluations_;
  }
  if (cooldown_ > 0) {
    --cooldown_;
    bad_evaluations_ = 0;
  }
  if (static_cast<double>(bad_evaluations_) <= number("patience", 10)) return;
  const double lowered = std::max(learning_rate_ * number("factor", 0.1), number("min_lr", 0));
  if (learning_rate_ - lowered > number("eps", 1e-8)) learning_rate_ = lowered;
  cooldown_ = static_cast<int64_t>(number("cooldown", 0));
  bad_evaluations_ = 0;
}

double LearningRateSchedule::number(const char* name, double absent) const {
  const auto found = settings_.numbers.find(name);
  return found == settings_.numbers.end() ? absent : found->second;
}

std::string_view LearningRateSchedule::word(const char* name, std::string_view absent) const {
  const auto found = settings_.words.find(name);
  return found == settings_.words.end() ? absent : std::string_view(found->second);
}

double LearningRateSchedule::trainer_factor(double step) const {
  const std::string& type = settings_.type;
  if (type == "constant" || type == "reduce_lr_on_plateau" || learning_rate_ == 0) return 1;
  if (type == "warmup_stable_decay") return stable_decay_factor(step);

  const double ahead = type == "cosine_warmup_with_min_lr" ? 1 : 0;
  if (step < warmup_) {
    if (!settings_.numbers.contains("warmup_lr_rate")) return (step + ahead) / warmup_;
    return between(number("warmup_lr_rate", 0), 1, step / std::max(1.0, warmup_ - 1));
  }
  const double progress = (step + ahead - warmup_) / std::max(1.0, total_ - warmup_);
  if (type == "constant_with_warmup") return 1;
  if (type == "linear") return std::max(0.0, (total_ - step) / std::max(1.0, total_ - warmup_));
  if (type == "cosine_with_restarts") {
    return progress >= 1 ? 0 : half_cosine(std::fmod(number("num_cycles", 1) * progress, 1));
  }
  if (type == "polynomial") {
    const double share = progress > 1 ? 0 : std::pow(1 - progress, number("power", 1));
    return between(number("lr_end", 1e-7) / learning_rate_, 1, share);
  }
  if (type == "inverse_sqrt") {
    const double timescale = warmup_ > 0 ? warmup_ : 10000;
    return std::sqrt(timescale / (step + timescale - warmup_));
  }
  SHARDFIT_ASSERT(type == "cosine" || type == "cosine_with_min_lr" || type == "cosine_warmup_with_min_lr");
  const double lowest = number("min_lr_rate", number("min_lr", 0) / learning_rate_);
  return between(lowest, 1, half_cosine(2 * number("num_cycles", 0.5) * progress));
}

double LearningRateSchedule::stable_decay_factor(double step) const {
  const double lowest = number("min_lr_ratio", 0);
  // From 1 at 0 to 0 at 1. Warm-up runs through the same shapes backwards.
  const auto falling = [](std::string_view shape, double progress, double cycles) {
    if (shape == "cosine") return half_cosine(2 * cycles * progress);
    return 1 - (shape == "linear" ? progress : std::sqrt(progress));
  };
  if (step < warmup_) return between(lowest, 1, falling(word("warmup_type", "linear"), 1 - step / warmup_, 0.5));

  // LLaMA-Factory fills in each length on its own, whether or not the other is given.
  const double third = std::floor((total_ - warmup_) / 3);
  const double decayed = step - warmup_ - number("num_stable_steps", third);
  const double decay_steps = number("num_decay_steps", total_ - warmup_ - third);
  if (decayed < 0) return 1;
  if (decayed >= decay_steps) return lowest;
  return between(lowest, 1, falling(word("decay_type", "cosine"), decayed / decay_steps, number("num_cycles", 0.5)));
}

double LearningRateSchedule::deepspeed_rate(double counter) const {
  const double warmup = std::max(2.0, number("warmup_num_steps", warmup_));
  const double total = number("total_num_steps", total_);
  const double decay_steps = std::max(1.0, total - warmup);
  double ramp = 0;
  if (counter > 0)
    ramp = word("warmup_type", "log") == "log" ? std::log(counter + 1) / std::log(warmup) : counter / warmup;

  if (settings_.type == "WarmupCosineLR") {
    if (counter < 0) return 0;
    if (counter < warmup) return learning_rate_ * between(number("warmup_min_ratio", 0), 1, ramp);
    const double progress = std::min(1.0, (counter - warmup + 1) / decay_steps);
    return learning_rate_ * between(number("cos_min_ratio", 1e-4), 1, half_cosine(progress));
  }
  SHARDFIT_ASSERT(settings_.type == "WarmupLR" || settings_.type == "WarmupDecayLR");
  const double after = settings_.type == "WarmupLR" ? 1 : std::max(0.0, (total - counter) / decay_steps);
  return between(number("warmup_min_lr", 0), number("warmup_max_lr", learning_rate_), counter < warmup ? ramp : after);
}

}  // namespace shardfit
