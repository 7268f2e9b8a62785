// What the fuzz targets share. A parser may refuse its input with a UserError; any other way out is a finding.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/files.h"

// Each target defines this.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size);

namespace shardfit::fuzz {

inline std::string_view as_text(const uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// The parsers take paths, so each input gets a folder, which goes with the object.
class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "shardfit-fuzz-XXXXXX";
    SHARDFIT_ASSERT(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

  Path write(std::string_view name, std::string_view content) const {
    SHARDFIT_ASSERT(std::ofstream(path_ / name, std::ios::binary) << content << std::flush);
    return path_ / name;
  }

 private:
  Path path_;
};

// For replay.cc, which shows whether the seeds get past the parser.
inline std::string last_refusal;

template <class Action>
int accept_or_refuse(const Action& action) {
  try {
    action();
    last_refusal.clear();
  } catch (const UserError& error) {
    last_refusal = error.what();
  }
  return 0;
}

}  // namespace shardfit::fuzz
