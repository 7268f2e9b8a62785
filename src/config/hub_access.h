// Which hub a model comes from, and the tokens that open it.
#pragma once

#include <string_view>

#include "config/settings.h"

namespace shardfit::config {

// The space-separated keys that read_hub_access() reads.
constexpr std::string_view kHubKeys = "use_hf hub_token hf_hub_token use_auth_token ms_hub_token";

// `hub_token` is ms-swift's for either hub, but the Trainer's for Hugging Face.
void read_hub_access(const Settings& settings, bool as_trainer, ModelSettings& model);

// Hides from all later messages what follows the name of a secret key on its line. It is given the text as typed, since
// a slip makes a token a part of a key, or of another key's value.
void hide_secrets_in(std::string_view text);

}  // namespace shardfit::config
