#include "hub/download.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "base/log.h"
#include "base/text.h"
#include "hub/digest.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kTries = 6;
constexpr Bytes kRereadPiece = mib(1);

// A bar on a terminal; elsewhere a line now and then. Counts the bytes of all files together.
class Progress {
 public:
  Progress(Bytes total, bool shown) : total_(total), shown_(shown) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (shown_) show_status("");
  }

  void finish_file(Bytes size) { finished_ += size; }

  // `held` bytes of the current file are on disk, of which `fresh` have just arrived.
  void update(const std::string& name, Bytes held, Bytes fresh) {
    received_ += fresh;
    const Clock::time_point now = Clock::now();
    if (!shown_ || now - drawn_ < (terminal_ ? 100ms : 10'000ms)) return;
    drawn_ = now;
    const Bytes done = finished_ + held;
    const double rate = static_cast<double>(received_.count) / std::chrono::duration<double>(now - start_).count();
    std::string text = fmt::format("{:3}%  {} of {}", 100 * done.count / std::max<int64_t>(total_.count, 1),
                                   format_bytes(done), format_bytes(total_));
    if (rate >= 1 && now - start_ >= 1s) {  // Earlier, the rate says little.
      const auto left = static_cast<int64_t>(static_cast<double>((total_ - done).count) / rate);
      text += fmt::format("  {}/s  {}:{:02} left", format_bytes({static_cast<int64_t>(rate)}), left / 60, left % 60);
    }
    if (!terminal_) return log_line(fmt::format("{}  {}", text, name));
    constexpr int64_t kCells = 20;
    std::string bar;
    for (int64_t cell = 1; cell <= kCells; ++cell) bar += total_ * cell <= done * kCells ? "█" : "░";
    show_status(fmt::format("{} {}  {}", bar, text, name));
  }

 private:
  Bytes total_;
  Bytes finished_;
  Bytes received_;
  bool shown_;
  bool terminal_ = stderr_is_terminal();
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = terminal_ ? start_ - 1s : start_;
};

// The start of a blob on disk. Invariant: the digest has seen exactly the `held_` bytes in the file.
class PartialBlob {
 public:
  PartialBlob(const Path& path, const RemoteFile& remote, Progress& progress)
      : file_(open_in_cache(path)), remote_(remote), digest_(remote.checksum, remote.size) {
    if (file_.size() > remote.size) clear();
    std::string piece;
    for (const Bytes size = file_.size(); held_ < size; held_ += {std::ssize(piece)}) {
      piece.resize(std::min(size - held_, kRereadPiece).count);
      file_.read_at(held_, piece.data(), {std::ssize(piece)});
      digest_.add(piece);
      progress.update(remote.name, held_, {});
    }
  }

  Bytes held() const { return held_; }

  void write(Bytes place, std::string_view bytes) {
    if (place != held_) clear();  // The server cannot resume.
    SHARDFIT_ASSERT(place == held_);
    file_.write_at(held_, bytes.data(), {std::ssize(bytes)});
    digest_.add(bytes);
    held_ += {std::ssize(bytes)};
  }

  // Moves the whole file to `blob`, or empties it and returns false if its checksum is wrong.
  bool publish(const Path& blob) {
    if (digest_.finish() != remote_.checksum) {
      clear();
      return false;
    }
    file_.sync();
    move_in_cache(file_.path(), blob);
    return true;
  }

 private:
  void clear() {
    if (ftruncate(file_.descriptor(), 0) != 0) {
      throw RunError(fmt::format("{}: cannot be emptied: {}. Delete it.", file_.path().string(), system_error_text()));
    }
    digest_ = BlobDigest(remote_.checksum, remote_.size);
    held_ = {};
  }

  File file_;
  const RemoteFile& remote_;
  BlobDigest digest_;
  Bytes held_;
};

std::optional<Bytes> size_on_disk(const Path& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  return error ? std::nullopt : std::optional(Bytes{size});
}

bool is_cached(const RepoCache& cache, const RemoteFile& file) {
  return size_on_disk(cache.blob(file.checksum)) == file.size;
}

void require_space(const RepoCache& cache, const std::string& id, const std::vector<RemoteFile>& files) {
  Bytes needed;
  for (const RemoteFile& file : files) {
    if (is_cached(cache, file)) continue;
    needed +=
        file.size - std::min(size_on_disk(cache.blob(file.checksum + ".incomplete")).value_or(Bytes{}), file.size);
  }
  std::error_code error;
  std::filesystem::create_directories(cache.root(), error);
  const std::filesystem::space_info space = std::filesystem::space(cache.root(), error);
  // Some network file systems report no sizes at all.
  if (error || space.capacity == 0 || space.available >= static_cast<std::uintmax_t>(needed.count)) return;
  throw RunError(fmt::format(
      "{}: the download needs {}, but {} has {} free. Free some space, or set HF_HUB_CACHE to "
      "a folder on another disk.",
      id, format_bytes(needed), cache.root().string(), format_bytes({static_cast<int64_t>(space.available)})));
}

// True if the blob is now in the cache; false if what arrived has the wrong checksum.
bool fetch_blob(HubClient& hub, const RemoteFile& file, const Path& partial_path, const Path& blob,
                Progress& progress) {
  PartialBlob partial(partial_path, file, progress);
  const auto take = [&](Bytes place, std::string_view bytes) {
    partial.write(place, bytes);
    progress.update(file.name, partial.held(), {std::ssize(bytes)});
  };
  const auto read_rest = [&] {
    if (partial.held() < file.size) hub.read(file, partial.held(), take);
  };
  for (int round = 0; round < 2; ++round) {  // The first may have built on a damaged start.
    with_retries(kTries, read_rest, [&] { return partial.held(); });
    if (partial.publish(blob)) return true;
  }
  std::error_code ignored;
  std::filesystem::remove(partial_path, ignored);
  return false;
}

}  // namespace

void download(HubClient& hub, const RepoCache& cache, const std::string& id, const std::string& commit,
              const std::vector<std::string>& names, bool show_progress) {
  std::string current;
  try {
    std::vector<RemoteFile> files;
    Bytes total;
    for (const std::string& name : names) {
      if (cache.has(commit, name)) continue;
      current = name;
      with_retries(kTries, [&] { files.push_back(hub.describe(commit, name)); });
      total += files.back().size;
    }
    if (files.empty()) return;
    require_space(cache, id, files);

    if (show_progress) {
      log_line(fmt::format("Downloading {}: {}, {}", id,
                           files.size() == 1 ? files[0].name : counted(std::ssize(files), "file"),
                           format_bytes(total)));
    }
    Progress progress(total, show_progress);
    for (const RemoteFile& file : files) {
      current = file.name;
      const RepoCache::Lock lock = cache.lock(file.checksum, show_progress);
      if (!is_cached(cache, file) && !fetch_blob(hub, file, lock.partial, cache.blob(file.checksum), progress)) {
        throw RunError(
            fmt::format("{}: {} arrived twice from {} with a wrong checksum, and was discarded. Check "
                        "HF_ENDPOINT and any proxy.",
                        id, file.name, hub.origin()));
      }
      cache.link(commit, file.name, file.checksum);
      progress.finish_file(file.size);
    }
  } catch (const TransientError& error) {
    throw RunError(fmt::format("{}: downloading {} from {} failed {} times: {}. Run the command again to resume.", id,
                               current, hub.origin(), kTries, error.what()));
  }
}

}  // namespace shardfit
