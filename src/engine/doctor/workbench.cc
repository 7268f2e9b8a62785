#include "doctor/workbench.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "hardware/cards.h"
#include "plan/buffers.h"

namespace shardfit {
namespace {

constexpr Bytes kLeastRoom = mib(32);
constexpr double kSampleSeconds = 0.025;
constexpr double kMostRepeats = 200;

// The same on all ranks, as collectives need.
Bytes agree_on_room(const ExaminationRequest& request, const ShareText& share) {
  Bytes room = std::min(request.kind == DeviceKind::kCuda ? mib(512) : mib(256), request.hardware.budget / 4);
  for (const std::string& text : share(std::to_string(room.count))) room = std::min(room, Bytes{std::stoll(text)});
  if (room < kLeastRoom) {
    throw DoesNotFit(fmt::format(
        "a rank has less than the {} of free memory that the checks need. Free some, or give a lower --nproc.",
        format_bytes(kLeastRoom * 4)));
  }
  return {round_down(room.count, kLeastRoom.count)};
}

}  // namespace

Workbench::Workbench(const ExaminationRequest& request, Backend& backend, Collectives& collectives,
                     const ShareText& share)
    : share_(share),
      room_size_(agree_on_room(request, share)),
      memory_(backend,
              {{"room", Tier::kDevice, room_size_},
               {"room", Tier::kHost, room_size_},
               {"staging", Tier::kHost, mib(1) * kStagingSlots}},
              {}),
      request(request),
      collectives(collectives),
      streams(backend, request.hardware.threads),
      mover(streams, memory_.buffer("staging", at::kByte, Tier::kHost), kStagingSlots) {}

bool Workbench::has(DType type) const {
  return type != DType::kBFloat16 || !on_gpu() || has_bf16(request.hardware.compute_capability);
}

bool Workbench::holds_for_all(bool own) const {
  return std::ranges::none_of(share_(own ? "yes" : ""), &std::string::empty);
}

double Workbench::seconds_of(const std::function<Event()>& queue, int samples) {
  const auto sample = [&](int repeats) {
    const double start = Timeline::now();
    Event done;
    for (int i = 0; i < repeats; ++i) done += queue();
    streams.synchronize(done);
    return (Timeline::now() - start) / repeats;
  };
  sample(1);  // Libraries set themselves up.
  const int wanted = static_cast<int>(std::clamp(std::ceil(kSampleSeconds / sample(1)), 1.0, kMostRepeats));
  const int repeats = std::stoi(share_(std::to_string(wanted)).front());
  std::vector<double> times(samples);
  for (double& seconds : times) seconds = sample(repeats);
  std::ranges::sort(times);
  return times[samples / 2];
}

}  // namespace shardfit
