// A logged quantity over the steps of a run, in bounded memory.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace shardfit {

// Once there are too many points, neighbours merge. A merged point keeps the range of its values, so that no spike is
// lost, and counts those that were not finite, so that no mean can pass for them.
class Curve {
 public:
  static constexpr std::size_t kMaxPoints = 1024;

  struct Point {
    double first_step = 0;
    double last_step = 0;
    double last_epoch = 0;
    std::int64_t finite = 0;  // Values; the next three are of these.
    double mean = NAN;
    double low = NAN;
    double high = NAN;
    std::int64_t gaps = 0;  // Values that were not finite. A line must not run through a point that has any.

    double step() const { return first_step / 2 + last_step / 2; }
  };

  void add(double step, double epoch, double value);
  void drop_from(double step);  // Forgets the points that begin at or after `step`.

  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
  std::int64_t values_per_point_ = 1;
};

}  // namespace shardfit
