// A module's state in the files of checkpoint/state_file.h, which any layout can read. Frozen parameters are stored as
// masters too, so a script may freeze others when it resumes.
#pragma once

#include <string>
#include <vector>

#include "binding/module_state.h"
#include "checkpoint/state_file.h"

namespace shardfit {

// Writes this rank's share. Waits for no other rank. Throws RunError.
CheckedFile save_module(ModuleState& state, const Path& folder, bool with_frozen, bool with_moments);

// `files` are named within `folder`. Throws UserError.
StateReader open_state_files(const Path& folder, const std::vector<std::string>& files,
                             const std::function<bool(const StatePiece&)>& wanted);

// Reads this rank's share of the parameters that are marked, by their numbers, and publishes nothing.
void load_module(ModuleState& state, const Path& folder, const std::vector<std::string>& files,
                 const std::vector<int64_t>& weights, const std::vector<int64_t>& moments);

}  // namespace shardfit
