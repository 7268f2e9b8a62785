// What a DeepSpeed configuration means for a job.
#pragma once

#include <optional>
#include <vector>

#include "config/job.h"
#include "config/settings.h"

namespace shardfit::config {

// The job's keys for two sides of the batch triangle.
constexpr std::string_view kRowsKey = "per_device_train_batch_size";
constexpr std::string_view kAccumulationKey = "gradient_accumulation_steps";

// What has no key among the job's own settings.
struct DeepSpeedSettings {
  ZeroSettings zero;
  LossScaleSettings loss_scale;
  Path nvme_path;
  bool has_optimizer = false;
  std::optional<ScheduleSettings> schedule;  // Its warm-up fields are left to the job.
  std::optional<Value> train_batch_size;     // A literal.
  // For messages, by their paths: what the file or preset fixes, and no key of the job can therefore change.
  std::vector<Value> fixed;
};

// Reads the configuration that the key `deepspeed` gives, if any. Its literals go into `settings`.
DeepSpeedSettings read_deepspeed(Settings& settings, Problems& problems);

// Makes rows x accumulation x ranks equal `train_batch_size`, by setting the factors that are left to their defaults.
void solve_batch_triangle(const Value& train_batch_size, int ranks, Settings& settings, Problems& problems);

}  // namespace shardfit::config
