// Tells a loss that climbs from one that is only noisy, so that pruning spares a checkpoint from before the climb.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardfit {

// A plain value, which a checkpoint holds. All ranks see the same losses, and so hold the same trend.
struct LossTrend {
  // The point of the run from which the least rise counts as a divergence.
  struct Low {
    int64_t step = 0;
    double mean = 0;
    double noise = 0;   // A mean this much higher is still steady.
    double margin = 0;  // A mean this much higher has diverged.
  };

  // `loss` is finite. `least_rise` is the smallest margin, in the loss's unit.
  void add(int64_t step, double loss, double least_rise);

  // Whether the weights that gave the last loss are about as good as the run has had.
  bool is_steady() const { return last <= low.mean + low.margin && mean <= low.mean + low.noise; }
  bool has_diverged() const { return diverged_step > 0; }
  std::string describe(std::string_view subject = "the loss") const;  // A clause, for a run that has diverged.

  int64_t steps = 0;
  double last = 0;
  double mean = 0;    // Of about the last ten losses.
  double jitter = 0;  // The mean change from one loss to the next.
  Low low;
  int64_t diverged_step = 0;  // 0 again once the mean is halfway back.
};

}  // namespace shardfit
