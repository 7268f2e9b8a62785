// From where a data set is said to be, on this machine or on a hub, to its files.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "config/job.h"

namespace shardfit {

struct Location {
  std::string name;        // A file, a folder, or an id on a hub.
  std::optional<Hub> hub;  // Empty: on this machine.
  std::string revision = "main";
  std::vector<std::string> subsets;  // Of a workbook, its sheet. Empty: the default one.
  std::string split;                 // As the datasets library writes it: "train+test", "train[:500]". Empty: train.
  std::string part;                  // A folder of the data set to keep to.
};

// Files on a hub, which are fetched only when they are read.
struct HubFiles {
  std::string id;
  bool on_modelscope = false;
  std::string revision;
  std::vector<std::string> paths;      // Within the repository.
  std::vector<std::string> checksums;  // For ModelScope's client.
};

struct DataFiles {
  // For messages too. That of a file on a hub is an address, which differs whenever the content does.
  std::vector<Path> files;
  std::optional<HubFiles> hub;
  std::string sheet;
  int64_t first_row = 0;  // Counted through all the files.
  int64_t most_rows = std::numeric_limits<int64_t>::max();
};

// Throws UserError that starts with `label` or the location's name, or RunError if a hub does not answer.
DataFiles find_files(const Location& location, const std::string& label, const DataSettings& settings,
                     std::vector<std::string>& warnings);

// The argument `repository` of the companion's functions.
Json repository_of(const HubFiles& files, const HubAccess& access);

}  // namespace shardfit
