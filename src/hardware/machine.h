// What Linux lets this process use: memory, cores and disk.
#pragma once

#include <cstdint>
#include <optional>

#include "base/files.h"

namespace shardfit {

// `root` is the folder that holds proc/ and sys/.

// MemAvailable, or what is left under the tightest cgroup limit if that is less. File cache, which the kernel gives
// back on demand, does not count as used. Throws RunError if proc/meminfo cannot be read.
Bytes available_memory(const Path& root = "/");

// The tightest cgroup quota of processor time, in cores. Empty if there is none.
std::optional<double> core_quota(const Path& root = "/");

struct DiskSpace {
  Bytes free;
  std::uint64_t file_system = 0;  // Equal for folders that draw on the same space.
};

// Of the folder, or of its nearest parent that exists. Empty if the file system does not say.
std::optional<DiskSpace> disk_space(const Path& folder);

}  // namespace shardfit
