#include "hub/cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "hub/digest.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

Path user_home() {
  if (const auto home = environment("HOME")) return *home;
  if (const passwd* user = getpwuid(getuid())) return user->pw_dir;
  throw UserError("There is no home folder for the model cache. Set HF_HOME.");
}

[[noreturn]] void cannot_write(const Path& path, const std::string& cause) {
  throw RunError(
      fmt::format("{}: cannot write to the model cache: {}. Set HF_HUB_CACHE to a folder that you can "
                  "write to.",
                  path.string(), cause));
}

// Unlike a process id, this is unique also among the nodes that share a cache.
Path private_name(const Path& path) {
  return fmt::format("{}.{:08x}.incomplete", path.string(), std::random_device()());
}

void write_if_possible(const Path& path, const std::string& content) {
  std::error_code ignored;
  const Path partial = private_name(path);
  try {
    open_in_cache(partial).write_at({0}, content.data(), {std::ssize(content)});
    move_in_cache(partial, path);
  } catch (const RunError&) {
    fs::remove(partial, ignored);
  }
}

}  // namespace

std::optional<Path> folder_in(const char* variable) {
  const auto value = environment(variable);
  if (!value) return std::nullopt;
  return *value == "~" || value->starts_with("~/") ? user_home().string() + value->substr(1) : *value;
}

Path hugging_face_home() {
  if (const auto home = folder_in("HF_HOME")) return *home;
  const auto caches = folder_in("XDG_CACHE_HOME");
  return (caches ? *caches : user_home() / ".cache") / "huggingface";
}

Path standard_cache() {
  for (const char* variable : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = folder_in(variable)) return *folder;
  }
  return hugging_face_home() / "hub";
}

File open_in_cache(const Path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) cannot_write(path, error ? error.message() : system_error_text());
  return {descriptor, path};
}

void move_in_cache(const Path& from, const Path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) cannot_write(to, error.message());
}

RepoCache::RepoCache(const Path& root, const std::string& id)
    : root_(root), folder_(root / fmt::format("models--{}", join(split_list(id, '/'), "--"))) {}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_sha1(revision)) return revision;
  try {
    std::string commit(trim(read_file(folder_ / "refs" / revision, {1024})));
    if (is_sha1(commit)) return commit;
  } catch (const UserError&) {
    return std::nullopt;
  }
  return std::nullopt;
}

bool RepoCache::has(const std::string& commit, const std::string& name) const {
  return is_file(snapshot(commit) / name);
}

bool RepoCache::is_known_absent(const std::string& commit, const std::string& name) const {
  return is_file(folder_ / ".no_exist" / commit / name);
}

void RepoCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_if_possible(folder_ / "refs" / revision, commit);
}

void RepoCache::record_absent(const std::string& commit, const std::string& name) const {
  if (!is_known_absent(commit, name)) write_if_possible(folder_ / ".no_exist" / commit / name, "");
}

RepoCache::Lock RepoCache::lock(const std::string& checksum, bool announce_wait) const {
  const Path path = root_ / ".locks" / folder_.filename() / (checksum + ".lock");
  while (true) {
    File file = open_in_cache(path);
    int result = flock(file.descriptor(), LOCK_EX | LOCK_NB);
    if (result != 0 && errno == EWOULDBLOCK) {
      if (announce_wait) log_note(fmt::format("waiting for another download, which holds {}", path.string()));
      do {
        result = flock(file.descriptor(), LOCK_EX);
      } while (result != 0 && errno == EINTR);
    }
    // Some cluster file systems have no locks. There each process downloads to a name of its own.
    if (result != 0) return {std::move(file), private_name(blob(checksum))};
    if (file.has_its_name()) return {std::move(file), blob(checksum + ".incomplete")};
  }
}

void RepoCache::link(const std::string& commit, const std::string& name, const std::string& checksum) const {
  const Path path = snapshot(commit) / name;
  const Path partial = private_name(path);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  fs::create_symlink(blob(checksum).lexically_relative(path.parent_path()), partial, error);
  if (error) fs::copy_file(blob(checksum), partial, error);  // Not every file system has links.
  if (error) cannot_write(path, error.message());
  move_in_cache(partial, path);
}

}  // namespace shardfit
