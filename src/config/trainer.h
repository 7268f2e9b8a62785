// Readers for the keys that both dialects have.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// Below 1 a share of something, otherwise a count.
double share_or_count(Settings& settings, std::string_view key);
// One chance for each data set, or none.
std::vector<double> read_chances(Settings& settings, std::string_view key, std::size_t datasets);
std::vector<Path> read_paths(const Settings& settings, std::string_view key);

// A template that the job describes takes the place of a named one.
void read_custom_template(Settings& settings, DataSettings& data);

// From bf16 and fp16.
DType read_precision(Settings& settings);
// Returns whether all of it is valid.
bool read_resources(Settings& settings, Purpose purpose, ResourceSettings& resources);
BatchSettings read_batch(Settings& settings);
OptimizerSettings read_optimizer(const Settings& settings, bool from_deepspeed);
ScheduleSettings read_schedule(Settings& settings, const std::optional<ScheduleSettings>& from_deepspeed,
                               Problems& problems);
OutputSettings read_output(Settings& settings, Problems& problems);

}  // namespace shardfit::config
