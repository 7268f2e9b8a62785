// The processors on a card's own NUMA node. Memory lies where it is first touched, so they decide on which side of the
// link between sockets a rank's pinned memory is, and so how fast the card reaches it.
#pragma once

#include <sched.h>

#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

// `bus_id` as CUDA prints it, and `devices` laid out like /sys/bus/pci/devices. Empty if the system does not say.
std::vector<int> cpus_near(std::string_view bus_id, const Path& devices);

// While it lasts, the calling thread and those that it starts keep to `cpus`. If fewer than `least` of those are
// allowed to the thread, nothing changes.
class OnCpus {
 public:
  explicit OnCpus(const std::vector<int>& cpus, int least = 1);
  ~OnCpus();
  OnCpus(const OnCpus&) = delete;
  OnCpus& operator=(const OnCpus&) = delete;

 private:
  cpu_set_t before_{};
  bool changed_ = false;
};

}  // namespace shardfit
