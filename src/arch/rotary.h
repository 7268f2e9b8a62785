// The rotary position embedding of a config.json, in its old form (rope_theta, rope_scaling) or its new one
// (rope_parameters).
#pragma once

#include <vector>

#include "arch/config_file.h"
#include "arch/model_spec.h"

namespace shardfit {

// theta^(-2i / width), for `width` rotated dimensions. The arithmetic here is fp32, in the order of transformers: at
// position 100,000, one unit in the last place of a frequency turns the angle by up to 0.006 radians.
std::vector<float> plain_frequencies(double theta, int64_t width);

// The base of the frequencies, which is more than 1.
double read_theta(const ConfigFile& config, const std::string& key, double fallback);

// How many dimensions of each head make up `share` of it. Forbids training unless they form whole pairs.
int64_t rotated_width(const ConfigFile& config, ModelSpec& spec, int64_t head_dim, double share);

// Where the families differ.
struct RotaryRules {
  double default_theta = 10000;
  std::optional<double> default_share;  // Of partial_rotary_factor. Empty: the family rotates whole heads only.
  std::optional<int64_t> default_original_positions;
  bool yarn_means_longrope = false;
  std::optional<double> default_window_theta;  // If set, layers with a window have a rotary of their own.
};

// Sets the rotaries and position_limit of a spec that has its max_positions. Returns the rotated width.
int64_t read_rotary(const ConfigFile& config, const RotaryRules& rules, int64_t head_dim, ModelSpec& spec);

}  // namespace shardfit
