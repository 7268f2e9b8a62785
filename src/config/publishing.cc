#include "config/publishing.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/redaction.h"
#include "base/text.h"

namespace shardfit::config {
namespace {

// The two dialects name these differently.
const char* swanlab_name_key(bool is_swift) { return is_swift ? "swanlab_exp_name" : "swanlab_run_name"; }
const char* swanlab_token_key(bool is_swift) { return is_swift ? "swanlab_token" : "swanlab_api_key"; }

void read_swanlab(const Settings& settings, TrackerSettings& swanlab) {
  const bool is_swift = settings.keys().is_swift;
  const std::map<std::string, std::string_view> keys = {{"project", "swanlab_project"},
                                                        {"workspace", "swanlab_workspace"},
                                                        {"mode", "swanlab_mode"},
                                                        {"log_dir", "swanlab_logdir"},
                                                        {"name", swanlab_name_key(is_swift)}};
  for (const auto& [option, key] : keys) {
    if (settings.given(key) != nullptr) swanlab.options[option] = settings.text(key);
  }
  if (swanlab.options.contains("log_dir")) swanlab.options["log_dir"] = settings.path("swanlab_logdir");
  if (const Value key = settings.cite(swanlab_token_key(is_swift)); !key.flag()) {
    hide_from_messages(trim(key.text));
    swanlab.api_key = Secret(std::string(trim(key.text)));
  }
}

}  // namespace

Section publishing_keys(bool is_swift) {
  return {
      "Trackers and uploads",
      {
          flag_key("use_swanlab", "The same as swanlab in report_to."),
          text_key("swanlab_project", "", "SwanLab's project."),
          text_key("swanlab_workspace", "", "Its workspace."),
          text_key(swanlab_name_key(is_swift), "", "The experiment's name there, if not run_name."),
          choice_key("swanlab_mode", "", "Where it logs", "cloud online local offline disabled"),
          text_key("swanlab_logdir", "", "Its folder, if not swanlog."),
          {swanlab_token_key(is_swift), Type::kSecret, "", "Its key, if not that of `swanlab login`."},
          flag_key("push_to_hub", "Upload the result when the run is done. sft uploads to ModelScope, unless use_hf."),
          text_key("hub_model_id", "", "The repository, if not your own with the name of the output folder."),
          flag_key("hub_private_repo", "If false, the repository is, or may be, public.", "true"),
          text_key("hub_revision", "main", "The branch to upload to."),
      }};
}

void read_trackers(Settings& settings, OutputSettings& output, Problems& problems) {
  std::vector<std::string> names = settings.list("report_to");
  if (settings.flag("use_swanlab")) names.emplace_back("swanlab");
  const auto take = [&names](std::string_view wanted) {
    return std::erase_if(names, [wanted](const std::string& name) { return is_one_of(lower(name), wanted); }) > 0;
  };
  take("none");
  output.tensorboard = take("tensorboard all");  // Nothing leaves the machine for a service that is not named.
  for (const char* name : {"wandb", "mlflow", "swanlab"}) {
    if (take(name)) output.trackers.push_back({.name = name});
  }
  if (!names.empty()) {
    problems.warn(
        settings.cite("report_to"),
        fmt::format("nothing is written to {}. Use tensorboard, wandb, swanlab or mlflow.", printable(join(names))));
  }

  const bool is_swift = settings.keys().is_swift;
  if (!output.trackers.empty() && output.trackers.back().name == "swanlab") {
    read_swanlab(settings, output.trackers.back());
  } else {
    settings.set_aside("swanlab_project swanlab_workspace swanlab_mode swanlab_logdir");
    for (const char* key : {swanlab_name_key(is_swift), swanlab_token_key(is_swift)}) settings.set_aside(key);
  }
}

std::string upload_name(const std::string& written, bool prefers_modelscope) {
  if (written.starts_with("hf::")) return written.substr(4);
  return prefers_modelscope && !written.empty() && !written.starts_with("ms::") ? "ms::" + written : written;
}

UploadSettings read_upload(Settings& settings, const Path& folder, bool prefers_modelscope) {
  if (!settings.flag("push_to_hub")) {
    settings.set_aside("hub_model_id hub_private_repo hub_revision");
    return {};
  }
  const Path whole = folder.empty() ? folder : (std::filesystem::absolute(folder) / "").lexically_normal();
  const bool is_named = settings.given("hub_model_id") != nullptr;
  const std::string name = is_named ? settings.text("hub_model_id") : whole.parent_path().filename().string();
  return {.repository = upload_name(name, prefers_modelscope),
          .revision = settings.text("hub_revision"),
          .is_private = settings.flag("hub_private_repo")};
}

}  // namespace shardfit::config
