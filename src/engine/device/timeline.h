// When each of a rank's tasks ran, and from that, where the time of its steps went.
//
// Streams overlap, so each instant counts once, for the first of these that was under way: the compute stream's task,
// the update on another stream, a collective, a copy. A wait is therefore charged to its cause, however indirect, and a
// transfer that arithmetic hides costs nothing.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "device/backend.h"

namespace shardfit {

class TraceFile;

// In the order of their claim to an instant. kNone has no claim.
enum class Phase { kForward, kBackward, kUpdate, kWaitingForRanks, kWaitingForCopies, kNone };
constexpr int kPhaseCount = 5;
using SecondsByPhase = std::array<double, kPhaseCount>;  // By Phase.

// What a task is for.
struct Activity {
  Phase phase = Phase::kNone;
  const char* name = "";  // A literal.
};

// One task, in seconds of the host's steady clock.
struct Span {
  int lane = 0;  // Its stream.
  Activity activity;
  int64_t step = 0;  // 0: outside every step.
  double start = 0;
  double end = 0;
};

// record() is for the streams' threads; all else is for the thread that submits their tasks.
class Timeline {
 public:
  // A task that has been issued. On a GPU its times are those of its markers, which are read once they are reached.
  struct Issued {
    Span span;
    std::shared_ptr<DeviceMarker> started;
    std::shared_ptr<DeviceMarker> ended;
  };

  explicit Timeline(Backend& backend);
  ~Timeline();

  static double now();

  int add_lane(const char* name);

  // Writes every task from the first step on. All ranks call this before their first collective. Throws UserError.
  void trace_to(const Path& file, int rank);

  // Tasks that are submitted between these two count towards the phases.
  void begin_step(int64_t step);
  void end_step() { step_ = 0; }
  int64_t step() const { return step_; }

  void record(Issued task);

  // Accounts for all tasks so far. Every stream must be idle, so this waits for nothing.
  void settle();

  // Accounts for the oldest tasks if there are very many, which bounds the memory of a step with many sweeps.
  void trim();

  // As of the last of those two calls.
  const SecondsByPhase& phase_seconds() const { return phase_seconds_; }
  double busy_seconds(int lane) const { return busy_seconds_[lane]; }

 private:
  std::vector<Span> take(std::size_t count);
  void account_for(std::vector<Span> spans);
  void charge(const std::vector<Span>& spans);
  void drop_anchor();

  Backend& backend_;
  std::vector<std::string> lanes_;
  int64_t step_ = 0;
  std::optional<double> first_step_start_;
  std::unique_ptr<TraceFile> trace_;

  std::mutex mutex_;
  std::deque<Issued> issued_;  // Under the mutex.

  // Ties the device's clock to the host's. Renewed by settle(), as a GPU gives intervals to only seven digits.
  std::unique_ptr<DeviceMarker> anchor_;
  double anchor_time_ = 0;

  double charged_until_ = 0;  // No instant before this is charged again.
  SecondsByPhase phase_seconds_{};
  std::vector<double> busy_seconds_;
};

}  // namespace shardfit
