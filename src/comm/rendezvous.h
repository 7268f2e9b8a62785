// How the ranks of a job find each other: a key-value store over TCP.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "comm/collectives.h"
#include "launch/world.h"

namespace c10d {
class Store;
}

namespace shardfit {

class Rendezvous {
 public:
  // Opens no socket for one rank. `timeout` bounds every wait for another rank. Throws RunError.
  Rendezvous(World world, std::chrono::seconds timeout);
  ~Rendezvous();

  const World& world() const { return world_; }
  std::chrono::seconds timeout() const { return timeout_; }

  // Sends one text to all ranks, and returns those of all, in rank order.
  std::vector<std::string> share(const std::string& text);

  // Keys of its own, for one process group.
  c10::intrusive_ptr<c10d::Store> store(const std::string& name) const;

 private:
  void claim_place();

  World world_;
  std::chrono::seconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
  int shared_ = 0;  // Calls to share() so far.
};

// For CPU tensors, among two ranks or more.
std::unique_ptr<Collectives> connect_gloo(const Rendezvous& rendezvous);

}  // namespace shardfit
