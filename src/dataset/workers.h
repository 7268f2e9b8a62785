// Threads that last for a whole reading, so that what a tokenizer keeps for each thread stays warm.
#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <functional>
#include <thread>
#include <vector>

namespace shardfit {

class Workers {
 public:
  // The calling thread is one of them.
  explicit Workers(int threads) : meeting_(std::max(threads, 1)) {
    for (int i = 1; i < threads; ++i) others_.push_back(start());
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() {
    action_ = nullptr;
    meeting_.arrive_and_wait();
  }

  // Calls `action`, which must not throw, with each index below `count`.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& action) {
    action_ = &action;
    count_ = count;
    next_ = 0;
    meeting_.arrive_and_wait();
    work();
  }

 private:
  std::jthread start() {
    try {
      return std::jthread([this] {
        for (meeting_.arrive_and_wait(); action_ != nullptr; meeting_.arrive_and_wait()) work();
      });
    } catch (const std::system_error&) {
      meeting_.arrive_and_drop();  // The others do its share.
      return {};
    }
  }

  void work() {
    for (std::size_t index = next_++; index < count_; index = next_++) (*action_)(index);
    meeting_.arrive_and_wait();
  }

  std::barrier<> meeting_;
  const std::function<void(std::size_t)>* action_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::jthread> others_;  // Last, so that they are joined first.
};

}  // namespace shardfit
