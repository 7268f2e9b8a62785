#include "device/trace_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <fstream>

#include "base/error.h"
#include "base/log.h"

namespace shardfit {
namespace {

constexpr Bytes kLargestTrace = mib(256);  // About two million tasks.
constexpr std::string_view kClosing = "\n]\n";
constexpr Bytes kClosingSize{kClosing.size()};

constexpr std::array<const char*, kPhaseCount + 1> kCategories = {"forward", "backward", "update",
                                                                  "ranks",   "copies",   "other"};

constexpr std::string_view kOpening = "[\n{\"ph\":\"M\"";

// Another rank may empty an earlier trace at any moment.
bool holds_other_data(const Path& path) {
  std::string start(kOpening.size(), '\0');
  std::ifstream file(path, std::ios::binary);
  return file.read(start.data(), std::ssize(start)).gcount() > 0 && start != kOpening;
}

File create(const Path& path) {
  std::error_code ignored;  // Opening the file reports whatever is wrong with its folder.
  std::filesystem::create_directories(path.parent_path(), ignored);
  const bool unusual = std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored);
  if (!unusual && holds_other_data(path)) {
    throw UserError(fmt::format(
        "--trace {}: this file is no earlier trace, and would be lost. Name another, or remove it.", path.string()));
  }
  const int descriptor = unusual ? -1 : ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    throw UserError(fmt::format("--trace {}: cannot be written: {}. Name a file in a folder that you may write to.",
                                path.string(), unusual ? "it is not a regular file" : system_error_text()));
  }
  return {descriptor, path};
}

class Lock {
 public:
  explicit Lock(const File& file) : descriptor_(file.descriptor()) {
    while (flock(descriptor_, LOCK_EX) != 0) {
      if (errno != EINTR) throw RunError(file.path().string() + ": cannot be locked: " + system_error_text() + ".");
    }
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { flock(descriptor_, LOCK_UN); }

 private:
  int descriptor_;
};

}  // namespace

TraceFile::TraceFile(const Path& path, int rank, const std::vector<std::string>& lanes)
    : file_(create(path)),
      rank_(rank),
      wall_clock_offset_(std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count() -
                         Timeline::now()) {
  const auto name = [this](std::string_view what, std::size_t lane, std::string_view text) {
    unwritten_ += ",\n" + fmt::format(R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":"{}"}}}})", what,
                                      rank_, lane, text);
  };
  name("process_name", 0, fmt::format("rank {}", rank));
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) name("thread_name", lane, lanes[lane]);
}

void TraceFile::append(const std::vector<Span>& spans) {
  if (!file_ || spans.empty()) return;
  const auto microseconds = [this](double time) { return std::llround((time + wall_clock_offset_) * 1e6); };
  for (const Span& span : spans) {
    const int64_t start = microseconds(span.start);
    unwritten_ +=
        ",\n" +
        fmt::format(R"({{"ph":"X","name":"{}","cat":"{}","pid":{},"tid":{},"ts":{},"dur":{},"args":{{"step":{}}}}})",
                    span.activity.name, kCategories.at(static_cast<int>(span.activity.phase)), rank_, span.lane, start,
                    microseconds(span.end) - start, span.step);
  }
  try {
    write(unwritten_);
  } catch (const RunError& error) {
    log_warning(fmt::format("{} The trace of rank {} ends here, and the run goes on.", error.what(), rank_));
    file_.reset();
  }
  unwritten_.clear();
}

void TraceFile::write(std::string_view events) const {
  if (!file_) return;
  const Lock lock(*file_);
  const Bytes size = file_->size();
  if (size > kLargestTrace) {
    throw RunError(
        fmt::format("{}: viewers cannot open much more than {}.", file_->path().string(), format_bytes(kLargestTrace)));
  }
  std::string text = fmt::format("{}{}", events, kClosing);
  const bool first = size < kClosingSize;
  if (first) text.front() = '[';
  const Bytes at = first ? Bytes{} : size - kClosingSize;
  try {
    file_->write_at(at, text.data(), {std::ssize(text)});
  } catch (const RunError&) {
    if (ftruncate(file_->descriptor(), size.count) == 0 && !first) file_->write_at(at, kClosing.data(), kClosingSize);
    throw;
  }
}

}  // namespace shardfit
