#include "report/state_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

constexpr Bytes kChunk{1 << 16};

Path partial_name(const Path& folder) {
  std::error_code ignored;  // Creating the file reports whatever is wrong with its folder.
  create_directories(folder, ignored);
  return folder / fmt::format("{}.{}.partial", StateFile::kName, getpid());
}

}  // namespace

StateFile::StateFile(const Path& scratch_folder) : history_(File::create(partial_name(scratch_folder))) {
  ::unlink(history_.path().c_str());
}

void StateFile::add(const nlohmann::json& record) {
  const std::string text = fmt::format("{}\n    {}", size_.count == 0 ? "" : ",", json_text(record));
  history_.write_at(size_, text.data(), {std::ssize(text)});
  size_ += {std::ssize(text)};
}

void StateFile::write(const Path& folder, const nlohmann::json& fields) const {
  const File file = File::create(partial_name(folder));
  Bytes written;
  const auto put = [&](std::string_view text) {
    file.write_at(written, text.data(), {std::ssize(text)});
    written += {std::ssize(text)};
  };
  try {
    std::string text = "{\n";
    for (const auto& [key, value] : fields.items()) text += fmt::format("  \"{}\": {},\n", key, json_text(value));
    put(text + "  \"log_history\": [");
    for (Bytes done; done < size_; done += kChunk) {
      text.resize(std::min(kChunk, size_ - done).count);
      history_.read_at(done, text.data(), {std::ssize(text)});
      put(text);
    }
    put("\n  ]\n}\n");
    if (::rename(file.path().c_str(), (folder / kName).c_str()) != 0) {
      throw RunError(fmt::format("{}: cannot replace it: {}.", (folder / kName).string(), system_error_text()));
    }
  } catch (const RunError&) {
    ::unlink(file.path().c_str());
    throw;
  }
}

}  // namespace shardfit
