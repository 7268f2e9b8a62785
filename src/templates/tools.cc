#include "templates/tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "base/text.h"
#include "rows/conversation.h"
#include "rows/json_value.h"
#include "templates/chat_template.h"
#include "templates/jinja.h"

namespace shardfit {
namespace {

// The models were trained on these words, so they are part of the formats.
constexpr const char* kActionOpening = "You have access to the following tools:\n";
constexpr const char* kActionBeforeNames =
    "Use the following format if using a tool:\n```\nAction: tool name (one of [";
constexpr const char* kActionClosing =
    "])\nAction Input: the input to the tool, in a JSON format representing the kwargs "
    "(e.g. ```{\"input\": \"hello world\", \"num_beams\": 5}```)\n```\n";
constexpr const char* kGlmAfterTool = "\n在调用上述函数时，请使用 Json 格式表示调用的参数。";
constexpr const char* kXmlToolsOpening =
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n";
constexpr const char* kQwen35Opening = "# Tools\n\nYou have access to the following functions:\n\n<tools>\n";
constexpr const char* kQwen35Closing =
    "\n</tools>\n\nIf you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
    "<tool_call>\n<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
    "<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\nmultiple lines\n"
    "</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n"
    "- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested "
    "within <tool_call></tool_call> XML tags\n- Required parameters MUST be specified\n"
    "- You may provide optional reasoning for your function call in natural language BEFORE the function call, but "
    "NOT after\n- If there is no function call available, answer the question like normal with your current knowledge "
    "and do not tell the user about function calls\n</IMPORTANT>";
constexpr const char* kNoToolFormat = "it has tools, for which the template has no format";

// A list of tools is `opening`, each tool as JSON followed by `after_each`, with `between` them, and `closing`.
struct Listing {
  // In {"type", "function"}; out of it; out of it and under its name; untouched.
  enum class Shape { kWrapped, kBare, kHeaded, kAsGiven };

  std::string opening;  // {date} stands for today.
  std::string between;
  std::string closing;
  std::optional<int> indent;
  Shape shape = Shape::kWrapped;
  std::string after_each;

