#include "dataset/token_cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/text.h"
#include "dataset/token_file.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kDefaultLimit = gib(20);

[[noreturn]] void fail(const Path& path, std::string_view action) {
  throw RunError(fmt::format("{}: cannot {}: {}.", path.string(), action, system_error_text()));
}

Path cache_folder() {
  const Path root = cache_root();
  if (root.empty()) throw RunError("HOME is not set.");
  return root / "tokens";
}

Bytes cache_limit() {
  const std::optional<std::string> text = environment("SHARDFIT_CACHE_SIZE");
  const std::optional<Bytes> limit = text ? parse_bytes(*text) : kDefaultLimit;
  if (limit) return *limit;
  throw UserError(fmt::format("SHARDFIT_CACHE_SIZE is {}. Give a size, such as 20GiB.", in_quotes(text.value_or(""))));
}

// 0 if there is no such file.
ino_t inode_at(const Path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

bool is_at(const File& file, const Path& path) {
  struct stat status {};
  return fstat(file.descriptor(), &status) == 0 && status.st_ino == inode_at(path);
}

std::optional<Dataset> try_entry(const Path& path, const Digest& key) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return std::nullopt;
  const File file(descriptor, path);
  if (!is_sound_token_file(file, key)) return std::nullopt;
  futimens(descriptor, nullptr);  // Eviction goes by the time of last use.
  return map_token_file(file);
}

// The right to write an entry. The kernel takes the lock back from a process that dies.
class Draft {
 public:
  explicit Draft(const Path& path) : file_(wait_for(path)) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (is_at(file_, file_.path())) unlink(file_.path().c_str());
    flock(file_.descriptor(), LOCK_UN);  // A mapping would otherwise keep it.
  }

  File emptied() const {
    const int descriptor = fcntl(file_.descriptor(), F_DUPFD_CLOEXEC, 0);
    File copy(descriptor, file_.path());
    if (descriptor < 0 || ftruncate(descriptor, 0) != 0) fail(file_.path(), "write");
    return copy;
  }

  void publish(const Path& path) const {
    if (rename(file_.path().c_str(), path.c_str()) != 0) fail(path, "replace it");
  }

 private:
  static File wait_for(const Path& path) {
    while (true) {
      const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
      if (descriptor < 0) fail(path.parent_path(), "make a file there");
      File file(descriptor, path);
      if (flock(descriptor, LOCK_EX) != 0) {
        if (errno != EINTR) fail(path, "lock it");
      } else if (is_at(file, path)) {  // Otherwise the one that we waited for has renamed or removed it.
        return file;
      }
    }
  }

  File file_;
};

void remove_if_abandoned(const Path& draft) {
  const int descriptor = open(draft.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK);
  const File file(descriptor, draft);
  if (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0 && is_at(file, draft)) unlink(draft.c_str());
}

// Removes abandoned drafts, and the entries that were used longest ago, but never `newest`, until the rest are within
// the limit. Returns whether any entry went.
bool evict(const Path& newest, Bytes limit) {
  struct Entry {
    fs::file_time_type used;
    Bytes size;
    Path path;
  };
  std::vector<Entry> entries;
  Bytes total;
  std::error_code error;
  for (fs::directory_iterator item(newest.parent_path(), error), end; !error && item != end; item.increment(error)) {
    const Path& path = item->path();
    if (path.stem().native().size() != newest.stem().native().size()) continue;
    if (path.extension() == ".partial") remove_if_abandoned(path);
    std::error_code gone;
    const Bytes size{static_cast<int64_t>(item->file_size(gone))};
    if (gone || path.extension() != newest.extension()) continue;
    total += size;
    if (path != newest) entries.push_back({item->last_write_time(gone), size, path});
  }
  std::ranges::sort(entries, {}, &Entry::used);
  const Bytes before = total;
  for (const Entry& entry : entries) {
    if (total > limit && fs::remove(entry.path, error)) total -= entry.size;
  }
  return total < before;
}

Path entry_path(const Digest& key) { return cache_folder() / (key.hex() + ".tokens"); }

Dataset use_cache(const Digest& key, bool rewrite, const TokenWriter& write) {
  const Bytes limit = cache_limit();
  const Path entry = entry_path(key);
  const Path folder = entry.parent_path();
  const ino_t found = inode_at(entry);
  if (auto dataset = rewrite ? std::nullopt : try_entry(entry, key)) return std::move(*dataset);

  std::error_code ignored;  // Making the draft reports whatever is wrong with its folder.
  fs::create_directories(folder, ignored);
  evict(entry, limit);
  std::optional<Draft> draft(std::in_place, folder / (key.hex() + ".partial"));
  if (inode_at(entry) != found) {
    draft.reset();  // Another process has written it, and all that waited can check it at once.
    if (auto dataset = try_entry(entry, key)) return std::move(*dataset);
    draft.emplace(folder / (key.hex() + ".partial"));
  }
  Spool file(draft->emptied());
  if (write(file, folder)) draft->publish(entry);
  draft.reset();
  evict(entry, limit);
  return map_token_file(file.flushed());
}

// By the system's words in the message: the scratch files are gone by now, so the free space does not tell.
bool is_lack_of_room(const RunError& error) {
  const auto says = [text = std::string_view(error.what())](int code) {
    return text.find(std::generic_category().message(code)) != std::string_view::npos;
  };
  return says(ENOSPC) || says(EDQUOT);
}

// A disk can fill up while the cache is within its limit.
Dataset use_cache_making_room(const Digest& key, bool rewrite, const TokenWriter& write) {
  try {
    return use_cache(key, rewrite, write);
  } catch (const RunError& error) {
    if (!is_lack_of_room(error) || !evict(entry_path(key), Bytes{})) throw;
  }
  return use_cache(key, rewrite, write);
}

}  // namespace

Dataset map_temporary_tokens(const TokenWriter& write) {
  Spool file(nameless_file({}));
  write(file, {});
  return map_token_file(file.flushed());
}

Dataset map_cached_tokens(const Digest& key, bool rewrite, const TokenWriter& write) {
  try {
    return use_cache_making_room(key, rewrite, write);
  } catch (const RunError& error) {
    Dataset dataset = map_temporary_tokens(write);
    dataset.warnings.push_back(fmt::format(
        "the tokens are not cached, and each run makes them again. {} Set SHARDFIT_CACHE to a folder with room.",
        error.what()));
    return dataset;
  }
}

}  // namespace shardfit
