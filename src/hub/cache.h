// One repository's part of the Hugging Face cache, laid out as huggingface_hub does it:
//
//   models--OWNER--NAME/blobs/CHECKSUM             a file's content
//                       snapshots/COMMIT/FILE      a link to its blob
//                       refs/REVISION              the commit of a branch or tag
//                       .no_exist/COMMIT/FILE      says that the repository has no such file
//   .locks/models--OWNER--NAME/CHECKSUM.lock       held with flock() while that blob is written or linked
//
// Invariant: a blob or link appears under its name only when it is whole. Callers validate the names that they pass.
#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace shardfit {

// The folder that an environment variable names. As in the Python clients, a leading ~ that the shell left is expanded.
std::optional<Path> folder_in(const char* variable);

Path hugging_face_home();
Path standard_cache();

class RepoCache {
 public:
  RepoCache(const Path& root, const std::string& id);

  const Path& root() const { return root_; }
  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path blob(const std::string& checksum) const { return folder_ / "blobs" / checksum; }

  std::optional<std::string> commit_of(const std::string& revision) const;
  bool has(const std::string& commit, const std::string& name) const;
  bool is_known_absent(const std::string& commit, const std::string& name) const;

  // These do nothing in a cache that cannot be written to, which stays usable.
  void record_commit(const std::string& revision, const std::string& commit) const;
  void record_absent(const std::string& commit, const std::string& name) const;

  struct Lock {
    File file;     // Closing it releases the lock.
    Path partial;  // Where the holder gathers the blob. An earlier holder may have left its start there.
  };

  // Waits for any other holder. These throw RunError.
  Lock lock(const std::string& checksum, bool announce_wait) const;
  void link(const std::string& commit, const std::string& name, const std::string& checksum) const;

 private:
  Path root_;
  Path folder_;
};

// Opens for reading and writing, making the file and its folder if need be. Throws RunError.
File open_in_cache(const Path& path);

// Renames. Throws RunError.
void move_in_cache(const Path& from, const Path& to);

}  // namespace shardfit