  // For ToolPlace::kBeforeSystem.
  std::string before_system;
  std::string if_alone;  // Goes first where there is no system text.
};

// Arguments that are written one by one: a string as it is, and any other value as JSON.
struct ArgumentWords {
  std::string before_key;
  std::string before_value;
  std::string after_value;
};

// Calls are `opening`, each as `before_name`, name, `before_arguments`, arguments and `after`, with `between` them, and
// `closing`.
struct Calling {
  std::string before_name;
  std::string before_arguments;
  std::string after;
  std::string between = "\n";
  std::string opening;
  std::string closing;
  bool quotes_name = true;
  bool encloses_one = true;       // Otherwise a single call has no `opening` and `closing`.
  bool python_arguments = false;  // As Python prints a dict, not as JSON.
  bool one_only = false;
  std::optional<ArgumentWords> each_argument;
};

// GLM-4.5 puts each part of a call on a line of its own, and GLM-4.7 leaves no `gap`.
std::string glm45_closing(const std::string& gap) {
  return "\n</tools>\n\nFor each function call, output the function name and arguments within the following XML "
         "format:\n" +
         join({"<tool_call>{function-name}", "<arg_key>{arg-key-1}</arg_key>", "<arg_value>{arg-value-1}</arg_value>",
               "<arg_key>{arg-key-2}</arg_key>", "<arg_value>{arg-value-2}</arg_value>", "...", "</tool_call>"},
              gap);
}

Calling glm45_calling(const char* before, const std::string& gap, const char* closing) {
  return {.before_name = before,
          .after = gap + "</tool_call>",
          .between = gap,
          .closing = closing,
          .quotes_name = false,
          .each_argument = ArgumentWords{gap + "<arg_key>", "</arg_key>" + gap + "<arg_value>", "</arg_value>"}};
}

// kNone and kAction have none of their own.
Listing listing_of(ToolStyle style) {
  constexpr auto kHeaded = Listing::Shape::kHeaded;
  switch (style) {
    case ToolStyle::kLlama3:
      return {
          "Cutting Knowledge Date: December 2023\nToday Date: {date}\n\nYou have access to the following functions. "
          "To call a function, please respond with JSON for a function call. Respond in the format {\"name\": function "
          "name, \"parameters\": dictionary of argument name and its value}. Do not use variables.\n\n",
          "\n\n", "\n\n", 4};
    case ToolStyle::kSwiftLlama3:
      return {
          "Given the following functions, please respond with a JSON for a function call with its proper arguments "
          "that best answers the given prompt.\n\nRespond in the format {\"name\": function name, \"parameters\": "
          "dictionary of argument name and its value}. Do not use variables.\n\n",
          "\n\n", "\n\n", 4};
    case ToolStyle::kGlm:
      return {
          "你是一个名为 ChatGLM 的人工智能助手。你是基于智谱 AI 公司训练的语言模型 GLM-4 模型开发的，"
          "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具\n\n",
          "\n\n",
          "",
          4,
          kHeaded,
          kGlmAfterTool};
    case ToolStyle::kSwiftChatGlm:
      return {
          "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"
          "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具\n\n",
          "\n",
          "",
          4,
          kHeaded,
          kGlmAfterTool};
    case ToolStyle::kSwiftGlm:
      return {"# 可用工具\n\n", "\n", "", 4, kHeaded, kGlmAfterTool};
    case ToolStyle::kMistral:
      return {"[AVAILABLE_TOOLS] [", ", ", "][/AVAILABLE_TOOLS]"};
    case ToolStyle::kPhi4Mini:
      return {"<|tool|>[", ", ", "]<|/tool|>", std::nullopt, Listing::Shape::kAsGiven};
    case ToolStyle::kSwiftMistral:
      return {"[AVAILABLE_TOOLS]", " ", "[/AVAILABLE_TOOLS]"};
    case ToolStyle::kQwen35:
      return {std::string("\n\n") + kQwen35Opening, "\n", kQwen35Closing, std::nullopt, Listing::Shape::kBare};
    case ToolStyle::kSwiftQwen35:
      return {.opening = kQwen35Opening, .between = "\n", .closing = kQwen35Closing, .before_system = "\n\n"};
    case ToolStyle::kGlm45:
      return {std::string("\n\n") + kXmlToolsOpening, "\n", glm45_closing("\n") + "\n"};
    case ToolStyle::kSwiftGlm45:
    case ToolStyle::kSwiftGlm47:
      return {.opening = kXmlToolsOpening,
              .between = "\n",
              .closing = glm45_closing(style == ToolStyle::kSwiftGlm45 ? "\n" : ""),
              .before_system = "<|system|>\n",
              .if_alone = style == ToolStyle::kSwiftGlm45 ? "" : "\n"};
    default:
      return {std::string("\n\n") + kXmlToolsOpening, "\n",
              "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
              "<tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": "
              "<args-json-object>}\n</tool_call>"};
  }
}

Calling calling_of(ToolStyle style) {
  constexpr const char* kName = R"({"name": )";
  constexpr const char* kArguments = R"(, "arguments": )";
  constexpr const char* kParameters = R"(, "parameters": )";
  switch (style) {
    case ToolStyle::kQwen:
    case ToolStyle::kHermes:
      return {std::string("<tool_call>\n") + kName, kArguments, "}\n</tool_call>"};
    case ToolStyle::kLlama3:
      return {kName, kParameters, "}", ", ", "[", "]", /*quotes_name=*/true, /*encloses_one=*/false};
    case ToolStyle::kSwiftLlama3:
      return {kName, kParameters, "}"};
    case ToolStyle::kMistral:
      return {kName, kArguments, "}", ", ", "[", "]"};
    case ToolStyle::kGlm:
      return {.before_arguments = "\n", .quotes_name = false, .one_only = true};
    case ToolStyle::kSwiftChatGlm:
    case ToolStyle::kSwiftGlm:
      return {.before_arguments = "\n",
              .between = "<|assistant|>",
              .closing = "<|observation|>",
              .quotes_name = false,
              .python_arguments = true};
    case ToolStyle::kSwiftMistral:
      return {kName, kArguments, "}", "\n", "[TOOL_CALLS][\n", "\n]</s>"};
    case ToolStyle::kQwen35:
    case ToolStyle::kSwiftQwen35:
      return {.before_name = "<tool_call>\n<function=",
              .before_arguments = ">",
              .after = "\n</function>\n</tool_call>",
              .quotes_name = false,
              .each_argument = ArgumentWords{"\n<parameter=", ">\n", "\n</parameter>"}};
    case ToolStyle::kGlm45:  // LLaMA-Factory leaves out </tool_call>, without which no server finds the call.
      return glm45_calling("\n<tool_call>", "\n", "");
    case ToolStyle::kSwiftGlm45:
      return glm45_calling("<tool_call>", "\n", "<|observation|>");
    case ToolStyle::kSwiftGlm47:
      return glm45_calling("<tool_call>", "", "<|observation|>");
    default:
      return {.before_name = "Action: ", .before_arguments = "\nAction Input: ", .quotes_name = false};
  }
}

// Python's repr(), except that no character beyond ASCII is escaped.
std::string python_repr(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (value.is_structured()) {
    std::vector<std::string> items;
    for (auto item = value.begin(); item != value.end(); ++item) {
      items.push_back((value.is_object() ? python_repr(item.key()) + ": " : "") + python_repr(*item));
    }
    return value.is_object() ? fmt::format("{{{}}}", join(items)) : fmt::format("[{}]", join(items));
  }
  if (!value.is_string()) return python_json(value);
  const auto& text = value.get_ref<const std::string&>();
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  std::string repr(1, quote);
  for (const char letter : text) {
    if (const std::size_t at = std::string_view("\n\r\t").find(letter); at != std::string_view::npos) {
      repr += {'\\', "nrt"[at]};
    } else if (letter == quote || letter == '\\') {
      repr += {'\\', letter};
    } else if (static_cast<unsigned char>(letter) < 0x20 || letter == 0x7F) {
      repr += fmt::format("\\x{:02x}", static_cast<int>(letter));
    } else {
      repr += letter;
    }
  }
  return repr + quote;
}

// Python's str().
std::string python_text(const Json& value) { return value.is_string() ? value.get<std::string>() : python_repr(value); }

std::string text_or_nothing(const Json& object, const char* key) {
  return object.contains(key) ? python_text(object[key]) : "";
}

bool is_wrapped(const Json& tool) { return member(tool, "type") == "function"; }

const Json& unwrapped(const Json& tool) {
  const Json& function = member(tool, "function").is_object() ? member(tool, "function") : tool;
  if (!member(function, "name").is_string()) throw BadRow("a tool has no \"name\"");
  return function;
}

std::string describe_tool(const Json& tool, const Listing& listing) {
  if (listing.shape == Listing::Shape::kHeaded) {
    const Json& function = unwrapped(tool);
    return fmt::format("## {}\n\n{}", text_or_nothing(function, "name"), python_json(function, listing.indent));
  }
  if (listing.shape == Listing::Shape::kBare) return python_json(unwrapped(tool), listing.indent);
  return python_json(listing.shape == Listing::Shape::kAsGiven ? tool : wrapped_tool(tool), listing.indent);
}

std::string describe_parameters(const Json& parameters) {
  const Json& properties = member(parameters, "properties");
  if (is_blank(properties)) return "";
  if (!properties.is_object()) throw BadRow("a tool's \"properties\" is not an object");
  std::set<std::string> required;
  for (const Json& name : member(parameters, "required")) required.insert(python_text(name));
  std::string text;
  for (auto parameter = properties.begin(); parameter != properties.end(); ++parameter) {
    const bool is_required = required.contains(parameter.key());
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
    const Json& function = unwrapped(tool);
    names.push_back(text_or_nothing(function, "name"));
    text += fmt::format("> Tool Name: {}\nTool Description: {}\nTool Args:\n{}\n", names.back(),
                        text_or_nothing(function, "description"), describe_parameters(member(function, "parameters")));
  }
  return text + kActionBeforeNames + join(names) + kActionClosing;
}

std::string describe_actions_jinja(const std::string& each_bare) {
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

std::string spell_arguments(const Calling& calling, const std::string& arguments) {
  if (calling.python_arguments) return python_text(parse_data_json(arguments));
  if (!calling.each_argument) return arguments;
  const ArgumentWords& words = *calling.each_argument;
  const Json object = parse_data_json(arguments);
  if (!object.is_object()) throw BadRow("the arguments of a call have no names, which the template needs");
  std::string text;
  for (auto item = object.begin(); item != object.end(); ++item) {
    text.append(words.before_key).append(item.key()).append(words.before_value);
    text.append(item->is_string() ? item->get<std::string>() : python_json(*item)).append(words.after_value);
  }
  return text;
}

std::string spell_arguments_jinja(const Calling& calling) {
  if (calling.python_arguments) return "{{ call.arguments }}";
  if (!calling.each_argument) return "{{ call.arguments | tojson }}";
  const ArgumentWords& words = *calling.each_argument;
  return "{% for key, value in call.arguments | items %}" + jinja_print(words.before_key) + "{{ key }}" +
         jinja_print(words.before_value) + "{{ value if value is string else value | tojson }}" +
         jinja_print(words.after_value) + "{% endfor %}";
}

std::string format_day(const char* format, int days_ago) {
  static const std::time_t now = std::time(nullptr);
  std::tm day{};
  localtime_r(&now, &day);
  day.tm_mday -= days_ago;
  timegm(&day);  // Carries into the month and the year.
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), format, &day);
  return text.data();
}

}  // namespace

