#include "arch/stop_tokens.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "arch/config_file.h"
#include "base/json.h"

namespace shardfit {

std::vector<int32_t> read_stop_ids(const Path& model_folder) {
  constexpr const char* kKey = "eos_token_id";
  Path file = model_folder / "generation_config.json";
  if (!is_there(file)) file = model_folder / "config.json";
  std::vector<int32_t> ids;
  for (const Json& id : read_json_object(file).value(kKey, Json())) {  // One, or a list.
    if (!id.is_number_integer()) ConfigFile(file).reject(kKey, "must be the id of a token, or a list of them");
    if (id >= 0 && id <= std::numeric_limits<int32_t>::max()) ids.push_back(id.get<int32_t>());
  }
  return ids;
}

}  // namespace shardfit
