#include "report/report_page.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "report_page_text.h"

namespace shardfit {
namespace {

// JSON has "<" only in strings, where the escape means the same. Without it, no text can end the script element.
std::string script_text(const Json& value) {
  std::string text;
  for (const char letter : value.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (letter == '<') {
      text += "\\u003c";
    } else {
      text += letter;
    }
  }
  return text;
}

}  // namespace

std::string report_page(const std::vector<RunFiles>& runs) {
  Json described = Json::array();
  for (const RunFiles& files : runs) {
    described.push_back(describe_run(files));
    for (const std::string warning : described.back()["warnings"]) log_warning(files.log.string() + ": " + warning);
  }
  const Json all = described;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const auto same_name = [&](const Json& run) { return run["name"] == all[index]["name"]; };
    if (std::count_if(all.begin(), all.end(), same_name) == 1) continue;
    described[index]["name"] = fmt::format("{} ({})", all[index]["name"].get<std::string>(), index + 1);
  }
  return fmt::format(fmt::runtime(kPageHtml), fmt::arg("style", kPageStyle), fmt::arg("script", kPageScript),
                     fmt::arg("data", script_text({{"made", std::time(nullptr)}, {"runs", std::move(described)}})));
}

}  // namespace shardfit
