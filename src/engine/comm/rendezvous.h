// How the ranks of a job find each other: a key-value store over TCP.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/world.h"
#include "comm/collectives.h"

namespace c10d {
class Store;
}

namespace shardfit {

class Rendezvous {
 public:
  // Opens no socket for one rank. `timeout` bounds every wait for another rank. Throws RunError.
  Rendezvous(World world, std::chrono::seconds timeout);
  ~Rendezvous();

  // As given, but with `one_machine` as all ranks see it.
  const World& world() const { return world_; }
  std::chrono::seconds timeout() const { return timeout_; }

  // Sends one text to all ranks, and returns those of all, in rank order.
  std::vector<std::string> share(const std::string& text) const;

  // Returns the text that rank 0 gives. Only the others wait.
  std::string broadcast(const std::string& text) const;

  // Keys of its own, for one process group.
  c10::intrusive_ptr<c10d::Store> store(const std::string& name) const;

 private:
  void meet();
  void connect();
  void agree_on_session();
  bool claim_place();

  World world_;
  std::chrono::seconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
  int64_t session_ = 0;     // Sets this start's keys apart in a launcher's store, which outlives a restart.
  mutable int shared_ = 0;  // Calls to share() and broadcast() so far.
};

// For CPU tensors, among two ranks or more: through memory within a host, and over Gloo otherwise.
std::unique_ptr<Collectives> connect_cpus(const Rendezvous& rendezvous);

}  // namespace shardfit
