#include "plan/race.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "plan/tiles.h"

namespace shardfit {
namespace {

// The time model cannot tell times this close apart, so memory decides between them.
constexpr double kTimeSlack = 1.01;

// How many are tuned. Those that keep activations start further from their best.
constexpr std::size_t kLeanLeaders = 4;
constexpr std::size_t kKeepingLeaders = 8;
constexpr int kStepSizes = 6;          // Of tuning: 1, a half, and so on.
constexpr double kLeastGain = 1.0005;  // For which tuning goes on with the same size of step.

}  // namespace

bool Race::may_win(double seconds) const {
  return seconds < rules_.seconds_to_beat && seconds <= fastest_ * kTimeSlack;
}

Race::Entrant Race::timed(Entrant entrant, Tactics tactics) {
  tactics.gradual = rules_.gradual;
  const Outcome outcome = cluster_.fit(entrant.placement, tactics);
  const bool allowed = outcome.fits && outcome.offloaded_fraction <= rules_.most_offloaded;
  entrant.tactics = tactics;
  entrant.seconds = allowed ? cluster_.seconds(outcome, entrant.shape) : std::numeric_limits<double>::infinity();
  entrant.offloaded_fraction = outcome.offloaded_fraction;
  entrant.offloads_inputs = outcome.offloads_inputs;
  entrant.memory = outcome.memory;
  entrant.kept_layers = outcome.kept_layers;
  if (may_win(entrant.seconds)) {
    fastest_ = std::min(fastest_, entrant.seconds);
    finishers_.push_back(entrant);
  }
  return entrant;
}

// Gives `entrant` the fastest of `others`, if that is faster. Returns whether the gain is worth going on for.
bool Race::improve(Entrant& entrant, const std::vector<Tactics>& others) {
  const double before = entrant.seconds;
  for (const Tactics& tactics : others) {
    if (const Entrant other = timed(entrant, tactics); other.seconds < entrant.seconds) entrant = other;
  }
  return entrant.seconds * kLeastGain < before;
}

// From keeping only what there is room for.
Race::Entrant Race::start_lean(const Entrant& entrant) {
  Entrant best = timed(entrant, {});
  // No tactics offload much less than these.
  if (best.seconds <= best.least_seconds || best.offloaded_fraction > rules_.most_offloaded) return best;
  if (best.offloaded_fraction > 0) {
    improve(best, with_other_state({}));
  } else {
    improve(best, {{.activations_before_inputs = true}});
  }
  return best;
}

// From moving state for the sake of activations. Small steps do not lead there: the first bytes to go cost the most.
Race::Entrant Race::start_keeping(Entrant entrant) {
  for (const double share : {0.25, 0.5, 0.75, 1.0}) {
    const Tactics keeping{.kept_layers = share, .kept_tiles = share};
    improve(entrant, {keeping});
    improve(entrant, with_other_state(keeping));
    // Where the link is slow, the inputs' trips cost more than the state that leaves in their place.
    if (share <= 0.5) improve(entrant, with_other_state({.kept_layers = share, .kept_tiles = 1, .device_inputs = 1}));
  }
  return entrant;
}

void Race::tune_leaders(std::vector<Entrant> entrants, std::size_t count) {
  std::ranges::stable_sort(entrants, {}, &Entrant::seconds);
  std::size_t tuned = 0;
  for (const Entrant& entrant : entrants) {
    const bool may_gain = entrant.least_seconds < std::min(fastest_ / kTimeSlack, rules_.seconds_to_beat);
    if (may_gain && !std::isinf(entrant.seconds) && tuned++ < count) tune(entrant);
  }
}

void Race::tune(Entrant entrant) {
  for (int size = 0; size < kStepSizes; ++size) {
    for (bool gained = true; gained && entrant.seconds > entrant.least_seconds;) {
      Tactics from = entrant.tactics;
      from.kept_layers = entrant.kept_layers;  // Asking for fewer than fit anyway would change nothing.
      gained = improve(entrant, neighbours_of(from, std::ldexp(1.0, -size), entrant.offloaded_fraction > 0));
    }
  }
}

void Race::run(const std::vector<Placement>& placements, const std::vector<StepShape>& shapes) {
  std::vector<Entrant> field;
  for (Placement placement : placements) {
    for (const StepShape& shape : shapes) {
      placement.limits = shape.limits;
      field.push_back(
          {.placement = placement, .shape = shape, .least_seconds = cluster_.least_seconds(placement, shape)});
      fastest_unlimited_ = std::min(fastest_unlimited_, field.back().least_seconds);
    }
  }
  std::ranges::stable_sort(field, {}, &Entrant::least_seconds);

  std::vector<Entrant> lean;
  std::vector<Entrant> keeping;
  for (const Entrant& entrant : field) {
    if (!may_win(entrant.least_seconds)) break;
    const Entrant& started = lean.emplace_back(start_lean(entrant));
    if (rules_.most_offloaded >= 1 && !std::isinf(started.seconds) && started.seconds > started.least_seconds) {
      keeping.push_back(start_keeping(entrant));
    }
  }
  tune_leaders(std::move(lean), kLeanLeaders);
  tune_leaders(std::move(keeping), kKeepingLeaders);
}

void Race::run_nearby_shapes(const std::vector<Placement>& placements) {
  if (finishers_.empty() || fastest_ <= fastest_unlimited_ * kTimeSlack) return;
  const SweepLimits limits = std::ranges::min(finishers_, {}, &Entrant::seconds).shape.limits;
  const Demand& demand = cluster_.problem().demand;
  std::vector<StepShape> shapes = shapes_near(demand, limits);
  for (StepShape& shape : shapes) shape = in_tiles(demand, shape, limits.tile_tokens);
  run(placements, shapes);
}

std::optional<Choice> Race::winner() const {
  if (finishers_.empty()) return std::nullopt;
  const Entrant best = std::ranges::min(finishers_, {}, [&](const Entrant& entrant) {
    return std::tuple(!may_win(entrant.seconds), entrant.offloaded_fraction, entrant.offloads_inputs, entrant.memory);
  });
  return Choice{cluster_.fit(best.placement, best.tactics), best.shape};
}

}  // namespace shardfit
