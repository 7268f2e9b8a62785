#include "hardware/machine.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

// These files report no size, so they are read as streams. A missing one has no lines.
std::vector<std::string> lines_of(const Path& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

// The word at `index` of a one-line file. Empty for "max".
std::optional<int64_t> number_in(const Path& path, std::size_t index = 0) {
  const std::vector<std::string> lines = lines_of(path);
  if (lines.empty()) return std::nullopt;
  const std::vector<std::string> words = split_list(lines[0], ' ');
  return index < words.size() ? parse_integer(words[index]) : std::nullopt;
}

// From lines of the form "key number".
std::optional<int64_t> number_after(const std::vector<std::string>& lines, std::string_view key) {
  for (const std::string& line : lines) {
    const std::vector<std::string> words = split_list(line, ' ');
    if (words.size() >= 2 && words[0] == key) return parse_integer(words[1]);
  }
  return std::nullopt;
}

bool lists(std::string_view list, std::string_view item) { return std::ranges::count(split_list(list), item) > 0; }

// This process's cgroup in the version 1 hierarchy of `controller`, or in the version 2 one if that is empty.
std::optional<Path> own_cgroup(const Path& root, std::string_view controller) {
  for (const std::string& line : lines_of(root / "proc/self/cgroup")) {  // "4:memory:/path"
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (controller.empty() ? controllers.empty() : lists(controllers, controller)) return line.substr(second + 1);
  }
  return std::nullopt;
}

// The folders of this process's cgroups and of all their visible ancestors, since the limit of each one binds.
std::vector<Path> cgroup_folders(const Path& root, std::string_view controller) {
  std::vector<Path> folders;
  // "40 36 0:36 /subtree /mount/point rw - cgroup cgroup rw,memory"
  for (const std::string& line : lines_of(root / "proc/self/mountinfo")) {
    const std::vector<std::string> words = split_list(line, ' ');
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || !lists(words.back(), controller))) continue;
    const std::optional<Path> own = own_cgroup(root, type == "cgroup" ? controller : "");
    if (!own) continue;
    Path folder = root / Path(words[4]).relative_path();
    folders.push_back(folder);
    for (const Path& part : own->lexically_relative(words[3])) {  // A container mounts only its own subtree.
      if (part == "." || part == "..") break;
      folders.push_back(folder /= part);
    }
  }
  return folders;
}

}  // namespace

Bytes available_memory(const Path& root) {
  const std::vector<std::string> meminfo = lines_of(root / "proc/meminfo");
  std::optional<int64_t> kib = number_after(meminfo, "MemAvailable:");
  if (!kib) kib = number_after(meminfo, "MemFree:");
  if (!kib) throw RunError((root / "proc/meminfo").string() + ": cannot read how much memory is available.");

  int64_t available = *kib * 1024;
  for (const Path& folder : cgroup_folders(root, "memory")) {
    const std::optional<int64_t> old_usage = number_in(folder / "memory.usage_in_bytes");
    const int64_t usage = old_usage ? *old_usage : number_in(folder / "memory.current").value_or(0);
    const std::vector<std::string> stat = lines_of(folder / "memory.stat");
    const std::string prefix = old_usage ? "total_" : "";  // Version 1 counts descendants under other names.
    const int64_t cache = number_after(stat, prefix + "active_file").value_or(0) +
                          number_after(stat, prefix + "inactive_file").value_or(0);
    // Above memory.high a process is not killed, but throttled to a crawl.
    for (const char* name : {"memory.limit_in_bytes", "memory.max", "memory.high"}) {
      if (const std::optional<int64_t> limit = number_in(folder / name)) {
        available = std::min(available, *limit - std::max<int64_t>(usage - cache, 0));
      }
    }
  }
  return {std::max<int64_t>(available, 0)};
}

std::optional<double> core_quota(const Path& root) {
  std::optional<double> tightest;
  const auto consider = [&](std::optional<int64_t> time, std::optional<int64_t> period) {
    if (!time || !period || *time <= 0 || *period <= 0) return;
    const double cores = static_cast<double>(*time) / static_cast<double>(*period);
    tightest = std::min(cores, tightest.value_or(cores));
  };
  for (const Path& folder : cgroup_folders(root, "cpu")) {
    consider(number_in(folder / "cpu.max", 0), number_in(folder / "cpu.max", 1));
    consider(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  }
  return tightest;
}

std::optional<DiskSpace> disk_space(const Path& folder) {
  std::error_code ignored;
  for (Path path = std::filesystem::absolute(folder.empty() ? "." : folder, ignored);; path = path.parent_path()) {
    struct stat status {};
    struct statvfs space {};
    if (stat(path.c_str(), &status) == 0) {
      // Some network and FUSE file systems report no blocks at all.
      if (statvfs(path.c_str(), &space) != 0 || space.f_blocks == 0) return std::nullopt;
      const double free = static_cast<double>(space.f_bavail) * static_cast<double>(space.f_frsize);
      return DiskSpace{{static_cast<int64_t>(std::min(free, 0x1p60))}, status.st_dev};
    }
    if (!path.has_relative_path()) return std::nullopt;
  }
}

}  // namespace shardfit
