#include "cuda/nearby_cores.h"

#include <fstream>
#include <string>

#include "base/text.h"

namespace shardfit {

std::vector<int> cpus_near(std::string_view bus_id, const Path& devices) {
  std::string list;  // "0-23,48-71"
  std::ifstream(devices / lower(bus_id) / "local_cpulist") >> list;
  std::vector<int> cpus;
  for (const std::string& run : split_list(list)) {
    const std::size_t dash = run.find('-');
    const int64_t first = parse_integer(run.substr(0, dash)).value_or(CPU_SETSIZE);
    const int64_t last = dash == std::string::npos ? first : parse_integer(run.substr(dash + 1)).value_or(-1);
    for (int64_t cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

OnCpus::OnCpus(const std::vector<int>& cpus, int least) {
  if (sched_getaffinity(0, sizeof(before_), &before_) != 0) return;
  cpu_set_t both{};
  for (const int cpu : cpus) {
    if (CPU_ISSET(cpu, &before_)) CPU_SET(cpu, &both);
  }
  changed_ = CPU_COUNT(&both) >= least && sched_setaffinity(0, sizeof(both), &both) == 0;
}

OnCpus::~OnCpus() {
  if (changed_) sched_setaffinity(0, sizeof(before_), &before_);
}

}  // namespace shardfit
