// How a rank makes do with too little device memory. The search tries several tactics, and tunes the best.
#pragma once

#include <vector>

namespace shardfit {

// How fast each array of the state leaves, as a share of itself. Those at 0 leave once the others are gone, one after
// the other and the moments first.
struct Eagerness {
  double moments = 0;
  double gradients = 0;
  double masters = 0;
  double weights = 0;  // The replica, and the frozen weights.

  friend bool operator==(const Eagerness&, const Eagerness&) = default;
};

// All figures lie between 0 and 1, and suit ranks of any size: each moves only what exceeds its own budget.
// The default recomputes everything before it moves a byte, and moves every layer input before any state.
struct Tactics {
  // The shares of the layers and of the logit tiles that are kept, even if something must leave for them.
  // Fewer are kept if they would not fit with all the state gone.
  double kept_layers = 0;
  double kept_tiles = 0;
  // The share of the other layers' inputs that stays on the device, even if state must leave for it.
  double device_inputs = 0;
  Eagerness eagerness;

  bool activations_before_inputs = false;  // Inputs leave to make room for kept activations, too.
  // Each of these may cost a little more offload.
  bool may_stream = true;  // The device updates offloaded state, where that is faster.
  bool gradual = true;     // The offloaded share does not jump as the budget shrinks.

  friend bool operator==(const Tactics&, const Tactics&) = default;
};

// Not a byte more leaves than must.
constexpr Tactics frugal(Tactics tactics) {
  tactics.may_stream = tactics.gradual = false;
  return tactics;
}

// `tactics` with each of the usual choices of which state leaves, other than the default.
std::vector<Tactics> with_other_state(const Tactics& tactics);

// Those that differ from `tactics` by up to `step` in one figure. Which state leaves matters only if some does.
std::vector<Tactics> neighbours_of(const Tactics& tactics, double step, bool state_leaves);

}  // namespace shardfit
