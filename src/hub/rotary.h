// The rotary position embedding of a config.json, in its old form (rope_theta, rope_scaling) or its new one
// (rope_parameters).
#pragma once

#include <string>
#include <vector>

#include "hub/config_file.h"

namespace shardfit {

struct Rotary {
  std::vector<float> frequencies;  // [head_dim / 2], radians per position.
  double multiplier = 1;           // On cos and sin.
  std::string obstacle;            // Why training cannot follow the config, and the remedy; empty if it can.
};

// theta^(-2i / head_dim).
std::vector<float> plain_frequencies(double theta, int64_t head_dim);

// The arithmetic is fp32, in the order of transformers: at position 100,000, one unit in the last place of a frequency
// turns the angle by up to 0.006 radians.
Rotary read_rotary(const ConfigFile& config, int64_t head_dim, int64_t max_positions);

}  // namespace shardfit
