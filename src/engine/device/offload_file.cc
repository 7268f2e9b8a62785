#include "device/offload_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>

#include "base/error.h"

namespace shardfit {
namespace {

constexpr std::string_view kPrefix = "shardfit-offload-";
constexpr std::string_view kUnique = "XXXXXX";

// Left by a process that was killed between making its file and unlinking it, and therefore empty. A live run loses
// nothing by this.
void remove_stale_files(const Path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && name.size() == kPrefix.size() + kUnique.size() && entry.file_size(ignored) == 0) {
      ::unlink(entry.path().c_str());
    }
  }
}

[[noreturn]] void fail(const Path& folder, Bytes size) {
  throw RunError(
      fmt::format("{}: cannot claim {} for offloaded state: {}. Free some space there, or give another --offload-dir.",
                  folder.string(), format_bytes(size), system_error_text()));
}

}  // namespace

File create_offload_file(const Path& folder, Bytes size) {
  std::error_code ignored;  // Making the file reports whatever is wrong with its folder.
  std::filesystem::create_directories(folder, ignored);
  remove_stale_files(folder);

  std::string name = folder / fmt::format("{}{}", kPrefix, kUnique);
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) fail(folder, size);
  File file(descriptor, name);
  ::unlink(name.c_str());

  errno = posix_fallocate(descriptor, 0, size.count);
  if (errno != 0) fail(folder, size);
  fcntl(descriptor, F_SETFL, O_DIRECT);  // Where this is refused, the page cache stays in between.
  return file;
}

}  // namespace shardfit
