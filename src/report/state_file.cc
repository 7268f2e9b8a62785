#include "report/state_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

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
  history_.append(fmt::format("{}\n    {}", history_.size().count == 0 ? "" : ",", json_text(record)));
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
    history_.copy_to(file, written);
    written += history_.size();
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
