#include "report/curve.h"

namespace shardfit {
namespace {

Curve::Point merged(const Curve::Point& a, const Curve::Point& b) {
  const std::int64_t finite = a.finite + b.finite;
  double mean = a.finite > 0 ? a.mean : b.mean;
  if (a.finite > 0 && b.finite > 0) mean = std::lerp(a.mean, b.mean, static_cast<double>(b.finite) / finite);
  return {.first_step = a.first_step,
          .last_step = b.last_step,
          .last_epoch = b.last_epoch,
          .finite = finite,
          .mean = mean,
          .low = std::fmin(a.low, b.low),
          .high = std::fmax(a.high, b.high),
          .gaps = a.gaps + b.gaps};
}

}  // namespace

void Curve::add(double step, double epoch, double value) {
  const Point point = std::isfinite(value) ? Point{step, step, epoch, 1, value, value, value, 0}
                                           : Point{step, step, epoch, 0, NAN, NAN, NAN, 1};
  if (!points_.empty() && points_.back().finite + points_.back().gaps < values_per_point_) {
    points_.back() = merged(points_.back(), point);
    return;
  }
  if (points_.size() == kMaxPoints) {
    for (std::size_t i = 0; i < kMaxPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMaxPoints / 2);
    values_per_point_ *= 2;
  }
  points_.push_back(point);
}

void Curve::drop_from(double step) {
  while (!points_.empty() && points_.back().first_step >= step) points_.pop_back();
}

}  // namespace shardfit
