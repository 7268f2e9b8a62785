#include "dataset/spool.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {

File nameless_file(const Path& folder) {
  const Path parent = folder.empty() ? Path(environment("TMPDIR").value_or("/tmp")) : folder;
  std::string name = parent / "shardfit-rows-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) {
    throw RunError(fmt::format("{}: cannot make a file there: {}.{}", parent.string(), system_error_text(),
                               folder.empty() ? " Set TMPDIR to a folder that can be written." : ""));
  }
  unlink(name.c_str());
  return {descriptor, name};
}

Mapping::Mapping(const File& file, Bytes size) : size_(size) {
  if (size.count == 0) return;
  void* start = mmap(nullptr, size.count, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED)
    throw RunError(fmt::format("{}: cannot map it: {}.", file.path().string(), system_error_text()));
  start_ = std::shared_ptr<void>(start, [size](void* mapped) { munmap(mapped, size.count); });
}

void Spool::append_bytes(std::span<const std::byte> bytes) {
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  if (std::ssize(buffer_) >= 256 << 10) flushed();
}

const File& Spool::flushed() {
  file_.write_at(written_, buffer_.data(), {std::ssize(buffer_)});
  written_ = size();
  buffer_.clear();
  return file_;
}

}  // namespace shardfit
