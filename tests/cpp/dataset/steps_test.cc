#include "dataset/steps.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <numeric>

#include "dataset/shuffle.h"
#include "support/files.h"

namespace shardfit {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

int64_t checksum(const std::vector<int64_t>& order) {
  int64_t sum = 0;
  for (int64_t i = 0; i < std::ssize(order); ++i) sum += i * order[i];
  return sum;
}

// The expected orders were printed by torch 2.11 and NumPy.
TEST(Shuffle, EqualsTorchRandperm) {
  EXPECT_THAT(torch_permutation(10, 42), ElementsAre(2, 6, 1, 8, 4, 5, 0, 9, 3, 7));
  EXPECT_THAT(torch_permutation(10, (1ULL << 40) + 5), ElementsAre(1, 4, 9, 6, 3, 5, 0, 2, 8, 7));
  EXPECT_EQ(checksum(torch_permutation(100000, 7)), 250090304507815);
}

TEST(Shuffle, EqualsNumPysDefaultGenerator) {
  EXPECT_THAT(numpy_permutation(10, 42), ElementsAre(5, 6, 0, 7, 3, 2, 4, 9, 1, 8));
  EXPECT_THAT(numpy_permutation(10, (1ULL << 40) + 5), ElementsAre(8, 1, 2, 5, 3, 0, 9, 7, 4, 6));
  EXPECT_EQ(checksum(numpy_permutation(100000, 7)), 249831384454160);
}

TEST(Steps, FollowTheTrainersOrderAndEndAnEpochShort) {
  StepSchedule steps({.rows_per_rank = 1, .accumulation = 2, .epochs = 1.5}, 10, 2);
  EXPECT_EQ(steps.total_steps(), 5);
  EXPECT_THAT(steps.rows_of(3), ElementsAre(8, 4, 9, 0));  // Seed 43.
  EXPECT_THAT(steps.rows_of(0), ElementsAre(2, 6, 1, 8));
  EXPECT_THAT(steps.rows_of(2), ElementsAre(3, 7));
  EXPECT_DOUBLE_EQ(steps.epoch_after(2), 0.8);  // Four of five micro-batches.
  EXPECT_DOUBLE_EQ(steps.epoch_after(3), 1);
  EXPECT_DOUBLE_EQ(steps.epoch_after(4), 1.4);
}

TEST(Steps, DropLastKeepsOnlyWholeMicroBatches) {
  StepSchedule steps({.rows_per_rank = 3, .accumulation = 2, .max_steps = 7, .drop_last = true}, 10, 1);
  EXPECT_EQ(steps.total_steps(), 7);
  EXPECT_EQ(steps.steps_per_epoch(), 2);
  EXPECT_THAT(steps.rows_of(1), ElementsAre(0, 9, 3));
}

TEST(Steps, RowsThatDoNotDivideAmongRanksAreLeftOutBeforeTheShuffle) {
  StepSchedule steps({.rows_per_rank = 3, .drop_uneven = true}, 11, 2);
  EXPECT_THAT(steps.rows_of(0), ElementsAre(2, 6, 1, 8, 4, 5));
  EXPECT_THAT(steps.rows_of(1), ElementsAre(0, 9, 3, 7));
  EXPECT_THAT(test::refusal([] { StepSchedule({.drop_uneven = true}, 1, 2); }), HasSubstr("fewer ranks"));
}

TEST(Steps, WithoutShuffleEachEpochIsInOrder) {
  StepSchedule steps({.rows_per_rank = 2, .shuffle = false}, 3, 1);
  EXPECT_THAT(steps.rows_of(2), ElementsAre(0, 1));
  EXPECT_THAT(steps.rows_of(3), ElementsAre(2));
}

TEST(Steps, SettingsThatLeaveNoStepAreRefused) {
  EXPECT_THAT(test::refusal([] { StepSchedule({.drop_last = true}, 10, 2); }), HasSubstr("dataloader_drop_last"));
  EXPECT_THAT(test::refusal([] { StepSchedule({.epochs = 0}, 10, 2); }), HasSubstr("num_train_epochs"));
  EXPECT_THAT(test::refusal([] { StepSchedule({.epochs = 1e300}, 10, 2); }), HasSubstr("num_train_epochs"));
  EXPECT_THAT(test::refusal([] { StepSchedule({1LL << 40, 1LL << 40}, 10, 2); }), HasSubstr("batch_size"));
}

RC_GTEST_PROP(Steps, AnEpochHasEveryRowOnce, ()) {
  const auto count = [](int64_t most) { return *rc::gen::inRange<int64_t>(1, most + 1); };
  std::vector<int64_t> all(count(200));
  std::iota(all.begin(), all.end(), 0);
  StepSchedule steps({.rows_per_rank = count(5), .accumulation = count(5)}, std::ssize(all), count(5));
  const int64_t first = (count(3) - 1) * steps.steps_per_epoch();
  std::vector<int64_t> seen;
  for (int64_t step = first; step < first + steps.steps_per_epoch(); ++step) {
    const std::vector<int64_t> rows = steps.rows_of(step);
    RC_ASSERT(!rows.empty());
    seen.insert(seen.end(), rows.begin(), rows.end());
  }
  std::ranges::sort(seen);
  RC_ASSERT(seen == all);
}

}  // namespace
}  // namespace shardfit
