#include "sweep/step_sums.h"

#include <algorithm>
#include <span>

#include "base/text.h"
#include "device/pinned.h"
#include "plan/buffers.h"

namespace shardfit {

StepSums::StepSums(const RankContext& context) : context_(context) {
  static_assert(kTallies + std::tuple_size_v<Tallies> <= kSumsPerRank);
  const int64_t elements = context.collectives.size() * kSumsPerRank;
  const Tensor host = context.memory.buffer("sums", at::kDouble, Tier::kHost);
  device_ = context.memory.buffer("sums", at::kDouble).narrow(0, 0, elements);
  own_ = context.collectives.shard(device_, context.collectives.rank());
  host_ = host.narrow(0, 0, elements);
  host_squares_ = host.narrow(0, elements, 1);
}

StepSums::Totals StepSums::collect(double host_loss, Bytes own_peak) {
  Streams& streams = context_.streams;
  streams.synchronize(
      streams.exchange.run({Phase::kWaitingForRanks, "share sums"}, streams.everything(), [this, host_loss, own_peak] {
        loss().add_(host_loss + std::exchange(host_loss_, 0));
        const Tensor staged = host_.narrow(0, 0, std::ssize(tallies_));
        std::ranges::copy(std::exchange(tallies_, {}), staged.data_ptr<double>());
        copy_pinned(own_.narrow(0, kTallies, staged.numel()), staged);
        own_.narrow(0, kBusy, 1).fill_(busy_seconds_);
        copy_pinned(own_.narrow(0, kHostSquares, 1), host_squares_);
        own_.narrow(0, kPeak, 1).fill_(static_cast<double>(own_peak.count));
        if (flag_source_) own_.narrow(0, kFlags, 1).fill_(static_cast<double>(flag_source_()));
        for (int i = 0; own_peak.count > 0 && i < kPhaseCount; ++i) {
          own_.narrow(0, kPhases + i, 1).fill_(context_.streams.timeline.phase_seconds()[i]);
        }
        context_.collectives.all_gather(device_);
        copy_pinned(host_, device_);
        own_.zero_();
      }));
  host_squares_.zero_();
  streams.timeline.settle();
  busy_seconds_ = streams.compute.busy_seconds();

  Totals totals;
  const int ranks = context_.collectives.size();
  for (int rank = 0; rank < ranks; ++rank) {
    const double* sums = host_.const_data_ptr<double>() + rank * kSumsPerRank;
    totals.loss += sums[kLoss];
    for (std::size_t i = 0; i < tallies_.size(); ++i) totals.tallies[i] += sums[kTallies + i];
    flags_ |= static_cast<std::uint32_t>(sums[kFlags]);
    totals.busy_seconds.push_back(sums[kBusy]);
    totals.peaks.push_back({static_cast<int64_t>(sums[kPeak])});
    std::copy_n(sums + kPhases, kPhaseCount, totals.phase_seconds.emplace_back().begin());
    // The first shard group owns the whole gradient, and the others hold copies of it.
    if (rank < context_.sharding.placement().shards()) totals.squares += sums[kDeviceSquares] + sums[kHostSquares];
  }
  return totals;
}

// A piece is the count of the bytes that are left, and then as many of them as fit.
std::vector<std::string> StepSums::share(const std::string& text) {
  constexpr std::size_t kPiece = (kSumsPerRank - 1) * sizeof(double);
  Collectives& collectives = context_.collectives;
  const Tensor staged = collectives.shard(host_, collectives.rank());
  std::vector<std::string> texts(collectives.size());
  for (std::size_t sent = 0, longest = 1; sent < longest; sent += kPiece) {
    const std::string_view rest = std::string_view(text).substr(std::min(sent, text.size()));
    auto* piece = staged.data_ptr<double>();
    piece[0] = static_cast<double>(rest.size());
    rest.copy(reinterpret_cast<char*>(piece + 1), kPiece);
    context_.streams.synchronize(context_.streams.exchange.run(context_.streams.everything(), [this, staged] {
      copy_pinned(own_, staged);
      context_.collectives.all_gather(device_);
      copy_pinned(host_, device_);
      own_.zero_();
    }));
    for (std::size_t rank = 0; rank < texts.size(); ++rank) {
      const double* received = host_.const_data_ptr<double>() + rank * kSumsPerRank;
      const auto left = static_cast<std::size_t>(received[0]);
      texts[rank].append(reinterpret_cast<const char*>(received + 1), std::min(left, kPiece));
      longest = std::max(longest, sent + left);
    }
  }
  return texts;
}

std::vector<double> StepSums::share(const std::vector<double>& numbers) {
  const std::span bytes = std::as_bytes(std::span(numbers));
  const std::string all = join(share(std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size())), "");
  std::vector<double> shared(all.size() / sizeof(double));
  all.copy(reinterpret_cast<char*>(shared.data()), all.size());
  return shared;
}

}  // namespace shardfit
