#include "launch/binding.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/text.h"

namespace shardfit {
namespace {

// 0 where the system does not say.
int first_number_in(const Path& file) {
  int number = 0;
  std::ifstream(file) >> number;
  return number;
}

int numa_node_of(const Path& cpu) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(cpu, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with("node")) return static_cast<int>(parse_integer(name.substr(4)).value_or(0));
  }
  return 0;
}

std::vector<int> allowed_cpus() {
  cpu_set_t mask;
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

bool user_has_chosen() {
  return environment("SHARDFIT_BIND") == "0" || environment("OMP_PROC_BIND") || environment("OMP_PLACES") ||
         environment("GOMP_CPU_AFFINITY");
}

}  // namespace

std::vector<int> share_of_cpus(const std::vector<int>& cpus, int rank, int ranks, const Path& topology) {
  std::vector<std::array<int, 5>> places;
  places.reserve(cpus.size());
  for (const int cpu : cpus) {
    const Path folder = topology / fmt::format("cpu{}", cpu);
    places.push_back({numa_node_of(folder), first_number_in(folder / "topology/physical_package_id"),
                      first_number_in(folder / "cache/index3/shared_cpu_list"),
                      first_number_in(folder / "topology/thread_siblings_list"), cpu});
  }
  std::ranges::sort(places);
  std::vector<int> share;
  for (std::size_t i = cpus.size() * rank / ranks; i < cpus.size() * (rank + 1) / ranks; ++i) {
    share.push_back(places[i].back());
  }
  return share;
}

void bind_to_cores(const World& world, int threads, const ShareText& share) {
  const std::vector<int> cpus = allowed_cpus();
  std::string place = fmt::format("{} {}", host_name(), world.node);
  for (const int cpu : cpus) place += fmt::format(" {}", cpu);
  const std::string digest = std::to_string(std::hash<std::string>()(place));
  const bool all_alike = std::ranges::count(share(digest), digest) == world.local_size;
  // Under a quota the threads are fewer than the processors, and the system does best to find them idle ones.
  if (!all_alike || world.local_size == 1 || std::ssize(cpus) / world.local_size != threads || user_has_chosen())
    return;

  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : share_of_cpus(cpus, world.local_rank, world.local_size, "/sys/devices/system/cpu")) {
    CPU_SET(cpu, &mask);
  }
  sched_setaffinity(0, sizeof(mask), &mask);  // If it is refused, the rank runs unbound.
}

}  // namespace shardfit
