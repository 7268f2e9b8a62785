#include "rows/tool_calls.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/row_fields.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;

constexpr std::array kArgumentKeys = {"arguments"sv, "parameters"sv, "input"sv, "args"sv};
constexpr const char* kCallIsNotJson = "a function call is not valid JSON";

std::optional<Json> try_parsing(std::string_view text) {
  try {
    return parse_loose_json(text);
  } catch (const JsonFault&) {
    return std::nullopt;
  }
}

Json parse_or_refuse(std::string_view text, const char* cause) {
  std::optional<Json> value = try_parsing(text);
  if (!value) throw UnusableRow(cause);
  return std::move(*value);
}

// In a JSON schema these hold a value, and null is one.
bool holds_literal(const std::string& key) { return key == "default" || key == "const" || key.starts_with("x-"); }

bool has_padding(const Json& schema) {
  if (schema.is_array()) return std::any_of(schema.begin(), schema.end(), has_padding);
  return schema.is_object() && std::ranges::any_of(schema.get_ref<const Json::object_t&>(), [](const auto& item) {
           return !holds_literal(item.first) && (item.second.is_null() || has_padding(item.second));
         });
}

const Json& function_of(const Json&&) = delete;  // The result would dangle.
const Json& function_of(const Json& item) {
  const Json& inner = member(item, "function");
  return inner.is_object() ? inner : item;
}

}  // namespace

Json read_tools(const Json& given) {
  const auto parsed = [](const Json& value) {
    if (!value.is_string()) return value;
    const auto& text = value.get_ref<const std::string&>();
    return trim(text).empty() ? Json() : parse_or_refuse(text, R"("tools" is not JSON)");
  };
  Json tools = parsed(given);
  if (is_blank(tools)) return Json::array();
  if (!tools.is_array()) tools = Json::array({std::move(tools)});
  for (Json& tool : tools) {
    if (tool.is_string()) tool = parsed(tool);
    if (!tool.is_object()) throw UnusableRow("the tools are not a list of objects");
  }
  forget_spellings(tools);  // A server passes the tools through Python too.
  return has_padding(tools) ? without_nulls(tools) : tools;
}

CallReader::CallReader(const Json& tools, const Json& messages) {
  for (const Json& tool : tools) {
    const Json& name = member(function_of(tool), "name");
    const Json& schema = member(function_of(tool), "parameters");
    const Json& properties = member(schema, "properties");
    if (!name.is_string() || !properties.is_object()) continue;
    Parameters& parameters = parameters_[name.get<std::string>()];
    for (const auto& [key, value] : properties.get_ref<const Json::object_t&>()) parameters.all.insert(key);
    for (const Json& key : member(schema, "required")) {
      if (key.is_string()) parameters.required.insert(key.get<std::string>());
    }
  }
  const Json* calls = messages.empty() ? nullptr : find_field(messages.front(), "tool_calls");
  padded_ = calls != nullptr && calls->is_null();
}

Json CallReader::without_padding(const std::string& function, const Json& arguments) const {
  const auto declared = parameters_.find(function);
  const auto is_passed = [&](const std::string& key) {
    if (declared == parameters_.end()) return !padded_;
    return (padded_ ? declared->second.required : declared->second.all).contains(key);
  };
  JsonMembers members;
  for (const auto& [key, value] : arguments.get_ref<const Json::object_t&>()) {
    if (!value.is_null() || is_passed(key)) members.emplace_back(key, padded_ ? without_nulls(value) : value);
  }
  return object_of(std::move(members));
}

void CallReader::add_calls(const Json& given, Message& message) const {
  const auto add = [&](const Json& item) {
    const Json& function = function_of(item);
    if (!member(function, "name").is_string()) throw UnusableRow(R"(a function call has no "name")");
    ToolCall call{.name = required_text(function, "name"), .id = optional_text(item, "id")};
    const Json& arguments = first_field(function, kArgumentKeys);
    if (arguments.is_object()) {
      call.arguments = python_json(without_padding(call.name, arguments));
    } else if (!arguments.is_string()) {
      if (!arguments.is_null()) call.arguments = python_json(arguments);
    } else if (!trim(arguments.get_ref<const std::string&>()).empty()) {
      Json parsed = arguments;
      while (parsed.is_string()) {  // Some exports encode them twice.
        parsed = parse_or_refuse(parsed.get<std::string>(), "a function call's arguments are not valid JSON");
      }
      if (!parsed.is_null()) call.arguments = python_json(parsed);
    }
    message.calls.push_back(std::move(call));
  };
  if (!given.is_array()) return add(given);
  for (const Json& item : given)
    item.is_string() ? add(parse_or_refuse(item.get<std::string>(), kCallIsNotJson)) : add(item);
}

void CallReader::add_calls_in_text(std::string_view text, Message& message) const {
  constexpr std::string_view kOpen = "<tool_call>";
  constexpr std::string_view kClose = "</tool_call>";
  constexpr std::string_view kThoughtEnd = "</think>";
  static const CallReader verbatim(Json::array(), Json::array());  // Arrow does not look into a text.
  if (const std::optional<Json> calls = try_parsing(text)) return verbatim.add_calls(*calls, message);

  message.calls_in_text = true;
  if (const std::size_t end = text.find(kThoughtEnd); end != std::string_view::npos) {
    message.text = text.substr(0, text.find_first_not_of(" \t\n\r", end + kThoughtEnd.size()));
    text.remove_prefix(message.text.size());
    if (const std::optional<Json> calls = try_parsing(text)) return verbatim.add_calls(*calls, message);
  }
  if (!contains(text, kOpen)) throw UnusableRow(kCallIsNotJson);
  for (std::size_t open = 0; (open = text.find(kOpen)) != std::string_view::npos;) {
    const std::size_t close = text.find(kClose, open);
    if (close == std::string_view::npos) throw UnusableRow(kCallIsNotJson);
    if (message.calls.empty() || !trim(text.substr(0, open)).empty()) message.text += text.substr(0, open);
    const std::size_t begin = open + kOpen.size();
    verbatim.add_calls(parse_or_refuse(text.substr(begin, close - begin), kCallIsNotJson), message);
    text.remove_prefix(close + kClose.size());
  }
  message.text += text;
}

}  // namespace shardfit
