// The few numbers that all ranks must agree on after a step. Sharing them is the step's one wait for the device.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "zero/sharding.h"

namespace shardfit {

class StepSums {
 public:
  using Tallies = std::array<double, 16>;  // For metrics. The objective says what each counts.

  struct Totals {
    double loss = 0;                            // Summed over targets.
    double squares = 0;                         // Of the gradient.
    std::vector<double> busy_seconds;           // Of each rank's compute stream, up to the call before this one.
    std::vector<Bytes> peaks;                   // Each rank's measured memory.
    std::vector<SecondsByPhase> phase_seconds;  // Each rank's, as busy_seconds. Only where `own_peak` is given.
    Tallies tallies{};
  };

  explicit StepSums(const RankContext& context);

  // fp64 [1], for one stream each to add to.
  Tensor loss() const { return own_.narrow(0, kLoss, 1); }
  Tensor device_squares() const { return own_.narrow(0, kDeviceSquares, 1); }
  Tensor host_squares() const { return host_squares_; }

  // For the tasks of the host stream to add to.
  void add_loss(double loss) { host_loss_ += loss; }
  Tallies& tallies() { return tallies_; }

  // Waits for all queued work on all ranks, and starts the sums afresh. Every rank gets the same bits.
  // `host_loss` is added to this rank's loss.
  Totals collect(double host_loss = 0, Bytes own_peak = {});

  // Every rank's text, by rank. Only right after collect(). It takes an exchange for every few hundred bytes.
  std::vector<std::string> share(const std::string& text);
  std::vector<double> share(const std::vector<double>& numbers);  // Likewise, one rank's after another's.

  // Flags that all ranks must act on at the same step. Each collect() calls `source` for this rank's, on another
  // thread, once the queued work is done.
  void poll_flags(std::function<std::uint32_t()> source) { flag_source_ = std::move(source); }
  // The union of all ranks' flags in the exchanges since the last call. The same on every rank.
  std::uint32_t take_flags() { return std::exchange(flags_, 0); }

 private:
  enum Column { kLoss, kDeviceSquares, kHostSquares, kPeak, kBusy, kFlags, kPhases, kTallies = kPhases + kPhaseCount };

  RankContext context_;
  Tensor device_;  // [ranks x kSumsPerRank]
  Tensor own_;
  Tensor host_;
  Tensor host_squares_;
  double busy_seconds_ = 0;
  double host_loss_ = 0;
  Tallies tallies_{};
  std::function<std::uint32_t()> flag_source_;
  std::uint32_t flags_ = 0;
};

}  // namespace shardfit
