// A small typeface of pen strokes, for the labels of plots: lower-case letters, digits and . , - + _ / :
#pragma once

#include <string_view>
#include <vector>

namespace shardfit {

struct Position {
  double x = 0;
  double y = 0;
};

// A digit is 1 high, and y rises from the baseline.
struct Lettering {
  std::vector<std::vector<Position>> strokes;
  double width = 0;
};

Lettering letter(std::string_view text);  // Any other character is a space.

}  // namespace shardfit
