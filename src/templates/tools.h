// How a template spells out the functions on offer, and calls to them. Each spelling comes as text for training and
// as Jinja for the saved model, both from one table.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rows/conversation.h"

namespace shardfit {

enum class ToolStyle {
  kNone,
  // LLaMA-Factory's.
  kAction,
  kQwen,
  kLlama3,
  kGlm,
  kMistral,
  kPhi4Mini,
  // ms-swift's.
  kHermes,
  kSwiftLlama3,
  kSwiftChatGlm,
  kSwiftGlm,
};

// Where the description of the tools goes.
enum class ToolPlace { kAfterSystem, kInsteadOfSystem, kBeforeFirstPrompt };
ToolPlace tool_place(ToolStyle style);

// Within {"type": "function", "function": ...}, if it is not yet.
Json wrapped_tool(const Json& tool);

// `tools` are those of a conversation. These two throw BadRow.
std::string describe_tools(ToolStyle style, std::string_view tools);
std::string spell_calls(ToolStyle style, const std::vector<ToolCall>& calls);

// Prints the same from the variable `tools`, which is not empty.
std::string describe_tools_jinja(ToolStyle style);

// Prints the same from `message.tool_calls`.
std::string spell_calls_jinja(ToolStyle style);

// "05 Jan 2026". Taken once, so that all rows have the same.
const std::string& today();

}  // namespace shardfit
