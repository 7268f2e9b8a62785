// Where each data set is and what its fields are called: from a registry, or simply a path or an id on a hub.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "rows/location.h"

namespace shardfit {

// The fields of a row. An empty name is unset.
struct Columns {
  std::string prompt = "instruction";
  std::string query = "input";
  std::string response = "output";
  std::string history = "history";
  std::string messages = "conversations";
  std::string system = "system";
  std::string tools = "tools";
};

// The fields that say which answer is preferred. An empty name stands for the usual ones.
struct Verdicts {
  std::string chosen;
  std::string rejected;
  std::string rating;
};

// The fields of a ShareGPT message, and the names of its roles. An empty name is unset.
struct Tags {
  std::string role = "from";
  std::string content = "value";
  std::string user = "human";
  std::string assistant = "gpt";
  std::string observation = "observation";
  std::string function = "function_call";
  std::string system = "system";
};

enum class Formatting { kAlpaca, kShareGpt, kOpenAi, kDetected };

constexpr int64_t kMostDrawnRows = 200'000'000;  // That sampling or mixing may ask for.

struct DataSource {
  std::string label;  // Opens a message: `data/dataset_info.json: data set "name"`.
  DataFiles data;
  Formatting formatting = Formatting::kAlpaca;
  Columns columns;                          // Those that the formatting does not read are unset.
  std::set<std::string> unchecked_columns;  // Keys of "columns" that the entry leaves out, or sets to null.
  Verdicts verdicts;
  Tags tags;
  DataRules rules = DataRules::kLlamaFactory;
  std::optional<int64_t> samples;                      // `num_samples`, or the N of path#N.
  std::map<std::string, std::string> renamed_columns;  // Old name to new, after the job's.
  bool introduces_model = false;                       // It is ms-swift's self-cognition data.
  std::string image_column;                            // That "columns" names for images, or empty.
};

// The data sets of those names or paths, in order. Entries that are not named are not checked. Throws UserError.
std::vector<DataSource> find_sources(const std::vector<std::string>& names, const DataSettings& settings,
                                     std::vector<std::string>& warnings);

// Whether the data set is on a hub, or is a file or a name that is not there. Uses no network.
bool is_elsewhere(const std::string& written, const DataSettings& settings);

}  // namespace shardfit
