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
  kQwen35,
  kGlm45,
  // ms-swift's.
  kHermes,
  kSwiftLlama3,
  kSwiftChatGlm,
  kSwiftGlm,
  kSwiftQwen35,
  kSwiftGlm45,
  kSwiftGlm47,
  kSwiftMistral,
};

// Where the description of the tools goes.
enum class ToolPlace { kAfterSystem, kBeforeSystem, kInsteadOfSystem, kBeforeFirstPrompt };
ToolPlace tool_place(ToolStyle style);

// For ToolPlace::kBeforeSystem: the whole system text. The Jinja sets `system` so, from `listing` and `system`.
std::string tools_before(ToolStyle style, const std::string& description, std::string_view system);
std::string tools_before_jinja(ToolStyle style);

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
std::string iso_date(int days_ago = 0);  // "2026-01-05", by the same clock.

}  // namespace shardfit
