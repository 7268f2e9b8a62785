#include "rows/row_fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/media_files.h"

namespace shardfit {
namespace {

const Json& text_in(const Json& part) {
  constexpr std::array<std::string_view, 3> kKeys = {"text", "content", "value"};
  return first_field(part, kKeys);
}

// A table's cell holds a list or an object as text. Null if the text spells none.
Json parsed_if_text(const Json& value) {
  try {
    return value.is_string() ? parse_loose_json(value.get_ref<const std::string&>()) : value;
  } catch (const JsonFault&) {
    return nullptr;
  }
}

// The datasets library's Sequence stores a list of objects as an object of lists. Null if it is not one of those.
Json zipped_lists(const Json& lists) {
  Json items = Json::array();
  for (const auto& [key, list] : lists.get_ref<const Json::object_t&>()) {
    if (!list.is_array() || list.size() != lists.front().size()) return nullptr;
    for (std::size_t at = 0; at < list.size(); ++at) items[at][key] = list[at];
  }
  return items;
}

// Tables whose messages differ in their fields often store each as JSON text.
bool is_object_as_text(const Json& item) { return item.is_string() && parsed_if_text(item).is_object(); }

// Where images are read, they have been taken out of the row by now.
std::string why_not_read(std::string_view medium) {
  return contains(medium, "image") ? "and with this model and task only text is trained on"
                                   : fmt::format("and video and audio{}", kNeverTrainedOn);
}

}  // namespace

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
  JsonMembers kept;
  JsonMembers renamed;  // These come last, and so win over a field that has the new name already.
  for (auto& [key, value] : row.get_ref<Json::object_t&>()) {
    const std::string_view written = key;
    const auto name =
        std::ranges::find_if(old_to_new, [&](const auto& each) { return same_name(written, each.first); });
    if (name == old_to_new.end()) {
      kept.emplace_back(key, std::move(value));
    } else {
      renamed.emplace_back(name->second, std::move(value));
    }
  }
  std::ranges::move(renamed, std::back_inserter(kept));
  row = object_of(std::move(kept));
}

bool is_text_part(const Json& part) {
  const Json& type = member(part, "type");
  return (type == "text" || type == "input_text" || type == "output_text") && !text_in(part).is_structured();
}

bool is_media_part(const Json& part) {
  const Json& type = member(part, "type");
  const auto is_kind = [&](const char* kind) { return contains(type.get_ref<const std::string&>(), kind); };
  return type.is_string() && (is_kind("image") || is_kind("video") || is_kind("audio"));
}

void refuse_media(const Json& row) {
  for (const char* name : {"images", "image", "videos", "video", "audios", "audio"}) {
    if (!is_blank(field(row, name))) {
      throw BadRow(fmt::format("it has {}, {}", in_quotes(name), why_not_read(name)));
    }
  }
}

std::string template_arguments_of(const Json& row) {
  constexpr const char* kArguments = "chat_template_kwargs";
  const Json& given = field(row, kArguments);
  const Json& documents = field(row, "documents");
  if (is_blank(given) && !documents.is_array()) return "";
  Json arguments = is_blank(given) ? Json::object() : without_nulls(parsed_if_text(given));
  if (!arguments.is_object()) throw BadRow(fmt::format("{} is not an object", in_quotes(kArguments)));
  if (documents.is_array() && !documents.empty()) arguments["documents"] = without_nulls(documents);
  return arguments.empty() ? "" : python_json(arguments);
}

std::string as_text(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_null()) throw BadRow(fmt::format("{} is missing or null", in_quotes(name)));
  if (!value.is_structured()) return python_json(value);
  if (value.is_object()) return part_text(value, name);
  std::string text;
  for (const Json& part : value) text += part_text(part, name);
  return text;
}

std::string part_text(const Json& part, std::string_view name) {
  if (is_media_part(part)) {
    const std::string type = member(part, "type").get<std::string>();
    throw BadRow(fmt::format("it has a part of type {}, {}", in_quotes(type, 30), why_not_read(type)));
  }
  if (!is_text_part(part)) throw BadRow(fmt::format("{} is not text", in_quotes(name)));
  return as_text(text_in(part), "text");
}

std::string required_text(const Json& row, std::string_view name) { return as_text(field(row, name), name); }

std::string optional_text(const Json& row, std::string_view name) {
  const Json& value = field(row, name);
  return is_blank(value) ? "" : as_text(value, name);
}

const Json& required_list(const Json& row, std::string_view name, Json& parsed) {
  const Json& value = field(row, name);
  if (value.is_array() && !value.empty() && std::ranges::all_of(value, is_object_as_text)) {
    parsed = Json::array();
    for (const Json& item : value) parsed.push_back(parsed_if_text(item));
    return parsed;
  }
  if (value.is_array()) return value;
  parsed = value.is_object() && !value.empty() ? zipped_lists(value) : parsed_if_text(value);
  if (parsed.is_null() && value.is_string() && value.get_ref<const std::string&>().starts_with('[')) {
    throw BadRow(
        fmt::format("{} is a list that is cut short or is not JSON; write it with json.dumps", in_quotes(name)));
  }
  if (!parsed.is_array()) throw BadRow(fmt::format("{} is missing or not a list", in_quotes(name)));
  return parsed;
}

void read_history(const Json& row, std::string_view name, std::vector<Message>& messages) {
  if (is_blank(field(row, name))) return;
  Json parsed;
  for (const Json& pair : required_list(row, name, parsed)) {
    if (!pair.is_array() || pair.size() != 2) {
      throw BadRow(fmt::format("{} is not a list of [prompt, answer] pairs", in_quotes(name)));
    }
    messages.push_back(user_message(as_text(pair[0], name)));
    messages.push_back(assistant_message(as_text(pair[1], name)));
  }
}

std::string joined_prompt(const Json& row, std::string_view first, std::string_view second) {
  std::string prompt = optional_text(row, first);
  const std::string rest = optional_text(row, second);
  if (!prompt.empty() && !rest.empty()) prompt += '\n';
  return prompt + rest;
}

}  // namespace shardfit
