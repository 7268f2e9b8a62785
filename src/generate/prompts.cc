#include "generate/prompts.h"

#include "arch/config_file.h"
#include "templates/chat_template_choice.h"

namespace shardfit {
namespace {

void adopt_swift_arguments(const Path& file, DataSettings& settings) {
  if (std::error_code absent; !std::filesystem::exists(file, absent)) return;
  const ConfigFile arguments(file);
  const std::string name = arguments.text("template", "");
  if (find_template(DataRules::kSwift, name) == nullptr) return;
  settings.rules = DataRules::kSwift;
  settings.template_name = name;
  if (!settings.default_system && arguments.has("system")) settings.default_system = arguments.text("system", "");
}

// A model that kept its own template was perhaps trained with settings that the template does not show.
bool adopt_prompt_record(const Path& file, std::optional<bool> enable_thinking, DataSettings& settings) {
  const std::optional<ConfigFile> record = is_there(file) ? ConfigFile(file).section(kPromptRecordKey) : std::nullopt;
  if (!record) return false;
  if (!settings.default_system && record->has("system")) settings.default_system = record->text("system", "");
  settings.enable_thinking = enable_thinking.value_or(record->flag("enable_thinking", true));
  return true;
}

bool is_same(const CustomTemplate& a, const CustomTemplate& b) {
  return a.system == b.system && a.user == b.user && a.assistant == b.assistant && a.prefix == b.prefix;
}

}  // namespace

SplitRow split_at_last_answer(std::span<const int32_t> ids, std::span<const int32_t> labels, const ModelSpec& spec) {
  std::size_t end = ids.size();
  while (end > 0 && labels[end - 1] == kNoLabel) --end;
  std::size_t begin = end;
  while (begin > 0 && labels[begin - 1] != kNoLabel) --begin;
  if (begin < end && ids[begin] == spec.prefix_end_id) ++begin;  // It is learned, but a prompt needs it.
  return {ids.first(begin), ids.subspan(begin, end - begin)};
}

bool adopt_trained_template(const Tokenizer& tokenizer, const ModelFacts& model, const Path& folder,
                            std::optional<bool> enable_thinking, DataSettings& settings) {
  const bool chosen = !settings.template_name.empty() || settings.custom_template;
  const std::optional<JinjaOrigin> origin = trained_template(tokenizer, model);
  const bool as_trained =
      origin && (!chosen || settings.template_name == origin->name ||
                 (settings.custom_template && origin->custom && is_same(*settings.custom_template, *origin->custom)));
  settings.enable_thinking = enable_thinking.value_or(!as_trained || origin->enable_thinking);
  settings.mask_history = !as_trained || origin->mask_history;  // The models' own templates drop earlier thoughts.
  if (as_trained) {
    settings.rules = origin->rules;
    settings.custom_template = origin->custom;
    settings.template_name.clear();  // choose_template() reads the record too.
    if (!settings.default_system) settings.default_system = origin->default_system;
    return true;
  }
  if (!chosen) {
    if (adopt_prompt_record(folder / "tokenizer_config.json", enable_thinking, settings)) return true;
    if (read_jinja_origin(tokenizer.chat_template())) return true;  // Edited, or of an earlier release. It is run.
    adopt_swift_arguments(folder / "args.json", settings);
    return !settings.template_name.empty();
  }
  const auto knows = [&](const DataRules& rules) { return find_template(rules, settings.template_name) != nullptr; };
  for (const DataRules& other : kAllDataRules) {
    if (!knows(settings.rules) && knows(other)) settings.rules = other;
  }
  return false;
}

}  // namespace shardfit
