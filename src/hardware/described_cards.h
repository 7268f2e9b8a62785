// The cards of one machine, as --gpus lists them.
#pragma once

#include <string>
#include <vector>

#include "hardware/cards.h"

namespace shardfit {

constexpr int kMostLocalRanks = 1024;

struct DescribedCard {
  std::string name;
  const Card* like;  // Whose rates it has.
  Bytes memory;
};

// Takes "8xH200", "A100-80 * 8", "2 RTX 3090", "4090 48GB", "15GiB,12GiB" and "4090+3090". Throws UserError.
std::vector<DescribedCard> parse_gpus(std::string text);

}  // namespace shardfit
