// How a template spells out the functions on offer, and calls to them. Each spelling comes as text for training and
// as Jinja for the saved model, and the two must agree.
#pragma once

#include <string>
#include <string_view>

namespace shardfit {

enum class ToolStyle { kAction, kQwen, kLlama3 };

// What follows the system text. `tools` is a JSON list of function descriptions. Throws BadRow.
std::string describe_tools(ToolStyle style, std::string_view tools);

// `message` is {"name", "arguments"} or a list of them, perhaps after a thought or in <tool_call> tags. Throws BadRow.
std::string spell_calls(ToolStyle style, std::string_view message);

// Prints the same from the variable `tools`, which is not empty.
std::string describe_tools_jinja(ToolStyle style);

// Prints the same from `message.tool_calls`.
std::string spell_calls_jinja(ToolStyle style);

}  // namespace shardfit
