#include "binding/session.h"

#include <ATen/ops/zeros.h>
#include <fmt/core.h>

#include <algorithm>

#include "dataset/checksum.h"
#include "platform/watched.h"

namespace shardfit {
namespace {

constexpr int64_t kAnnouncementBytes = 256;
constexpr Activity kAnnouncing{Phase::kWaitingForRanks, "announce"};

int threads_of(const World& world) { return std::max(usable_cores() / world.local_size, 1); }

RankHardware hardware_of(const World& world) {
  RankHardware hardware;
  hardware.threads = threads_of(world);
  return hardware;
}

void compare_announcements(Collectives& ranks, const std::string& action) {
  constexpr std::size_t kRoom = kAnnouncementBytes - 1;
  const std::string text =
      action.size() <= kRoom ? action : action.substr(0, kRoom - kChecksumDigits) + checksum_of(action);
  const Tensor all = at::zeros({ranks.size() * kAnnouncementBytes}, at::kByte);
  const auto text_of = [&](int rank) { return static_cast<char*>(all.data_ptr()) + rank * kAnnouncementBytes; };
  text.copy(text_of(ranks.rank()), kRoom);
  ranks.all_gather(all);
  for (int rank = 1; rank < ranks.size(); ++rank) {
    if (std::string_view(text_of(rank)) == text_of(0)) continue;
    throw RunError(fmt::format(
        "the ranks have diverged, so the run stops before the next update: rank 0 {}, but rank {} {}. All ranks must "
        "make the same calls, and at stage 3 call the same modules in the same order. If a module chooses among its "
        "children, give its class to deepspeed.utils.set_z3_leaf_modules, or use stage 2.",
        text_of(0), rank, text_of(rank)));
  }
}

}  // namespace

Session::Session(const Platform& platform, const World& world, at::Device device, Patience patience)
    : device_(device),
      rendezvous_(world, patience.work),
      backend_(platform.backend(world, hardware_of(world))),
      streams_(*backend_, threads_of(world)) {
  if (world.size == 1) return;
  Watch& watch = watch_.emplace(
      rendezvous_.world(), patience, [this](const std::string& text) { return rendezvous_.broadcast(text); },
      [this](const std::exception& error) { fail_rank(rendezvous_.world(), error); });
  collectives_ = std::make_shared<WatchedCollectives>(platform.connect(rendezvous_), watch);
  on_host_ = device.is_cpu() ? collectives_ : std::make_shared<WatchedCollectives>(connect_cpus(rendezvous_), watch);
}

Event Session::callers_work() {
  const std::shared_ptr<DeviceMarker> marker = backend_->mark(/*timed=*/false);
  if (!marker) return {};
  return streams_.compute.run({}, [marker] { marker->block_stream(); });
}

void Session::announce(const std::string& action) {
  if (on_host_->size() == 1) return;
  streams_.exchange.run(kAnnouncing, {}, [this, action] { compare_announcements(*on_host_, action); });
}

std::vector<double> Session::sum(const std::string& action, const std::vector<double>& numbers) {
  if (on_host_->size() == 1) return numbers;
  announce(action);
  const int64_t count = std::ssize(numbers);
  const Tensor all = at::zeros({on_host_->size() * count}, at::kDouble);
  std::ranges::copy(numbers, all.data_ptr<double>() + on_host_->rank() * count);
  streams_.order_after(streams_.exchange.run(kAnnouncing, {}, [this, all] { on_host_->all_gather(all); }));

  std::vector<double> sums(count);
  const double* terms = all.const_data_ptr<double>();
  for (int64_t i = 0; i < all.numel(); ++i) sums[i % count] += terms[i];
  return sums;
}

void Session::depart() {
  finish_work();
  if (watch_) watch_->depart();
}

}  // namespace shardfit
