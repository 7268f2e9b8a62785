// The live view of a run on stderr: a bar on a terminal, plain lines elsewhere.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "base/units.h"

namespace shardfit {

// "1:02:03".
std::string format_duration(double seconds);

class Progress {
 public:
  struct Position {
    int64_t step = 0;
    std::optional<double> loss;  // Of that step. Empty if it was skipped.
    int64_t tokens = 0;          // So far.
    Bytes memory;
  };

  // Starts the clock. Off a terminal, a thread prints a line whenever there has been none for `max_silence`, so that
  // a long step does not look like a hang.
  explicit Progress(int64_t total_steps, std::chrono::milliseconds max_silence = std::chrono::seconds(30));
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { stop(); }

  void resume_at(const Position& position);  // The pace is that of the steps after it.
  void advance(const Position& position);
  void print(std::string_view detail);  // A line that stays: the step, `detail`, and the pace.
  void stop();                          // Removes the bar and ends the thread.

  double elapsed_seconds() const;
  double remaining_seconds() const;  // At the mean pace up to the last step.
  double seconds_per_step() const;
  double tokens_per_second() const;

 private:
  using Clock = std::chrono::steady_clock;

  bool started() const { return position_.step > first_.step; }
  std::string loss_text() const;
  std::string pace_text() const;
  void print_locked(std::string_view detail);
  void draw_bar() const;
  void break_silences(std::chrono::milliseconds max_silence);

  const int64_t total_steps_;
  const Clock::time_point start_ = Clock::now();

  // The owner changes these under the mutex, and so may read all but last_line_ without it.
  std::mutex mutex_;
  Position first_;
  Position position_;
  double position_seconds_ = 0;
  Clock::time_point last_line_ = start_;
  bool stopped_ = false;

  std::condition_variable stop_requested_;
  std::thread thread_;
};

}  // namespace shardfit
