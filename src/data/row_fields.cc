#include "data/row_fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "data/json_value.h"

namespace shardfit {

const Json* find_field(const Json& row, std::string_view name) {
  if (name.empty() || !row.is_object()) return nullptr;
  const Json* found = nullptr;
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (key == name) return &value;
    if (found == nullptr && same_name(key, name)) found = &value;
  }
  return found;
}

const Json& field(const Json& row, std::string_view name) {
  static const Json absent;
  const Json* found = find_field(row, name);
  return found == nullptr ? absent : *found;
}

std::string_view first_name(const Json& row, Names names) {
  const auto name = std::ranges::find_if(names, [&](std::string_view each) { return !field(row, each).is_null(); });
  return name == names.end() ? "" : *name;
}

const Json& first_field(const Json& row, Names names) { return field(row, first_name(row, names)); }

void rename_fields(Json& row, const std::map<std::string, std::string>& old_to_new) {
  if (old_to_new.empty()) return;
  Json renamed = Json::object();
  for (auto& [key, value] : row.get_ref<Json::object_t&>()) {
    const std::string_view written = key;
    const auto name =
        std::ranges::find_if(old_to_new, [&](const auto& each) { return same_name(written, each.first); });
    if (name != old_to_new.end()) {
      renamed[name->second] = std::move(value);
    } else if (!renamed.contains(key)) {
      renamed[key] = std::move(value);
    }
  }
  row = std::move(renamed);
}

std::string as_text(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_null()) throw BadRow(fmt::format("{} is missing or null", in_quotes(name)));
  if (!value.is_structured()) return python_json(value);
  std::string text;
  for (const Json& part : value) {
    if (!value.is_array() || member(part, "type") != "text" || !member(part, "text").is_string()) {
      throw BadRow(fmt::format("{} is not text", in_quotes(name)));
    }
    text += member(part, "text").get_ref<const std::string&>();
  }
  return text;
}

std::string required_text(const Json& row, std::string_view name) { return as_text(field(row, name), name); }

std::string optional_text(const Json& row, std::string_view name) {
  const Json& value = field(row, name);
  return is_blank(value) ? "" : as_text(value, name);
}

const Json& required_list(const Json& row, std::string_view name, Json& parsed) {
  const Json& value = field(row, name);
  if (value.is_array()) return value;
  try {
    parsed = value.is_string() ? parse_loose_json(value.get_ref<const std::string&>()) : Json();
  } catch (const JsonFault&) {
    parsed = nullptr;
  }
  if (!parsed.is_array()) throw BadRow(fmt::format("{} is missing or not a list", in_quotes(name)));
  return parsed;
}

void read_history(const Json& row, std::string_view name, Conversation& conversation) {
  if (is_blank(field(row, name))) return;
  Json parsed;
  for (const Json& pair : required_list(row, name, parsed)) {
    if (!pair.is_array() || pair.size() != 2) {
      throw BadRow(fmt::format("{} is not a list of [prompt, answer] pairs", in_quotes(name)));
    }
    conversation.turns.push_back({as_text(pair[0], name), as_text(pair[1], name)});
  }
}

std::string joined_prompt(const Json& row, std::string_view first, std::string_view second) {
  std::string prompt = optional_text(row, first);
  const std::string rest = optional_text(row, second);
  if (!prompt.empty() && !rest.empty()) prompt += '\n';
  return prompt + rest;
}

}  // namespace shardfit
