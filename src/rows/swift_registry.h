// What ms-swift knows of data sets by name: those of its custom_dataset_info, and its self-cognition data.
#pragma once

#include <string>

#include "rows/dataset_info.h"

namespace shardfit {

struct SwiftEntry {
  std::string file;  // For messages.
  Path folder;       // That its path is relative to.
  std::string text;  // The entry, as JSON.
};

// The entry whose name, path or id is `name`. Throws UserError for a registry that cannot be read.
std::optional<SwiftEntry> find_swift_entry(const std::string& name, const DataSettings& settings);

// `location` comes with what the job's name says, which wins. These throw UserError.
void read_swift_location(const SwiftEntry& entry, Hub preferred, Location& location);
void read_swift_layout(const SwiftEntry& entry, const Location& location, DataSource& source);

// Fills in {{NAME}} and {{AUTHOR}}, in the language of the row's "tag". Throws UserError if the job does not give them.
void introduce_model(Json& row, const DataSettings& settings);

}  // namespace shardfit
