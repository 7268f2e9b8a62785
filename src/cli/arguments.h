// A command's own options. What is left over is a job's, for config/ to read.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"
#include "config/load.h"

namespace shardfit {

using Arguments = std::vector<std::string>;

// Removes `--name`, and says whether it was there.
bool take_flag(Arguments& arguments, std::string_view name);

// Removes `--name TEXT` or `--name=TEXT`. The text is empty if nothing follows.
std::optional<std::string> take_text(Arguments& arguments, std::string_view name);

// Removes a leading `sft`, `pt`, `rlhf` or `train`, the commands whose jobs `plan` and `preview` take.
Dialect take_dialect(Arguments& arguments);

// Removes `--name N` or `--name=N`. Throws UserError unless N is from `least` to `most`.
int64_t take_number(Arguments& arguments, std::string_view name, int64_t least, int64_t most, int64_t absent);

}  // namespace shardfit
