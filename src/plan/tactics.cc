#include "plan/tactics.h"

#include <algorithm>
#include <array>

namespace shardfit {

std::vector<Tactics> with_other_state(const Tactics& tactics) {
  constexpr double kAfterwards = 1.0 / 256;
  constexpr std::array<Eagerness, 6> kUsual = {{
      // The same elements of each leave the host the least to update. Gradients may need a ring to leave.
      {.moments = 1, .gradients = 1, .masters = 1, .weights = 1},
      {.moments = 1, .gradients = 1, .masters = 1},
      {.moments = 1, .masters = 1},
      // These travel beside the arithmetic, whereas the update waits for the moments.
      {.gradients = 1},
      {.weights = 1},
      {.moments = kAfterwards, .gradients = kAfterwards, .masters = kAfterwards, .weights = 1},
  }};
  std::vector<Tactics> others(kUsual.size(), tactics);
  for (std::size_t i = 0; i < kUsual.size(); ++i) others[i].eagerness = kUsual[i];
  return others;
}

std::vector<Tactics> neighbours_of(const Tactics& tactics, double step, bool state_leaves) {
  Tactics changed = tactics;
  std::vector<double*> figures = {&changed.kept_layers, &changed.kept_tiles, &changed.device_inputs};
  auto& [moments, gradients, masters, weights] = changed.eagerness;
  if (state_leaves) figures.insert(figures.end(), {&moments, &gradients, &masters, &weights});

  std::vector<Tactics> neighbours;
  for (double* figure : figures) {
    for (const double change : {step, -step}) {
      *figure = std::clamp(*figure + change, 0.0, 1.0);
      if (changed != tactics) neighbours.push_back(changed);
      changed = tactics;
    }
  }
  return neighbours;
}

}  // namespace shardfit
