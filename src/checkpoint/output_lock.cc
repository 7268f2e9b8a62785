#include "checkpoint/output_lock.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "launch/world.h"

namespace shardfit {
namespace {

constexpr const char* kLockFile = ".shardfit.lock";
constexpr std::chrono::seconds kPatience(3);  // The ranks of a run that was just killed may still be going down.
constexpr std::chrono::milliseconds kPause(20);

std::string holder_of(const File& file) {
  std::array<char, 128> text{};
  const ssize_t size = pread(file.descriptor(), text.data(), text.size(), 0);
  return size > 0 ? fmt::format(" ({})", trim({text.data(), static_cast<std::size_t>(size)})) : "";
}

// Only for the message of the next run, so a full disk is left for the check of the free space to report.
bool sign(const File& file) {
  const std::string text = fmt::format("process {} on {}\n", getpid(), host_name());
  return ftruncate(file.descriptor(), 0) == 0 && pwrite(file.descriptor(), text.data(), text.size(), 0) > 0;
}

}  // namespace

OutputLock::OutputLock(const Path& dir, std::string_view key) {
  std::error_code ignored;  // Opening the file reports whatever is wrong with its folder.
  std::filesystem::create_directories(dir, ignored);
  const Path path = dir / kLockFile;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!file_) {
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor < 0) {
      throw UserError(
          fmt::format("{}: {} cannot be written: {}. Choose another.", dir.string(), key, system_error_text()));
    }
    File file(descriptor, path);
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) {
      if (file.has_its_name()) file_ = std::move(file);
    } else if (errno != EWOULDBLOCK) {
      log_warning(fmt::format("{}: this file system has no locks ({}), so see that no second run writes there.",
                              dir.string(), system_error_text()));
      file_ = std::move(file);
    } else if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kPause);
    } else {
      throw UserError(fmt::format("{}: another run{} is using this {}. Wait for it, or choose another folder.",
                                  dir.string(), holder_of(file), key));
    }
  }
  sign(*file_);
}

OutputLock::~OutputLock() {
  if (file_) unlink(file_->path().c_str());
}

}  // namespace shardfit
