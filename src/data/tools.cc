#include "data/tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/text.h"
#include "data/conversation.h"
#include "data/jinja.h"
#include "data/json_value.h"

namespace shardfit {
namespace {

// The models were trained on these words, so they are part of the formats.
constexpr const char* kActionOpening = "You have access to the following tools:\n";
constexpr const char* kActionBeforeNames =
    "Use the following format if using a tool:\n```\nAction: tool name (one of [";
constexpr const char* kActionClosing =
    "])\nAction Input: the input to the tool, in a JSON format representing the kwargs "
    "(e.g. ```{\"input\": \"hello world\", \"num_beams\": 5}```)\n```\n";
constexpr const char* kQwenOpening =
    "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>";
constexpr const char* kQwenClosing =
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n"
    "</tool_call>";
constexpr const char* kLlamaBeforeDate = "Cutting Knowledge Date: December 2023\nToday Date: ";
constexpr const char* kLlamaAfterDate =
    "\n\nYou have access to the following functions. To call a function, please respond with JSON for a function "
    "call. Respond in the format {\"name\": function name, \"parameters\": dictionary of argument name and its value}. "
    "Do not use variables.\n\n";

// Taken once, so that all rows have the same.
const std::string& today() {
  static const std::string date = [] {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    std::array<char, 32> text{};
    std::strftime(text.data(), text.size(), "%d %b %Y", localtime_r(&now, &local));
    return std::string(text.data());
  }();
  return date;
}

Json parse_embedded(std::string_view text, const char* cause) {
  try {
    return parse_data_json(text);
  } catch (const JsonFault&) {
    throw BadRow(cause);
  }
}

// Python's str() of what schemas hold: text, numbers, and lists of type names.
std::string python_text(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (!value.is_array()) return python_json(value);
  std::vector<std::string> items;
  for (const Json& item : value) {
    items.push_back(item.is_string() ? fmt::format("'{}'", python_text(item)) : python_text(item));
  }
  return fmt::format("[{}]", join(items));
}

std::string text_or_nothing(const Json& object, const char* key) {
  return object.contains(key) ? python_text(object[key]) : "";
}

bool is_wrapped(const Json& tool) { return member(tool, "type") == "function"; }

std::string wrapped_json(const Json& tool, std::optional<int> indent) {
  return python_json(is_wrapped(tool) ? tool : Json::object({{"type", "function"}, {"function", tool}}), indent);
}

std::string describe_parameters(const Json& parameters) {
  const Json& properties = member(parameters, "properties");
  if (is_blank(properties)) return "";
  if (!properties.is_object()) throw BadRow("a tool's \"properties\" is not an object");
  const Json& required = member(parameters, "required");
  std::string text;
  for (auto parameter = properties.begin(); parameter != properties.end(); ++parameter) {
    const bool is_required = std::find(required.begin(), required.end(), Json(parameter.key())) != required.end();
    text += fmt::format("  - {} ({}{}): {}", parameter.key(), text_or_nothing(*parameter, "type"),
                        is_required ? ", required" : "", text_or_nothing(*parameter, "description"));
    if (const Json& choices = member(*parameter, "enum"); !is_blank(choices)) {
      std::vector<std::string> names;
      for (const Json& choice : choices) names.push_back(python_text(choice));
      text += fmt::format(", should be one of [{}]", join(names));
    }
    if (const Json& items = member(*parameter, "items"); !is_blank(items)) {
      text += fmt::format(", where each item should be {}", text_or_nothing(items, "type"));
    }
    text += '\n';
  }
  return text;
}

std::string describe_actions(const Json& tools) {
  std::string text = kActionOpening;
  std::vector<std::string> names;
  for (const Json& tool : tools) {
    const Json& function = is_wrapped(tool) ? member(tool, "function") : tool;
    if (!member(function, "name").is_string()) throw BadRow("a tool has no \"name\"");
    names.push_back(text_or_nothing(function, "name"));
    text += fmt::format("> Tool Name: {}\nTool Description: {}\nTool Args:\n{}\n", names.back(),
                        text_or_nothing(function, "description"), describe_parameters(member(function, "parameters")));
  }
  return text + kActionBeforeNames + join(names) + kActionClosing;
}

// The first stretch from `open` to `close`, both included; empty if there is none.
std::string_view enclosed(std::string_view text, std::string_view open, std::string_view close) {
  const std::size_t begin = text.find(open);
  const std::size_t end = begin == std::string_view::npos ? begin : text.find(close, begin + open.size());
  return end == std::string_view::npos ? std::string_view() : text.substr(begin, end + close.size() - begin);
}

std::string without(std::string_view text, std::string_view part) {
  std::string rest;
  for (std::size_t at = 0; !part.empty() && (at = text.find(part)) != std::string_view::npos;) {
    rest += text.substr(0, at);
    text.remove_prefix(at + part.size());
  }
  return rest.append(text);
}

std::string spell_json_calls(ToolStyle style, std::string_view json) {
  Json calls = parse_embedded(json, "a function call is not valid JSON");
  if (!calls.is_array()) calls = Json::array({std::move(calls)});
  std::vector<std::string> texts;
  for (const Json& call : calls) {
    const Json& name = member(call, "name");
    if (!name.is_string() || !call.contains("arguments"))
      throw BadRow(R"(a function call lacks "name" or "arguments")");
    const std::string arguments = python_json(call["arguments"]);
    if (style == ToolStyle::kAction) {
      texts.push_back(fmt::format("Action: {}\nAction Input: {}", python_text(name), arguments));
    } else if (style == ToolStyle::kQwen) {
      texts.push_back(
          fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>", python_json(name), arguments));
    } else {
      texts.push_back(fmt::format(R"({{"name": {}, "parameters": {}}})", python_json(name), arguments));
    }
  }
  if (style != ToolStyle::kLlama3) return join(texts, "\n");
  return texts.size() == 1 ? texts.front() : fmt::format("[{}]", join(texts));
}

}  // namespace

std::string describe_tools(ToolStyle style, std::string_view tools) {
  const Json list = parse_embedded(tools, "the tools are not valid JSON");
  if (is_blank(list)) return "";
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const Json& tool) { return tool.is_object(); })) {
    throw BadRow("the tools are not a list of objects");
  }
  if (style == ToolStyle::kAction) return describe_actions(list);
  if (style == ToolStyle::kQwen) {
    std::string text = kQwenOpening;
    for (const Json& tool : list) text.append("\n").append(wrapped_json(tool, std::nullopt));
    return text + kQwenClosing;
  }
  std::string text = kLlamaBeforeDate + today() + kLlamaAfterDate;
  for (const Json& tool : list) text.append(wrapped_json(tool, 4)).append("\n\n");
  return text;
}

