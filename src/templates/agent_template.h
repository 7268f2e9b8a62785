// ms-swift's `agent_template`: the format for tools, chosen apart from the chat template.
#pragma once

#include <string_view>

#include "templates/chat_template.h"

namespace shardfit {

// Each does nothing if the job names none, and throws UserError for a format that is not known or does not suit.

// Gives a template that is not yet fitted the format.
void apply_agent_template(const DataSettings& settings, ChatTemplate& chat);

// A model's own template cannot be changed, so it must have the format already.
void check_agent_template(const DataSettings& settings, std::string_view own_jinja);

}  // namespace shardfit
