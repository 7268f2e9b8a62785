#include "train/step_sums.h"

#include "plan/buffers.h"

namespace shardfit {

StepSums::StepSums(const RankContext& context) : context_(context) {
  const int64_t elements = context.collectives.size() * kSumsPerRank;
  const Tensor host = context.memory.buffer("sums", at::kDouble, Tier::kHost);
  device_ = context.memory.buffer("sums", at::kDouble).narrow(0, 0, elements);
  own_ = context.collectives.shard(device_, context.collectives.rank());
  host_ = host.narrow(0, 0, elements);
  host_squares_ = host.narrow(0, elements, 1);
}

StepSums::Totals StepSums::collect(double host_loss, Bytes own_peak) {
  Streams& streams = context_.streams;
  streams.synchronize(streams.exchange.run(streams.everything(), [this, host_loss, own_peak] {
    loss().add_(host_loss);
    own_.narrow(0, kBusy, 1).fill_(busy_seconds_);
    own_.narrow(0, kHostSquares, 1).copy_(host_squares_, /*non_blocking=*/true);
    own_.narrow(0, kPeak, 1).fill_(static_cast<double>(own_peak.count));
    context_.collectives.all_gather(device_);
    host_.copy_(device_, /*non_blocking=*/true);
    own_.zero_();
  }));
  host_squares_.zero_();
  busy_seconds_ = streams.compute.busy_seconds();

  Totals totals;
  const int ranks = context_.collectives.size();
  for (int rank = 0; rank < ranks; ++rank) {
    const double* sums = host_.const_data_ptr<double>() + rank * kSumsPerRank;
    totals.loss += sums[kLoss];
    totals.busy_seconds.push_back(sums[kBusy]);
    totals.peaks.push_back({static_cast<int64_t>(sums[kPeak])});
    // In stage 0 every rank owns the whole gradient.
    if (rank < context_.sharding.placement().shards()) totals.squares += sums[kDeviceSquares] + sums[kHostSquares];
  }
  return totals;
}

}  // namespace shardfit
