// Files for tests.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/error.h"
#include "base/files.h"

namespace shardfit::test {

// A new folder that is removed with the object.
class TempDir {
 public:
  TempDir() {
    std::string name = std::filesystem::temp_directory_path() / "shardfit-test-XXXXXX";
    SHARDFIT_ASSERT(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }
  Path write(const std::string& name, std::string_view content) const {
    write_file(path_ / name, content);
    return path_ / name;
  }

 private:
  Path path_;
};

inline Path shared_dir() { return SHARDFIT_SHARED_DIR; }
inline Path source_dir() { return shared_dir().parent_path().parent_path(); }

// The message of the UserError that `action` throws, or "" if it throws none.
template <class Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const UserError& error) {
    return error.what();
  }
  return "";
}

}  // namespace shardfit::test

#define SKIP_WITHOUT_SHARED() \
  if (!std::filesystem::exists(::shardfit::test::shared_dir())) GTEST_SKIP() << "../shared is absent"
