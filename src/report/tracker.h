// Passes a run's log on to an experiment tracker, such as wandb, through its own client in a companion process.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <thread>

#include "companion/companion.h"
#include "config/job.h"

namespace shardfit {

// The run never waits for it: records wait in a bounded queue, and a thread hands them over. While the tracker fails,
// that thread warns once and keeps trying.
class Tracker {
 public:
  // `config` is the job's resolved_settings(). Throws UserError if there is no Python.
  Tracker(const TrackerSettings& settings, const OutputSettings& output, const Json& config);
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker();

  // An entry of log_history. A `restored` one is from before the checkpoint that the run resumes.
  void add(const nlohmann::json& record, bool restored);

  void finish(bool failed);  // No record follows. Returns at once.
  void wait();               // After finish(): for as long as the tracker keeps answering, up to a limit.

 private:
  using Clock = std::chrono::steady_clock;
  struct Request {
    const char* function;
    std::string arguments;  // JSON.
  };

  void serve(const Request& start);
  bool deliver(const Request& request);

  const std::string name_;
  Companion python_{"trackers"};
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::deque<Request> queue_;
  Clock::time_point asked_at_ = Clock::now();  // The request that is under way.
  bool finishing_ = false;
  bool abandoned_ = false;
  bool done_ = false;
  bool warned_ = false;
  std::thread thread_;
};

}  // namespace shardfit
