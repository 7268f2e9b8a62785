// Models that also read images: their config.json holds the decoder's keys in a section, and their
// files hold a vision tower beside the decoder.
#pragma once

#include <optional>

#include "arch/config_file.h"
#include "arch/model_spec.h"

namespace shardfit {

constexpr const char* kTextSection = "text_config";

// The decoder's keys, as transformers fills them in. Empty if `config` is not that of a known wrapper.
std::optional<ConfigFile> unwrap(const ConfigFile& config);

// Gives the decoder in `spec`, which is named as if it stood alone, its place beside the vision tower.
void wrap(ModelSpec& spec);

}  // namespace shardfit
