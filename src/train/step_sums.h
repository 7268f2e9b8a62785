// The few numbers that all ranks must agree on after a step. Sharing them is the step's one wait for the device.
#pragma once

#include <vector>

#include "zero/sharding.h"

namespace shardfit {

class StepSums {
 public:
  struct Totals {
    double loss = 0;                   // Summed over targets.
    double squares = 0;                // Of the gradient.
    std::vector<double> busy_seconds;  // Of each rank's compute stream, up to the call before this one.
    std::vector<Bytes> peaks;          // Each rank's measured memory.
  };

  explicit StepSums(const RankContext& context);

  // fp64 [1], for one stream each to add to.
  Tensor loss() const { return own_.narrow(0, kLoss, 1); }
  Tensor device_squares() const { return own_.narrow(0, kDeviceSquares, 1); }
  Tensor host_squares() const { return host_squares_; }

  // Waits for all queued work on all ranks, and starts the sums afresh. Every rank gets the same bits.
  // `host_loss` is added to this rank's loss.
  Totals collect(double host_loss = 0, Bytes own_peak = {});

 private:
  enum Column { kLoss, kDeviceSquares, kHostSquares, kPeak, kBusy };

  RankContext context_;
  Tensor device_;  // [ranks x kSumsPerRank]
  Tensor own_;
  Tensor host_;
  Tensor host_squares_;
  double busy_seconds_ = 0;
};

}  // namespace shardfit
