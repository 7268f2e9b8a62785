#include "report/tracker.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "report/job_summary.h"

namespace shardfit {
namespace {

constexpr std::size_t kMostWaitingRecords = 20'000;  // About 5 MiB. The oldest go first.
constexpr std::chrono::seconds kPauseAfterFailure{15};
constexpr std::chrono::seconds kLongestSilence{30};  // At the end of a run: of one request, and of all.
constexpr std::chrono::seconds kLongestWait{120};

template <typename Value>
std::string request_text(const Value& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Tracker::Tracker(const TrackerSettings& settings, const OutputSettings& output, const Json& config)
    : name_(settings.name) {
  Json start = {{"tracker", name_}, {"name", run_name(output)}, {"config", config}, {"options", settings.options}};
  if (!settings.api_key.empty()) start["options"]["api_key"] = settings.api_key.reveal();
  thread_ = std::thread([this, request = Request{"start", request_text(start)}] { serve(request); });
}

Tracker::~Tracker() {
  {
    const std::scoped_lock lock(mutex_);
    abandoned_ = true;
  }
  changed_.notify_all();
  python_.abandon();
  thread_.join();
}

void Tracker::add(const nlohmann::json& record, bool restored) {
  const std::scoped_lock lock(mutex_);
  if (done_) return;
  if (queue_.size() == kMostWaitingRecords) queue_.pop_front();
  queue_.push_back({"log", request_text(nlohmann::json{{"record", record}, {"restored", restored}})});
  changed_.notify_all();
}

void Tracker::finish(bool failed) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({"finish", request_text(Json{{"failed", failed}})});
  finishing_ = true;
  changed_.notify_all();
}

void Tracker::wait() {
  std::unique_lock lock(mutex_);
  const Clock::time_point limit = Clock::now() + kLongestWait;
  const auto deadline = [&] { return std::min(asked_at_ + kLongestSilence, limit); };
  while (!done_ && Clock::now() < deadline()) changed_.wait_until(lock, deadline());
  if (!done_) log_warning(fmt::format("{} does not answer, and may lack steps. trainer_state.json has all.", name_));
}

void Tracker::serve(const Request& start) {
  bool goes_on = deliver(start);
  std::unique_lock lock(mutex_);
  while (goes_on) {
    asked_at_ = Clock::time_point::max() - kLongestSilence;
    changed_.wait(lock, [this] { return abandoned_ || !queue_.empty(); });
    if (abandoned_) break;
    const Request request = std::move(queue_.front());
    queue_.pop_front();
    asked_at_ = Clock::now();
    changed_.notify_all();
    const bool is_last = finishing_ && queue_.empty();
    lock.unlock();
    goes_on = deliver(request) && !is_last;
    lock.lock();
  }
  done_ = true;
  queue_.clear();
  changed_.notify_all();
}

// Returns false if there is no point in going on.
bool Tracker::deliver(const Request& request) {
  while (true) {
    try {
      python_.call(request.function, Json::parse(request.arguments));
      return true;
    } catch (const std::runtime_error& error) {
      const bool is_for_good = dynamic_cast<const UserError*>(&error) != nullptr;  // No package, or no login.
      std::unique_lock lock(mutex_);
      if (!abandoned_ && !std::exchange(warned_, true)) {
        log_warning(fmt::format("the run goes on without {}{}: {}", name_, is_for_good ? "" : " until it answers",
                                error.what()));
      }
      if (is_for_good || finishing_ || abandoned_) return false;
      changed_.wait_for(lock, kPauseAfterFailure, [this] { return finishing_ || abandoned_; });
    }
  }
}

}  // namespace shardfit