std::string tools_before(ToolStyle style, const std::string& description, std::string_view system) {
  const Listing listing = listing_of(style);
  system = strip_spaces(system);
  return system.empty() ? listing.if_alone + description : description + listing.before_system + std::string(system);
}

std::string tools_before_jinja(ToolStyle style) {
  const Listing listing = listing_of(style);
  return "{% if listing and system | trim %}{% set system = listing ~ " + jinja_literal(listing.before_system) +
         " ~ (system | trim) %}{% elif listing %}{% set system = " + jinja_literal(listing.if_alone) +
         " ~ listing %}{% endif %}";
}

ToolPlace tool_place(ToolStyle style) {
  if (!listing_of(style).before_system.empty()) return ToolPlace::kBeforeSystem;
  if (style == ToolStyle::kSwiftChatGlm || style == ToolStyle::kSwiftGlm) return ToolPlace::kInsteadOfSystem;
  return style == ToolStyle::kSwiftLlama3 ? ToolPlace::kBeforeFirstPrompt : ToolPlace::kAfterSystem;
}

Json wrapped_tool(const Json& tool) {
  return is_wrapped(tool) ? tool : Json::object({{"type", "function"}, {"function", tool}});
}

std::string describe_tools(ToolStyle style, std::string_view tools) {
  if (tools.empty()) return "";
  if (style == ToolStyle::kNone) throw BadRow(kNoToolFormat);
  const Json list = parse_data_json(tools);
  if (style == ToolStyle::kAction) return describe_actions(list);
  const Listing listing = listing_of(style);
  std::vector<std::string> texts;
  for (const Json& tool : list) texts.push_back(describe_tool(tool, listing) + listing.after_each);
  return expand(listing.opening, "") + join(texts, listing.between) + listing.closing;
}

