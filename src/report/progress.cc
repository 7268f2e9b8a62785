#include "report/progress.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int64_t kBarCells = 10;  // With the figures beside it, the bar fits 80 columns.

}  // namespace

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

Progress::Progress(int64_t total_steps, std::chrono::milliseconds max_silence) : total_steps_(total_steps) {
  draw_bar();
  if (!stderr_is_terminal()) thread_ = std::thread([this, max_silence] { break_silences(max_silence); });
}

void Progress::resume_at(const Position& position) {
  const std::scoped_lock lock(mutex_);
  first_ = position_ = position;
  draw_bar();
}

void Progress::advance(const Position& position) {
  const std::scoped_lock lock(mutex_);
  position_ = position;
  position_seconds_ = elapsed_seconds();
  draw_bar();
}

void Progress::print(std::string_view detail) {
  const std::scoped_lock lock(mutex_);
  print_locked(detail);
  draw_bar();
}

void Progress::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (stopped_) return;
    stopped_ = true;
  }
  stop_requested_.notify_one();
  if (thread_.joinable()) thread_.join();
  show_status("");
}

double Progress::elapsed_seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

double Progress::remaining_seconds() const {
  return seconds_per_step() * std::max<int64_t>(total_steps_ - position_.step, 0);
}

double Progress::seconds_per_step() const { return started() ? position_seconds_ / (position_.step - first_.step) : 0; }

double Progress::tokens_per_second() const {
  return position_seconds_ > 0 ? (position_.tokens - first_.tokens) / position_seconds_ : 0;
}

std::string Progress::loss_text() const {
  return position_.loss ? fmt::format("loss {:.4f}", *position_.loss) : "skipped";
}

std::string Progress::pace_text() const {
  if (!started()) return "";
  const double rate = tokens_per_second();
  return fmt::format("  {} tokens/s  {}  {} left",
                     rate < 10 ? fmt::format("{:.1f}", rate) : with_commas(std::llround(rate)),
                     format_bytes(position_.memory), format_duration(remaining_seconds()));
}

void Progress::print_locked(std::string_view detail) {
  log_line(fmt::format("step {:>{}}/{}  {}{}", position_.step, std::to_string(total_steps_).size(), total_steps_,
                       detail, pace_text()));
  last_line_ = Clock::now();
}

void Progress::draw_bar() const {
  if (stopped_) return;
  std::string bar;
  for (int64_t cell = 1; cell <= kBarCells; ++cell)
    bar += cell * total_steps_ <= position_.step * kBarCells ? "█" : "░";
  show_status(fmt::format("{} {}/{}  {}{}", bar, position_.step, total_steps_, started() ? loss_text() : "starting",
                          pace_text()));
}

void Progress::break_silences(std::chrono::milliseconds max_silence) {
  std::unique_lock lock(mutex_);
  while (!stop_requested_.wait_until(lock, last_line_ + max_silence, [this] { return stopped_; })) {
    if (Clock::now() < last_line_ + max_silence) continue;
    const std::string elapsed = fmt::format("{} elapsed", format_duration(elapsed_seconds()));
    print_locked(started() ? fmt::format("{}  {}", loss_text(), elapsed) : elapsed);
  }
}

}  // namespace shardfit
