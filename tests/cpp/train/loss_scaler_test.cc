#include "train/loss_scaler.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string_view>
#include <vector>

namespace shardfit {
namespace {

struct Recording {
  LossScaleSettings settings;
  std::string_view steps;   // An x is an overflow.
  std::vector<int> powers;  // Of the scale after each.
};

// Recorded from DynamicLossScaler.update_scale of DeepSpeed 0.20.3.
std::vector<Recording> recordings() {
  return {
      {{.initial_power = 16, .window = 3, .hysteresis = 2, .consecutive_hysteresis = false, .minimum = 1},
       ".....xxx...xxxx.x..xxx.xx.x.......xxxx..",
       {16, 16, 16, 17, 17, 17, 16, 15, 15, 15, 15, 14, 13, 12, 11, 11, 10, 10, 10, 9,
        8,  7,  7,  6,  5,  5,  4,  4,  4,  4,  5,  5,  5,  6,  6,  5,  4,  3,  3,  3}},
      {{.initial_power = 16, .window = 2, .hysteresis = 3, .consecutive_hysteresis = true, .minimum = 1},
       "....x..x.....xxxx.xx.xx...xxxx..x.....xx",
       {16, 16, 17, 17, 17, 17, 17, 17, 17, 17, 18, 18, 19, 19, 19, 18, 17, 17, 17, 17,
        17, 17, 17, 17, 17, 18, 18, 18, 17, 16, 16, 16, 16, 16, 16, 17, 17, 18, 18, 18}},
      {{.initial_power = 4, .window = 1, .hysteresis = 1, .consecutive_hysteresis = false, .minimum = 2},
       "...xx.xx...x.x..xxxx....xxx....xxxx...xx",
       {4, 5, 6, 5, 4, 4, 3, 2, 2, 3, 4, 3, 3, 2, 2, 3, 2, 1, 1, 1,
        1, 2, 3, 4, 3, 2, 1, 1, 2, 3, 4, 3, 2, 1, 1, 1, 2, 3, 2, 1}},
      {{.initial_power = 6, .window = 4, .hysteresis = 2, .consecutive_hysteresis = true, .minimum = 1},
       "......xx....x..........xxx.........xxxx.",
       {6, 6, 6, 6, 7, 7, 7, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 7, 7, 7,
        7, 8, 8, 8, 7, 6, 6, 6, 6, 6, 7, 7, 7, 7, 8, 8, 7, 6, 5, 5}},
      {{.initial_power = 3, .window = 5, .hysteresis = 4, .consecutive_hysteresis = false, .minimum = 0.5},
       ".......x..xxxx...xxx...xxxx.......x.....",
       {3,  3,  3,  3,  3,  4,  4,  4,  4,  4,  4,  4,  3, 2, 2, 2, 2, 1, 0, -1,
        -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0}},
  };
}

TEST(LossScaler, FollowsDeepSpeedAlsoWhenItIsRestoredBeforeEveryStep) {
  for (const Recording& recording : recordings()) {
    LossScaler::State state = LossScaler(recording.settings, DType::kFloat16).state();
    for (std::size_t step = 0; step < recording.steps.size(); ++step) {
      LossScaler scaler(recording.settings, DType::kFloat16);
      scaler.restore(state);
      scaler.observe(recording.steps[step] == 'x');
      state = scaler.state();
      ASSERT_EQ(scaler.scale(), std::exp2(recording.powers[step])) << recording.steps << " at " << step;
    }
  }
}

TEST(LossScaler, AFixedScaleNeverMovesAndOtherPrecisionsHaveNone) {
  for (const DType compute : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    LossScaler scaler({.fixed = 128, .window = 1, .hysteresis = 1}, compute);
    scaler.restore({.scale = 4});
    for (const bool overflow : {true, true, false, false, false}) scaler.observe(overflow);
    EXPECT_EQ(scaler.scale(), compute == DType::kFloat16 ? 128 : 1);
    EXPECT_FALSE(scaler.can_shrink());
  }
}

TEST(LossScaler, StaysFiniteIfNothingEverOverflows) {
  LossScaler scaler({.window = 1}, DType::kFloat16);
  for (int step = 0; step < 2000; ++step) scaler.observe(false);
  EXPECT_TRUE(std::isfinite(static_cast<float>(scaler.scale())));
}

}  // namespace
}  // namespace shardfit
