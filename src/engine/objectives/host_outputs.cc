#include "objectives/host_outputs.h"

#include <algorithm>

namespace shardfit {

HostOutputs::HostOutputs(const RankContext& rank, int64_t width)
    : rank_(rank),
      width_(width),
      gathered_(rank.memory.buffer("vectors", at::kFloat)),
      values_(rank.memory.buffer("vectors", at::kFloat, Tier::kHost)),
      gradients_(rank.memory.buffer("vector_gradients", at::kFloat, Tier::kHost)) {}

void HostOutputs::gather(const Deal& deal, int64_t sweep, const Tensor& own, int64_t shift) {
  Collectives& collectives = rank_.collectives;
  const std::vector<Range>& of_rank = deal.targets_of[sweep];
  const int64_t most = std::ranges::max(of_rank, {}, &Range::size).size();
  const Tensor whole = gathered_.narrow(0, 0, collectives.size() * most * width_);
  const Tensor mine = matrix_at(collectives.shard(whole, collectives.rank()), 0, own.size(0), width_);
  const Event placed = rank_.streams.compute.run(gathered_free_, [mine, own] { ops::convert(mine, own); });
  const Event gathered = rank_.streams.exchange.run(placed, [&collectives, whole] { collectives.all_gather(whole); });
  gathered_free_ = gathered;
  for (int rank = 0; rank < collectives.size(); ++rank) {
    const int64_t elements = of_rank[rank].size() * width_;
    gathered_free_ += rank_.mover.download(values_.narrow(0, (of_rank[rank].begin + shift) * width_, elements),
                                           collectives.shard(whole, rank).narrow(0, 0, elements), gathered);
  }
}

void HostOutputs::compute(const std::function<void()>& task) {
  Streams& streams = rank_.streams;
  streams.synchronize(streams.host.run({Phase::kForward, "loss"}, streams.upload.last() + gathered_free_, task));
}

Event HostOutputs::upload_gradients(const Deal& deal, int64_t sweep, const Tensor& own, int64_t shift) {
  const Range targets = deal.targets_of[sweep][rank_.collectives.rank()].shifted(shift);
  return rank_.mover.upload(own, slice(gradients(targets.end), targets), rank_.streams.compute.last());
}

}  // namespace shardfit
