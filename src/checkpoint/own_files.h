// Which files of a folder shardfit wrote. Only those are ever replaced or removed; any other that is in the way is
// moved to set-aside/. A record that is lost or damaged makes every file somebody else's, which is the safe error.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

constexpr const char* kOwnFilesRecord = "shardfit_files.json";
constexpr const char* kSetAsideFolder = "set-aside";

using FileNames = std::vector<std::string>;  // Relative to a folder.

// A view of the folder's record, for one task. What changes the folder also updates the record, and throws RunError.
class OwnFiles {
 public:
  // The files of one part are replaced together.
  enum class Part { kModel, kCard, kResults, kLogs };

  explicit OwnFiles(Path folder);

  const Path& folder() const { return folder_; }
  FileNames names() const;
  FileNames names(Part part) const;

  // Whether the file is there, and as shardfit left it.
  bool owns(const std::string& name) const;
  // By the times on record, which a copy of the folder keeps. False unless both are recorded.
  bool is_older(const std::string& name, const std::string& other) const;
  // What is not shardfit's and would be lost, or would be a hindrance, if `names` were written.
  FileNames in_the_way_of(const FileNames& names) const;

  // Before writing: clears the way. Until record(), the files count as shardfit's whatever they hold.
  void claim(const FileNames& names, Part part);
  // After writing. Pass the checksums that are at hand: without one, a copy of a large file is not recognised.
  void record(const FileNames& names, Part part, const std::map<std::string, std::string>& checksums = {});
  void write(const std::string& name, std::string_view content, Part part);

  // Removes those that it owns, and the folders that this leaves empty. Forgets all.
  void remove(const FileNames& names);

 private:
  struct Entry {
    Part part = Part::kLogs;
    bool open = false;
    int64_t bytes = 0;
    int64_t modified = 0;
    std::string checksum;  // May be empty.
  };

  void store() const;

  Path folder_;
  std::map<std::string, Entry> entries_;
};

// Whether anything has that name, a dangling link included.
bool is_taken(const Path& path);

// All but folders, at any depth. Links are not followed.
FileNames files_below(const Path& folder);

// These move entries of `folder` to set-aside/ in it, or to a numbered folder there if a name is taken.
// Throw RunError. The first returns the new path; the second keeps the files together, and warns.
Path move_aside(const Path& folder, const std::string& name, const std::string& new_name);
void set_foreign_files_aside(const Path& folder, const FileNames& names);

}  // namespace shardfit
