// How a job names a data set: [hf::|ms::]NAME[:SUBSET[/SUBSET...]][@SPLIT][#N].
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "rows/location.h"

namespace shardfit {

struct DataName {
  Location location;                   // Its hub is set only by a prefix.
  std::optional<std::string> samples;  // The N, as written.
};

// No more is taken off the end once the rest `is_known`, so the name of a file or an entry may have those marks.
DataName parse_data_name(const std::string& written, const std::function<bool(const std::string&)>& is_known);

// "owner/name". A data file's extension, or a folder "owner" here, makes a mistyped path far more likely.
bool looks_like_hub_id(const std::string& name);

}  // namespace shardfit