std::string spell_calls(ToolStyle style, const std::vector<ToolCall>& calls) {
  if (style == ToolStyle::kNone) throw BadRow(kNoToolFormat);
  const Calling calling = calling_of(style);
  if (calling.one_only && calls.size() > 1) throw BadRow("the template allows one function call in a message");
  std::vector<std::string> texts;
  texts.reserve(calls.size());
  for (const ToolCall& call : calls) {
    texts.push_back(calling.before_name + (calling.quotes_name ? python_json(call.name) : call.name) +
                    calling.before_arguments + spell_arguments(calling, call.arguments) + calling.after);
  }
  if (texts.size() == 1 && !calling.encloses_one) return texts.front();
  return calling.opening + join(texts, calling.between) + calling.closing;
}

std::string describe_tools_jinja(ToolStyle style) {
  if (style == ToolStyle::kNone) return "{{ raise_exception('This template has no format for tools.') }}";
  const std::string each_bare =
      "{% for tool in tools %}{% set function = tool.function if tool.get('type') == 'function' else tool %}";
  if (style == ToolStyle::kAction) return describe_actions_jinja(each_bare);

  const Listing listing = listing_of(style);
  const std::string as_json =
      listing.indent ? fmt::format(" | tojson(indent={}) }}}}", *listing.indent) : " | tojson }}";
  std::string jinja = jinja_pattern(listing.opening, "");
  if (listing.shape == Listing::Shape::kHeaded) {
    jinja += each_bare + R"({{ '## ' ~ function.name ~ '\n\n' }}{{ function)" + as_json;
  } else if (listing.shape == Listing::Shape::kBare) {
    jinja += each_bare + "{{ function" + as_json;
  } else if (listing.shape == Listing::Shape::kAsGiven) {
    jinja += "{% for tool in tools %}{{ tool" + as_json;
  } else {
    jinja += "{% for tool in tools %}";
    jinja += "{{ (tool if tool.get('type') == 'function' else {'type': 'function', 'function': tool})" + as_json;
  }
  return jinja + jinja_print(listing.after_each) + "{% if not loop.last %}" + jinja_print(listing.between) +
         "{% endif %}{% endfor %}" + jinja_print(listing.closing);
}

std::string spell_calls_jinja(ToolStyle style) {
  if (style == ToolStyle::kNone) return describe_tools_jinja(style);
  const Calling calling = calling_of(style);
  const auto enclosure = [&calling](const std::string& text) {
    if (calling.encloses_one) return jinja_print(text);
    return "{% if message.tool_calls | length > 1 %}" + jinja_print(text) + "{% endif %}";
  };
  return enclosure(calling.opening) +
         "{% for item in message.tool_calls %}{% set call = item.get('function', item) %}" +
         jinja_print(calling.before_name) + (calling.quotes_name ? "{{ call.name | tojson }}" : "{{ call.name }}") +
         jinja_print(calling.before_arguments) + spell_arguments_jinja(calling) + jinja_print(calling.after) +
         "{% if not loop.last %}" + jinja_print(calling.between) + "{% endif %}{% endfor %}" +
         enclosure(calling.closing);
}

const std::string& today() {
  static const std::string date = format_day("%d %b %Y", 0);
  return date;
}

std::string iso_date(int days_ago) { return format_day("%Y-%m-%d", days_ago); }

}  // namespace shardfit
