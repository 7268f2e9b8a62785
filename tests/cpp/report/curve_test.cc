#include "report/curve.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace shardfit {
namespace {

TEST(Curve, EachPointTellsTheTruthOfItsSteps) {
  EXPECT_TRUE(rc::check([] {
    std::mt19937 random(*rc::gen::arbitrary<unsigned>());
    std::vector<double> values(random() % 6000);
    Curve curve;
    for (std::size_t step = 0; step < values.size(); ++step) {
      values[step] = random() % 50 == 0 ? (random() % 2 == 0 ? NAN : INFINITY) : random() % 1000 / 7.0;
      curve.add(step, 0, values[step]);
    }
    RC_ASSERT(curve.points().size() <= Curve::kMaxPoints);
    RC_ASSERT(curve.points().size() >= std::min(values.size(), Curve::kMaxPoints / 2));
    std::size_t step = 0;
    for (const Curve::Point& point : curve.points()) {
      RC_ASSERT(point.first_step == step);
      std::vector<double> finite;
      for (; step <= point.last_step; ++step) {
        if (std::isfinite(values[step])) finite.push_back(values[step]);
      }
      RC_ASSERT(point.finite == std::ssize(finite));
      RC_ASSERT(point.gaps == step - point.first_step - finite.size());
      RC_ASSERT(std::isnan(point.mean) == finite.empty());
      if (finite.empty()) continue;
      RC_ASSERT(point.low == std::ranges::min(finite) && point.high == std::ranges::max(finite));
      RC_ASSERT(std::abs(point.mean - std::reduce(finite.begin(), finite.end()) / finite.size()) < 1e-9);
    }
    RC_ASSERT(step == values.size());
  }));
}

}  // namespace
}  // namespace shardfit
