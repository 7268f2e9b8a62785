#include "arch/stop_tokens.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "arch/config_file.h"
#include "arch/wrapper.h"
#include "base/json.h"

namespace shardfit {
namespace {

std::vector<int32_t> stop_ids_in(const Path& file) {
  constexpr const char* kKey = "eos_token_id";
  Json keys = read_json_object(file);
  if (keys[kKey].is_null() && keys[kTextSection].is_object()) keys = Json(keys[kTextSection]);
  std::vector<int32_t> ids;
  for (const Json& id : keys[kKey]) {  // One, or a list.
    if (!id.is_number_integer()) ConfigFile(file).reject(kKey, "must be the id of a token, or a list of them");
    if (id >= 0 && id <= std::numeric_limits<int32_t>::max()) ids.push_back(id.get<int32_t>());
  }
  return ids;
}

}  // namespace

std::vector<int32_t> read_stop_ids(const Path& model_folder) {
  const Path file = model_folder / "generation_config.json";
  return is_there(file) ? stop_ids_in(file) : read_config_stop_ids(model_folder);
}

std::vector<int32_t> read_config_stop_ids(const Path& model_folder) {
  return stop_ids_in(model_folder / "config.json");
}

}  // namespace shardfit
