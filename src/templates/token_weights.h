// ms-swift's loss_scale rules, which weigh parts of a learned text: a tool call, say, twice as much as the rest.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

struct WeightedText {
  std::string_view text;
  float weight = 1;  // 0: not learned.
};

// Cuts `text` into pieces that are not empty. Each rule cuts the pieces of the one before it, and their weights
// multiply. `prompt` is what the text answers.
std::vector<WeightedText> weigh_text(const std::vector<std::string>& rules, std::string_view text,
                                     std::string_view prompt);

}  // namespace shardfit
