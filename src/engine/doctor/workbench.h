// The memory and streams that an examination works with, and its stopwatch.
#pragma once

#include <functional>

#include "comm/collectives.h"
#include "device/memory.h"
#include "device/mover.h"
#include "launch/examination.h"

namespace shardfit {

class Workbench {
 public:
  // The arguments outlive the object. Throws DoesNotFit.
  Workbench(const ExaminationRequest& request, Backend& backend, Collectives& collectives, const ShareText& share);

  bool on_gpu() const { return request.kind == DeviceKind::kCuda; }
  bool has(DType type) const;

  // All the room of a tier, which is larger than the processor's caches. Each use overwrites the last.
  Tensor room(at::ScalarType type, Tier tier = Tier::kDevice) const { return memory_.buffer("room", type, tier); }
  Bytes room_size() const { return room_size_; }

  void run(Stream& stream, std::function<void()> task) { streams.synchronize(stream.run({}, std::move(task))); }
  void wait_for_all() const { share_(""); }
  bool holds_for_all(bool own) const;

  static constexpr int kSamples = 7;

  // The median time of the work that `queue` queues. A collective: all ranks repeat it equally often.
  double seconds_of(const std::function<Event()>& queue, int samples = kSamples);
  double seconds_of(Stream& stream, const std::function<void()>& task, int samples = kSamples) {
    return seconds_of([&] { return stream.run({}, task); }, samples);
  }

 private:
  const ShareText& share_;
  const Bytes room_size_;
  const Memory memory_;

 public:
  const ExaminationRequest& request;
  Collectives& collectives;
  Streams streams;
  Mover mover;
};

// Each adds its checks and its rates.
void examine_arithmetic(Workbench& bench, Checkup& checkup);
void examine_copies(Workbench& bench, Checkup& checkup);
void examine_collectives(Workbench& bench, Checkup& checkup);
void examine_disk(Workbench& bench, Checkup& checkup);

}  // namespace shardfit
