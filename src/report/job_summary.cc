#include "report/job_summary.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "config/job_fields.h"

namespace shardfit {
namespace {

bool is_hub_id(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_./").find(c) != std::string_view::npos;
  };
  return !name.empty() && std::isalnum(static_cast<unsigned char>(name.front())) != 0 &&
         std::ranges::count(name, '/') <= 1 && std::ranges::all_of(name, allowed);
}

}  // namespace

std::optional<std::string> hub_id(const ModelSettings& model) {
  constexpr std::string_view kCached = "models--";
  std::string name = model.name_or_path;
  if (name.starts_with("hf://")) name.erase(0, 5);
  const Path cache_entry = Path(name + "/").parent_path().parent_path().parent_path();  // Above snapshots/<commit>.
  std::error_code ignored;
  if (cache_entry.filename().string().starts_with(kCached)) {
    name = cache_entry.filename().string().substr(kCached.size());
    if (const std::size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  } else if (std::filesystem::exists(name, ignored)) {
    return std::nullopt;
  }
  return is_hub_id(name) ? std::optional(name) : std::nullopt;
}

std::string base_name(const ModelSettings& model) { return hub_id(model).value_or(public_name(model.name_or_path)); }

std::string folder_name(const Path& folder) {
  const Path whole = (absolute(folder) / "").lexically_normal().parent_path();
  const std::string name = whole.filename();
  const std::vector<std::string> parts = split_list(name, '-');
  const bool is_version = parts.size() == 3 && name.starts_with('v') && parse_integer(parts[0].substr(1)) &&
                          parse_integer(parts[1]) && parse_integer(parts[2]);
  return is_version || name.starts_with("checkpoint-") ? folder_name(whole.parent_path()) + "/" + name : name;
}

std::string run_name(const OutputSettings& output) {
  const bool is_path = output.run_name.starts_with('/') || output.run_name == output.dir.string();
  return output.run_name.empty() || is_path ? folder_name(output.dir) : output.run_name;
}

Json resolved_settings(const Job& job, const Plan& plan) {
  Json all = {{"model_name_or_path", base_name(job.model)}};
  if (job.model.revision != "main") all["model_revision"] = job.model.revision;
  all.update(job_settings(job, plan.placement.ranks));
  all["gradient_dtype"] = name_of(plan.placement.gradient);
  all["zero_stage"] = plan.placement.stage;
  all["ranks"] = plan.placement.ranks;

  Json shown;
  for (const auto& [key, value] : all.items()) {
    if (!value.is_null()) shown[key] = value;
  }
  return shown;
}

}  // namespace shardfit
