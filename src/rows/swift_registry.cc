#include "rows/swift_registry.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "rows/json_value.h"

namespace shardfit {
namespace {

[[noreturn]] void refuse_entry(const SwiftEntry& entry, std::string_view problem) {
  throw UserError(fmt::format("{}: {}", entry.file, problem));
}

std::string word_in(const SwiftEntry& entry, const Json& block, const char* key) {
  const Json& value = member(block, key);
  if (!value.is_null() && !value.is_string()) refuse_entry(entry, fmt::format("\"{}\" must be text.", key));
  return value.is_null() ? "" : value.get<std::string>();
}

// One split or a list of them, as "train+test".
std::string splits_in(const SwiftEntry& entry, const Json& block) {
  const Json& split = member(block, "split");
  if (!split.is_array()) return word_in(entry, block, "split");
  if (!std::all_of(split.begin(), split.end(), std::mem_fn(&Json::is_string))) {
    refuse_entry(entry, R"("split" must be a list of names.)");
  }
  return join(split.get<std::vector<std::string>>(), "+");
}

// Each as an object, with its "subset" and its "name".
std::vector<Json> subsets_in(const SwiftEntry& entry, const Json& block) {
  std::vector<Json> subsets;
  for (const Json& given : member(block, "subsets")) {
    Json& subset = subsets.emplace_back(given.is_object() ? given : Json{{"subset", given}});
    if (word_in(entry, subset, "subset").empty()) subset["subset"] = "default";
    if (word_in(entry, subset, "name").empty()) subset["name"] = word_in(entry, subset, "subset");
  }
  return subsets;
}

void read_message_tags(const SwiftEntry& entry, const Json& block, DataSource& source) {
  if (is_blank(block)) return;
  const auto name = [&](const char* key, const char* usual) {
    const std::string given = word_in(entry, block, key);
    return given.empty() ? std::string(usual) : given;
  };
  source.formatting = Formatting::kShareGpt;
  source.columns = {.prompt = "", .query = "", .response = "", .history = "", .messages = "messages"};
  source.unchecked_columns = {"system", "tools"};
  source.tags = {.role = name("role_key", "role"),
                 .content = name("content_key", "content"),
                 .user = name("user_role", "user"),
                 .assistant = name("assistant_role", "assistant"),
                 .observation = "tool_response",
                 .function = "tool_call",
                 .system = name("system_role", "system")};
  for (const char* other : {"conversations", "conversation"}) source.renamed_columns.try_emplace(other, "messages");
}

}  // namespace

std::optional<SwiftEntry> find_swift_entry(const std::string& name, const DataSettings& settings) {
  for (const std::string& registry : settings.registries) {
    const bool is_inline = trim(registry).starts_with('[');
    SwiftEntry entry{.file = is_inline ? "custom_dataset_info" : registry,
                     .folder = is_inline ? Path() : Path(registry).parent_path()};
    const Json all = parse_json(is_inline ? registry : read_decoded(registry, mib(16)), entry.file);
    for (auto item = all.begin(); item != all.end(); ++item) {
      if (!item->is_object())
        refuse_entry(entry, R"(expected a list of entries such as {"dataset_path": "rows.csv"}.)");
      const std::string path = word_in(entry, *item, "dataset_path");
      std::error_code absent;
      const auto is_named = [&](const char* key) { return word_in(entry, *item, key) == name; };
      if ((all.is_object() && item.key() == name) ||  // As ms-swift 2 wrote it.
          std::ranges::any_of(std::array{"dataset_name", "dataset_path", "ms_dataset_id", "hf_dataset_id"}, is_named) ||
          (!path.empty() && std::filesystem::equivalent(entry.folder / path, name, absent))) {
        entry.text = item->dump();
        return entry;
      }
    }
  }
  return std::nullopt;
}

void read_swift_location(const SwiftEntry& entry, Hub preferred, Location& location) {
  const Json block = Json::parse(entry.text);
  const std::string path = word_in(entry, block, "dataset_path");
  const std::string on_hugging_face = word_in(entry, block, "hf_dataset_id");
  const std::string on_modelscope =
      word_in(entry, block, block.contains("dataset_id") ? "dataset_id" : "ms_dataset_id");
  if (!path.empty()) {
    location.name = entry.folder / path;
    location.hub.reset();
  } else if (on_hugging_face.empty() && on_modelscope.empty()) {
    refuse_entry(entry, fmt::format(R"({} has no "dataset_path", "ms_dataset_id" or "hf_dataset_id". Add one.)",
                                    in_quotes(location.name)));
  } else {
    const bool takes_modelscope =
        on_hugging_face.empty() || (!on_modelscope.empty() && location.hub.value_or(preferred) == Hub::kModelScope);
    location.name = takes_modelscope ? on_modelscope : on_hugging_face;
    location.hub = takes_modelscope ? Hub::kModelScope : Hub::kHuggingFace;
    const std::string revision = word_in(entry, block, takes_modelscope ? "ms_revision" : "hf_revision");
    if (!revision.empty()) location.revision = revision;
  }

  const std::vector<Json> subsets = subsets_in(entry, block);
  std::vector<std::string>& chosen = location.subsets;
  if (!subsets.empty() && (chosen == std::vector<std::string>{"all"} || (chosen.empty() && subsets.size() == 1))) {
    chosen.clear();
    for (const Json& subset : subsets) chosen.push_back(word_in(entry, subset, "name"));
  }
  std::string split = splits_in(entry, block);
  for (std::string& name : chosen) {
    const auto subset = std::ranges::find_if(subsets, [&](const Json& each) { return each.at("name") == name; });
    if (subset == subsets.end()) continue;
    if (chosen.size() > 1 && std::ranges::any_of(std::array{"split", "columns", "messages"},
                                                 [&](const char* key) { return subset->contains(key); })) {
      refuse_entry(entry, fmt::format("the subset {} has settings of its own. Name it as a data set of its own.",
                                      in_quotes(name)));
    }
    if (subset->contains("split")) split = splits_in(entry, *subset);
    name = word_in(entry, *subset, "subset");
  }
  if (chosen == std::vector<std::string>{"default"} && !location.hub) chosen.clear();
  if (location.split.empty()) location.split = split;
}

void read_swift_layout(const SwiftEntry& entry, const Location& location, DataSource& source) {
  Json block = Json::parse(entry.text);
  for (const Json& subset : subsets_in(entry, block)) {
    if (location.subsets == std::vector{word_in(entry, subset, "subset")}) block.update(subset);
  }
  const Json& columns = member(block, "columns");
  if (!columns.is_null() && !columns.is_object()) refuse_entry(entry, R"("columns" must map old names to new ones.)");
  for (auto column = columns.begin(); column != columns.end(); ++column) {
    source.renamed_columns[column.key()] = word_in(entry, columns, column.key().c_str());
  }
  read_message_tags(entry, member(block, "messages"), source);
}

void introduce_model(Json& row, const DataSettings& settings) {
  const bool in_chinese = member(row, "tag") == "zh";
  const auto fill = [&](std::string& text, std::string_view mark, const std::vector<std::string>& names) {
    for (std::size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at)) {
      if (names.empty()) {
        throw UserError(
            fmt::format("this row has {}. Give `shardfit sft` both --model_name and --model_author.", mark));
      }
      const std::string& name = in_chinese ? names.front() : names.back();
      text.replace(at, mark.size(), name);
      at += name.size();
    }
  };
  for (Json& value : row) {
    if (!value.is_string()) continue;
    fill(value.get_ref<std::string&>(), "{{NAME}}", settings.model_names);
    fill(value.get_ref<std::string&>(), "{{AUTHOR}}", settings.model_authors);
  }
}

}  // namespace shardfit
