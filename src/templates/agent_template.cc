#include "templates/agent_template.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

struct AgentFormat {
  std::string_view name;
  const char* home;       // The template of ms-swift whose format it is. Null: only a model's own has it.
  const char* signature;  // What a Jinja template with this format contains.
};

constexpr std::array kAgentFormats = {AgentFormat{"hermes", "qwen2_5", "<args-json-object>"},
                                      AgentFormat{"llama3", "llama3", "dictionary of argument name and its value"},
                                      AgentFormat{"glm4", "glm4", "可用工具"},
                                      AgentFormat{"chatglm4", "chatglm4", "可用工具"},
                                      AgentFormat{"qwen3_5", "qwen3_5", "<function=example_function_name>"},
                                      AgentFormat{"qwen3_coder", nullptr, "<function=example_function_name>"},
                                      AgentFormat{"glm4_5", "glm4_5", "<arg_key>"},
                                      AgentFormat{"glm4_7", "glm4_7", "<arg_key>"},
                                      AgentFormat{"mistral", "mistral_2512", "[TOOL_CALLS]"}};

const AgentFormat& find_agent_format(const std::string& name) {
  const auto found = std::ranges::find(kAgentFormats, name, &AgentFormat::name);
  if (found != kAgentFormats.end()) return *found;
  std::vector<std::string> names;
  names.reserve(kAgentFormats.size());
  for (const AgentFormat& format : kAgentFormats) names.emplace_back(format.name);
  throw UserError(fmt::format(
      "`agent_template` {} is not supported.{} Leave it out to use the template's own format for tools, or set it to "
      "one of: {}.",
      in_quotes(name), did_you_mean(name, names), join(names)));
}

}  // namespace

void apply_agent_template(const DataSettings& settings, ChatTemplate& chat) {
  if (settings.agent_template.empty()) return;
  const AgentFormat& format = find_agent_format(settings.agent_template);
  if (format.home == nullptr) {
    throw UserError(
        fmt::format("`agent_template` \"{}\" is written only by the model's own chat template. Leave "
                    "`template` out.",
                    format.name));
  }
  const ChatTemplate& home = *find_template(DataRules::kSwift, format.home);
  if (home.tool_style == ToolStyle::kHermes ||
      home.tool_style == ToolStyle::kSwiftQwen35) {  // Plain text, which suits any template.
    chat.observation = chat.user;
    for (Slot& slot : chat.observation) {
      if (const std::size_t at = slot.text.find("{x}"); at != std::string::npos) {
        slot.text.replace(at, 3, "<tool_response>\n{x}\n</tool_response>");
      }
    }
  } else if (chat.answer_header == home.answer_header && chat.stops == home.stops) {
    chat.observation = home.observation;
  } else {
    throw UserError(
        fmt::format("`agent_template` \"{}\" needs the markers of the template \"{}\", which \"{}\" does not have. "
                    "Leave it out, or "
                    "use \"hermes\", which suits any template.",
                    format.name, home.name, chat.name));
  }
  chat.tool_style = home.tool_style;
  chat.between_results = home.between_results;
  chat.before_calls = home.before_calls;
  chat.quotes_results = home.quotes_results;
}

void check_agent_template(const DataSettings& settings, std::string_view own_jinja) {
  if (settings.agent_template.empty()) return;
  const AgentFormat& format = find_agent_format(settings.agent_template);
  if (contains(own_jinja, format.signature)) return;
  throw UserError(fmt::format(
      "`agent_template` \"{}\" is not the format for tools in the model's own chat template. Leave it out to train on "
      "the model's own, or name a `template` too: the saved model then gets that one, with this format.",
      format.name));
}

}  // namespace shardfit
