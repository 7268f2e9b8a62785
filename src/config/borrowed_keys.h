// What `export` and `chat` share. They name a model with its adapters in the words of both peers, and people give them
// the file that they trained with.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "config/settings.h"

namespace shardfit::config {

// The space-separated keys `names`, which mean the same as in a training job.
Section borrowed(std::string_view title, Dialect dialect, std::string_view names);

// After index(). Adds the other keys of both dialects, as without effect but for the space-separated `honoured`.
void accept_training_keys(KeyTable& table, std::string_view honoured);

ModelSettings read_model(const Settings& settings);
RopeScaling read_scaling_of_training(Settings& settings);  // To reach cutoff_len, max_length and max_model_len.
std::vector<Path> read_adapters(const Settings& settings);
void enter_adapter_folder(const Settings& settings, std::vector<Path>& adapters);
std::optional<DType> read_dtype(const Settings& settings);  // Empty for auto.

}  // namespace shardfit::config
