#include "config/rope_keys.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"

namespace shardfit::config {

RopeScaling read_rope_scaling(Settings& settings, int64_t positions) {
  constexpr std::string_view kKey = "rope_scaling";
  constexpr std::string_view kTypes = "linear dynamic yarn llama3";
  constexpr Range kFactor{.low = 1, .high = 1e6};
  const Value written = settings.cite(kKey);
  const std::string word = lower(trim(written.text));
  if (written.is_empty() || word == "none" || written.flag() == false) return {};

  const std::string expected = fmt::format("{}, or a map with one as its rope_type", alternatives(kTypes));
  Json parameters = {{"rope_type", word}};
  if (!is_one_of(word, kTypes)) {
    for (const Value& item : settings.map(kKey, expected).items) {
      const std::optional<double> number = item.number();
      if (item.name == "type" || item.name == "rope_type") {
        parameters["rope_type"] = item.text;
      } else if (item.name == "factor" && !kFactor.holds(item)) {
        settings.refuse(kKey, fmt::format("its factor must be {}.", kFactor.described()));
      } else if (item.name == "original_max_position_embeddings") {
        if (!whole_numbers(2, 1e7).holds(item)) settings.refuse(kKey, item.name + " must be a number of tokens.");
        if (!settings.broken(kKey)) parameters[item.name] = static_cast<int64_t>(number.value_or(0));
      } else if (number) {
        parameters[item.name] = *number;
      } else if (item.flag()) {
        parameters[item.name] = item.flag() == true;
      } else if (item.kind != Value::Kind::kNull && item.name != "mrope_section") {  // The model's own stays.
        settings.refuse(kKey, fmt::format("{} must be a number.", in_quotes(item.name)));
      }
    }
  }
  if (!is_one_of(parameters["rope_type"].get<std::string>(), kTypes)) {
    settings.refuse(kKey, fmt::format("expected {}.", expected));
  } else if (!parameters.contains("factor") && positions <= 0) {
    settings.refuse(kKey, "this needs a length to reach. Give max_model_len, or a map with a factor.");
  }
  if (settings.broken(kKey)) return {};
  return {parameters.dump(-1, ' ', false, Json::error_handler_t::replace), positions};
}

}  // namespace shardfit::config
