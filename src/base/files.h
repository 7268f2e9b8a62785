// Files, with errors that name them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/units.h"

namespace shardfit {

using Path = std::filesystem::path;

// An open descriptor. Reads and writes are positioned and complete, and may come from several threads.
class File {
 public:
  static File open_for_reading(const Path& path);  // Throws UserError, also for what is not a regular file.
  static File create(const Path& path);            // Truncates. Throws RunError.

  File(int descriptor, Path path) : descriptor_(descriptor), path_(std::move(path)) {}  // Takes the descriptor over.
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  Bytes size() const;
  // False once the file is removed or replaced. A lock on such a file excludes nobody.
  bool has_its_name() const;

  // These throw RunError; so does reading past the end.
  void read_at(Bytes offset, void* into, Bytes size) const;
  void write_at(Bytes offset, const void* from, Bytes size) const;
  void sync() const;

 private:
  int descriptor_;
  Path path_;
};

// These follow links, and are false for what cannot be looked at.
bool is_there(const Path& path);
bool is_file(const Path& path);

// True for a relative path of printable text with no empty, "." or ".." part.
bool stays_inside_folder(std::string_view name);

// Where shardfit keeps what it can make again. Empty if the environment names no home.
Path cache_root();

// The whole file. Throws UserError if it is missing, unreadable or larger than `limit`.
std::string read_file(const Path& path, Bytes limit = mib(256));

// Replaces the file atomically, making its folder if need be. Throws RunError.
void write_file(const Path& path, std::string_view content);

// The text of the current errno.
std::string system_error_text();

}  // namespace shardfit