std::string spell_calls(ToolStyle style, std::string_view message) {
  constexpr std::string_view kOpen = "<tool_call>";
  constexpr std::string_view kClose = "</tool_call>";
  if (const std::string_view tagged = enclosed(message, kOpen, kClose); !tagged.empty()) {
    return without(message, tagged) +
           spell_json_calls(style, tagged.substr(kOpen.size(), tagged.size() - kOpen.size() - kClose.size()));
  }
  const std::string_view thought = enclosed(message, "<think>\n", "\n</think>\n\n");
  return std::string(thought) + spell_json_calls(style, without(message, thought));
}

std::string describe_tools_jinja(ToolStyle style) {
  const std::string each_wrapped =
      "{% for tool in tools %}"
      "{% set wrapped = tool if tool.get('type') == 'function' else {'type': 'function', 'function': tool} %}";
  const std::string each_bare =
      "{% for tool in tools %}{% set function = tool.function if tool.get('type') == 'function' else tool %}";
  if (style == ToolStyle::kQwen) {
    return jinja_print(kQwenOpening) + each_wrapped + R"({{ '\n' }}{{ wrapped | tojson }}{% endfor %})" +
           jinja_print(kQwenClosing);
  }
  if (style == ToolStyle::kLlama3) {
    return jinja_print(kLlamaBeforeDate) + "{{ strftime_now('%d %b %Y') }}" + jinja_print(kLlamaAfterDate) +
           each_wrapped + R"({{ wrapped | tojson(indent=4) }}{{ '\n\n' }}{% endfor %})";
  }
  return jinja_print(kActionOpening) + each_bare +
         R"({{ '> Tool Name: ' ~ function.name ~ '\nTool Description: ' ~ function.get('description', '') }})"
         R"({{ '\nTool Args:\n' }}{% set parameters = function.get('parameters') or {} %})"
         R"({% for name, schema in (parameters.get('properties') or {}).items() %})"
         R"({{ '  - ' ~ name ~ ' (' ~ schema.get('type', '') }})"
         R"({{ ', required' if name in (parameters.get('required') or []) else '' }})"
         R"({{ '): ' ~ schema.get('description', '') }})"
         R"({{ ', should be one of [' ~ (schema.enum | join(', ')) ~ ']' if schema.get('enum') else '' }})"
         R"({{ ', where each item should be ' ~ schema.get('items').get('type', '') if schema.get('items') else '' }})"
         R"({{ '\n' }}{% endfor %}{{ '\n' }}{% endfor %})" +
         jinja_print(kActionBeforeNames) + each_bare +
         "{{ function.name }}{{ '' if loop.last else ', ' }}{% endfor %}" + jinja_print(kActionClosing);
}

std::string spell_calls_jinja(ToolStyle style) {
  const auto each_call = [](const char* body, const char* separator) {
    return std::string("{% for item in message.tool_calls %}{% set call = item.get('function', item) %}") + body +
           "{% if not loop.last %}" + jinja_print(separator) + "{% endif %}{% endfor %}";
  };
  if (style == ToolStyle::kAction) {
    return each_call(R"({{ 'Action: ' ~ call.name ~ '\nAction Input: ' }}{{ call.arguments | tojson }})", "\n");
  }
  if (style == ToolStyle::kQwen) {
    return each_call(R"({{ '<tool_call>\n' }}{{ {'name': call.name, 'arguments': call.arguments} | tojson }})"
                     R"({{ '\n</tool_call>' }})",
                     "\n");
  }
  return "{{ '[' if message.tool_calls | length > 1 else '' }}" +
         each_call("{{ {'name': call.name, 'parameters': call.arguments} | tojson }}", ", ") +
         "{{ ']' if message.tool_calls | length > 1 else '' }}";
}

}  // namespace shardfit
