// A script's DeepSpeed configuration, through the reader that jobs use.
#pragma once

#include <string>

namespace shardfit {

// `source` is a file's path or JSON text. Returns a JSON object: "config" in plain JSON, "warnings", and the keys that
// are "without_effect". Throws UserError for a misspelt key or a feature that is not offered.
std::string read_json_config(const std::string& source, bool is_path);

}  // namespace shardfit
