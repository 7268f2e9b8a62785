#include "base/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

[[noreturn]] void fail(const Path& path, std::string_view action) {
  const char* remedy = errno == ENOSPC || errno == EDQUOT ? " Free some space there, or choose another folder." : "";
  throw RunError(fmt::format("{}: cannot {}: {}.{}", path.string(), action, system_error_text(), remedy));
}

}  // namespace

std::string system_error_text() { return std::generic_category().message(errno); }

File File::open_for_reading(const Path& path) {
  // O_NONBLOCK: opening a pipe that has no writer must not hang.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    throw UserError(fmt::format("{}: cannot be read: {}. Check the path.", path.string(), system_error_text()));
  }
  File file(descriptor, path);
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    throw UserError(fmt::format("{}: this is not a regular file. Give the path of one.", path.string()));
  }
  return file;
}

File File::create(const Path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail(path, "create it");
  return {descriptor, path};
}

File::File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

Bytes File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail(path_, "get its size");
  return {status.st_size};
}

void File::read_at(Bytes offset, void* into, Bytes size) const {
  for (int64_t done = 0; done < size.count;) {
    const ssize_t got = ::pread(descriptor_, static_cast<char*>(into) + done, size.count - done, offset.count + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail(path_, "read");
    if (got == 0) {
      throw RunError(fmt::format("{}: the file ends before byte {}. Something shortened it while it was in use.",
                                 path_.string(), (offset + size).count));
    }
    done += got;
  }
}

void File::write_at(Bytes offset, const void* from, Bytes size) const {
  for (int64_t done = 0; done < size.count;) {
    const ssize_t put =
        ::pwrite(descriptor_, static_cast<const char*>(from) + done, size.count - done, offset.count + done);
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) fail(path_, "write");
    done += put;
  }
}

void File::sync() const {
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail(path_, "write");
}

bool File::has_its_name() const {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

bool is_there(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool is_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool stays_inside_folder(std::string_view name) {
  const auto forbidden = [](unsigned char c) { return c < ' ' || c == 0x7F || c == '\\'; };
  if (name.size() > 255 || std::ranges::any_of(name, forbidden)) return false;
  const std::string enclosed = fmt::format("/{}/", name);
  return std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* part) { return enclosed.find(part) != std::string::npos; });
}

Path cache_root() {
  if (const auto own = environment("SHARDFIT_CACHE")) return *own;
  if (const auto common = environment("XDG_CACHE_HOME")) return Path(*common) / "shardfit";
  if (const auto home = environment("HOME")) return Path(*home) / ".cache/shardfit";
  return {};
}

std::string read_file(const Path& path, Bytes limit) {
  const File file = File::open_for_reading(path);
  const Bytes size = file.size();
  if (size > limit) {
    throw UserError(
        fmt::format("{}: the file has {}, and the limit for its kind is {}. Check that it is the right one.",
                    path.string(), format_bytes(size), format_bytes(limit)));
  }
  std::string content(size.count, '\0');
  file.read_at({0}, content.data(), size);
  return content;
}

void write_file(const Path& path, std::string_view content) {
  std::error_code ignored;  // Creating the file reports whatever is wrong with its folder.
  std::filesystem::create_directories(path.parent_path(), ignored);
  const Path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  try {
    File::create(partial).write_at({0}, content.data(), {std::ssize(content)});
    if (::rename(partial.c_str(), path.c_str()) != 0) fail(path, "replace it");
  } catch (const RunError&) {
    std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace shardfit
