// What all modules of one Python process share: the device, the streams, and the way to the other ranks.
//
// A script decides what happens when, so nothing guarantees that its ranks agree. Each therefore announces every
// collective on the host, and none is entered unless all have announced the same.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/stream.h"
#include "launch/watch.h"
#include "platform/platform.h"

namespace shardfit {

class Session {
 public:
  // A collective. The store at the world's address is torch's, and is needed only until this returns.
  Session(const Platform& platform, const World& world, at::Device device, Patience patience);

  // Held for every call from Python: autograd's threads and the garbage collector make calls too.
  std::recursive_mutex& mutex() { return mutex_; }

  at::Device device() const { return device_; }
  Backend& backend() { return *backend_; }
  Streams& streams() { return streams_; }
  Collectives& collectives() { return *collectives_; }

  // Fires once the device has done what the calling thread has queued on its own stream.
  Event callers_work();

  // `action` completes "rank 3 ...". If the ranks' differ, every later wait throws RunError, on all of them.
  void announce(const std::string& action);

  // Announces `action`, and adds up the ranks' numbers on the host. All get the same bits.
  std::vector<double> sum(const std::string& action, const std::vector<double>& numbers);

  void finish_work() { streams_.synchronize(callers_work() + streams_.everything()); }

  // Before the process ends in good order. Without it the others take this rank for dead.
  void depart();

 private:
  std::recursive_mutex mutex_;
  const at::Device device_;
  const Rendezvous rendezvous_;
  std::optional<Watch> watch_;  // For two ranks or more.
  const std::unique_ptr<Backend> backend_;
  Streams streams_;
  std::shared_ptr<Collectives> collectives_ = std::make_shared<NoCollectives>();
  std::shared_ptr<Collectives> on_host_ = collectives_;
};

}  // namespace shardfit
